"""Finding peers, losing them, and finding them again."""

import socket
from itertools import pairwise

import pytest
import trio

from p2pd.core.errors import UsageError
from p2pd.core.keys import Key
from p2pd.core.network import Address
from p2pd.net import link
from p2pd.net.frames import PeerRecord, Peers, Ping
from p2pd.net.peers import address_book, connections, dialer
from p2pd.net.peers.saved_addresses import saved_book
from tests.net.rogue import Rogue
from tests.net.support import free_port, until

pytestmark = pytest.mark.slow


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True


class Names(trio.abc.HostnameResolver):
    def __init__(self):
        self.hosts = {}

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        if host.decode() not in self.hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, type, 6, "", (each, port)) for each in self.hosts[host.decode()]]

    async def getnameinfo(self, sockaddr, flags):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


async def test_a_busy_port_and_a_foreign_address_are_usage_errors(run):
    first = await run.member().start()
    port = Address.parse(first.address).port
    for listen, reason in ((f"127.0.0.1:{port}", "port_busy"), ("192.0.2.1:4710", "bad_listen")):
        with pytest.raises(UsageError) as caught:
            await run.member().start(listen=(listen,))
        assert caught.value.reason == reason


async def test_announced_addresses_replace_the_bound_ones(run):
    node = await run.member().start(announce=("Hub.Example.org:443",))
    assert node.network.addresses == [f"/dns/hub.example.org/tcp/443/p2p/{node.id}"]


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
async def test_ipv6_beside_ipv4_on_one_port(run):
    port = free_port()
    a = await run.member().start(listen=(f"127.0.0.1:{port}", f"[::1]:{port}"))
    b = await run.node().start(f"[::1]:{port}/p2p/{a.id}")
    await a.linked(b)
    assert b.network.neighbours()[0].address == f"/ip6/::1/tcp/{port}"


async def test_a_name_in_the_hosts_file_is_dialled(run):
    a = await run.member().start()
    b = await run.node().start(f"/dns4/localhost/tcp/{Address.parse(a.address).port}/p2p/{a.id}")
    await a.linked(b)
    await until(lambda: b.network.neighbours()[0].rtt_s)
    (neighbour,) = b.network.neighbours()
    assert not neighbour.inbound


async def test_a_name_is_resolved_again_on_each_retry_and_all_its_hosts_are_tried(run):
    trio.socket.set_custom_hostname_resolver(names := Names())
    a = await run.member().start()
    b = await run.node().start(f"hub.test:{Address.parse(a.address).port}/p2p/{a.id}")
    await until(lambda: b.warns("does not resolve"))
    names.hosts["hub.test"] = ["127.0.0.2"]
    await until(lambda: b.warns("Nothing listens at 127.0.0.2"))
    names.hosts["hub.test"] = ["127.0.0.2", "127.0.0.1"]
    await a.linked(b)
    assert b.network.warnings() == []


async def test_every_address_is_tried_even_past_one_where_another_node_answers(run):
    a, other = await run.member().start(), await run.member().start()
    wrong = str(Address.parse(other.address).of(a.id))
    b = await run.node().start(f"127.0.0.1:{free_port()}/p2p/{a.id}", wrong, a)
    await a.linked(b)
    assert other.events == []


async def test_a_joiner_started_first_keeps_trying(run):
    founder, listen = run.member(), f"127.0.0.1:{free_port()}"
    joiner = await run.node().start(f"{listen}/p2p/{founder.id}")
    await until(lambda: joiner.warns("is unreachable; retrying"))
    await joiner.linked(await founder.start(listen=(listen,)))
    assert joiner.network.warnings() == []


async def test_a_node_ignores_itself_in_the_bootstrap_list(run):
    node, listen = run.member(), f"127.0.0.1:{free_port()}"
    other = await run.member().start()
    await node.start(f"{listen}/p2p/{node.id}", other, listen=(listen,))
    await node.linked(other)
    assert (node.peers, node.network.warnings()) == ({other.id}, [])


async def test_peers_are_remembered_and_one_that_moved_is_found(run):
    founder = await run.member().start()
    gone, listen = founder.address, (f"127.0.0.1:{free_port()}",)
    stays, moves = await run.node().start(gone, listen=listen), await run.node().start(gone)
    await stays.linked(moves)
    await until(lambda: stays.id in moves.network._book.peer_ids())
    for node in (founder, stays, moves):
        await node.stop()
    await stays.start(gone, listen=listen)
    await moves.start(gone, listen=("127.0.0.2:0",))
    await stays.linked(moves)
    await until(lambda: moves.id in stays.network._book._known)  # it may not have had the earlier record
    await until(lambda: [Address.parse(moves.address)] == stays.network._book._known[moves.id].addresses[-1:])
    late = await run.node().start(stays)
    await late.linked(moves)


