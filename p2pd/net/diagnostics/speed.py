"""Measuring a link's throughput each way, over the connection and under the caps that chunks have."""

from contextlib import suppress

import trio

from p2pd.net.errors import LinkError
from p2pd.net.frames import SPEED
from p2pd.net.link import BULK_WINDOW_BYTES, Link
from p2pd.net.transport.connection import Stream

SEND_S = 2.0
TIMEOUT_S = 60.0

_QUICK_S = 1.0
_FILLER = bytes(32 << 10)


async def _flood(stream: Stream) -> int:
    until, sent_bytes = trio.current_time() + SEND_S, 0
    while trio.current_time() < until:
        await stream.send(_FILLER)
        sent_bytes += len(_FILLER)
    await stream.send(b"")
    return sent_bytes


async def _drain(stream: Stream) -> int:
    """The window grows only while it is used up quickly, or a thin line would take minutes to empty it."""
    received_bytes = marked_bytes = 0
    marked_at = trio.current_time()
    while frame := await stream.receive(len(_FILLER)):
        received_bytes += len(frame)
        if received_bytes - marked_bytes >= stream.window_bytes // 2:
            if trio.current_time() - marked_at < _QUICK_S and stream.window_bytes < BULK_WINDOW_BYTES:
                await stream.widen(min(4 * stream.window_bytes, BULK_WINDOW_BYTES))
            marked_bytes, marked_at = received_bytes, trio.current_time()
        await trio.lowlevel.checkpoint()
    return received_bytes


async def serve(stream: Stream) -> None:
    with trio.move_on_after(TIMEOUT_S), suppress(LinkError):  # the asker may leave early
        await _drain(stream)
        await stream.send(b"")
        await _flood(stream)
        await stream.receive(0)  # a reset from this side would discard what the asker has not read


async def measure(link: Link) -> tuple[float, float]:
    """Bytes a second to the peer, and from it."""
    with trio.move_on_after(TIMEOUT_S):
        stream = await (await link.bulk()).open(SPEED)
        try:
            started_at = trio.current_time()
            sent_bytes = await _flood(stream)
            await stream.receive(0)
            turned_at = trio.current_time()
            received_bytes = await _drain(stream)
            return sent_bytes / (turned_at - started_at), received_bytes / (trio.current_time() - turned_at)
        finally:
            with trio.CancelScope(deadline=trio.current_time() + 1, shield=True):
                await stream.reset()
    raise LinkError("no_answer", f"The measurement did not finish within {TIMEOUT_S:g} s.", "Try again.")
