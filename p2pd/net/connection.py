"""Noise and yamux over a pipe, and streams of length-prefixed frames over that.

This is the one file that knows libp2p's secure channel and muxer, and it works around their habits.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import trio
from libp2p.abc import ISecureConn
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.exceptions import BaseLibp2pError
from libp2p.peer.id import ID
from libp2p.protocol_muxer.multiselect import Multiselect
from libp2p.protocol_muxer.multiselect_client import MultiselectClient
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.security.noise.patterns import PatternXX
from libp2p.stream_muxer.yamux.yamux import DEFAULT_WINDOW_SIZE, Yamux, YamuxStream
from libp2p.utils.varint import encode_uvarint, read_varint_prefixed_bytes_limited

from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.keys import Key
from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.sockets import Pipe, connect, resolve

NOISE = "/noise"
YAMUX = "/yamux/1.0.0"
HANDSHAKE_TIMEOUT_S = 20.0
STRANGER_BYTES = 128 << 10  # all that a connection may send before it is admitted
MAX_STREAMS = 32

_MAX_PROTOCOL_BYTES = 1024
_PIECE_BYTES = 65519 - 12  # with its yamux header, a piece fills one Noise record
_WINDOW_POLL_S = 0.005
_NEXT_ADDRESS_AFTER_S = 0.25


def too_many_streams() -> Refusal:
    return Refusal("too_many_streams", f"More than {MAX_STREAMS} streams are open.")


class _Negotiation(MultiselectCommunicator):
    """libp2p's own reader accepts a protocol name of any length."""

    async def read(self) -> str:
        line = await read_varint_prefixed_bytes_limited(self.read_writer, _MAX_PROTOCOL_BYTES)
        return line.decode(errors="replace").removesuffix("\n")


async def _negotiate(channel: Any, protocols: Collection[str], dialer: bool) -> str:
    names = [TProtocol(protocol) for protocol in protocols]
    if dialer:
        return await MultiselectClient().select_one_of(names, _Negotiation(channel))
    agreed, _ = await Multiselect(dict.fromkeys(names)).negotiate(_Negotiation(channel))
    return str(agreed)


class Stream:
    """One task may read while another writes. After a cancelled call the stream is good only for `reset`."""

    def __init__(self, connection: "Connection", stream: YamuxStream) -> None:
        self._connection = connection
        self._stream = stream
        self._unread = bytearray()
        self.window_bytes = DEFAULT_WINDOW_SIZE
        self._unreturned_bytes = 0

    async def widen(self, window_bytes: int) -> None:
        """Let the peer send this far ahead, so that a long round trip does not limit the rate."""
        with self._connection.using():
            await self._stream.send_window_update(window_bytes - self.window_bytes)
        self.window_bytes = window_bytes

    async def read(self, n: int) -> bytes:
        while len(self._unread) < n:
            # `YamuxStream.read` would answer every read, however small, with a packet.
            with self._connection.using():
                data = await self._stream.conn.read_stream(self._stream.stream_id)
                self._unread += data
                self._unreturned_bytes += len(data)
                if self._unreturned_bytes >= self.window_bytes // 4:
                    returned, self._unreturned_bytes = self._unreturned_bytes, 0
                    await self._stream.send_window_update(returned)
        data = bytes(memoryview(self._unread)[:n])
        del self._unread[:n]
        return data

    async def write(self, data: bytes) -> None:
        rest, stream = memoryview(data), self._stream
        with self._connection.using():
            while rest:
                await self._connection.pipe.wait_for_room()
                # `YamuxStream.write` gives up after 5 s without a window, which a slow link can take.
                while stream.send_window <= 0 and not stream.closed:  # noqa: ASYNC110 (yamux has no event)
                    await trio.sleep(_WINDOW_POLL_S)
                size = min(_PIECE_BYTES, max(1, stream.send_window))
                await stream.write(bytes(rest[:size]))
                rest = rest[size:]

    async def send(self, *frames: bytes) -> None:
        await self.write(b"".join(part for frame in frames for part in (encode_uvarint(len(frame)), frame)))

    async def receive(self, limit_bytes: int) -> bytes:
        return await self.read(await self.next_size(limit_bytes))

    async def next_size(self, limit_bytes: int) -> int:
        size = 0
        for shift in range(0, 35, 7):
            (byte,) = await self.read(1)
            size |= (byte & 0x7F) << shift
            if size > limit_bytes:
                break
            if byte < 0x80:
                return size
        raise Refusal("too_large", f"A frame is past the limit of {limit_bytes} bytes.")

    async def reset(self) -> None:
        with suppress(LinkError), self._connection.using():
            await self._stream.reset()


