"""When this node proposes the tip's child, and from what."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from pydantic import ValidationError

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.presence import SignedPresence
from p2pd.core.recipe import Recipe
from p2pd.core.records import MAX_HEAD_CANDIDATES, MAX_TOTAL, Head, SignedBranch
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool, Stage
from p2pd.rounds.presences import Presences, present, quorum_of
from p2pd.rounds.ranking import Ranking
from p2pd.rounds.rules import Rules
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.weighing import Context, Weighing, weigh


@dataclass(frozen=True)
class Proposal:
    recipe: Recipe
    passed_over: tuple[str, ...]
    rules: Rules

    def head(self, artifacts: tuple[ArtifactRef, ...]) -> tuple[Head, tuple[str, ...]]:
        """The head, and what of `passed_over` stands outside it."""
        rules, protocol = self.rules, self.rules.protocol
        head = self.recipe.head(
            *artifacts,
            amendments=rules.amendments,
            last_amendment=rules.last_amendment if protocol.chains_amendments else None,
            passed_over=self.passed_over if protocol.head_names_passed_over and self.passed_over else None,
        )
        return head, () if protocol.head_names_passed_over else self.passed_over


def fitting(recipe: Recipe) -> Recipe | None:
    """Without the branches that add nothing. None if its head would pass a record's limits."""
    try:
        joined = {join.head for join in recipe.joins}
        if len(joined) < len(recipe.branches):
            recipe = replace(recipe, branches=tuple(b for b in recipe.branches if b.head.id in joined))
        recipe.figures()
    except ValidationError:
        return None
    return recipe if max(recipe.work, recipe.parent.round + 1) < MAX_TOTAL else None