async def test_nodes_that_dial_each_other_at_once_make_one_link(run):
    for _ in range(6):
        a, b = run.member(), run.member()
        here, there = (f"127.0.0.1:{free_port()}" for _ in "ab")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda a=a, b=b, h=here, t=there: a.start(f"{t}/p2p/{b.id}", listen=(h,)))
            nursery.start_soon(lambda a=a, b=b, h=here, t=there: b.start(f"{h}/p2p/{a.id}", listen=(t,)))
        await a.linked(b)
        assert await b.network.fetch(a.hold(b"works").ref, patience_s=60)
        assert (a.events, b.events) == ([("connected", b.id)], [("connected", a.id)])


async def test_the_mesh_is_bounded_and_survives_its_bootstrap_peer(run, monkeypatch):
    monkeypatch.setattr(dialer, "TARGET_LINKS", 3)
    founder = await run.member().start()
    nodes = []
    for _ in range(9):
        nodes.append(await run.node().start(founder))
        await until(lambda: all(len(node.peers) >= min(3, len(nodes)) for node in nodes))
    assert sum(len(node.peers - {founder.id}) for node in nodes) / 2 <= 2 * len(nodes) < 9 * 8 / 2
    await founder.stop()
    await until(lambda: all(len(node.peers - {founder.id}) >= 3 for node in nodes))
    nodes[0].network.publish(b"news")
    await until(lambda: all(node.gossip for node in nodes[1:]))


async def test_a_full_node_sends_a_newcomer_to_its_peers(run):
    hub = await run.member().start(max_peers=2)
    spokes = [await run.node().start(hub) for _ in range(2)]
    await hub.linked(*spokes)
    await until(lambda: len(hub.network._book.peer_ids()) == 2)
    late = await run.node().start(hub)
    await late.linked(*spokes)
    assert late.warns("It has its 2 peers already")
    assert hub.peers == {spoke.id for spoke in spokes}


async def test_a_frozen_peer_is_dropped(run, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_S", 0.4)
    monkeypatch.setattr(link, "PING_INTERVAL_S", 0.05)
    node = await run.member().start()
    rogue = Rogue(run.node(), node)
    await rogue.admission.request(await rogue.connect(), "control")
    await until(lambda: ("disconnected", rogue.node.id) in node.events)
    assert node.refusals == []


async def test_a_restarted_peer_replaces_its_dead_link_and_is_no_copy(run, monkeypatch):
    monkeypatch.setattr(connections, "ALIVE_TIMEOUT_S", 0.2)
    hub, node = await run.pair()
    node.network._links[hub.id].note_handlers[Ping] = lambda ping: None  # as after a power cut
    node.network._dialer.max_peers = 0
    again = await run.member(key=node.key).start(hub)
    await until(lambda: len(hub.events) == 3 and again.peers)
    assert [kind for kind, _ in hub.events] == ["connected", "disconnected", "connected"]
    assert hub.network.warnings() == []


def record_of(node, sequence, *addresses):
    return PeerRecord.sign(node.key, node.identity.credential, "0" * 16, sequence, addresses)


@pytest.mark.parametrize("reason", ["bad_signature", "wrong_run"])
async def test_a_forged_peer_record_ends_the_link_and_is_not_kept(run, reason):
    node = await run.member().start()
    rogue = await Rogue(run.node(), node).join()
    record = record_of(run.node() if reason == "bad_signature" else run.another().node(), 1)
    await rogue.post(Peers(records=(record.replace(sequence=2) if reason == "bad_signature" else record,)))
    assert await rogue.dropped_for() == reason
    assert node.network._book.peer_ids() == []


async def test_an_old_record_does_not_replace_a_new_one_and_hearsay_is_bounded(run, monkeypatch):
    monkeypatch.setattr(address_book, "MAX_KNOWN", 3)
    node, met = await run.pair()
    await until(lambda: node.network._book.has_met(met.id))
    heard = [run.node(key=Key.generate()) for _ in range(5)]
    node.network._book.learn([*(record_of(each, 5) for each in heard), record_of(heard[-1], 4)])
    await node.stop()
    saved = [(known.record.peer_id, known.record.sequence) for known in saved_book(node.store.ledger).known]
    assert saved == [(met.id, 1), (heard[-2].id, 5), (heard[-1].id, 5)]


async def test_a_home_restored_from_a_backup_gets_its_new_address_out(run):
    hub, (other,) = await run.star(1)
    old = run.node()
    hub.network._book.learn([record_of(old, 50)])
    await until(lambda: old.id in other.network._book.peer_ids())
    await other.linked(await old.start(hub, max_peers=2))
    assert old.network.warnings() == []


async def test_retries_start_short_back_off_with_jitter_and_never_stop(run, autojump_clock):
    node = run.member()
    times = []

    async def dial(peer_id, addresses):
        times.append(trio.current_time())
        return UsageError("port_closed", "")

    address = Address.parse(f"127.0.0.1:1/p2p/{Key.generate().public}")
    dialling = dialer.Dialer(
        address_book.AddressBook(node.key, node.identity, node.store.ledger), 8, {}, dial
    )
    dialling.set_bootstrap([address])
    with trio.move_on_after(3600):
        await dialling.run()
    waits = [later - earlier for earlier, later in pairwise(times)]
    assert waits[0] <= 0.2
    assert all(15 <= wait <= 30 for wait in waits[-50:])
    assert len(set(waits[-50:])) > 40
    assert times[-1] > 3570
