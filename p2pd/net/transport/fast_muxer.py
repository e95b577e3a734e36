"""yamux, with a window that costs no polling and a buffer that costs one copy.

One task reads frames into the streams' buffers and never waits for a stream. Writing a frame never waits
either, so no lock is needed. A reader is woken only when all that it asked for is there.
"""

import struct
from collections import deque
from contextlib import suppress

import trio

from p2pd.core.errors import P2pdError, Refusal
from p2pd.net.errors import LinkError, past_window, stream_closed, too_many_streams
from p2pd.net.frames import MAX_STREAMS
from p2pd.net.transport.byte_queue import ByteQueue
from p2pd.net.transport.connection import FIRST_WINDOW_BYTES, PIECE_BYTES, Connection, Stream
from p2pd.net.transport.noise_records import NoiseRecords
from p2pd.net.transport.pipe import Pipe

HEADER = struct.Struct("!BBHII")  # version, kind, flags, stream, length
DATA, WINDOW, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8

_RETURNS_PER_WINDOW = 16  # room that is not yet returned is lost to a long link


class FastStream(Stream):
    """Owns one stream's unread bytes, and its window each way."""

    def __init__(self, connection: "FastConnection", number: int) -> None:
        self.number = number
        self.credit_bytes = FIRST_WINDOW_BYTES  # what may still be sent
        self.finished = False  # the peer will write no more
        self.broken = False  # nor read
        self._connection = connection
        self._unread = ByteQueue()
        self._wanted_bytes = 0
        self._claimed_bytes = 0  # of `_unread`, which a waiting reader has taken out of the window
        self._unreturned_bytes = 0
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def held_bytes(self) -> int:
        return self._unread.size_bytes - self._claimed_bytes

    def wake(self) -> None:
        self._changed.unpark_all()

    def deliver(self, piece: memoryview) -> None:
        self._unread.add(piece)
        if self._wanted_bytes:
            self._claim()
            if self._unread.size_bytes >= self._wanted_bytes:
                self.wake()

    def _claim(self) -> None:
        """A frame may be larger than the window, so its room is returned as it arrives."""
        claimed_bytes = min(self._wanted_bytes, self._unread.size_bytes)
        self._unreturned_bytes += claimed_bytes - self._claimed_bytes
        self._claimed_bytes = claimed_bytes
        if self._unreturned_bytes >= self.window_bytes // _RETURNS_PER_WINDOW and not self.finished:
            self._connection.put(WINDOW, 0, self.number, self._unreturned_bytes)
            self._unreturned_bytes = 0

    async def widen(self, window_bytes: int) -> None:
        self._connection.put(WINDOW, 0, self.number, window_bytes - self.window_bytes)
        self.window_bytes = window_bytes

    async def read(self, n: int) -> bytes:
        return b"".join(await self._take(n))

    async def read_some(self, limit_bytes: int) -> list[memoryview]:
        await trio.lowlevel.checkpoint()
        await self._wait_for(1)
        return await self._take(min(limit_bytes, self._unread.size_bytes))

    async def _take(self, n: int) -> list[memoryview]:
        await self._wait_for(n)
        self._wanted_bytes = self._claimed_bytes = 0
        return self._unread.take(n)

    async def _wait_for(self, n: int) -> None:
        self._wanted_bytes = n
        self._claim()
        while self._unread.size_bytes < n:
            self._connection.require_open()
            if self.finished:
                raise stream_closed()
            await self._changed.park()

    async def write(self, data: bytes | memoryview) -> None:
        rest, connection = memoryview(data), self._connection
        await trio.lowlevel.checkpoint_if_cancelled()
        while rest:
            await connection.pipe.wait_for_room()
            connection.require_open()
            if self.broken:
                raise stream_closed()
            if size := min(len(rest), PIECE_BYTES, self.credit_bytes):
                connection.put(DATA, 0, self.number, size, rest[:size])
                self.credit_bytes -= size
                rest = rest[size:]
            else:
                await self._changed.park()

    async def reset(self) -> None:
        if not self.broken:
            self._connection.forget(self)
            with suppress(LinkError):
                self._connection.put(WINDOW, RST, self.number, 0)


class FastConnection(Connection):
    """Owns the open streams, and the one task that reads frames for them."""

    def __init__(self, pipe: Pipe, peer_id: str, outbound: bool, records: NoiseRecords) -> None:
        super().__init__(pipe, peer_id, outbound)
        self._records = records
        self._streams: dict[int, FastStream] = {}
        self._unaccepted: deque[FastStream] = deque()
        self._arrived = trio.lowlevel.ParkingLot()
        self._next_number = 1 if outbound else 2
        self._window_bytes = FIRST_WINDOW_BYTES

    def trust(self, window_bytes: int) -> None:
        self._window_bytes = window_bytes
        self.pipe.inspect = lambda: None

    def put(self, kind: int, flags: int, number: int, length: int, body: bytes | memoryview = b"") -> None:
        self._records.put(HEADER.pack(0, kind, flags, number, length) + body)

    async def keep_alive(self) -> None:
        self.put(PING, SYN, 0, 0)

    def forget(self, stream: FastStream) -> None:
        del self._streams[stream.number]
        stream.finished = stream.broken = True
        stream.wake()

    async def accept(self) -> Stream:
        await trio.lowlevel.checkpoint()
        self.require_open()
        while not self._unaccepted:
            await self._arrived.park()
            self.require_open()
        return self._unaccepted.popleft()

    async def _new_stream(self) -> Stream:
        stream = FastStream(self, self._next_number)
        self.put(WINDOW, SYN, stream.number, 0)
        self._streams[stream.number] = stream
        self._next_number += 2
        return stream

    def _wake_users(self) -> None:
        self._arrived.unpark_all()
        for stream in self._streams.values():
            stream.wake()

    async def _read_frames(self) -> None:
        try:
            while True:
                await self._read_frame()
        except P2pdError as error:
            self.close(error)

    async def _read_frame(self) -> None:
        version, kind, flags, number, length = HEADER.unpack(await self._records.read(HEADER.size))
        if version or kind > GO_AWAY:
            raise Refusal("malformed", "Not a yamux frame.")
        if kind == GO_AWAY:
            raise LinkError("closed", "The peer closed the connection.")
        if kind == PING:
            if flags & SYN:
                self.put(PING, ACK, 0, length)
            return
        if flags & SYN:
            self._admit(number)
        if kind == DATA:
            await self._read_data(number, length)
        if stream := self._streams.get(number):  # or it was reset while this frame was on its way
            if kind == WINDOW:
                stream.credit_bytes += length
            if flags & FIN:
                stream.finished = True
            if flags & RST:
                self.forget(stream)
            elif kind == WINDOW or stream.finished:
                stream.wake()

    def _admit(self, number: int) -> None:
        if number == 0 or number % 2 == self._next_number % 2 or number in self._streams:
            raise Refusal("malformed", "A stream was opened under a number that is not free.")
        if max(len(self._streams), len(self._unaccepted)) >= MAX_STREAMS:
            raise too_many_streams()
        self._streams[number] = FastStream(self, number)
        self._unaccepted.append(self._streams[number])
        self.put(WINDOW, ACK, number, 0)
        self._arrived.unpark_all()

    async def _read_data(self, number: int, length: int) -> None:
        stream = self._streams.get(number)
        if length + (stream.held_bytes if stream else 0) > self._window_bytes:
            raise past_window()
        while length:
            piece = await self._records.read_up_to(length)
            length -= len(piece)
            if stream and not stream.finished:
                stream.deliver(piece)
