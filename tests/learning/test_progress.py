"""`swarm.progress` between heads."""

from itertools import pairwise

import pytest

from p2pd.core.budget import Budget
from p2pd.learner.progress import ProgressMeter

BUDGETS = [Budget(count=20), Budget(work=8000), Budget(epochs=2.0), Budget(duration=20.0)]


def followed(budget, steps_by_round, first=0):
    """The value after each step of a node that does a quarter of the work, in a run of 20 even rounds."""
    meter, values = ProgressMeter(), []
    for round_, steps in enumerate(steps_by_round, first):
        meter.adopt(budget, round_ / 20)
        for _ in range(steps):
            meter.step(100 // steps, 1 / steps, 4000)
            values.append(meter.value)
    return values


@pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: budget.unit)
@pytest.mark.parametrize("steps", [2, 10, 50])
def test_it_rises_with_every_step_and_keeps_up_with_the_run_on_any_node(budget, steps):
    values = followed(budget, [steps] * 20)

    assert all(0 < before < after <= 1 for before, after in pairwise(values))
    assert values == pytest.approx([(n + 1) / len(values) for n in range(len(values))], abs=1 / 20)


@pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: budget.unit)
def test_a_round_that_drags_on_does_not_use_the_budget_up(budget):
    values = followed(budget, [10, 10, 10, 100, 10])

    assert values == sorted(values)
    assert values[-1] < 6 / 20


def test_a_joiner_starts_where_the_run_is():
    assert followed(BUDGETS[1], [10], first=15)[0] == pytest.approx(0.75, abs=0.01)


def test_it_goes_back_for_a_rollback_or_a_larger_budget_and_is_none_without_one():
    meter, seen = ProgressMeter(), []
    for budget, spent in [(Budget(), None), (BUDGETS[1], 0.5), (BUDGETS[1], 0.2), (Budget(work=10**6), 0.01)]:
        meter.adopt(budget, spent)
        seen.append(meter.value)
        meter.step(1, 1.0, None)
    assert seen == [None, 0.5, 0.2, 0.01]
