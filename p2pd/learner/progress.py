"""A run's progress between two heads, so that a schedule moves with each step."""

from collections import deque

from p2pd.core.budget import Budget

_HEADS = 5
_GUESSED_ROUND_STEPS = 10
_SLOWEST = 0.25  # of its usual speed, while it lets the heads catch up


class ProgressMeter:
    """Owns the share of the budget that is spent. It goes back only with a rollback or a new budget.

    It is given the same figures on every rank, so it says the same on all.
    """

    def __init__(self) -> None:
        self.value: float | None = None
        self._budget = Budget()
        self._steps = 0
        self._marks: deque[tuple[int, float]] = deque(maxlen=_HEADS)  # steps so far, and each head's share
        self._per_step: float | None = None
        self._ceiling = 1.0

    def adopt(self, budget: Budget, spent: float | None) -> None:
        """`spent` is the adopted head's share."""
        marks = self._marks
        if spent is None or self.value is None or budget != self._budget or spent < marks[-1][1]:
            marks.clear()
            self.value, self._budget, self._per_step = spent, budget, None
        if spent is None or (marks and spent == marks[-1][1]):
            return
        marks.append((self._steps, spent))
        self.value = max(self.value or 0.0, spent)
        self._ceiling = min(1.0, spent + 1 / budget.count) if budget.count else 1.0
        if steps := self._steps - marks[0][0]:
            round_share = (spent - marks[0][1]) / (len(marks) - 1)
            to_next_head = max(spent + round_share - self.value, _SLOWEST * round_share)
            self._per_step = to_next_head * (len(marks) - 1) / steps
            self._ceiling = max(self.value, min(self._ceiling, spent + 2 * round_share))

    def step(self, work: int, took_s: float, pass_work: int | None) -> None:
        self._steps += 1
        if self.value is not None:
            share = self._per_step or self._own_share(work, took_s, pass_work)
            # A round that drags on comes ever closer to its ceiling.
            self.value += min(share, max(0.0, self._ceiling - self.value) / 2)

    def _own_share(self, work: int, took_s: float, pass_work: int | None) -> float:
        """Until heads show how fast the swarm goes, count this node alone."""
        budget = self._budget
        if budget.work:
            return work / budget.work
        if budget.epochs:
            return work / (budget.epochs * pass_work) if pass_work else 0.0
        if budget.duration:
            return took_s / budget.duration
        return 1 / (_GUESSED_ROUND_STEPS * (budget.count or 1))
