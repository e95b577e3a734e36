"""When this node proposes the tip's child, and from what."""

from dataclasses import dataclass

from p2pd.core.records import MAX_HEAD_CANDIDATES, MAX_TOTAL, SignedHead
from p2pd.rounds.actions import MergeJob
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool, Stage
from p2pd.rounds.ranking import punctual, ranking
from p2pd.rounds.rules import Rules
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.weighing import Context, Weighing, weigh


@dataclass(frozen=True)
class Proposal:
    merge: MergeJob
    passed_over: tuple[str, ...]
    amendments: int


class Proposer:
    """One tip's round, as this node sees it."""

    def __init__(self, now: float, me: str, context: Context, pool: Pool, neighbours: Neighbours) -> None:
        self.context = context
        self.not_before = now
        self._me = me
        self._tip: SignedHead = context.line[0]
        self._since = now
        self._pool = pool
        self._neighbours = neighbours
        self._punctual = punctual(self._tip)
        self._quorum_at: float | None = None
        self._seen_changes = -1
        self._authors: set[str] = set()  # of held candidates
        self._delivered: set[str] = set()
        self._arriving: set[str] = set()
        self._alive: set[str] = set()
        self._leaving: set[str] = set()
        self._ranking: list[str] = []
        self._weighing: Weighing | None = None

    def weighing(self) -> Weighing:
        self._refresh()
        if self._weighing is None:
            self._weighing = weigh(self.context, (entry.candidate for entry in self._pool.held()))
        return self._weighing

    def awaited(self, now: float, excused: set[str]) -> set[str]:
        """Those whose candidates for this round are announced or to be expected, and not here yet."""
        self._refresh()
        expected = (self._punctual | self._alive) - self._leaving | {self._me}
        for peer_id, status in self._neighbours.fresh(now):
            if not status.training:
                expected.discard(peer_id)
            elif status.tip and self._tip.head.id == status.tip.id:
                expected.add(peer_id)
        return (expected - self._delivered - excused) | self._arriving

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
        rank = self._rank()
        if rank == 0 and not self.awaited(now, excused):
            return max(cut_at, self.not_before)
        # Counting from a late quorum keeps everyone from proposing at once when it arrives.
        return max(
            max(cut_at + timeouts.grace_s, self._quorum_at) + rank * timeouts.takeover_s, self.not_before
        )

    def proposal(self, rules: Rules) -> Proposal | None:
        weighing = self.weighing()
        tip = self._tip.head
        if weighing.authors < rules.min_peers or max(tip.work + weighing.work, tip.round + 1) >= MAX_TOTAL:
            return None
        ids = sorted(id_ for part in weighing.contributions for id_ in part.candidates)
        merge = MergeJob(tip, weighing.contributions, tuple(self._pool.entries[id_].signed for id_ in ids))
        return Proposal(merge, tuple(self._ranking[: self._rank()][:MAX_HEAD_CANDIDATES]), rules.amendments)

    def forecast(self, now: float, rules: Rules, excused: set[str]) -> MergeJob | None:
        """What the first in rank is about to merge, if everyone has delivered there as they have here."""
        if self.awaited(now, excused) or not self._delivered:
            return None
        proposal = self.proposal(rules)
        return proposal.merge if proposal else None

    def _rank(self) -> int:
        if not self._ranking:
            others = set() if self._in_front() else (self._authors & self._delivered) - self._leaving
            self._ranking = ranking(self._tip, others | {self._me}, self._leaving)
        return self._ranking.index(self._me)

    def _in_front(self) -> bool:
        return self._me in self._punctual and self._me not in self._leaving

    def _refresh(self) -> None:
        if self._seen_changes == self._pool.changes:
            return
        self._seen_changes, self._weighing = self._pool.changes, None
        self._authors, self._delivered, self._arriving, self._alive = set(), set(), set(), set()
        leaving = {entry.candidate.author for entry in self._pool.open.values() if entry.candidate.last}
        if leaving != self._leaving or not self._in_front():
            self._leaving, self._ranking = leaving, []
        for entry in self._pool.open.values():
            author = entry.candidate.author
            if entry.stage is Stage.HELD:
                self._authors.add(author)
            if entry.candidate.start.round == self._tip.head.round:
                (self._arriving if entry.stage is Stage.FETCHING else self._delivered).add(author)
            elif entry.seen_at >= self._since and entry.stage is not Stage.REFUSED:
                # Late for the last round. Unless it is waited for once, it stays late for ever.
                self._alive.add(author)
