"""The counted, paced pipe of bytes that libp2p's layers sit on."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from p2pd.core.errors import P2pdError
from p2pd.core.network import Address
from p2pd.core.proxy import Proxy
from p2pd.core.wakeup import Wakeup
from p2pd.net.errors import LinkError
from p2pd.net.transport.byte_queue import ByteQueue
from p2pd.net.transport.carriers import BROKEN, Carrier
from p2pd.net.transport.pacing import Pacer

STEP_BYTES = 256 << 10

_BULK_STEP_BYTES = 1 << 20
_PACED_STEPS_PER_S = 50
_MAX_UNSENT_BYTES = 8 << 20
_OPENING_BYTES = 5


@dataclass
class BandwidthCaps:
    """Shared by every link, so that a change reaches them all."""

    upload: Pacer | None = None
    download: Pacer | None = None


def _step_bytes(pacer: Pacer | None) -> int:
    if pacer is None:
        return _BULK_STEP_BYTES
    return min(STEP_BYTES, max(2048, int(pacer.per_s / _PACED_STEPS_PER_S)))


def _hung_up() -> LinkError:
    return LinkError("closed", "The peer closed the connection.")


class Pipe:
    """Owns a carrier and its buffers. Once it has failed, every call raises `LinkError`."""

    def __init__(self, carrier: Carrier, remote: Address, local: Address) -> None:
        self.carrier = carrier
        self.remote = remote  # of a relayed pipe, the relay's
        self.local = local
        self.proxy: Proxy | None = None  # that this node dialled through
        self.relay: str | None = None  # the member that carries it
        self.punched = False  # both sides dialled at once, so `remote` is of no use afterwards
        self.caps = BandwidthCaps()
        self.capped_below = False  # it runs inside a connection that is under the caps already
        self.inspect: Callable[[], None] = lambda: None  # runs before each read from the carrier
        self.opening = b""  # the first bytes received, which tell what answered
        self.heard_at = trio.current_time()
        self.failure: P2pdError | None = None
        self.closed = trio.Event()
        self._buffer = self._unread = memoryview(bytearray())
        self._filled_bytes = 0
        self._unsent = ByteQueue()
        self._written = Wakeup()
        self._room = trio.lowlevel.ParkingLot()

    @property
    def sent_bytes(self) -> int:
        return self.carrier.sent_bytes

    @property
    def received_bytes(self) -> int:
        return self.carrier.received_bytes

    def fail(self, why: P2pdError) -> LinkError:
        """Close the carrier. The first cause is the one that counts, and is returned for raising."""
        if self.failure is None:
            self.failure = why
            self.carrier.close()
            self.closed.set()
            self._written.set()
            self._room.unpark_all()
        return LinkError(self.failure.reason, self.failure.message, self.failure.remedy)

    async def read(self, n: int) -> bytes:
        """Exactly `n` bytes, which is what every reader above asks for."""
        return bytes(await self.view(n))

    async def view(self, n: int) -> memoryview:
        """As `read`, without the copy. The next read overwrites it."""
        while len(self._unread) < n:
            await self._receive(n)
        view, self._unread = self._unread[:n], self._unread[n:]
        return view

    async def wait_for_bytes(self) -> None:
        while not self._unread:
            await self._receive(1)

    async def _receive(self, wanted_bytes: int) -> None:
        held = len(self._unread)
        # The buffer grows with what the connection carries, so quiet ones and strangers cost little.
        size = max(wanted_bytes, min(2 * self._filled_bytes, _BULK_STEP_BYTES))
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        self._buffer[:held] = self._unread
        self._unread = self._buffer[:held]
        before_bytes = self.received_bytes
        try:
            self.inspect()
            room = self._buffer[held : held + _step_bytes(self.caps.download)]
            count = await self.carrier.receive_into(room)
        except P2pdError as error:
            raise self.fail(error) from None
        except (EOFError, *BROKEN):
            raise self.fail(_hung_up()) from None
        if len(self.opening) < _OPENING_BYTES:
            self.opening += room[: min(count, _OPENING_BYTES)]
        self.heard_at = trio.current_time()
        self._filled_bytes = held + count
        self._unread = self._buffer[: self._filled_bytes]
        if self.caps.download:
            await self.caps.download.spend(self.received_bytes - before_bytes)

    async def write(self, data: bytes) -> None:
        self.put(data)

    def put(self, *parts: bytes) -> None:
        """Never waits, so a cancelled writer cannot leave half a Noise record. Pace with `wait_for_room`."""
        if self.failure or self._unsent.size_bytes > _MAX_UNSENT_BYTES:
            raise self.fail(LinkError("stalled", "The peer stopped reading."))
        for part in parts:
            self._unsent.add(part)
        self._written.set()

    async def wait_for_room(self) -> None:
        full_bytes = 2 * _step_bytes(self.caps.upload) if self.caps.upload else _BULK_STEP_BYTES
        while self._unsent.size_bytes >= full_bytes and not self.failure:
            await self._room.park()

    async def close(self) -> None:
        self.fail(LinkError("closed", "The connection was closed."))

    async def pump(self) -> None:
        """Send what is written, until the pipe fails."""
        try:
            while not self.failure:
                await self._written.wait()
                while self._unsent.size_bytes and not self.failure:
                    await self._send_step()
        except LinkError as error:
            self.fail(error)
        except BROKEN:
            pass
        finally:
            self.fail(_hung_up())

    async def _send_step(self) -> None:
        step = self._unsent.take(_step_bytes(self.caps.upload))
        self._room.unpark_all()
        if self.caps.upload:
            await self.caps.upload.spend(sum(map(len, step)))
        await self.carrier.send(step)
