"""One reachable node is enough."""

import pytest

from tests.harness import finish, until
from tests.namespaces.internet import PORT
from tests.namespaces.support import (
    address_of,
    authors,
    doctor,
    found,
    invite,
    join,
    link_between,
    neighbours,
    start,
    wait_linked,
    wait_route,
    wait_warning,
)

pytestmark = pytest.mark.slow


def test_two_trainers_behind_separate_nats_train_through_a_hub_without_a_learner(internet, cluster):
    cloud, homes = internet.host(), [internet.behind_nat(), internet.behind_nat()]
    owner = found(cluster, homes[0], count=5, min_peers=2)
    hub = join(cluster, cloud, invite(owner))
    owner.configure(bootstrap=[address_of(hub, cloud)])
    friend = join(cluster, homes[1], invite(owner))
    wait_warning(hub.start(), "works only inside its own network")  # its token names the owner's address
    start(owner, friend)
    for trainer in (owner, friend):
        trainer.learn("--size", 1_500_000, "--step-s", 0.3)  # a delta of several chunks

    last = finish([owner, friend, hub])

    assert last["round"] == 5
    assert (
        len({(node.home / "store/artifacts" / last["artifact"]).read_bytes() for node in cluster.nodes}) == 1
    )
    assert authors(hub) == {owner.peer_id, friend.peer_id}
    wait_route(owner, friend, "relayed")
    assert neighbours(owner) - {friend.peer_id} == neighbours(friend) - {owner.peer_id} == {hub.peer_id}
    assert {peer["address"].split("/")[2] for peer in hub.peers()} == {home.outside for home in homes}
    assert hub.status()["warnings"] == []
    # On a busy machine its candidates may come a round late.
    assert all("late, and counts for less" in line for line in friend.status()["warnings"])
    checks = doctor(friend)
    assert (checks["router"]["reason"], homes[1].outside in checks["router"]["remedy"]) == (
        "changes_ports",
        True,
    )
    dial_back = checks["dial back"]
    assert (dial_back["outcome"], dial_back["reason"]) == ("warn", "no_answer")
    assert f"{homes[1].outside}:{PORT}" in dial_back["message"]
    assert "fine while one peer is reachable" in dial_back["remedy"]


def test_behind_routers_that_keep_ports_two_nodes_punch_a_hole(internet, cluster):
    hub = found(cluster, internet.host())
    homes = [internet.behind_nat(keeps_ports=True) for _ in range(2)]
    one, other = (join(cluster, home) for home in homes)
    start(hub, one, other)
    wait_route(one, other, "direct")
    assert f"/{homes[1].outside}/" in link_between(one, other)["address"]
    assert "Connected" in one.cli("connect", other.peer_id[-8:]).stdout


@pytest.mark.long
def test_in_a_star_of_16_every_announcement_reaches_every_node(internet, cluster):
    whole = {"stripe_above": 1000}  # stripes need links between the spokes
    hub = found(cluster, internet.host(), merge=whole, window="3s", count=2, min_peers=15)
    hub.configure(relay=False)
    spokes = []
    for _ in range(15):
        host = internet.host()
        host.drop_incoming()
        spokes.append(join(cluster, host))
    for node in cluster.nodes:
        node.configure(log_level="debug")  # which names each piece of gossip
    start(hub, *spokes)
    wait_linked(hub, *spokes)
    for node in cluster.nodes:
        node.learn("--step-s", 0.5)

    finish(cluster.nodes)

    def numbers(node, event):
        return [line["number"] for line in node.events(event)]

    sent = {node: numbers(node, "gossip sent") for node in cluster.nodes}
    from_spokes = {number for spoke in spokes for number in sent[spoke]}
    until(lambda: from_spokes <= set(numbers(hub, "gossip heard")), "gossip at the hub")
    hub.status()  # by its answer, the hub has dealt with all that it heard
    # On a busy machine nodes cut again and again, and a head can outgrow the hub's budget.
    dropped = set(numbers(hub, "gossip past the budget"))
    sent = {node: set(own) - dropped for node, own in sent.items()}
    assert sum(map(len, sent.values())) >= 2 * 15 + 2  # each round's candidates, and its head
    for node in cluster.nodes:
        expected = {number for other in cluster.nodes if other is not node for number in sent[other]}
        until(lambda node=node, expected=expected: expected <= set(numbers(node, "gossip heard")), "gossip")
        heard = numbers(node, "gossip heard")
        assert len(heard) == len(set(heard))
    assert all(neighbours(spoke) == {hub.peer_id} for spoke in spokes)
