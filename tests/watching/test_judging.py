"""Who is gone, who holds the others up, and how long is left: in simulated swarms, on a virtual clock."""

import time
from dataclasses import replace

import pytest

from p2pd.core.extras import read_extras
from p2pd.daemon.operator import hold_ups
from p2pd.daemon.operator.sightings import Sightings
from p2pd.daemon.operator.time_left import time_left_s
from p2pd.store.ledger import ChainEntry
from tests.simulation.world import World

LOOK_S = 1.0


class Watcher:
    """Looks at one host's view, as its daemon would."""

    def __init__(self, host):
        self.host, self.sightings, self.meter = host, Sightings(None), hold_ups.WaitMeter()

    def look(self):
        view = self.host.view
        if view.tip:
            self.sightings.note_heads(view, [ChainEntry(self.host.ledger.signed_tip, None, None, False)])
        self.sightings.note_view(view, {})
        self.meter.sample(view)

    def standing(self, other):
        return self.sightings.standing(self.host.view, other.peer_id)


def watch(world, watchers, until, limit_s=3000):
    began = world.now
    while not until():
        assert world.now < began + limit_s
        world.run(LOOK_S)
        for watcher in watchers:
            watcher.look()


def star(size, **rounds):
    """Host 0 is the hub, and the last host watches trainers that are no neighbours of its own."""
    world = World(size, shape="star", **rounds)
    world.hosts[0].trains = False
    return world, Watcher(world.hosts[-1])


def at_round(host, round_):
    return lambda: host.tip and host.tip.round >= round_


@pytest.mark.parametrize("into_the_round_s", [1, 5, 9, 11])
def test_a_killed_trainer_is_gone_within_three_rounds_and_back_with_its_next_candidate(into_the_round_s):
    world, watcher = star(5)
    _, victim, *others = world.start().hosts
    watch(world, [watcher], at_round(watcher.host, 4))
    watch(world, [watcher], lambda at=world.now + into_the_round_s: world.now >= at)
    victim.crash()
    killed_at, killed_in = world.now, watcher.host.tip.round

    def is_gone():
        assert {watcher.standing(each) for each in others} == {"training"}
        return watcher.standing(victim) == "gone"

    watch(world, [watcher], is_gone)
    assert watcher.host.tip.round <= killed_in + 3
    watch(world, [watcher], at_round(watcher.host, killed_in + 20))
    age_s = watcher.host.view.now - watcher.sightings.by_peer[victim.peer_id].seen_at
    assert (is_gone(), age_s) == (True, pytest.approx(world.now - killed_at, abs=world.window_s + 2))
    victim.start()
    watch(world, [watcher], lambda: not is_gone(), limit_s=60)


@pytest.mark.parametrize("after_s", [3, 32, 41])
def test_the_hub_sees_its_only_trainer_go_though_no_round_passes(after_s):
    world, _ = star(2)
    watcher, victim = Watcher(world.start().hosts[0]), world.hosts[1]
    watch(world, [watcher], lambda: world.now > after_s)
    victim.crash()
    watch(world, [watcher], lambda: watcher.standing(victim) == "gone", limit_s=3 * world.window_s)


def test_open_candidates_that_a_restart_finds_are_no_sign_of_life():
    world, _ = star(3, min_peers=3)
    hub, trainer, _ = world.start().hosts
    world.run(2 * world.window_s)
    assert trainer.peer_id in {each.author for each in hub.view.candidates}
    sightings, an_hour_ago = Sightings(None), time.time() - 3600
    sightings.note_heads(hub.view, [ChainEntry(hub.ledger.signed_tip, an_hour_ago, None, False)])
    sightings.note_view(replace(hub.view, fresh_statuses={}), {})
    assert sightings.standing(hub.view, trainer.peer_id) == "gone"


def test_a_trainer_whose_steps_outlast_rounds_is_never_gone():
    world, watcher = star(4)
    slow = world.hosts[1]
    slow.step_s = 4 * world.window_s
    world.start()
    watch(world, [watcher], lambda: len(slow.cuts) > 2)

    def is_over():
        assert watcher.standing(slow) == "training"
        return len(slow.cuts) > 7

    watch(world, [watcher], is_over)


def test_when_no_head_can_come_the_dead_are_told_from_those_who_wait():
    world, watcher = star(4, min_peers=3)
    _, victim, alive, _ = world.start().hosts
    watch(world, [watcher], at_round(watcher.host, 3))
    victim.crash()
    watch(world, [watcher], lambda at=world.now + 30 * world.window_s: world.now >= at)
    assert (watcher.standing(victim), watcher.standing(alive)) == ("gone", "waiting")


def test_after_the_end_those_who_were_there_are_done():
    world, watcher = star(4, count=8)
    _, victim, faithful, _ = world.start().hosts
    watch(world, [watcher], at_round(watcher.host, 2))
    victim.crash()
    watch(world, [watcher], lambda at=world.now + 30 * world.window_s: world.now >= at)
    assert (watcher.standing(victim), watcher.standing(faithful)) == ("gone", "done")


@pytest.mark.parametrize(("size", "lag_s"), [(4, 0.0), (4, 4.0), (2, 0.0), (2, 4.0)])
def test_the_trainer_that_the_others_wait_for_is_named(size, lag_s):
    world = World(size)
    laggard, watchers = world.hosts[1], [Watcher(host) for host in world.hosts]
    laggard.step_s += lag_s
    watch(world.start(), watchers, at_round(world.hosts[0], 10))
    found = hold_ups.waited_for({each.host.peer_id: each.meter.wait() for each in watchers})
    assert (found and found.peer_id) == (laggard.peer_id if lag_s else None)


@pytest.mark.parametrize("down_s", [0.0, 6.0])
def test_the_link_that_stretches_an_automatic_window_is_named(down_s):
    world = World(4, auto=True)
    for host in world.hosts:
        host.step_s = 1.0
    world.hosts[2].down_s = down_s
    world.start().until_round(14, world.hosts[:1])
    timings = {host.peer_id: read_extras(host.cuts[-1].extras).timing for host in world.hosts}
    found = hold_ups.slowest_link(world.hosts[0].view, timings)
    assert (found and found.peer_id) == (world.hosts[2].peer_id if down_s else None)


@pytest.mark.parametrize("budget", [{"count": 20}, {"work": 62_000}, {"duration": 210.0}], ids=str)
def test_the_time_left_is_within_a_fifth_until_the_last_round(budget):
    """No budget here ends on the edge of a round, where chance decides whether one more follows."""
    world, _ = star(4, **budget)
    hub, guesses = world.start().hosts[0], []
    while not hub.view.run_is_over:
        if hub.view.progress >= 0.2:
            guesses.append((world.now, time_left_s(hub.view, world.now - hub.adoptions[-1][0])))
        world.run(LOOK_S)
    errors = [abs(left_s / (world.now - at) - 1) for at, left_s in guesses if world.now - at > world.window_s]
    assert len(errors) > 100
    assert max(errors) < 0.2
