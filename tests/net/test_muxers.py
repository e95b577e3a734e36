"""The fast transport and the stock one are the same on the wire."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2pd.net.link import BULK_WINDOW_BYTES
from p2pd.net.transport.byte_queue import ByteQueue
from p2pd.net.transport.fast_muxer import FastConnection
from p2pd.net.transport.stock_muxer import StockConnection
from tests.net.support import PATIENCE_S, noise

DATA = noise(1 << 16)


@pytest.mark.slow
@pytest.mark.parametrize("dialer", ["fast", "stock"])
async def test_more_than_a_window_crosses_each_way_between_the_two(run, dialer):
    listener = await run.member().start(transport="stock" if dialer == "fast" else "fast")
    other = await run.node().start(listener, transport=dialer)
    await listener.linked(other)
    kinds = {type(link.control) for node in (listener, other) for link in node.network._links.values()}
    assert kinds == {FastConnection, StockConnection}
    for seed, (donor, taker) in enumerate([(listener, other), (other, listener)]):
        data = noise(BULK_WINDOW_BYTES + (1 << 20), seed)
        descriptor = donor.hold(data)
        assert await taker.network.fetch(descriptor.ref, patience_s=PATIENCE_S)
        assert taker.read(descriptor) == data


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 1, 100, 16383, 16384, 60000])), max_size=20))
def test_bytes_come_out_of_a_queue_as_they_went_in(steps):
    queue, added, taken = ByteQueue(), b"", []
    for index, (adding, size) in enumerate(steps):
        if adding:
            queue.add(DATA[index : index + size])
            added += DATA[index : index + size]
        else:
            expected = min(size, queue.size_bytes)
            taken += (views := queue.take(size))
            assert sum(map(len, views)) == expected
    assert b"".join(taken + queue.take(len(added))) == added
    assert queue.size_bytes == 0