class Proposer:
    """Owns one tip's round: who has delivered, who is awaited, and whose turn it is.

    It looks again only at the authors whose candidates changed, so a round is linear in peers.
    """

    def __init__(
        self, now: float, me: str, context: Context, pool: Pool, neighbours: Neighbours, presences: Presences
    ) -> None:
        self._presences = presences
        self.not_before = now
        self.turns_from = -math.inf  # when a proposer before this one was last at work
        self._context = context
        self._me = me
        self._tip = context.parent
        self._since = now
        self._pool = pool
        self._neighbours = neighbours
        self._ranking = Ranking(context.line[0])
        self._quorum_at: float | None = None
        self._authors: set[str] = set()  # of held candidates
        self._delivered: set[str] = set()
        self._arriving: set[str] = set()
        self._done = {each.author for each in self._tip.counted.authors if each.is_done}
        self._missing = self._ranking.punctual - self._done  # expected, and not delivered
        self._work_to_come: dict[str, int] = {}  # by author: what is arriving, less what is held
        self._balance = 0  # the sum of that
        self._weighing: tuple[Rules, Weighing] | None = None
        self._has_forecast = False
        self._look_at(me)

    def weighing(self, rules: Rules) -> Weighing:
        self._refresh()
        if self._weighing is None or self._weighing[0] is not rules:
            self._weighing = rules, weigh(self._context, (e.candidate for e in self._pool.usable()), rules)
        return self._weighing[1]

    @property
    def rank(self) -> int:
        self._refresh()
        return self._ranking.rank(self._me)

    def present(self, rules: Rules) -> set[str]:
        """Who counts towards `min_peers` without a candidate."""
        return present(self._tip, self._presences.for_child_of(self._tip, rules), rules)

    def awaited(self, now: float, excused: set[str]) -> Iterator[str]:
        """Those whose candidates for this round are announced or to be expected, and not here yet."""
        self._refresh()
        yield from self._arriving
        statuses = dict(self._neighbours.fresh(now))
        on_this_tip = (id_ for id_, s in statuses.items() if s.tip and s.tip.id == self._tip.id)
        for peer_id in chain(self._missing, [self._me], on_this_tip):
            has_stopped = peer_id in statuses and not statuses[peer_id].training
            if not (has_stopped or peer_id in self._delivered or peer_id in excused or peer_id in self._done):
                yield peer_id

    def due_at(
        self, now: float, cut_at: float, rules: Rules, timeouts: Timeouts, excused: set[str]
    ) -> float | None:
        """When this node's turn comes, or None while too few authors are in."""
        self._refresh()
        authors = self._authors
        if not authors or (
            len(authors) < rules.min_peers and len(authors | self.present(rules)) < rules.min_peers
        ):
            self._quorum_at = None
            return None
        if self._quorum_at is None:
            self._quorum_at = now
        rank = self._ranking.rank(self._me)
        if self._balance > 0:  # most of the round's work has not reached it, so others should go first
            rank += len(self._ranking) + 1
        if rank == 0 and not any(self.awaited(now, excused)):
            return max(cut_at, self.not_before)
        # Counting from a late quorum keeps everyone from proposing at once when it arrives.
        first_turn_at = max(cut_at + timeouts.grace_s, self._quorum_at, self.turns_from)
        is_waiting = now >= first_turn_at and rules.min_peers > 1 and any(self.awaited(now, excused))
        if is_waiting and self.weighing(rules).needs_outlier:
            first_turn_at += timeouts.patience_s  # a sound author may yet take the outlier's place
        return max(first_turn_at + rank * timeouts.takeover_s, self.not_before)

    def proposal(self, rules: Rules, branches: tuple[SignedBranch, ...]) -> Proposal | None:
        weighing = self.weighing(rules)
        if not weighing.contributions:
            return None
        ids = sorted(id_ for part in weighing.contributions for id_ in part.candidates)
        candidates = tuple(self._pool.entries[id_].signed for id_ in ids)
        presences = self._presences.for_child_of(self._tip, rules)
        if weighing.authors >= rules.min_peers:
            presences = _of_the_done(presences)
        recipe = fitting(Recipe(self._tip, weighing.contributions, candidates, branches, presences))
        if recipe is None or len(quorum_of(recipe, rules)) < rules.min_peers:
            return None
        passed_over = self._ranking.first(min(self._ranking.rank(self._me), MAX_HEAD_CANDIDATES))
        return Proposal(recipe, passed_over, rules)

    def forecast(
        self, now: float, rules: Rules, excused: set[str], branches: tuple[SignedBranch, ...]
    ) -> Recipe | None:
        """What the first in rank is about to merge. Given once, so that a wrong one wastes one merge."""
        if self._has_forecast or any(self.awaited(now, excused)) or not self._delivered:
            return None
        proposal = self.proposal(rules, branches)
        self._has_forecast = proposal is not None
        return proposal.recipe if proposal else None

    def _refresh(self) -> None:
        while self._pool.changed_authors:
            self._weighing = None
            self._look_at(self._pool.changed_authors.pop())

    def _look_at(self, author: str) -> None:
        for group in (self._authors, self._delivered, self._arriving, self._missing):
            group.discard(author)
        expected = is_punctual = author in self._ranking.punctual
        entries = self._pool.open_of(author)
        to_come = 0
        for entry in entries:
            if entry.is_usable:
                self._authors.add(author)
                to_come -= entry.candidate.work
            elif entry.stage is Stage.FETCHING:
                to_come += entry.candidate.work
            if entry.candidate.start.round != self._tip.round:
                # Late for the last round. Unless it is waited for once, it stays late for ever.
                expected |= entry.seen_at >= self._since and entry.stage is not Stage.REFUSED
            elif entry.stage is Stage.FETCHING:
                self._arriving.add(author)
            else:
                self._delivered.add(author)
        self._balance += to_come - self._work_to_come.get(author, 0)
        self._work_to_come[author] = to_come
        staying = not any(entry.candidate.last for entry in entries)
        if expected and staying and author not in self._delivered:
            self._missing.add(author)
        contributes = author in self._authors and author in self._delivered
        if author == self._me or (staying and (is_punctual or contributes)):
            self._ranking.place(author, in_front=is_punctual and staying)
        else:
            self._ranking.remove(author)


def _of_the_done(presences: tuple[SignedPresence, ...]) -> tuple[SignedPresence, ...]:
    return tuple(signed for signed in presences if signed.presence.done_at is not None)
