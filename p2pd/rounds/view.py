"""What everything but the driver may know of the round machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from p2pd.core.extras import Timing
from p2pd.core.records import Amendment, Candidate, Head
from p2pd.rounds.faults import PeerFaults
from p2pd.rounds.messages import Status
from p2pd.rounds.pace import Pace
from p2pd.rounds.rules import Rules
from p2pd.rounds.setbacks import Setbacks

State = Literal["syncing", "waiting_for_peers", "training", "serving", "paused", "diverged", "finished"]


@dataclass(frozen=True)
class View:
    """The machine at the moment `now`. Nothing in it changes afterwards, so any thread may read it."""

    now: float
    state: State
    rules: Rules
    tip: Head | None
    recent_heads: tuple[Head, ...]  # the tip and its ancestors, newest first
    candidates: tuple[Candidate, ...]  # of the last few rounds, and not refused
    paused: bool  # by the operator
    diverged: str | None  # why this node refused the head that most authors build on
    awaited: frozenset[str]  # whom this round is waiting for
    statuses: Mapping[str, Status]  # each neighbour's last
    fresh_statuses: Mapping[str, Status]  # without those who have fallen silent
    leases: frozenset[int]  # the rounds that neighbours are catching up from, or may be about to
    faults: Mapping[str, PeerFaults]
    pace: Pace
    timing: Timing | None  # for this node's next candidate to report
    clock_s: float  # how long the run has trained
    grace_s: float
    takeover_s: float
    until_cut_s: float | None
    cut_work: int  # this node's. The ledger has a cut a moment before the machine does.
    open_work: int  # this node's, that could join the next head
    setbacks: Setbacks
    displaced: tuple[tuple[Head, str | None], ...]  # earlier tips, each with why it cannot be joined, if so
    overruled: tuple[Amendment, ...]  # by rival amendments
    handing_over: bool  # work would leave with this node, though a neighbour could take it
    bandwidth: int | None = None  # for this node's next candidate to report

    @property
    def lost_cuts(self) -> int:
        """How often this node's work was dropped, or could no longer be merged."""
        return self.setbacks.lost_cuts

    @property
    def run_is_over(self) -> bool:
        return self.tip is not None and self.rules.reached(self.tip)

    @property
    def progress(self) -> float | None:
        return self.rules.progress(self.tip) if self.tip else None

    @property
    def eta_s(self) -> float | None:
        """At the rate of the last few heads."""
        if self.tip is None or (progress := self.progress) is None:
            return None
        if self.run_is_over:
            return 0.0
        tip, earlier = self.tip, self.recent_heads[-1]
        gained = progress - (self.rules.progress(earlier) or 0.0)
        if gained <= 0:
            return None
        took_s = (tip.clock_s or 0.0) - (earlier.clock_s or 0.0)
        if not took_s:  # protocol 1 has no clock
            exchange_s = self.timing.exchange_s if self.timing else 0.0
            took_s = (tip.round - earlier.round) * (self.pace.window_s + exchange_s)
        return (1 - progress) * took_s / gained
