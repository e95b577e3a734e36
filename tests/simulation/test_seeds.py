"""Random faults. Replay a failure with `python -m tests.simulation SEED`."""

import re
from functools import partial
from statistics import mean

import pytest

from p2pd.core.holds import Holds
from p2pd.core.records import Head
from p2pd.rounds.branches import Branches
from p2pd.rounds.rules import Rules
from tests.simulation.chaos import check_agreement, play
from tests.simulation.world import World

pytestmark = pytest.mark.slow


def kept_share(seeds, protocol):
    shares = []
    for seed in seeds:
        try:
            world = play(seed, protocol=protocol)
        except AssertionError as failure:
            raise AssertionError(f"seed {seed}: {failure}") from failure
        assert len(world.referee.heads) > 1
        shares.append(world.kept_share)
    return mean(shares)


@pytest.mark.parametrize("first", [0, 50, 100])
def test_fifty_seeds_keep_every_promise(first):
    assert kept_share(range(first, first + 50), 2) > 0.98  # one bad seed weighs more among so few


def test_protocol_1_keeps_every_promise_but_that_of_honest_work():
    assert kept_share(range(80), 1) < 0.95


def test_a_swarm_of_64_keeps_every_promise():
    assert len({host.tip.id for host in play(1, size=64).hosts}) == 1


def test_a_seed_replays_exactly():
    def story(seed):
        return [[(at, head.id) for at, head in host.adoptions] for host in play(seed).hosts]

    assert story(7) == story(7) != story(8)


def dead_heat():
    """Two nodes train apart to equal work, which random faults seldom bring about."""
    world = World(2, protocol=1, count=3)
    for host in world.hosts:
        host.batch = 1000
    world.start().until_round(0)
    world.network.cut(world.hosts[:1], world.hosts[1:])
    world.until_round(3)
    one, other = (host.tip for host in world.hosts)
    assert (one.work, one.id == other.id) == (other.work, False)
    world.network.heal()
    check_agreement(world)
    return world.hosts[0].tip, (one, other)


def test_of_two_heads_with_equal_work_the_lower_id_wins():
    winner, rivals = dead_heat()
    assert winner.id == min(head.id for head in rivals)


def first_failure():
    for story in (dead_heat, *(partial(play, seed, size=4) for seed in range(200))):
        try:
            story()
        except AssertionError as failure:
            return str(failure)
    return "none"


@pytest.mark.parametrize(
    "merit",
    [
        lambda _, head: (head.epoch, head.work),
        lambda _, head: (head.work, -int(head.id, 16)),
    ],
    ids=["no tie-break", "rollbacks do not count"],
)
def test_broken_fork_choice_is_caught(monkeypatch, merit):
    monkeypatch.setattr(Rules, "merit", merit)
    assert re.search("no agreement|no progress|rollback", first_failure())


def test_dropping_lighter_branches_is_caught(monkeypatch):
    monkeypatch.setattr(Branches, "to_join", lambda *_: ())
    world = World(3).start()
    world.until_round(1)
    world.network.cut(world.hosts[:1], world.hosts[1:])
    world.until_round(30)
    world.network.heal()
    check_agreement(world)
    assert world.kept_share < 0.9


def test_counting_a_candidate_twice_is_caught(monkeypatch):
    monkeypatch.setattr(Head, "has_counted", lambda *_: False)
    assert "counted twice" in first_failure()


def test_pruning_what_is_held_is_caught(monkeypatch):
    monkeypatch.setattr(Holds, "take", lambda *_: None)
    monkeypatch.setattr(Holds, "release", lambda *_: None)
    assert re.search("was pruned under|pruned its tip|without its bytes", first_failure())
