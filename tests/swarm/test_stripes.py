"""Striped rounds among real daemons."""

import json

import pytest

from tests.harness import finish, until
from tests.scripted_learner import drift
from tests.swarm.test_replay import SIZE, durable, head_at, lose_power

pytestmark = pytest.mark.slow


def training(cluster, size, **tables):
    nodes = [cluster.found(**tables).start(), *cluster.grow(size - 1)]
    for node in nodes:
        node.learn(*SIZE, "--drift", 0.01)
    return nodes


def last_adopted(node):
    return (node.events("adopted") or [{"round": 0, "authors": 0}])[-1]


def is_striped(node, authors):
    adopted = last_adopted(node)
    return adopted["authors"] == authors and adopted.get("stripes")


def test_striped_heads_agree_hold_the_steps_and_come_back_after_a_power_cut(cluster):
    nodes = training(cluster, 4, rounds={"window": "0.5s", "min_peers": 4}, merge={"stripe_above": 2})
    owner = nodes[0]
    until(
        lambda: sum(each.get("stripes") == 2 for each in owner.events("adopted")) >= 3, "three striped heads"
    )
    for node in nodes:
        node.children[1].kill()

    def agreed():
        return (
            len({(status["head"], status["artifact"]) for status in (node.status() for node in nodes)}) == 1
        )

    until(agreed, "one head")
    assert not any(node.events("refused") for node in nodes)
    tip = lose_power(owner)
    assert json.loads(owner.cli("verify", "--json").stdout)["recomputed"] == tip.round > durable(owner)[-1]
    assert owner.start().events("replayed")[0]["rounds"] == tip.round
    first, last = (owner.artifact_file(head_at(owner, name).head.weights.id) for name in (0, "tip"))
    assert drift(last) > 0.01 > drift(first)


@pytest.mark.long
def test_a_nan_in_one_slice_is_named_by_every_node(cluster):
    owner = cluster.found(rounds={"window": "1s"}, merge={"stripe_above": 2, "codec": "fp32"}).start()
    nodes, faulty = [owner, *cluster.grow(3)], cluster.join()
    for node in nodes:
        node.learn(*SIZE)
    until(lambda: is_striped(owner, 4), "a striped head")
    faulty.start(launcher=("-m", "tests.swarm.faulty_daemon", "nan")).learn(*SIZE)

    for node in (*nodes, faulty):
        found = until(lambda node=node: node.events("refused"), "a refusal")[0]
        assert found["reason"] in ("not_finite", "wrong_norm") and found["peer"] in faulty.peer_id
    owner.wait_round(owner.status()["round"] + 2)
    assert faulty.peer_id not in {each["peer_id"] for head in owner.heads() for each in head["candidates"]}


@pytest.mark.long
def test_twelve_trainers_stripe_over_side_links_and_outlive_two_deaths(cluster):
    nodes = training(cluster, 12, rounds={"window": "8s"})
    owner, survivors = nodes[0], nodes[:10]
    until(lambda: is_striped(owner, 12), "a striped head of twelve")
    cuts = len(owner.events("adopted"))
    until(
        lambda: owner.status()["timing"]["until_cut_s"] == 0 or len(owner.events("adopted")) > cuts, "a cut"
    )
    for node in nodes[10:]:
        node.kill()
    until(lambda: is_striped(owner, 10), "a striped head of the survivors")
    owner.cli("amend", "--count", owner.status()["round"] + 2)

    finish(survivors)
    assert not any(node.events("work lost") or node.events("refused") for node in survivors)
    assert not json.loads(owner.cli("verify", "--json").stdout)["problems"]
