"""Direct messages and gossip between admitted members."""

import gc

import pytest
from libp2p.pubsub.pb.rpc_pb2 import Message

from p2pd.net import gossip, link
from p2pd.net.gossip import MAX_GOSSIP_BYTES
from tests.net.support import noise, until

pytestmark = pytest.mark.slow


async def test_messages_arrive_in_order_both_ways(run):
    a, b = await run.pair()
    payloads = [b"", *(bytes([n]) * n * 50 for n in range(200))]
    for payload in payloads:
        a.network.send(b.id, payload)
        b.network.send(a.id, payload)
    await until(lambda: len(a.messages) == len(b.messages) == len(payloads))
    assert b.messages == [(a.id, payload) for payload in payloads]
    assert a.messages == [(b.id, payload) for payload in payloads]


async def test_the_largest_message_arrives_and_a_larger_one_is_dropped(run):
    a, b = await run.pair()
    largest = noise(32 << 20)
    for payload in (largest + b"!", largest, b"last"):
        a.network.send(b.id, payload)
    await until(lambda: len(b.messages) == 2)
    assert [payload for _, payload in b.messages] == [largest, b"last"]


async def test_a_full_queue_drops_messages_and_keeps_the_link(run):
    a, b = await run.pair()
    for _ in range(link.MAX_QUEUED_FRAMES + 100):
        a.network.send(b.id, b"x")
    await until(lambda: len(b.messages) == link.MAX_QUEUED_FRAMES)
    a.network.send(b.id, b"last")
    a.network.send("nobody", b"lost")
    await until(lambda: b.messages[-1][1] == b"last")
    assert len(b.messages) == link.MAX_QUEUED_FRAMES + 1


async def test_gossip_is_not_kept_once_it_is_passed_on(run):
    def kept():
        gc.collect()
        return sum(type(each) is Message for each in gc.get_objects())

    (a, b), before = await run.pair(), kept()
    for number in range(60):
        a.network.publish(bytes([number]))
    await until(lambda: len(b.gossip) == 60)
    assert kept() - before < 30


async def test_a_listener_that_refuses_ends_nothing(run):
    a, b = await run.pair()
    for payload in (b"refuse me", b"fine"):
        a.network.send(b.id, payload)
        a.network.publish(payload)
    await until(lambda: b.messages and b.gossip)
    assert (b.messages, b.gossip) == ([(a.id, b"fine")], [b"fine"])
    assert b.refusals == [(a.id, "unwelcome")] * 2
    assert b.events == [("connected", a.id)]


async def test_a_peer_past_its_rate_is_named_and_its_excess_dropped(run, monkeypatch):
    monkeypatch.setattr(link, "MESSAGE_BURST", 10)
    monkeypatch.setattr(link, "MESSAGES_PER_S", 1e-6)
    a, b = await run.pair()
    for _ in range(20):
        a.network.send(b.id, b"x")
    await until(lambda: b.refusals)
    assert b.refusals[0] == (a.id, "too_fast")
    assert len(b.messages) == 10


async def test_gossip_crosses_a_hub_unless_the_hub_refuses_it(run):
    hub, (a, b) = await run.star(2)
    largest = noise(MAX_GOSSIP_BYTES)
    for payload in (b"refuse me", largest + b"!", largest, b"last"):
        a.network.publish(payload)
    await until(lambda: len(b.gossip) == 2)
    assert (hub.gossip, set(b.gossip)) == ([largest, b"last"], {largest, b"last"})
    assert (hub.refusals, b.refusals, a.gossip) == ([(a.id, "unwelcome")], [], [])


async def test_large_gossip_reaches_a_node_once_though_two_neighbours_have_it(run):
    one = await run.member().start(relay=False)
    other = await run.node().start(one, relay=False)
    author, far = [await run.node().start(one, other, listen=()) for _ in range(2)]
    for hub in (one, other):
        await hub.linked(author, far)
    before = far.received_from(one) + far.received_from(other)
    author.network.publish(large := noise(200_000))
    await until(lambda: one.gossip and other.gossip and far.gossip)
    for node in (one, other):  # it follows whatever that node has sent
        node.network.publish(node.id.encode())
    await until(lambda: len(far.gossip) == 3)

    assert far.gossip[0] == large
    assert far.received_from(one) + far.received_from(other) - before < 1.5 * len(large)


async def test_a_hub_past_its_budget_relays_nothing_but_still_hears_and_speaks(run, monkeypatch):
    monkeypatch.setattr(gossip, "RELAYED_BURST_BYTES", 5000)
    monkeypatch.setattr(gossip, "RELAYED_BYTES_PER_S", 0)
    hub, (a, b, c) = await run.star(3)
    payloads = [bytes([n]) * 1000 for n in range(5)]
    for payload in payloads:
        a.network.publish(payload)
    await until(lambda: hub.gossip == payloads)
    hub.network.publish(own := noise(2000))
    await until(lambda: own in b.gossip and own in c.gossip)
    assert b.gossip == c.gossip == [*payloads[:2], own]


async def test_every_burst_reaches_every_node_of_a_star_of_16_once(run):
    hub, spokes = await run.star(15)
    nodes = [hub, *spokes]
    sent = {node.id: [f"{node.id} {n}".encode() for n in range(12)] for node in nodes}
    for node in nodes:
        for payload in sent[node.id]:
            node.network.publish(payload)
    await until(lambda: all(len(node.gossip) >= 15 * 12 for node in nodes))
    for node in nodes:
        assert sorted(node.gossip) == sorted(
            p for other in nodes if other is not node for p in sent[other.id]
        )


async def test_gossip_is_heard_once_in_a_mesh_and_again_after_its_author_restarts(run):
    a, b = await run.pair()
    c = await run.node().start(a)
    await c.linked(a, b)
    c.network.publish(b"same")
    await until(lambda: a.gossip and b.gossip)
    await c.stop()
    await c.start(a)
    await c.linked(a, b)
    c.network.publish(b"same")
    c.network.publish(b"last")
    await until(lambda: b"last" in a.gossip and b"last" in b.gossip)
    assert a.gossip == b.gossip == [b"same", b"same", b"last"]
