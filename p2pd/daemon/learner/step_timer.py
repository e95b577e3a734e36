"""How long a learner's steps take, from its reports."""

from collections import deque
from statistics import median_low

from p2pd.control.learner_messages import Progress
from p2pd.rounds.events import LearnerTimed


class StepTimer:
    """Owns the last few measurements. Medians keep an evaluation or a stall from setting the window."""

    def __init__(self) -> None:
        self._last: Progress | None = None
        self._steps_s: deque[float] = deque(maxlen=9)
        self._overheads_s: deque[float] = deque(maxlen=5)

    def note_progress(self, progress: Progress) -> LearnerTimed | None:
        """The first report only starts the clock, since a first step also compiles and warms up."""
        last = self._last
        if progress.steps <= (last.steps if last else 0):
            return None
        self._last = progress
        if last is None:
            return None
        trained_s = (progress.elapsed_s - last.elapsed_s) - (progress.waited_s - last.waited_s)
        if trained_s < 1e-5:  # a learner need not give its times
            return None
        self._steps_s.append(trained_s / (progress.steps - last.steps))
        step_s, step_work = median_low(self._steps_s), progress.work / progress.steps
        return LearnerTimed(step_s, median_low(self._overheads_s or [0.0]), step_work / step_s)

    def note_overhead(self, overhead_s: float) -> None:
        self._overheads_s.append(overhead_s)
