"""Which node makes the rounds longer for everybody."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from statistics import median

from p2pd.control.messages import HoldUpReport
from p2pd.core.extras import Timing
from p2pd.core.telemetry import Wait
from p2pd.rounds.pace import pace_for
from p2pd.rounds.view import View

ROUNDS = 8
_LEAST_ROUNDS = 3  # a node that starts or dies is waited for once
_LEAST_SHARE = 0.1
_CLEAR_LEAD = 2  # on a line that is slow both ways, each end waits for the other


class WaitMeter:
    """Owns, for the last few rounds, how often each peer was the only one that this node waited for."""

    def __init__(self) -> None:
        self._round: int | None = None
        self._samples: deque[Counter[str | None]] = deque(maxlen=ROUNDS)

    def sample(self, view: View) -> None:
        if view.state != "training" or view.tip is None:
            return
        if view.tip.round != self._round:
            self._round = view.tip.round
            self._samples.append(Counter())
        self._samples[-1][next(iter(view.awaited)) if len(view.awaited) == 1 else None] += 1

    def wait(self) -> Wait | None:
        counts = sum(self._samples, Counter[str | None]())
        for peer_id, count in counts.most_common():
            share, rounds = count / counts.total(), sum(peer_id in each for each in self._samples)
            if peer_id and share >= _LEAST_SHARE and rounds >= _LEAST_ROUNDS:
                return Wait(peer_id=peer_id, share=round(share, 2))
        return None


def waited_for(waits: Mapping[str, Wait | None]) -> HoldUpReport | None:
    """The trainer that at least half of the others wait for. `waits` has each trainer's own word."""
    shares = defaultdict(list)
    for peer_id, wait in waits.items():
        if wait and wait.peer_id in waits and wait.peer_id != peer_id:
            shares[wait.peer_id].append(wait.share)
    if not shares:
        return None
    first, *others = sorted(shares, key=lambda peer_id: -sum(shares[peer_id]))
    if 2 * len(shares[first]) < len(waits) - 1:
        return None
    if others and sum(shares[first]) < _CLEAR_LEAD * sum(shares[others[0]]):
        return None
    return HoldUpReport(peer_id=first, cause="late", share=median(shares[first]))


def slowest_link(view: View, timings: Mapping[str, Timing]) -> HoldUpReport | None:
    """The trainer without whose downloads an automatic window would be much shorter."""
    if view.pace.limit != "exchange" or view.pace.timing is None or len(timings) < 2:
        return None
    slowest, second, *_ = sorted(timings, key=lambda peer_id: -timings[peer_id].follow_s)
    if timings[slowest].follow_s < _CLEAR_LEAD * timings[second].follow_s:
        return None
    without = pace_for(view.pace.timing.replace(follow_s=timings[second].follow_s))
    share = 1 - without.round_s / view.pace.round_s
    return HoldUpReport(peer_id=slowest, cause="slow_link", share=share) if share >= _LEAST_SHARE else None
