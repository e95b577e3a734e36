"""Revoking the one node through which the others reach each other."""

import pytest

from tests.harness import until

pytestmark = pytest.mark.slow


def is_told(status):
    return any("The owner revoked this node" in text for text in status["warnings"])


@pytest.mark.parametrize("owner_is_up", [True, False])
def test_a_revoked_hub_passes_on_its_own_revocation(cluster, owner_is_up):
    hub = cluster.found(rounds={"window": "0.3s"})
    hub.configure(relay=False)  # so that the news can pass only by the hub's own doing
    hub.start().learn()
    owner, spoke = cluster.join(), cluster.join()
    for node in (owner, spoke):
        node.configure(listen=[])  # as behind NAT: nobody can dial them
        node.start(wait=False)
    assert [node.wait_round(1)["peers"] for node in (owner, spoke)] == [1, 1]

    if not owner_is_up:
        owner.kill()
    owner.cli("revoke", hub.peer_id, "--owner-key", hub.home / "owner.key")
    if not owner_is_up:
        owner.start(wait=False)

    until(lambda: spoke.events("amended"), "the revocation to arrive")
    assert not is_told(spoke.wait(lambda status: status["peers"] == 0, "the hub to be shut out"))
    hub.wait(is_told, "the hub's warning")
