"""TCP: listening, resolving and connecting."""

import errno
import ipaddress
import socket
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import trio

from p2pd.core.errors import UsageError
from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.transport.carriers import Carrier, SocketCarrier
from p2pd.net.transport.pipe import STEP_BYTES, Pipe

RESOLVE_TIMEOUT_S = 10.0
CONNECT_TIMEOUT_S = 8.0
MAX_RESOLVED = 8

_BACKLOG = 4096
_FAMILIES = {"4": socket.AF_INET, "6": socket.AF_INET6}


def _address_of(name: tuple[str, int]) -> Address:
    host = ipaddress.ip_address(name[0].partition("%")[0])
    return Address(f"ip{host.version}", str(host), name[1])


def tune(sock: trio.socket.SocketType) -> None:
    with suppress(OSError):  # a socket that is already reset says so at the first read
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Otherwise the kernel takes megabytes that a slow link needs minutes to send.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, STEP_BYTES)


def pipe_on(sock: trio.socket.SocketType, remote: Address, carrier: Carrier | None = None) -> Pipe:
    tune(sock)
    return Pipe(carrier or SocketCarrier(sock), remote.of(None), _address_of(sock.getsockname()))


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


async def connect(address: Address, source: Address | None = None) -> Pipe:
    return pipe_on(await open_socket(address, source), address)


async def _bind_shared(sock: trio.socket.SocketType, address: Address) -> None:
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        sock.setsockopt(socket.SOL_SOCKET, option, 1)
    await sock.bind((address.host, address.port))


async def open_socket(address: Address, source: Address | None = None) -> trio.socket.SocketType:
    """Connect to an IP address. The error tells a closed port from dropped packets from a missing route.

    Several connections may share a `source`, which is what hole punching rests on.
    """
    place = address.host_port
    try:
        with trio.move_on_after(CONNECT_TIMEOUT_S):
            sock = trio.socket.socket(_FAMILIES[address.family[-1]], socket.SOCK_STREAM)
            try:
                if source:
                    await _bind_shared(sock, source)
                await sock.connect((address.host, address.port))
            except BaseException:
                sock.close()
                raise
            return sock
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
    """Owns a listening socket."""

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        self.address = _address_of(sock.getsockname())

    @classmethod
    async def open(cls, text: str) -> "Port":
        """Not shared: a second listener on the port is an error."""
        try:
            address = (await resolve(Address.parse(text)))[0]
            (listener,) = await trio.open_tcp_listeners(address.port, host=address.host, backlog=_BACKLOG)
        except LinkError as error:
            raise UsageError("bad_listen", error.message, "Correct `listen` in node.toml.") from None
        except OSError as error:
            raise _cannot_listen(address, error) from None
        return cls(listener.socket)

    @classmethod
    async def shared(cls, address: Address) -> "Port":
        """On a port that connections are dialled from. Raises `OSError`."""
        sock = trio.socket.socket(_FAMILIES[address.family[-1]], socket.SOCK_STREAM)
        try:
            await _bind_shared(sock, address)
            sock.listen()
        except BaseException:
            sock.close()
            raise
        return cls(sock)

    async def accept(self) -> Pipe:
        while True:
            try:
                sock, name = await self._socket.accept()
            except OSError:  # out of files, or the caller already left
                await trio.sleep(0.1)
            else:
                return pipe_on(sock, _address_of(name))

    def close(self) -> None:
        self._socket.close()


async def open_ports(listen: Iterable[str], stack: ExitStack) -> tuple[list[Port], tuple[str, ...]]:
    """The ports, and `listen` as it was bound. A port takes TCP and WebSocket, so it may come twice."""
    ports: dict[str, Port] = {}
    bound = []
    for address in map(Address.parse, dict.fromkeys(listen)):
        place = str(replace(address, web="", path=""))
        if place not in ports:
            ports[place] = stack.enter_context(closing(await Port.open(place)))
        bound.append(str(replace(ports[place].address, web=address.web, path=address.path)))
    return list(ports.values()), tuple(bound)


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
