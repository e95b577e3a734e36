"""Outsiders get nothing, and cannot keep members out."""

import json
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.net.peers.pending import MAX_WAITING
from p2pd.store.store import Store
from tests.harness import finish
from tests.namespaces.support import (
    LISTEN,
    address_of,
    authors,
    found,
    invite,
    join,
    needs_faketime,
    neighbours,
    start,
    wait_linked,
    wait_warning,
)

pytestmark = pytest.mark.slow

MULTISTREAM = b"\x13/multistream/1.0.0\n"


def files(node):
    return {path.name for path in (node.home / "store").rglob("*") if path.is_file()}


def holdings(node):
    """Every record and file that it has, and all gossip that it heard. Its log level must be debug."""
    with Store(Home(node.home)) as store:
        ledger = store.ledger
        heads = (entry.signed for entry in ledger.chain())
        records = ledger.manifest(), ledger.genesis(), *ledger.amendments(), *ledger.candidates(0), *heads
    return {
        *(record.encode() for record in records if record),
        *files(node),
        *(line["number"] for line in node.events("gossip heard")),
    }


@needs_faketime
def test_a_stranger_an_expired_token_and_a_revoked_token_get_nothing(internet, cluster):
    host = internet.host()
    owner = found(cluster, host)
    home, bootstrap = Home(owner.home), [address_of(owner, host)]
    run, an_hour_ago = home.identity().run, int(time.time()) - 3600
    forged = Token.issue(Key.generate(), run, bootstrap).text()
    expired = Token.issue(home.owner_key(), run, bootstrap, expires_at=an_hour_ago).text()
    outsiders = {
        "not signed by this run's owner": join(cluster, internet.host(), forged),
        # `join` itself refuses an expired token, so its holder puts the clock back.
        "expired at": cluster.join(*LISTEN, token=expired, prefix=internet.host().with_clock(-2)),
        "revoked the token": join(cluster, internet.host(), invite(owner, "--name", "eve")),
    }
    owner.cli("revoke", "eve")
    owner.start().learn()
    owner.wait_round(1)

    for node in outsiders.values():
        node.configure(log_level="debug")
    start(*outsiders.values())
    for words, node in outsiders.items():
        wait_warning(node, words)
        wait_warning(owner, words)
    owner.wait_round(owner.status()["round"] + 3)

    for node in outsiders.values():
        assert holdings(node) == set()
    assert owner.events("peer connected") == []


def test_a_revoked_peer_is_cut_off_also_by_a_node_that_was_offline_and_history_stands(internet, cluster):
    owner = found(cluster, internet.host(), window="0.5s")
    rogue, sleeper = join(cluster, internet.host()), join(cluster, internet.host())
    rogue.configure(log_level="debug")
    start(owner, rogue, sleeper)
    owner.learn()
    learner = rogue.learn()
    wait_linked(sleeper, owner, rogue)
    sleeper.wait(lambda _: rogue.peer_id in authors(sleeper), "a head with the rogue's work")
    sleeper.stop()
    learner.kill()

    owner.cli("revoke", rogue.peer_id)
    wait_warning(rogue, "The owner revoked")
    rogue.wait(lambda status: status["peers"] == 0, "its link to close")
    rogue.stop()  # so that the sleeper hears the owner first
    cut_off_with, links = holdings(rogue), rogue.events("peer connected")
    sleeper.start().wait(lambda _: sleeper.events("amended"), "the revocation")
    rogue.start()
    wait_warning(sleeper, "The owner revoked")
    sleeper.wait_round(owner.status()["round"] + 3)

    assert (neighbours(owner), neighbours(sleeper)) == ({sleeper.peer_id}, {owner.peer_id})
    assert rogue.events("peer connected") == links
    assert set() < holdings(rogue) - files(rogue) <= cut_off_with
    # It may merge the candidates that it had, and so make the next round's files by itself.
    next_round = rogue.status()["round"] + 1
    later = {head["artifact"] for head in owner.heads() if head["round"] > next_round}
    assert later and later.isdisjoint(files(rogue))
    newcomer = join(cluster, internet.host()).start()
    newcomer.wait(lambda s: s["round"] and rogue.peer_id in authors(newcomer), "the rogue's earlier work")
    newcomer.cli("verify")


def test_plaintext_is_refused_and_a_flood_of_idle_connections_keeps_no_member_out(internet, cluster):
    target, shared, elsewhere = internet.host(), internet.behind_nat(), internet.host()
    owner = found(cluster, target)
    early, late = join(cluster, internet.behind_nat()), join(cluster, shared)
    start(owner, early)
    owner.learn()
    early.wait_round(1)

    (plain,) = elsewhere.connect(target)
    with plain, plain.makefile("rb") as answer:
        plain.sendall(MULTISTREAM + b"\x11/plaintext/2.0.0\n")
        assert answer.read(len(MULTISTREAM) + 4) == MULTISTREAM + b"\x03na\n"

    with ExitStack() as stack:
        # Half of the flood shares the late member's address. Some of it opens a handshake, and stops.
        for wave in range(6):
            for connection in (shared if wave % 2 else elsewhere).connect(target, MAX_WAITING):
                stack.enter_context(connection).sendall((MULTISTREAM + b"\x07/noise\n") * (wave // 4))
        late.start().wait_round(owner.status()["round"] + 2)
        early.wait_round(late.status()["round"])
        assert len(list(Path(f"/proc/{owner.daemon.pid}/fd").iterdir())) < 2 * MAX_WAITING
    assert early.events("peer disconnected") == []


@needs_faketime
def test_clocks_hours_apart_change_nothing_but_the_expiry_of_invites(internet, cluster):
    hosts = [internet.host() for _ in range(3)]
    owner = found(cluster, hosts[0], count=6, min_peers=3)
    behind, ahead = join(cluster, hosts[1]), join(cluster, hosts[2])
    for node in cluster.nodes:
        node.learn()  # on the true clock, because libfaketime breaks `time.sleep`
    behind.prefix, ahead.prefix = hosts[1].with_clock(-7), hosts[2].with_clock(+9)
    start(owner, behind, ahead)
    ahead.wait_round(2)
    ahead.stop()  # its clock is set back while it is down, so its time runs backwards
    skewed, ahead.prefix = ahead.prefix, hosts[2].with_clock(-3)
    ahead.start()

    assert finish(cluster.nodes)["round"] == 6
    for node, hours in ((behind, -7), (ahead, +9)):
        assert round((node.heads()[1]["adopted_at"] - owner.heads()[1]["adopted_at"]) / 3600) == hours
    for head in owner.heads()[1:]:
        assert len({candidate["peer_id"] for candidate in head["candidates"]}) == 3
    assert all(peer["refusals"] == {} for node in cluster.nodes for peer in node.peers())

    for node in cluster.nodes:
        node.stop()
    ahead.prefix = skewed
    guest = join(
        cluster, internet.host(), invite(owner, "--expires", "2h"), "--bootstrap", address_of(ahead, hosts[2])
    )
    start(ahead, guest)
    wait_warning(guest, "expired at")
    owner.start()  # by its clock the invite stands, and its word is good with the others
    wait_linked(guest, owner, ahead)
    assert json.loads(owner.cli("invites", "--json").stdout)[-1]["state"] == "open"
