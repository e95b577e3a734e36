"""The bootstrap list matters only the first time."""

import pytest

from tests.harness import until
from tests.namespaces.internet import PUBLIC
from tests.namespaces.support import found, join, start, wait_linked, wait_warning

pytestmark = pytest.mark.slow


def test_joiners_wait_for_their_bootstrap_peer_and_later_do_without_it(internet, cluster):
    founder = found(cluster, internet.host())
    hosts = [internet.host(), internet.host(), internet.behind_nat()]
    joiners = [join(cluster, host) for host in hosts]
    start(*joiners)
    for node in joiners:
        wait_warning(node, "is unreachable; retrying")
        assert (node.status()["state"], node.status()["peers"]) == ("waiting_for_genesis", 0)

    founder.start().learn()
    for node in joiners:
        node.wait_round(1)
        wait_linked(node, *(other for other in cluster.nodes if other is not node))
        assert all("late, and counts for less" in line for line in node.status()["warnings"])
        assert len(node.events("network trouble")) == 1

    founder.kill()
    for node in joiners:
        node.stop()
    start(*joiners)
    for node in joiners:
        wait_linked(node, *(other for other in joiners if other is not node))
    reached = max(node.status()["round"] for node in joiners)
    joiners[-1].learn()
    for node in joiners:
        node.wait_round(reached + 2)
        assert all("late, and counts for less" in line for line in node.status()["warnings"])


def test_a_running_node_whose_address_changes_is_found_again(internet, cluster):
    hub = found(cluster, internet.host())
    moving_host = internet.host()
    moving, hidden = join(cluster, moving_host), join(cluster, internet.behind_nat())
    start(hub, moving, hidden)
    wait_linked(hidden, hub, moving)
    wait_linked(moving, hub)

    moving_host.move_to(f"{PUBLIC}.200")

    # The moved node cannot dial into the NAT, so its new record has to get there by way of the hub.
    until(
        lambda: any(f"/{PUBLIC}.200/" in (peer["address"] or "") for peer in hidden.peers()), "the new link"
    )
    wait_linked(moving, hub, hidden)
    assert "moved" in {event["reason"] for event in moving.events("peer disconnected")}
