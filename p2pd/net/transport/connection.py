"""An encrypted connection, and streams of length-prefixed frames over it. The muxers implement both."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import trio
from libp2p.custom_types import TProtocol
from libp2p.protocol_muxer.multiselect import Multiselect
from libp2p.protocol_muxer.multiselect_client import MultiselectClient
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.utils.varint import encode_uvarint, read_varint_prefixed_bytes_limited

from p2pd.core.errors import P2pdError, Refusal
from p2pd.net.errors import LinkError, stream_closed
from p2pd.net.transport.pipe import Pipe

FIRST_WINDOW_BYTES = 256 << 10  # set by yamux
MAX_PLAIN_BYTES = 65519  # in one Noise record
LINGER_S = 2.0
PIECE_BYTES = MAX_PLAIN_BYTES - 12  # with its yamux header, a piece fills a record

_MAX_PROTOCOL_BYTES = 1024


class _Negotiation(MultiselectCommunicator):
    """libp2p's own reader accepts a protocol name of any length."""

    async def read(self) -> str:
        line = await read_varint_prefixed_bytes_limited(self.read_writer, _MAX_PROTOCOL_BYTES)
        return line.decode(errors="replace").removesuffix("\n")


async def negotiate(channel: Any, protocols: Collection[str], dialer: bool) -> str:
    names = [TProtocol(protocol) for protocol in protocols]
    if dialer:
        return await MultiselectClient().select_one_of(names, _Negotiation(channel))
    agreed, _ = await Multiselect(dict.fromkeys(names)).negotiate(_Negotiation(channel))
    return str(agreed)


class Stream(ABC):
    """One task may read while another writes. After a cancelled call the stream is good only for `reset`."""

    window_bytes = FIRST_WINDOW_BYTES

    @abstractmethod
    async def widen(self, window_bytes: int) -> None:
        """Let the peer send this far ahead, so that a long round trip does not limit the rate."""

    @abstractmethod
    async def read(self, n: int) -> bytes: ...

    @abstractmethod
    async def read_some(self, limit_bytes: int) -> list[memoryview]:
        """At least one byte, in the pieces that it came in."""

    @abstractmethod
    async def write(self, data: bytes | memoryview) -> None: ...

    @abstractmethod
    async def reset(self) -> None: ...

    async def abandon(self) -> None:
        """`reset`, for a `finally` block."""
        with trio.CancelScope(deadline=trio.current_time() + LINGER_S, shield=True):
            await self.reset()

    async def send(self, *frames: bytes) -> None:
        parts = [part for frame in frames for part in (encode_uvarint(len(frame)), frame)]
        # Joining saves packets, and would cost a chunk one more copy.
        if len(frames) != 1 or len(frames[0]) <= PIECE_BYTES:
            parts = [b"".join(parts)]
        for part in parts:
            await self.write(part)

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


class Connection(ABC):
    """An encrypted connection to a peer whose id is proven, and who may still be a stranger."""

    def __init__(self, pipe: Pipe, peer_id: str, outbound: bool) -> None:
        self.pipe = pipe
        self.peer_id = peer_id
        self.outbound = outbound

    @abstractmethod
    def trust(self, window_bytes: int) -> None:
        """Lift a stranger's limit, and let each stream hold this much unread."""

    @abstractmethod
    async def keep_alive(self) -> None:
        """Send a yamux ping, whose answer makes it traffic both ways."""

    @abstractmethod
    async def accept(self) -> Stream: ...

    @abstractmethod
    async def _new_stream(self) -> Stream: ...

    @abstractmethod
    async def _read_frames(self) -> None:
        """Close the connection when no more can be read."""

    @abstractmethod
    def _wake_users(self) -> None: ...

    def close(self, why: P2pdError | None = None) -> None:
        self.pipe.fail(why or LinkError("closed", "The connection was closed."))

    def require_open(self) -> None:
        if self.pipe.failure:
            raise self.pipe.fail(self.pipe.failure)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read_frames)
            await self.pipe.closed.wait()
            nursery.cancel_scope.cancel()
        self._wake_users()

    async def open(self, protocol: str) -> Stream:
        stream = await self._new_stream()
        try:
            await negotiate(stream, [protocol], dialer=True)
        except BaseException as error:
            await stream.abandon()
            if not isinstance(error, Exception):  # else it is whatever the peer's bytes made libp2p raise
                raise
            self.require_open()
            raise stream_closed() from None
        return stream

    async def agree(self, stream: Stream, protocols: Collection[str]) -> str | None:
        """Which of these an accepted stream is for. If none, it is reset."""
        try:
            return await negotiate(stream, protocols, dialer=False)
        except Exception:  # noqa: BLE001 (as in `open`)
            await stream.reset()
            return None
