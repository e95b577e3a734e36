"""Links through a member, and direct ones in their place. tests/namespaces has them behind real routers."""

from itertools import permutations

import pytest
import trio
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, PeerId, Status
from libp2p.relay.circuit_v2.pb.dcutr_pb2 import HolePunch
from multiaddr import Multiaddr

from p2pd.core.errors import P2pdError
from p2pd.core.keys import Key
from p2pd.core.membership import Revocations
from p2pd.core.network import Address, NetworkSettings
from p2pd.net import frames
from p2pd.net.errors import LinkError
from p2pd.net.frames import RouteNote, RouteRecord
from p2pd.net.peers import dialer
from p2pd.net.relay import circuits, punching, service
from p2pd.net.relay import dialer as relay_dialer
from p2pd.net.transfer import download
from p2pd.net.transport.protobuf import receive_message, send_message
from tests.net.rogue import Rogue
from tests.net.support import PATIENCE_S, free_port, noise, until
from tests.net.test_peers import record_of

pytestmark = pytest.mark.slow
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.setattr(relay_dialer, "HEAD_START_S", 0.05)


@pytest.fixture
def only_on_demand(monkeypatch):
    monkeypatch.setattr(dialer, "TARGET_LINKS", 0)


def closed():
    """Settings with which no dial gets through, and a punched hole does."""
    return {"announce": (f"127.0.0.1:{free_port()}",)}


async def reserved(hub, *nodes):
    await until(
        lambda: {each.id for each in nodes} <= {link.peer_id for link in hub.network._relay._reserved_until}
    )


async def relayed_pair(run, **settings):
    hub = await run.member().start(**settings)
    a, b = [await run.node().start(hub, listen=(), transport=settings.get("transport", "fast")) for _ in "ab"]
    await a.linked(b)
    return hub, a, b


async def hop(rogue, **fields):
    stream = await rogue.control.open(frames.HOP)
    await send_message(stream, HopMessage(**fields))
    return (await receive_message(stream, HopMessage)).status


def peer(node, *addresses):
    return PeerId(id=ID.from_base58(node.id).to_bytes(), addrs=[Multiaddr(a).to_bytes() for a in addresses])


@pytest.mark.parametrize("transport", ["fast", "stock"])
async def test_closed_nodes_link_through_a_member_with_nothing_set_up(run, transport):
    hub, a, b = await relayed_pair(run, transport=transport)
    for one, other in ((a, b), (b, a)):
        assert (one.link(other).route, one.link(other).via) == ("relayed", hub.id)
        assert one.link(other).address == f"{hub.address}/p2p-circuit"
        assert one.network.dials_only
        await one.fetches_from(other, 6 * MIB)  # more than a circuit's window
    a.network.send(b.id, b"hello")
    await until(lambda: b.messages == [(a.id, b"hello")])
    await b.stop()
    await until(lambda: a.peers == {hub.id} and not hub.network._relay._circuits)
    assert hub.refusals + a.refusals == []


