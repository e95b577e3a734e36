"""The owner's amendments, and pins."""

import json
import shutil

import pytest

import p2pd
from p2pd.control.learner_messages import Describe, Description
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


@pytest.mark.parametrize("protocol", [1, 2])
def test_two_amendments_under_one_number_are_reported_until_they_are_made_again(cluster, protocol):
    rounds = {"window": "0.3s", "count": 3, "min_peers": 2}
    (owner, other), _ = ordeals.training(cluster, 2, protocol=protocol, rounds=rounds)
    finish([owner, other])
    for node in (owner, other):
        node.stop()
    owner.cli("amend", "--window", "2s")
    other.cli("amend", "--window", "3s", "--owner-key", owner.home / "owner.key")
    for node in (owner, other):
        node.start()
    words = "another amendment 1" if protocol == 1 else "does not hold"
    warned = [node.wait(lambda status: words in str(status["warnings"]), words) for node in (owner, other)]
    assert len({status["timing"]["window_s"] for status in warned}) == (2 if protocol == 1 else 1)

    owner.cli("amend", "--window", "3s")

    for node in (owner, other):
        node.wait(lambda status: status["timing"]["window_s"] == 3, "the same window")
        # Another warning may stay: a cut that missed the last head is lost.
        node.wait(lambda status: "amendment" not in str(status["warnings"]).lower(), "peace")


def test_a_copy_of_the_owners_key_founds_no_second_genesis(cluster):
    owner = cluster.found().start()
    other = cluster.join()
    shutil.copy(owner.home / "owner.key", other.home)
    other.start()
    assert [node.ask(Describe(), Description).may_found for node in (owner, other)] == [True, False]


def test_a_client_goes_on_after_an_error_and_after_a_restart(cluster):
    node = cluster.found().start()
    with p2pd.Client(node.home) as client:
        with pytest.raises(p2pd.P2pdError, match="nothing to pause"):
            client.pause()
        assert client.status().peer_id == node.peer_id
        node.stop()
        with pytest.raises(p2pd.DaemonDownError):
            client.status()
        node.start()
        assert client.peers() == ()
