"""The learning rate follows the run, whatever a node's own speed and history."""

import pytest

from p2pd.core.learning import TrainSettings
from p2pd.learner.schedule import Schedule


def rates(steps_by_round, count=10, **settings):
    """For each round, the rate of each of its steps."""
    defaults = {"learning_rate": 1.0, "warmup_steps": 0, "warmup_rounds": 0.0}
    schedule, taken = Schedule(TrainSettings(**defaults | settings)), iter(range(1, 10**6))
    return {
        round_: [schedule.next_rate(round_, count, next(taken)) for _ in range(steps)]
        for round_, steps in steps_by_round.items()
    }


def steady(steps, first=0, count=10):
    return dict.fromkeys(range(first, count), steps)


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.75, 0.45, 0.05]),
        ("cosine", [0.8536, 0.4218, 0.0062]),
        ("late", [1, 1, 0.1667]),
        ("none", [1, 1, 1]),
    ],
)
def test_each_decay_has_its_shape(decay, expected):
    found = rates(steady(5), decay=decay)
    assert [found[round_][2] for round_ in (2, 5, 9)] == pytest.approx(expected, abs=1e-4)


def test_a_slow_node_and_a_fast_one_agree():
    slow, fast = (rates(steady(steps), decay="linear", warmup_rounds=4.0) for steps in (3, 27))
    for round_ in range(10):
        assert slow[round_] == pytest.approx(fast[round_][4::9])


def test_the_rate_moves_within_a_round():
    found = rates(steady(4), decay="linear", warmup_rounds=4.0)
    assert found[2] + found[3] == pytest.approx([(8.5 + step) / 16 for step in range(8)])


def test_a_joiner_warms_up_on_its_own_to_the_rate_of_the_run():
    joiner = rates(steady(5, first=6), decay="linear", warmup_steps=4)
    assert joiner[6] == pytest.approx([0.35 * share for share in (0.25, 0.5, 0.75, 1, 1)])
    assert joiner[8] == rates(steady(5), decay="linear")[8]


def test_a_last_round_that_drags_on_still_learns():
    last = rates(steady(4) | {9: 50}, decay="linear")[9]
    assert last[3:] == [last[3]] * 47
    assert last[3] > 0


def test_a_jump_over_rounds_is_not_taken_for_the_length_of_one():
    found = rates({0: 4, 1: 4, 2: 100, 6: 1, 7: 4}, decay="linear")
    assert found[7] == rates(steady(4), decay="linear")[7]


def test_a_run_without_an_end_does_not_decay():
    assert rates(steady(2), count=None, decay="linear")[9] == [1, 1]


def test_a_count_amended_to_below_the_round_gives_no_negative_rate():
    assert rates({8: 1}, count=5, decay="linear")[8] == [0]


def test_a_run_without_a_budget_still_warms_up():
    found = rates(steady(2, count=12), count=None, warmup_rounds=None)
    assert (found[0][0], found[4][1], found[10]) == (0.05, pytest.approx(0.475), [1, 1])


@pytest.mark.parametrize("warmup_rounds", [None, 4.0])
def test_a_budget_in_another_unit_gives_the_rates_of_one_in_rounds(warmup_rounds):
    by_count = rates(steady(5, count=20), count=20, warmup_rounds=warmup_rounds)
    schedule = Schedule(TrainSettings(learning_rate=1.0, warmup_steps=0, warmup_rounds=warmup_rounds))
    for round_ in range(20):
        found = [schedule.next_rate(round_, None, 1, (round_ + (step + 0.5) / 5) / 20) for step in range(5)]
        assert round_ < 2 or found == pytest.approx(by_count[round_])


def test_the_first_step_of_a_budget_in_work_moves_nothing_at_all():
    """Beside a norm of zero any other counts whole. Beside one of 1e-9, ten rounds were capped to nothing."""
    schedule = Schedule(TrainSettings(learning_rate=1.0, warmup_steps=0))
    assert schedule.next_rate(0, None, 1, 0.0) == 0.0
    assert schedule.next_rate(0, None, 2, 0.02) == pytest.approx(0.2)
    assert Schedule(TrainSettings(warmup_rounds=0)).next_rate(0, None, 1, 0.0) > 0
