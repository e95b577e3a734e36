"""The owner's amendments, and pins."""

import json

import pytest

from tests.harness import finish, until
from tests.swarm import ordeals

pytestmark = pytest.mark.slow


def test_a_rollback_to_a_pinned_head_reaches_a_node_that_was_down(cluster):
    (owner, other), _ = ordeals.training(cluster, 2, rounds={"window": "0.3s", "count": 3, "min_peers": 2})
    finish([owner, other])
    owner.cli("pin", "3")
    target = owner.heads()[3]
    owner.cli("amend", "--count", "24")
    for node in (owner, other):
        node.learn()
    owner.wait_round(24)
    finish([owner, other])
    until(lambda: not owner.heads()[5]["held"], "pruning")
    assert "pruned" in owner.cli("rollback", "5", check=False).stderr
    refused = other.cli("rollback", "3", check=False)
    assert (refused.returncode, "owner's key" in refused.stderr) == (2, True)

    other.stop()
    owner.cli("rollback", "3")
    owner.cli("amend", "--count", "5", "--window", "0.4s")
    other.start()
    assert other.wait(lambda status: status["epoch"] == 1, "the rollback")["artifact"] == target["artifact"]
    for node in (owner, other):
        node.learn()

    last = finish([owner, other])
    assert (last["epoch"], last["round"], last["timing"]["window_s"]) == (1, 5, 0.4)
    assert [head["epoch"] for head in other.heads()] == [0, 0, 0, 1, 1, 1]
    for node in (owner, other):
        assert json.loads(node.cli("verify", "--json").stdout)["recomputed"] >= 2


def test_lowering_min_peers_with_the_daemon_down_frees_a_waiting_run(cluster):
    owner = cluster.found(rounds={"window": "0.2s", "count": 2, "min_peers": 2}).start()
    owner.learn()
    waiting = owner.wait(lambda status: status["state"] == "waiting_for_peers" and status["work"]["open"])
    assert "amend --min-peers" in waiting["warnings"][0]

    owner.stop()
    assert "next starts" in owner.cli("amend", "--min-peers", "1").stdout
    work = finish([owner.start()])["work"]

    assert work["merged"] >= waiting["work"]["open"]
    assert work["cut"] == work["merged"] + work["lost"]
    assert owner.cli("amend", "--count", "1", check=False).returncode == 2
    assert owner.cli("amend", check=False).returncode == 2