class Connection:
    """An encrypted connection to a peer whose id is proven, and who may still be a stranger."""

    def __init__(self, pipe: Pipe, session: ISecureConn) -> None:
        self.pipe = pipe
        self.peer_id = session.get_remote_peer().to_base58()
        self.outbound = session.is_initiator
        self._muxer = Yamux(session, session.get_remote_peer())
        self._users: set[trio.CancelScope] = set()

    def trust(self, window_bytes: int) -> None:
        """Lift a stranger's limit, and enforce the ones that libp2p's yamux does not."""

        def inspect() -> None:
            buffers = self._muxer.stream_buffers
            if len(buffers) > MAX_STREAMS:
                raise too_many_streams()
            if any(len(buffer) > window_bytes for buffer in buffers.values()):
                raise Refusal("too_large", "A stream was written past its window.")

        self.pipe.inspect = inspect

    def close(self, why: P2pdError | None = None) -> None:
        self.pipe.fail(why or LinkError("closed", "The connection was closed."))

    async def run(self) -> None:
        async def read_frames() -> None:
            with suppress(Exception):  # whatever the peer's bytes made libp2p raise
                await self._muxer.start()
            self.close()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_frames)
            await self.pipe.closed.wait()
            nursery.cancel_scope.cancel()
        for user in self._users:
            user.cancel()

    @contextmanager
    def using(self) -> Iterator[None]:
        """Turn libp2p's errors, and the connection's end during a wait, into `LinkError`."""
        if self.pipe.failure:
            raise self.pipe.fail(self.pipe.failure)
        scope = trio.CancelScope()
        self._users.add(scope)
        try:
            with scope:
                yield
        except BaseLibp2pError:
            if not self.pipe.failure:
                raise LinkError("closed", "The peer closed a stream.") from None
        else:
            if not scope.cancelled_caught:
                return
        finally:
            self._users.discard(scope)
        assert self.pipe.failure
        raise self.pipe.fail(self.pipe.failure)

    async def open(self, protocol: str) -> Stream:
        with self.using():
            stream = Stream(self, await self._muxer.open_stream())
            await _negotiate(stream, [protocol], dialer=True)
        return stream

    async def accept(self) -> Stream:
        with self.using():
            return Stream(self, cast(YamuxStream, await self._muxer.accept_stream()))

    async def agree(self, stream: Stream, protocols: Collection[str]) -> str | None:
        """Which of these an accepted stream is for. If none, it is reset."""
        try:
            with self.using():
                return await _negotiate(stream, protocols, dialer=False)
        except LinkError:
            await stream.reset()
            return None


class Transport:
    """Makes connections. Their background tasks live in `nursery`, and end when they are closed."""

    def __init__(self, key: Key, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        pair = ed25519.create_new_key_pair(key.seed)
        self._noise = PatternXX(
            ID.from_pubkey(pair.public_key), pair.private_key, x25519.create_new_key_pair().private_key
        )

    async def upgrade(self, pipe: Pipe, dialer: bool) -> Connection:
        def inspect() -> None:
            if pipe.received_bytes > STRANGER_BYTES:
                raise LinkError("too_large", "The peer sent too much before it was admitted.")

        pipe.inspect = inspect
        self._nursery.start_soon(pipe.pump)
        place = pipe.remote.host_port
        failure = LinkError(
            "no_handshake",
            f"{place} took the connection, but no p2pd handshake followed.",
            "Another program may hold that port, or the daemon there is frozen. Check the port.",
        )
        try:
            with trio.move_on_after(HANDSHAKE_TIMEOUT_S), suppress(Exception):  # a stranger's bytes
                await _negotiate(pipe, [NOISE], dialer)
                raw = cast(Any, pipe)
                session = await (
                    self._noise.handshake_outbound(raw, None)
                    if dialer
                    else self._noise.handshake_inbound(raw)
                )
                await _negotiate(session, [YAMUX], dialer)
                connection = Connection(pipe, session)
                self._nursery.start_soon(connection.run)
                return connection
            raise failure
        except BaseException:
            pipe.fail(failure)
            raise

    async def dial(self, address: Address) -> Connection:
        """Connect to the peer that the address names, at whichever of its hosts answers first."""
        return await first_connection([partial(self._dial_host, host) for host in await resolve(address)])

    async def _dial_host(self, address: Address) -> Connection:
        connection = await self.upgrade(await connect(address), dialer=True)
        if connection.peer_id != address.peer_id:
            connection.close()
            raise LinkError(
                "wrong_peer_id",
                f"The node at {address.host_port} has peer id {connection.peer_id}, not {address.peer_id}.",
                "Check the host and port, or copy the address from `p2pd status` on that node.",
            )
        return connection


async def first_connection(attempts: Sequence[Callable[[], Awaitable[Connection]]]) -> Connection:
    """Start the attempts a moment apart, and keep the first to succeed. Else raise the first one's error."""
    made: list[Connection] = []
    errors: dict[int, LinkError] = {}

    async def attempt(index: int, failed: trio.Event) -> None:
        try:
            made.append(await attempts[index]())
            nursery.cancel_scope.cancel()
        except LinkError as error:
            errors[index] = error
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for index in range(len(attempts)):
                nursery.start_soon(attempt, index, failed := trio.Event())
                with trio.move_on_after(_NEXT_ADDRESS_AFTER_S):
                    await failed.wait()
        if not made:
            raise errors[0]
        return made.pop(0)
    finally:
        for spare in made:
            spare.close()
