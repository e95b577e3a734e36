"""TCP: listening, resolving, connecting, and the counted, paced pipe that libp2p's layers sit on."""

import errno
import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import trio

from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.network import Address
from p2pd.core.wakeup import Wakeup
from p2pd.net.errors import LinkError
from p2pd.net.transport.byte_queue import ByteQueue
from p2pd.net.transport.pacing import Pacer

RESOLVE_TIMEOUT_S = 10.0
CONNECT_TIMEOUT_S = 8.0
MAX_RESOLVED = 8

_BACKLOG = 4096
_STEP_BYTES = 256 << 10
_BULK_STEP_BYTES = 1 << 20
_PACED_STEPS_PER_S = 50
_MAX_UNSENT_BYTES = 8 << 20
_FAMILIES = {"4": socket.AF_INET, "6": socket.AF_INET6}


@dataclass
class BandwidthCaps:
    """Shared by every link, so that a change reaches them all."""

    upload: Pacer | None = None
    download: Pacer | None = None


def _address_of(name: tuple[str, int]) -> Address:
    host = ipaddress.ip_address(name[0].partition("%")[0])
    return Address(f"ip{host.version}", str(host), name[1])


def _step_bytes(pacer: Pacer | None) -> int:
    if pacer is None:
        return _BULK_STEP_BYTES
    return min(_STEP_BYTES, max(2048, int(pacer.per_s / _PACED_STEPS_PER_S)))


class Pipe:
    """Owns a socket and its buffers. Once it has failed, every call raises `LinkError`."""

    def __init__(self, sock: trio.socket.SocketType, remote: Address) -> None:
        self.remote = remote
        self.local = _address_of(sock.getsockname())
        self.caps = BandwidthCaps()
        self.inspect: Callable[[], None] = lambda: None  # runs before each read from the socket
        self.sent_bytes = self.received_bytes = 0
        self.heard_at = trio.current_time()
        self.failure: P2pdError | None = None
        self.closed = trio.Event()
        self._socket = sock
        self._buffer = self._unread = memoryview(bytearray())
        self._filled_bytes = 0
        self._unsent = ByteQueue()
        self._written = Wakeup()
        self._room = trio.lowlevel.ParkingLot()
        with suppress(OSError):  # a socket that is already reset says so at the first read
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Otherwise the kernel takes megabytes that a slow link needs minutes to send.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _STEP_BYTES)

    def fail(self, why: P2pdError) -> LinkError:
        """Close the socket. The first cause is the one that counts, and is returned for raising."""
        if self.failure is None:
            self.failure = why
            self._socket.close()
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

    async def _receive(self, wanted_bytes: int) -> None:
        held = len(self._unread)
        # The buffer grows with what the connection carries, so quiet ones and strangers cost little.
        size = max(wanted_bytes, min(2 * self._filled_bytes, _BULK_STEP_BYTES))
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        self._buffer[:held] = self._unread
        self._unread = self._buffer[:held]
        try:
            self.inspect()
            count = await self._socket.recv_into(self._buffer[held : held + _step_bytes(self.caps.download)])
        except P2pdError as error:
            raise self.fail(error) from None
        except (OSError, trio.ClosedResourceError):
            count = 0
        if not count:
            raise self.fail(LinkError("closed", "The peer closed the connection."))
        self.received_bytes += count
        self.heard_at = trio.current_time()
        self._filled_bytes = held + count
        self._unread = self._buffer[: self._filled_bytes]
        if self.caps.download:
            await self.caps.download.spend(count)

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
        except (OSError, trio.ClosedResourceError):
            pass
        finally:
            self.fail(LinkError("closed", "The peer closed the connection."))

    async def _send_step(self) -> None:
        step = self._unsent.take(_step_bytes(self.caps.upload))
        self._room.unpark_all()
        if self.caps.upload:
            await self.caps.upload.spend(sum(map(len, step)))
        while step:
            sent = await self._socket.sendmsg(step)
            self.sent_bytes += sent
            while step and sent >= len(step[0]):
                sent -= len(step.pop(0))
            if step:
                step[0] = step[0][sent:]


async def resolve(address: Address) -> list[Address]:
    """Asks the system each time, so that a name may move. It reads the hosts file, which libp2p does not."""
    if not address.is_name:
        return [address]
    family = _FAMILIES.get(address.family[-1], socket.AF_UNSPEC)
    why = "no name server answered"
    with trio.move_on_after(RESOLVE_TIMEOUT_S):
        try:
            found = await trio.socket.getaddrinfo(address.host, address.port, family, socket.SOCK_STREAM)
        except OSError as error:
            why = str(error.strerror)
        else:
            hosts = dict.fromkeys(_address_of((str(entry[4][0]), address.port)) for entry in found)
            return [host.of(address.peer_id) for host in hosts][:MAX_RESOLVED]
    raise LinkError(
        "unresolved",
        f"The name {address.host} does not resolve: {why}.",
        "Check its spelling and this machine's DNS, or use an IP address.",
    )


async def connect(address: Address) -> Pipe:
    """Connect to an IP address. The error tells a closed port from dropped packets from a missing route."""
    place = address.host_port
    try:
        with trio.move_on_after(CONNECT_TIMEOUT_S):
            sock = trio.socket.socket(_FAMILIES[address.family[-1]], socket.SOCK_STREAM)
            try:
                await sock.connect((address.host, address.port))
            except BaseException:
                sock.close()
                raise
            return Pipe(sock, address.of(None))
    except ConnectionRefusedError:
        raise LinkError(
            "port_closed",
            f"Nothing listens at {place}: the connection was refused.",
            "Check the port, and that `p2pd run` is running there.",
        ) from None
    except OSError as error:
        raise LinkError(
            "unreachable",
            f"Cannot reach {place}: {str(error.strerror).rpartition(': ')[2].lower()}.",
            "Check the address, that the machine is on, and this machine's network and firewall.",
        ) from None
    raise LinkError(
        "no_answer",
        f"{place} did not answer within {CONNECT_TIMEOUT_S:g} s: a firewall drops the packets, "
        "or the machine is off or behind NAT.",
        f"Open TCP port {address.port} in its firewall or security group, or forward it on its router.",
    )


class Port:
    """Owns a listening socket. It is not shared: a second listener on the port is an error."""

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        self.address = _address_of(sock.getsockname())

    @classmethod
    async def open(cls, text: str) -> "Port":
        try:
            address = (await resolve(Address.parse(text)))[0]
            (listener,) = await trio.open_tcp_listeners(address.port, host=address.host, backlog=_BACKLOG)
        except LinkError as error:
            raise UsageError("bad_listen", error.message, "Correct `listen` in node.toml.") from None
        except OSError as error:
            raise _cannot_listen(address, error) from None
        return cls(listener.socket)

    async def accept(self) -> Pipe:
        while True:
            try:
                sock, name = await self._socket.accept()
            except OSError:  # out of files, or the caller already left
                await trio.sleep(0.1)
            else:
                return Pipe(sock, _address_of(name))

    def close(self) -> None:
        self._socket.close()


def _cannot_listen(address: Address, error: OSError) -> UsageError:
    if error.errno == errno.EADDRINUSE:
        return UsageError(
            "port_busy",
            f"Port {address.port} is already in use on {address.host}.",
            "Stop the program that holds it, or choose another with `listen` in node.toml.",
        )
    return UsageError(
        "bad_listen",
        f"Cannot listen on {address.host_port}: {error.strerror}.",
        "`listen` in node.toml takes this machine's own addresses and, unless you are root, a port above "
        "1023. An outside address belongs in `announce`.",
    )
