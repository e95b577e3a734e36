"""Kills and freezes, of real daemons."""

import signal

import pytest

from tests.harness import until
from tests.swarm import ordeals
from tests.swarm.faulty_daemon import commit_steps

pytestmark = pytest.mark.slow


def test_kills_at_random_moments_lose_no_adopted_head(cluster):
    assert ordeals.kill_at_random(cluster, 5) == {"daemon": 3, "everything": 1, "learner": 1}


def test_a_crash_inside_a_commit_loses_nothing(cluster):
    steps = range(2, len(commit_steps()), 5)
    ordeals.crash_in_commits(cluster, steps)
    assert len(cluster.nodes[1].children) > len(steps) >= 6


def test_the_run_goes_on_past_a_frozen_founder_who_then_catches_up(cluster):
    nodes, _ = ordeals.training(cluster, 3, rounds={"window": "0.5s"})
    founder, *others = nodes
    until(lambda: all(node.status()["peers"] == 2 for node in nodes), "a full mesh")

    founder.daemon.send_signal(signal.SIGSTOP)
    others[0].wait_round(others[0].status()["round"] + 8)
    assert founder.peer_id not in ordeals.authors(others[0].heads(1)[0])
    founder.daemon.send_signal(signal.SIGCONT)

    last = ordeals.end_and_verify(nodes)
    until(lambda: len(founder.heads()) == last["round"] + 1, "the history that it missed")
