"""What has become of this node's own work, where that is less than all of it counting in full."""

from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from p2pd.core.records import Candidate, Head, SignedHead
from p2pd.rounds.protocols import PROTOCOLS
from p2pd.rounds.tree import SUFFIX


class OwnPart(NamedTuple):
    """This node's part in one head."""

    work: int
    capped: int  # the work that counted for less than it claimed
    cap: Literal["work", "norm"] | None
    late: int
    rounds_late: int
    candidates: frozenset[str]


class Setbacks(NamedTuple):
    recent: tuple[OwnPart, ...]  # of the last heads that hold any of this node's work
    capped_work: int  # this and the next are totals since the daemon started
    late_work: int
    lost_cuts: int
    last_loss: str | None  # its cause
    rounds_since_loss: int


def is_counted(candidate: Candidate, recent: Sequence[Head], displaced: Sequence[Head]) -> bool:
    """`recent` is the tip and its ancestors, newest first."""
    if any(head.has_counted(candidate) for head in (recent[0], *displaced)):
        return True
    return any(candidate.id in part.candidates for head in recent for part in head.contributions)


class OwnWork:
    """Owns the account of this node's setbacks."""

    def __init__(self, own_id: str) -> None:
        self.cut = 0  # over the whole run, as far as the machine has been told
        self._own_id = own_id
        self._recent: deque[OwnPart] = deque(maxlen=SUFFIX)
        self._capped_work = self._late_work = self._lost_cuts = self._rounds_since_loss = 0
        self._last_loss: str | None = None

    def setbacks(self) -> Setbacks:
        totals = self._capped_work, self._late_work, self._lost_cuts
        return Setbacks(tuple(self._recent), *totals, self._last_loss, self._rounds_since_loss)

    def note_loss(self, cause: str, *, of_a_cut: bool = True) -> None:
        self._lost_cuts += of_a_cut
        self._last_loss, self._rounds_since_loss = cause, 0

    def still_open(self, held: Sequence[Candidate], tip: Head, branches: Sequence[Head]) -> int:
        """The work in these candidates and branches that the tip has not counted."""
        in_branches = sum(head.counted.work_beyond(tip.counted).get(self._own_id, 0) for head in branches)
        uncounted = (each for each in held if not any(head.has_counted(each) for head in (tip, *branches)))
        return in_branches + sum(each.work for each in uncounted)

    def note_move(self, old: Head, line: Sequence[SignedHead]) -> None:
        """`line` leads up to the new tip, from the old one if that is a known ancestor."""
        first, head = line[0].head, line[-1].head
        for signed in line:
            if signed.head.round > old.round or signed.head is head:
                self._note_head(signed)
        has_forked = first.parent != old.id and first.round <= old.round
        if head.epoch != old.epoch:
            self.note_loss("old_epoch", of_a_cut=False)
        elif has_forked and head.parent != old.parent and not PROTOCOLS[head.version].tallies:
            self.note_loss("lighter_branch", of_a_cut=False)

    def _note_head(self, signed: SignedHead) -> None:
        self._rounds_since_loss += 1
        own = {
            each.candidate.id: each.candidate
            for each in signed.candidates
            if each.candidate.author == self._own_id
        }
        work = capped = late = most_late = 0
        cap: Literal["work", "norm"] | None = None
        for part in signed.head.contributions:
            if part.author != self._own_id:
                continue
            claimed = sum(own[id_].work for id_ in part.candidates)
            rounds_late = abs(signed.head.round - 1 - own[part.candidates[0]].start.round)
            work += claimed
            if part.scale < 1 or part.work < claimed:
                capped, cap = capped + claimed, "norm" if part.scale < 1 else "work"
            if rounds_late:
                late, most_late = late + claimed, max(most_late, rounds_late)
        if work:
            self._add(OwnPart(work, capped, cap, late, most_late, frozenset(own)))

    def _add(self, part: OwnPart) -> None:
        """After a fork, the chain merges candidates again that a displaced head had."""
        undone = [each for each in self._recent if each.candidates & part.candidates]
        for each in undone:
            self._recent.remove(each)
        self._recent.append(part)
        self._capped_work += max(0, part.capped - sum(each.capped for each in undone))
        self._late_work += max(0, part.late - sum(each.late for each in undone))
