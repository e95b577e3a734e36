"""Every use of state that libp2p does not offer as an API. Check each when the pinned version changes."""

import struct
from typing import Any

import trio
from libp2p.stream_muxer.yamux.yamux import FLAG_SYN, TYPE_PING, YAMUX_HEADER_FORMAT, Yamux, YamuxStream

_WINDOW_POLL_S = 0.005


def take_cipher_states(session: Any) -> list[tuple[bytes, int]]:
    """The key and next nonce for sending, then for receiving. The session offers only its slower I/O."""
    noise = session.conn.noise_state.noise_protocol
    taken = []
    for state in (noise.cipher_state_encrypt, noise.cipher_state_decrypt):
        taken.append((state.k, state.n))
        state.k = None  # whoever else used this key would repeat our nonces
    return taken


async def read_buffered(stream: YamuxStream) -> bytes:
    """`YamuxStream.read` would answer every read, however small, with a packet."""
    return await stream.conn.read_stream(stream.stream_id)


async def grant_window(stream: YamuxStream, size_bytes: int) -> None:
    """What `read_buffered` leaves to its caller, and the only way to a window past the first."""
    await stream.send_window_update(size_bytes)


async def writable_bytes(stream: YamuxStream) -> int:
    """Wait for a window. `YamuxStream.write` gives up after 5 s without one, which a slow link can take."""
    while stream.send_window <= 0 and not stream.closed:  # noqa: ASYNC110 (yamux has no event)
        await trio.sleep(_WINDOW_POLL_S)
    return max(1, stream.send_window)  # on a closed stream, writing that byte raises


async def reset_and_forget(stream: YamuxStream) -> None:
    """A reset stream stays in the count until it is read empty, and its waiting reader is never woken."""
    muxer, number = stream.conn, stream.stream_id
    waited_on = muxer.stream_events.get(number)
    await stream.reset()
    async with muxer.streams_lock:
        for table in (muxer.streams, muxer.stream_buffers, muxer.stream_events):
            table.pop(number, None)
    if waited_on:
        waited_on.set()


async def send_ping(muxer: Yamux) -> None:
    """Its own come 30 s apart, which some proxies take for idleness."""
    await muxer._write_frame(struct.pack(YAMUX_HEADER_FORMAT, 0, TYPE_PING, FLAG_SYN, 0, 0))  # noqa: SLF001


def unread_sizes(muxer: Yamux) -> list[int]:
    """The bytes that each open stream holds. libp2p's yamux limits neither them nor the streams."""
    return [len(buffer) for buffer in muxer.stream_buffers.values()]
