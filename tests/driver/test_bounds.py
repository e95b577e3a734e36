"""What a round, a stuck commit and a wait may cost. Work is counted, and never timed."""

import errno
import sys

import pytest

from p2pd.core.holds import Holds
from p2pd.core.records import Head
from p2pd.daemon.driver.event_queue import MAX_WAITING
from p2pd.rounds import actions, events
from p2pd.rounds.cut_timer import LAST_CUT_S
from p2pd.rounds.machine import Machine
from p2pd.rounds.messages import Records
from tests.simulation import records
from tests.simulation.world import World


def machine_at_round_0():
    manifest, genesis = records.found("bounds", window=10.0)
    me, first = records.credential(0), Head.first(genesis)
    machine = Machine(manifest, genesis, me.peer_id, records.signer(me), Holds())
    machine.restore(0, [], [records.sign(me, first)], [], lambda _: True)
    machine.handle(0, events.LearnerAttached(True))
    return machine, first


def lines_run_in_a_round(peers):
    """From the first announcement until the machine has every candidate, with a poll after each event."""
    machine, first = machine_at_round_0()
    cuts = [records.candidate(records.credential(index), first) for index in range(1, peers)]
    news = [events.RecordsReceived("hub", Records(candidates=(cut,))) for cut in cuts]
    news += [events.Fetched(cut.candidate.id, actions.JobResult.OK) for cut in cuts]
    lines = 0

    def count(_frame, _event, _argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        for event in news:
            machine.handle(10.1, event)
            machine.poll(10.1, disk_failed=False, dials_only=False)
    finally:
        sys.settrace(None)
    assert len(machine.view(10.1).candidates) == len(cuts)
    return lines


def test_a_round_is_linear_in_peers():
    lines_run_in_a_round(200)  # fills the caches, of pydantic's validators and of the credentials' ids
    assert lines_run_in_a_round(200) < 4.4 * lines_run_in_a_round(50)


def test_an_authors_candidates_are_pulled_four_at_a_time_and_hold_no_other_authors_up():
    machine, first = machine_at_round_0()
    cuts = [records.candidate(records.credential(1), first, sequence=index) for index in range(6)]
    other = records.candidate(records.credential(2), first)

    def pulled_after(event):
        machine.handle(1, event)
        taken = machine.poll(1, disk_failed=False, dials_only=False)
        return [action.signed for action in taken if isinstance(action, actions.FetchJob)]

    news = events.RecordsReceived("hub", Records(candidates=(*cuts, other)))
    assert pulled_after(news) == [*cuts[:4], other]
    assert pulled_after(events.Fetched(other.candidate.id, actions.JobResult.OK)) == []
    assert pulled_after(events.Fetched(cuts[2].candidate.id, actions.JobResult.UNAVAILABLE)) == [cuts[4]]
    assert pulled_after(events.Fetched(cuts[0].candidate.id, actions.JobResult.OK)) == [cuts[5]]


@pytest.mark.slow
def test_peers_cannot_pile_up_events_behind_a_commit_that_keeps_failing():
    world = World(4, window=1.0).start()
    world.until_round(3)
    stuck, *others = world.hosts
    adopt, failing = stuck.ledger.adopt, True

    def unreliable(*arguments):
        if failing:
            raise OSError(errno.EIO, "Input/output error")
        adopt(*arguments)

    stuck.driver._checkpoints.adopt = unreliable
    world.until(lambda: len(stuck.driver.events._waiting) >= MAX_WAITING, "full queue", 1000)
    world.until_round(others[0].tip.round + 20, others)
    assert stuck.tip.round == 3
    assert MAX_WAITING <= len(stuck.driver.events._waiting) < MAX_WAITING + 20
    assert stuck.machine._decisions.take() == []

    failing = False
    stuck.fill_disk(False)
    world.until_round(others[0].tip.round + 5)


def test_a_full_disk_frees_the_forecast_that_it_may_be_full_of():
    world = World(3).start()
    world.until_round(3)
    before = {host: len(host.forecasts) for host in world.hosts}
    for host in world.hosts:
        host.merge_s = world.window_s / 2
    world.until(lambda: any(len(host.forecasts) > count for host, count in before.items()), "forecast")
    host = next(host for host, count in before.items() if len(host.forecasts) > count)
    recipe = host.forecasts[-1]
    weights, _ = records.merge(recipe.parent, recipe.contributions)
    assert weights.id in host.artifacts.holds.held()

    host.fill_disk(True)
    world.run(world.window_s)
    assert host.tip.id == recipe.parent.id
    assert weights.id not in host.artifacts.holds.held()


def test_a_last_cut_that_never_comes_is_not_awaited_for_ever():
    world = World(1).start()
    world.until_round(2)
    (host,) = world.hosts
    host.learner.hung = True
    host.pause()
    world.run(1)
    assert host.view.handing_over
    world.run(LAST_CUT_S)
    assert not host.view.handing_over
