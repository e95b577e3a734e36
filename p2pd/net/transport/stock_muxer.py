"""libp2p's own Noise session and yamux, with their habits worked around."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import trio
from libp2p.abc import ISecureConn
from libp2p.stream_muxer.yamux.yamux import Yamux, YamuxStream

from p2pd.net.errors import LinkError, past_window, stream_closed, too_many_streams
from p2pd.net.frames import MAX_STREAMS
from p2pd.net.libp2p_internals import (
    grant_window,
    read_buffered,
    reset_and_forget,
    send_ping,
    unread_sizes,
    writable_bytes,
)
from p2pd.net.transport.connection import PIECE_BYTES, Connection, Stream
from p2pd.net.transport.pipe import Pipe


class StockStream(Stream):
    """Owns what was read ahead from a libp2p stream, and the window not yet returned for it."""

    def __init__(self, connection: "StockConnection", stream: YamuxStream) -> None:
        self._connection = connection
        self._stream = stream
        self._unread = bytearray()
        self._unreturned_bytes = 0

    async def widen(self, window_bytes: int) -> None:
        with self._connection.using():
            await grant_window(self._stream, window_bytes - self.window_bytes)
        self.window_bytes = window_bytes

    async def read(self, n: int) -> bytes:
        await self._wait_for(n)
        data = bytes(memoryview(self._unread)[:n])
        del self._unread[:n]
        return data

    async def read_some(self, limit_bytes: int) -> list[memoryview]:
        await self._wait_for(1)
        return [memoryview(await self.read(min(limit_bytes, len(self._unread))))]

    async def _wait_for(self, n: int) -> None:
        while len(self._unread) < n:
            with self._connection.using():
                data = await read_buffered(self._stream)
                self._unread += data
                self._unreturned_bytes += len(data)
                if self._unreturned_bytes >= self.window_bytes // 4:
                    returned, self._unreturned_bytes = self._unreturned_bytes, 0
                    await grant_window(self._stream, returned)

    async def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        with self._connection.using():
            while rest:
                await self._connection.pipe.wait_for_room()
                size = min(PIECE_BYTES, await writable_bytes(self._stream))
                await self._stream.write(bytes(rest[:size]))
                rest = rest[size:]

    async def reset(self) -> None:
        with suppress(LinkError), self._connection.using():
            await reset_and_forget(self._stream)


class StockConnection(Connection):
    """Owns libp2p's muxer, and the waits on it that must end with the connection."""

    def __init__(self, pipe: Pipe, session: ISecureConn) -> None:
        super().__init__(pipe, session.get_remote_peer().to_base58(), session.is_initiator)
        self._muxer = Yamux(session, session.get_remote_peer())
        self._users: set[trio.CancelScope] = set()

    def trust(self, window_bytes: int) -> None:
        def inspect() -> None:
            sizes = unread_sizes(self._muxer)
            if len(sizes) > MAX_STREAMS:
                raise too_many_streams()
            if any(size > window_bytes for size in sizes):
                raise past_window()

        self.pipe.inspect = inspect

    @contextmanager
    def using(self) -> Iterator[None]:
        """Turn libp2p's errors, and the connection's end during a wait, into `LinkError`."""
        self.require_open()
        scope = trio.CancelScope()
        self._users.add(scope)
        try:
            with scope, suppress(Exception):  # yamux does not keep to libp2p's own errors
                yield
                return
        finally:
            self._users.discard(scope)
        self.require_open()
        raise stream_closed()

    async def keep_alive(self) -> None:
        with self.using():
            await send_ping(self._muxer)

    async def accept(self) -> Stream:
        with self.using():
            return StockStream(self, cast(YamuxStream, await self._muxer.accept_stream()))

    async def _new_stream(self) -> Stream:
        with self.using():
            return StockStream(self, await self._muxer.open_stream())

    async def _read_frames(self) -> None:
        with suppress(Exception):  # whatever the peer's bytes made libp2p raise
            await self._muxer.start()
        self.close()

    def _wake_users(self) -> None:
        for user in self._users:
            user.cancel()