async def test_what_the_relay_holds_is_not_sent_through_it_again(run, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_OFFERS_S", PATIENCE_S)
    hub, a, b = await relayed_pair(run)
    data = noise(4 * MIB)
    hub.hold(data)
    assert await b.network.fetch(a.hold(data).ref, patience_s=PATIENCE_S, prefer=a.id)
    assert b.received_from(a) < MIB


async def test_a_relay_keeps_to_its_cap(run):
    _, a, b = await relayed_pair(run, upload_limit=MIB)
    began = trio.current_time()
    await b.fetches_from(a, 2 * MIB)
    assert trio.current_time() - began > 1.8


async def test_when_the_relay_dies_another_takes_over(run):
    hubs = await run.pair()
    a, b = [await run.node().start(*hubs, listen=()) for _ in "ab"]
    await a.linked(b, *hubs)
    await b.linked(*hubs)
    await until(lambda: a.link(b))
    used, spare = sorted(hubs, key=lambda hub: hub.id != a.link(b).via)
    await used.stop()
    await until(lambda: a.link(b) and a.link(b).via == spare.id)
    await a.fetches_from(b)


async def test_a_punched_link_takes_over_and_spares_the_hub(run, monkeypatch):
    for name in ("SPARE_HUB_S", "_QUIET_S"):
        monkeypatch.setattr(download, name, PATIENCE_S)
    hub = await run.member().start()
    a, b = [await run.node().start(hub, **closed()) for _ in "ab"]
    await until(lambda: all(link and link.punched for link in (a.link(b), b.link(a))))
    assert (a.link(b).route, a.link(b).via, a.network.dials_only) == ("direct", None, True)
    data = noise(4 * MIB)
    hub.hold(data)
    assert await b.network.fetch(a.hold(data).ref, patience_s=PATIENCE_S, prefer=a.id)
    assert b.received_from(hub) < MIB
    assert not a.network._book.was_reached(b.id)

    with monkeypatch.context() as patch:  # as if the hole had closed a while ago
        patch.setattr(download, "PING_INTERVAL_S", 0)
        with trio.fail_after(PATIENCE_S / 2):
            assert await b.network.fetch(hub.hold(b"only here").ref, patience_s=PATIENCE_S, prefer=a.id)
    await hub.stop()
    await a.fetches_from(b)


async def test_a_relayed_peer_that_can_be_dialled_after_all_is_never_seen_to_leave(run):
    hub = await run.member().start()
    port = free_port()
    a = await run.node().start(hub, listen=())
    b = await run.node().start(hub, listen=(f"127.0.0.1:{port}",), **closed())
    await a.fetches_from(b)
    old, seen = a.network._links[b.id], len(a.events)
    a.network.reconfigure(NetworkSettings(bootstrap=(hub.address, f"127.0.0.1:{port}/p2p/{b.id}")))
    await until(old.ended.is_set)
    assert (a.link(b).route, a.events[seen:]) == ("direct", [("connected", b.id)])
    await a.fetches_from(b)


async def test_a_link_is_made_on_demand_even_with_no_relay_in_common(run, only_on_demand):
    left, right = await run.pair()
    a, b = await run.node().start(left, listen=()), await run.node().start(right, listen=())
    await until(
        lambda: a.network._routes.relays(b.id) and {b.id, right.id} <= set(a.network._book.peer_ids())
    )
    assert a.peers == {left.id}
    await a.network.link_to(b.id)
    assert a.link(b).via == right.id
    await a.fetches_from(b)
    await b.network.link_to(left.id)
    await until(lambda: b.link(left) and b.link(left).route == "direct")

    await b.stop()
    await until(lambda: all(b.id not in each.peers for each in (a, left, right)))
    for peer_id, reason in ((b.id, "no_route"), (Key.generate().public, "unknown_peer")):
        with pytest.raises(LinkError) as caught:
            await a.network.link_to(peer_id)
        assert caught.value.reason == reason


async def test_members_may_all_ask_for_each_other_at_once(run, only_on_demand):
    hub, spokes = await run.star(4, relay=True)
    await reserved(hub, *spokes)
    await until(lambda: all(len(each.network._book.peer_ids()) == 4 for each in spokes))
    await until(lambda: all(each.network._relay_dialer._circuits.reserved for each in spokes))

    async def greet(one, other):
        await one.network.link_to(other.id)
        one.network.send(other.id, b"hello")

    async with trio.open_nursery() as nursery:
        for one, other in [*permutations(spokes, 2), spokes[:2]]:
            nursery.start_soon(greet, one, other)
    await until(lambda: all(len({peer_id for peer_id, _ in each.messages}) == 3 for each in spokes))
    assert [each for node in spokes for each in node.events if each[0] != "connected"] == []


async def test_a_relayed_dial_that_fails_half_way_is_tried_ever_more_slowly(run, monkeypatch):
    opened = circuits.Circuits.open

    async def control_only(self, relay, peer_id, bulk):
        if bulk:
            await trio.sleep(0.01)
            raise LinkError("relay_full", "No room.")
        return await opened(self, relay, peer_id, bulk)

    monkeypatch.setattr(circuits.Circuits, "open", control_only)
    _, spokes = await run.star(2, relay=True)
    dialers = [each.network._relay_dialer for each in spokes]
    await until(lambda: any(wait_s > 0.3 for each in dialers for _, wait_s in each._due.values()))


@pytest.mark.parametrize("limit", ["MAX_CIRCUITS", "MAX_CIRCUITS_EACH"])
async def test_a_relay_at_its_limit_refuses_more_until_one_ends(run, only_on_demand, monkeypatch, limit):
    monkeypatch.setattr(service, limit, 2 if limit == "MAX_CIRCUITS" else 1)
    hub, (a, b, c) = await run.star(3, relay=True)
    await reserved(hub, a, b, c)
    await until(lambda: len(a.network._book.peer_ids()) == 3 and a.network._relay_dialer._circuits.reserved)
    await a.network.link_to(b.id)
    await a.fetches_from(b, 10)
    with pytest.raises(LinkError, match="as many links as it may"):
        await a.network.link_to(c.id)
    await b.stop()
    await until(lambda: not hub.network._relay._circuits)
    await a.network.link_to(c.id)


async def test_a_stranger_is_offered_none_of_it(run):
    hub = await run.member().start()
    for protocol in (frames.HOP, frames.STOP, frames.DCUTR, frames.IDENTIFY, frames.ROUTES):
        connection = await Rogue(run.another().node(), hub).connect()
        with pytest.raises(LinkError):
            await connection.open(protocol)
    assert hub.network._relay._reserved_until == {}


async def test_a_relay_dials_nobody_and_may_decline(run):
    hub, absent = await run.member().start(), await run.member().start()
    rogue = await Rogue(run.node(), hub).join()
    named = peer(absent, absent.address)
    assert await hop(rogue, type=HopMessage.RESERVE) == Status.OK
    assert await hop(rogue, type=HopMessage.CONNECT, peer=named) == Status.NO_RESERVATION
    assert await hop(rogue, type=HopMessage.CONNECT, peer=peer(rogue.node)) == Status.NO_RESERVATION
    assert await hop(rogue, type=HopMessage.CONNECT) == Status.NO_RESERVATION
    assert await hop(rogue, type=HopMessage.STATUS) == Status.UNEXPECTED_MESSAGE
    hub.network.reconfigure(NetworkSettings(relay=False))
    assert await hop(rogue, type=HopMessage.RESERVE) == Status.RESERVATION_REFUSED
    assert absent.events == []
    await (await rogue.control.open(frames.HOP)).send(b"\xff\xff")
    assert await rogue.dropped_for() == "malformed"


async def test_a_member_that_only_the_relay_knows_to_be_revoked_loses_its_circuits(run):
    hub, a, b = await relayed_pair(run)
    hub.network.set_revoked(Revocations(peers=frozenset([b.id])))
    await until(lambda: a.peers == {hub.id} and not b.peers)


async def test_a_punch_is_aimed_at_no_host_nearer_than_the_observer():
    class Offer:
        def __init__(self, *addresses):
            self.message = HolePunch(
                type=HolePunch.CONNECT, ObsAddrs=[Multiaddr(a).to_bytes() for a in addresses]
            )

        async def receive(self, limit_bytes):
            return self.message.SerializeToString()

    observer = Address.parse("192.0.2.1")
    fair = "/ip4/192.0.2.9/tcp/1"
    assert len(await punching._receive_offer(Offer(fair, fair), observer)) == 2
    for other in ("/ip4/127.0.0.1/tcp/22", "/ip6/::1/tcp/22", "/dns/a.test/tcp/1", "/ip4/192.0.2.9/udp/1"):
        with pytest.raises(P2pdError):
            await punching._receive_offer(Offer(fair, other), observer)


async def test_a_forged_route_record_ends_the_link_and_is_not_kept(run):
    node, victim = await run.member().start(), run.node()
    rogue = await Rogue(run.node(), node).join()
    sound = RouteRecord.sign(victim.key, record_of(victim, 1), 0, (), ())
    forged = sound.replace(addresses=(f"/ip4/127.0.0.1/tcp/{free_port()}/ws",))
    await (await rogue.control.open(frames.ROUTES)).send(RouteNote(records=(forged,)).encode())
    assert await rogue.dropped_for() == "bad_signature"
    assert node.network._routes.addresses(victim.id) == []
