"""How long a round is: the run's window, or with `window = "auto"` about ten steps, as the links allow."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Literal

from p2pd.core.extras import Timing, read_extras
from p2pd.core.manifest import MIN_WINDOW_S, Window
from p2pd.core.records import SignedHead
from p2pd.rounds.events import LearnerTimed
from p2pd.rounds.messages import TrainerStatus

ROUND_STEPS = 10
MIN_ROUND_STEPS = 4
WANTED_ROUNDS = 40  # a run of far fewer ends before the merge's momentum has paid off
MIN_WINDOW_STEPS = 2
MIN_WINDOW_EXCHANGES = 0.25  # so that the links are never busy all of the time
ROUND_FOLLOWS = 1.25  # also for a node that nobody waits for
CATCH_UP = 3  # a node that is behind asks for this many times the time that it needs
ROUND_OVERHEADS = 10  # so that cutting and adopting take a tenth of a learner's time at most
SLOW_LINK_ROUNDS = 4  # how far a minority's links may stretch the round
KEEP_UP_SHARE = 0.6  # of the work: the round is as long as the links of those nodes need
MAX_AUTO_S = 3600.0
UNMEASURED_WINDOW_S = 60.0
UNMEASURED_BYTES_PER_S = 10e6

Limit = Literal["setting", "unmeasured", "steps", "exchange", "overhead", "shortest", "longest"]


@dataclass(frozen=True)
class Pace:
    window_s: float
    round_s: float  # what waits are scaled by: the window, and with "auto" the exchange too
    limit: Limit
    timing: Timing | None = None


def steps_per_round(run_steps: float) -> float:
    return max(MIN_ROUND_STEPS, min(ROUND_STEPS, run_steps / WANTED_ROUNDS))


def pace_for(timing: Timing, run_s: float | None = None) -> Pace:
    """Training goes on during the exchange, so that counts towards a round's steps.

    `run_s` is how long the whole run is expected to train.
    """
    step_s, exchange_s = timing.step_s, min(timing.exchange_s, MAX_AUTO_S)
    steps = steps_per_round(run_s / step_s) if run_s and step_s else ROUND_STEPS
    for_links_s = max(MIN_WINDOW_EXCHANGES * exchange_s, ROUND_FOLLOWS * timing.follow_s - exchange_s)
    bounds: dict[Limit, float] = {
        "steps": steps * step_s - exchange_s,
        "exchange": max(MIN_WINDOW_STEPS * step_s, for_links_s),
        "overhead": ROUND_OVERHEADS * timing.overhead_s - exchange_s,
        "shortest": MIN_WINDOW_S,
    }
    limit = max(bounds, key=lambda name: bounds[name])
    if bounds[limit] > MAX_AUTO_S:
        return Pace(MAX_AUTO_S, MAX_AUTO_S + exchange_s, "longest", timing)
    return Pace(bounds[limit], bounds[limit] + exchange_s, limit, timing)


def reported_timing(line: Sequence[SignedHead]) -> Timing | None:
    """The swarm's, from a tip and its last few ancestors, so that all nodes on it agree."""
    latest: dict[str, Timing] = {}
    weights: dict[str, float] = defaultdict(float)
    for signed in reversed(line):
        for candidate in sorted((each.candidate for each in signed.candidates), key=lambda each: each.span):
            if timing := read_extras(candidate.extras).timing:
                latest[candidate.author] = timing
        for part in signed.head.contributions:
            weights[part.author] += part.weight
    reports = [(timing, weights[author]) for author, timing in latest.items()]
    if not reports:
        return None
    usual = Timing(
        step_s=_weighted_median([(timing.step_s, weight) for timing, weight in reports]),
        overhead_s=_weighted_median([(timing.overhead_s, weight) for timing, weight in reports]),
        exchange_s=_weighted_median([(timing.exchange_s, weight) for timing, weight in reports]),
        follow_s=_weighted_median([(timing.follow_s, weight) for timing, weight in reports]),
    )
    slowest_s = max(timing.follow_s for timing, _ in reports)
    allowed_s = SLOW_LINK_ROUNDS * pace_for(usual).round_s / ROUND_FOLLOWS
    return usual.replace(follow_s=min(slowest_s, allowed_s))


def _weighted_median(weighted: Sequence[tuple[float, float]], share: float = 0.5) -> float:
    """The least value with that share of the weight at or under it."""
    left = share * sum(weight for _, weight in weighted)
    for value, weight in sorted(weighted):
        left -= weight
        if left <= 0:
            return value
    raise ValueError("there are no values")


class Stopwatch:
    """Owns this node's measurements of a round, which its candidates report, and the run's clock."""

    def __init__(self, candidate_bytes: int) -> None:
        self.learner: LearnerTimed | None = None
        self.reported: Timing | None = None  # by the tip's candidates
        self._guess_s = candidate_bytes / UNMEASURED_BYTES_PER_S
        self._exchanges_s: deque[float] = deque(maxlen=5)
        self._follows_s: deque[float] = deque(maxlen=8)
        self._undisturbed = False
        self._clock_s = 0.0
        self._running_since: float | None = None

    def pace(self, window: Window, run_s: float | None = None) -> Pace:
        if window != "auto":
            return Pace(window, window, "setting", self.reported)
        # Round 1 has no reports, so each node goes by itself.
        timing = self.reported or self.timing(())
        if timing is None:
            return Pace(UNMEASURED_WINDOW_S, UNMEASURED_WINDOW_S, "unmeasured")
        return pace_for(timing, run_s)

    def trainer(self, is_behind: bool = False, owes_cut: bool = False) -> TrainerStatus | None:
        if self.learner is None:
            return None
        follow_s = median_high(self._follows_s or [0.0]) * (CATCH_UP if is_behind else 1)
        return TrainerStatus(follow_s=follow_s, work_per_s=self.learner.work_per_s, owes_cut=owes_cut)

    def timing(self, neighbours: Iterable[TrainerStatus]) -> Timing | None:
        """A neighbour that cannot keep up has no candidate to say so in, so its need is reported for it."""
        if self.learner is None or (own := self.trainer()) is None:
            return None
        needs = [(each.follow_s, each.work_per_s) for each in (own, *neighbours)]
        return Timing(
            step_s=self.learner.step_s,
            overhead_s=self.learner.overhead_s,
            exchange_s=median_low(self._exchanges_s) if self._exchanges_s else self._guess_s,
            follow_s=max(own.follow_s, _weighted_median(needs, KEEP_UP_SHARE)),
        )

    def followed(self, took_s: float) -> None:
        self._follows_s.append(took_s)

    def next_round(self, since_cut_s: float | None) -> None:
        """A round in which this node paused, or waited for peers, says nothing about the links."""
        if since_cut_s is not None and self._undisturbed:
            self._exchanges_s.append(since_cut_s)
        self._undisturbed = True

    def clock_s(self, now: float) -> float:
        """How long the run has trained."""
        return self._clock_s + (0.0 if self._running_since is None else now - self._running_since)

    def set_clock(self, now: float, clock_s: float) -> None:
        self._clock_s = clock_s
        if self._running_since is not None:
            self._running_since = now

    def set_training(self, now: float, training: bool) -> None:
        self._clock_s, self._running_since = self.clock_s(now), now if training else None
        self._undisturbed &= training
