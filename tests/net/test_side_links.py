"""Links that striped rounds make on demand, and that stay out of the mesh."""

import pytest

from p2pd.core.stripes import UNCAPPED_BANDWIDTH
from p2pd.net import network
from p2pd.net.peers import dialer
from tests.net.support import noise, until


@pytest.fixture
async def triangle(run, monkeypatch):
    """A hub, and two nodes with a side link between them. A mesh of one link is enough here."""
    for module in (dialer, network):
        monkeypatch.setattr(module, "TARGET_LINKS", 1)
    hub = await run.member().start()
    one, other = [await run.node().start(hub) for _ in range(2)]
    await hub.linked(one, other)
    await until(lambda: other.id in one.network._book.peer_ids())
    await one.network.link_aside(other.id)
    await until(lambda: other.network.is_aside(one.id))
    return hub, one, other


async def test_a_side_link_carries_only_what_is_meant_for_that_peer(triangle):
    hub, one, other = triangle
    assert (one.events[-1], other.events[-1]) == (("disconnected", other.id), ("disconnected", one.id))
    held = other.hold(noise(1000))

    assert not await one.network.fetch(held.ref, patience_s=0.3)
    await one.fetches_from(other)
    before = other.received_from(one)
    one.network.publish(noise(100_000))
    await until(lambda: other.gossip)
    one.network.send(other.id, b"for you")
    await until(lambda: (one.id, b"for you") in other.messages)
    assert other.received_from(one) - before < 100_000 < other.received_from(hub)


async def test_a_side_link_joins_the_mesh_when_that_has_too_few(triangle):
    hub, one, other = triangle
    await hub.stop()
    await until(lambda: not (one.network.is_aside(other.id) or other.network.is_aside(one.id)))

    one.network.publish(b"news")
    await until(lambda: other.gossip == [b"news"])
    assert ("connected", one.id) in other.events[-2:]


async def test_a_nodes_line_is_its_lower_cap(run):
    uncapped, capped = await run.pair(upload_limit=2_000_000, download_limit=9_000_000)

    assert (uncapped.network.bandwidth, capped.network.bandwidth) == (UNCAPPED_BANDWIDTH, 2_000_000)
