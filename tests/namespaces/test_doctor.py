"""`p2pd doctor` names the cause, and the fix."""

import pytest

from p2pd.core.keys import Key
from tests.namespaces.internet import PORT, PUBLIC
from tests.namespaces.support import address_of, doctor, found, invite, join, wait_linked

pytestmark = pytest.mark.slow


def assert_fails(check, reason, cause, fix):
    assert (check["outcome"], check["reason"]) == ("fail", reason), check
    assert cause in check["message"]
    assert fix in check["remedy"]


def test_it_names_what_is_wrong_with_a_bootstrap_address(internet, cluster):
    host = internet.host()
    owner = found(cluster, host).start()
    node = join(cluster, internet.host(), invite(owner, "--name", "laptop"))

    def examine(address):
        node.configure(bootstrap=[address])
        return doctor(node)["bootstrap"]

    right = address_of(owner, host)
    assert examine(right)["outcome"] == "ok"
    wrong_port = examine(f"{host.address}:4711/p2p/{owner.peer_id}")
    assert_fails(wrong_port, "port_closed", f"Nothing listens at {host.address}:4711", "Check the port")
    wrong_id = examine(f"{host.address}:{PORT}/p2p/{Key.generate().public}")
    assert_fails(wrong_id, "wrong_peer_id", f"has peer id {owner.peer_id}", "copy the address")
    wrong_host = examine(f"{PUBLIC}.250:{PORT}/p2p/{owner.peer_id}")
    assert_fails(wrong_host, "unreachable", "no route to host", "Check the address")

    host.drop_incoming()
    assert_fails(examine(right), "no_answer", "a firewall drops the packets", f"Open TCP port {PORT}")
    host.open_up()

    owner.cli("revoke", "laptop")
    assert_fails(examine(right), "revoked", "The owner revoked the token", "new token")
    shown = node.cli("doctor", check=False).stdout
    assert "admission failed" in shown
    assert "fix: Ask the owner for a new token" in shown


def test_it_says_whether_a_peer_can_dial_back(internet, cluster):
    owner, host = found(cluster, internet.host()).start(), internet.host()
    node = join(cluster, host, None, "--announce", f"{host.address}:{PORT}")
    assert doctor(node)["dial back"]["outcome"] == "ok"  # with its daemon down

    wait_linked(node.start(), owner)
    assert {check["outcome"] for name, check in doctor(node).items() if name != "disk"} == {"ok"}
    assert doctor(owner)["dial back"]["outcome"] == "ok"

    host.drop_incoming()
    assert_fails(doctor(node)["dial back"], "no_answer", "cannot dial this node", f"open TCP port {PORT}")
    assert [event["peer"] for event in owner.events("peer connected")] == [node.peer_id[-8:]]
