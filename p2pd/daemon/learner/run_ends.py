"""Whether a learner that has exited is to start again because the run's end has moved."""

from p2pd.core.budget import Budget
from p2pd.rounds.view import View


class EndWatch:
    """Owns what has happened to the run's end since one learner's process started.

    The run as it stands at the exit does not tell: a script may evaluate for an hour after the end, and
    the owner raise the budget meanwhile.
    """

    def __init__(self, view: View | None) -> None:
        self.has_moved = False  # the end was reached, or the budget raised: a new learner has work after it
        self._budget = view.rules.budget if view else None
        self._steps_when_finished: int | None = None

    def note(self, view: View | None, steps: int) -> None:
        """`steps` is what the attached learner has reported, or 0 with none."""
        if view is None:
            return
        budget = view.rules.budget
        self.has_moved |= view.run_is_over or (self._budget is not None and _raises(self._budget, budget))
        self._budget = budget
        if view.state == "finished":
            self._steps_when_finished = steps

    def wrapping_up(self, steps: int) -> bool:
        """Whether the learner has made no step since the run finished, even if that goes on by now."""
        return self._steps_when_finished is not None and steps in (0, self._steps_when_finished)


def _raises(old: Budget, new: Budget) -> bool:
    """Budgets in two units cannot be compared, so a change of unit counts."""
    if old.unit is None:
        return False
    return new.unit != old.unit or bool(getattr(new, old.unit) > getattr(old, old.unit))
