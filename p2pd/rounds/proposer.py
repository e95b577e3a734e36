"""When this node proposes the tip's child, and from what."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from p2pd.core.recipe import Recipe
from p2pd.core.records import MAX_HEAD_CANDIDATES, MAX_TOTAL
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool, Stage
from p2pd.rounds.ranking import Ranking
from p2pd.rounds.rules import Rules
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.weighing import Context, Weighing, weigh


@dataclass(frozen=True)
class Proposal:
    recipe: Recipe
    passed_over: tuple[str, ...]
    amendments: int


class Proposer:
    """Owns one tip's round: who has delivered, who is awaited, and whose turn it is.

    It looks again only at the authors whose candidates changed, so a round is linear in peers.
    """

    def __init__(self, now: float, me: str, context: Context, pool: Pool, neighbours: Neighbours) -> None:
        self.not_before = now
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
        self._missing = set(self._ranking.punctual)  # expected, and not delivered
        self._weighing: Weighing | None = None
        self._has_forecast = False
        self._look_at(me)

    def weighing(self) -> Weighing:
        self._refresh()
        if self._weighing is None:
            self._weighing = weigh(self._context, (entry.candidate for entry in self._pool.held()))
        return self._weighing

    def awaited(self, now: float, excused: set[str]) -> Iterator[str]:
        """Those whose candidates for this round are announced or to be expected, and not here yet."""
        self._refresh()
        yield from self._arriving
        statuses = dict(self._neighbours.fresh(now))
        on_this_tip = (id_ for id_, s in statuses.items() if s.tip and s.tip.id == self._tip.id)
        for peer_id in chain(self._missing, [self._me], on_this_tip):
            has_stopped = peer_id in statuses and not statuses[peer_id].training
            if not (has_stopped or peer_id in self._delivered or peer_id in excused):
                yield peer_id

    def due_at(
        self, now: float, cut_at: float, rules: Rules, timeouts: Timeouts, excused: set[str]
    ) -> float | None:
        """When this node's turn comes, or None while too few authors are in."""
        self._refresh()
        if len(self._authors) < rules.min_peers:
            self._quorum_at = None
            return None
        if self._quorum_at is None:
            self._quorum_at = now
        rank = self._ranking.rank(self._me)
        if rank == 0 and not any(self.awaited(now, excused)):
            return max(cut_at, self.not_before)
        # Counting from a late quorum keeps everyone from proposing at once when it arrives.
        first_turn_at = max(cut_at + timeouts.grace_s, self._quorum_at)
        return max(first_turn_at + rank * timeouts.takeover_s, self.not_before)

    def proposal(self, rules: Rules) -> Proposal | None:
        weighing, tip = self.weighing(), self._tip
        if weighing.authors < rules.min_peers or max(tip.work + weighing.work, tip.round + 1) >= MAX_TOTAL:
            return None
        ids = sorted(id_ for part in weighing.contributions for id_ in part.candidates)
        recipe = Recipe(tip, weighing.contributions, tuple(self._pool.entries[id_].signed for id_ in ids))
        passed_over = self._ranking.first(min(self._ranking.rank(self._me), MAX_HEAD_CANDIDATES))
        return Proposal(recipe, passed_over, rules.amendments)

    def forecast(self, now: float, rules: Rules, excused: set[str]) -> Recipe | None:
        """What the first in rank is about to merge. Given once, so that a wrong one wastes one merge."""
        if self._has_forecast or any(self.awaited(now, excused)) or not self._delivered:
            return None
        proposal = self.proposal(rules)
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
        for entry in entries:
            if entry.stage is Stage.HELD:
                self._authors.add(author)
            if entry.candidate.start.round != self._tip.round:
                # Late for the last round. Unless it is waited for once, it stays late for ever.
                expected |= entry.seen_at >= self._since and entry.stage is not Stage.REFUSED
            elif entry.stage is Stage.FETCHING:
                self._arriving.add(author)
            else:
                self._delivered.add(author)
        staying = not any(entry.candidate.last for entry in entries)
        if expected and staying and author not in self._delivered:
            self._missing.add(author)
        contributes = author in self._authors and author in self._delivered
        if author == self._me or (staying and (is_punctual or contributes)):
            self._ranking.place(author, in_front=is_punctual and staying)
        else:
            self._ranking.remove(author)
