"""`window = "auto"`, and budgets. Times are virtual."""

import pytest

from p2pd.core.extras import Timing
from p2pd.rounds.pace import ROUND_STEPS, SLOW_LINK_ROUNDS
from tests.simulation.world import World

pytestmark = pytest.mark.slow


def swarm(size, *, step_s=1.0, transfer_s=0.2, **rounds):
    world = World(size, auto=True, **rounds)
    for host in world.hosts:
        host.step_s, host.transfer_s = step_s, transfer_s
    return world


def settle(world, rounds=12):
    world.start().until(lambda: all(h.tip and h.tip.round >= rounds for h in world.hosts), "rounds", 10_000)
    world.until_agreed()


def round_s(host, rounds=5):
    (first, _), *_, (last, _) = host.adoptions[-rounds - 1 :]
    return (last - first) / rounds


def unmerged(world, before_round):
    merged = {c.candidate.id for head in world.referee.chain(world.hosts[0].tip) for c in head.candidates}
    return [c for h in world.hosts for c in h.cuts if c.start.round < before_round and c.id not in merged]


@pytest.mark.parametrize("step_s", [0.2, 1.0, 30.0])
def test_a_round_has_about_ten_steps_and_all_nodes_agree_on_the_window(step_s):
    world = swarm(4, step_s=step_s)
    settle(world)

    assert round_s(world.hosts[0]) == pytest.approx(ROUND_STEPS * step_s, rel=0.15)
    assert {(host.view.pace.window_s, host.view.pace.limit) for host in world.hosts} == {
        (world.hosts[0].view.pace.window_s, "steps")
    }
    assert not unmerged(world, 10)


@pytest.mark.parametrize(("run_steps", "round_steps"), [(80, 4), (280, 7), (4000, 10)])
def test_a_short_budget_gets_shorter_rounds(run_steps, round_steps):
    world = swarm(3, work=3 * 100 * run_steps)  # a step is 100 work
    settle(world)

    assert round_s(world.hosts[0]) == pytest.approx(round_steps, rel=0.2)
    assert len({host.view.pace.window_s for host in world.hosts}) == 1


def test_the_machines_that_do_most_of_the_work_set_the_pace():
    world = swarm(3)
    for slow in world.hosts[1:]:
        slow.step_s, slow.speed = 4.0, slow.speed / 4
    settle(world)

    assert round_s(world.hosts[0]) == pytest.approx(ROUND_STEPS, rel=0.2)


@pytest.mark.parametrize("size", [2, 4])
def test_slow_links_lengthen_the_round_to_little_more_than_the_exchange(size):
    world = swarm(size, transfer_s=40.0)
    settle(world, 30)

    assert world.hosts[0].view.pace.limit == "exchange"
    assert 40 < round_s(world.hosts[0]) < 100
    assert {part.author for part in world.hosts[0].tip.contributions} == set(world.by_id)


def test_the_round_shortens_again_when_the_links_recover():
    world = swarm(3, transfer_s=40.0)
    settle(world, 30)
    for host in world.hosts:
        host.transfer_s = 0.2
    settle(world, 45)

    assert round_s(world.hosts[0]) == pytest.approx(ROUND_STEPS, rel=0.15)


def test_one_author_cannot_stretch_the_round_without_bound():
    world = swarm(4)
    settle(world)
    liar = world.hosts[3]
    liar.machine._stopwatch.timing = lambda _: Timing(
        step_s=1e6, overhead_s=1e6, exchange_s=1e6, follow_s=1e6
    )
    settle(world, 20)

    assert round_s(world.hosts[0]) <= 1.1 * SLOW_LINK_ROUNDS * ROUND_STEPS


def test_an_amendment_turns_auto_off_and_on():
    world = swarm(3)
    settle(world)
    world.hosts[0].amend(window=30.0)
    settle(world, 20)
    assert round_s(world.hosts[1]) == pytest.approx(31, abs=1)
    world.hosts[0].amend(window="auto")
    settle(world, 28)
    assert round_s(world.hosts[1]) == pytest.approx(ROUND_STEPS, rel=0.15)


def finish(world):
    world.start().until(lambda: all(h.view.state == "finished" for h in world.hosts), "end", 10_000)
    return world.referee.chain(world.hosts[0].tip)


def test_a_budget_in_work_ends_within_one_round_with_every_author_in_it():
    world = swarm(4, work=50_000)
    *_, before, last = (signed.head for signed in finish(world))

    assert before.work < 50_000 <= last.work
    assert {part.author for part in last.contributions} == set(world.by_id)


def test_a_budget_in_epochs_counts_passes_and_one_author_cannot_end_it():
    world = swarm(3, epochs=2.5)
    for host, pass_work in zip(world.hosts, (20_000, 20_000, 1), strict=True):
        host.pass_work = pass_work
    *_, before, last = (signed.head for signed in finish(world))

    assert before.work < 50_000 <= last.work


def test_a_budget_in_time_leaves_out_the_time_in_which_nobody_trained():
    world = swarm(3, duration=300.0).start()
    world.run(100)
    for host in world.hosts:
        host.crash()
    world.run(1000)
    finish(world)

    assert 1300 <= world.now <= 1300 + 3 * ROUND_STEPS


def test_the_time_left_is_foreseen_and_a_new_budget_moves_it():
    world = swarm(3, work=100_000).start()
    world.run(150)
    owner = world.hosts[0]
    progress = owner.view.progress
    owner.amend(work=200_000)
    world.run(0)
    assert owner.view.progress == pytest.approx(progress / 2)
    foreseen = world.now + owner.view.eta_s
    finish(world)

    assert world.now == pytest.approx(foreseen, rel=0.05)


@pytest.mark.parametrize("download_s", [4, 30], ids=["a few rounds", "more rounds than a node remembers"])
def test_a_joiner_on_a_thin_link_gets_into_a_run_of_very_short_rounds(download_s):
    world = swarm(2, step_s=0.02, transfer_s=0.01)
    founder, joiner = world.hosts
    founder.merge_s = joiner.merge_s = 0.01
    joiner.down_s = download_s / 2  # for the weights, and again for the momentum
    world.start([founder]).until_round(10, [founder])
    joiner.start()

    world.until(lambda: joiner.tip, "first head", within_s=2 * download_s)
    assert founder.tip.round - joiner.tip.round > 3 * download_s
    world.until(lambda: joiner.cuts and founder.tip.has_counted(joiner.cuts[-1]), "work of the joiner's", 600)
