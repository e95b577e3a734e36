"""How long to wait. Everything follows from the length of a round, and from what was measured."""

from collections import deque
from statistics import median, median_low

_SAMPLES = 32


class Timeouts:
    """Owns the recent measurements, and the waits that follow from them."""

    def __init__(self, round_s: float) -> None:
        self.round_s = round_s
        self._transfers_s: deque[float] = deque([0.0], _SAMPLES)
        self._cuts_s: deque[float] = deque([0.0], 4)
        self._merges_s: deque[float] = deque([0.0], 4)
        self._derive()

    def note(
        self,
        *,
        round_s: float | None = None,
        transfer_s: float | None = None,
        cut_s: float | None = None,
        merge_s: float | None = None,
    ) -> None:
        self.round_s = round_s or self.round_s
        for samples, sample in (
            (self._transfers_s, transfer_s),
            (self._cuts_s, cut_s),
            (self._merges_s, merge_s),
        ):
            if sample is not None:
                samples.append(sample)
        self._derive()

    def _derive(self) -> None:
        round_s = self.round_s
        # Wait for the slowest link, but not so long that one link sets everyone's pace.
        transfer_s = min(1.5 * max(self._transfers_s), 3 * median(self._transfers_s) + round_s / 2)
        self.least_grace_s = max(round_s / 4, 0.5)
        self.grace_s = self.least_grace_s + transfer_s + min(max(self._cuts_s), round_s)
        # A daemon that was frozen during a merge has timed the freeze.
        merge_s = min(max(self._merges_s), 3 * median_low(self._merges_s) + 4 * round_s)
        self.takeover_s = max(round_s / 8, 0.5) + 2 * merge_s
        self.status_s = min(max(round_s / 4, 0.5), 3.0)
        self.silence_s = 3 * self.status_s + 1
        self.patience_s = max(self.grace_s + self.takeover_s, 10.0)
        self.memory_s = 10 * (round_s + self.grace_s)  # of faults, and the length of a quarantine
