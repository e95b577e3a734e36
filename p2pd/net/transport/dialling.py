"""Opening a pipe to an address: TCP or a proxy's tunnel, then TLS and WebSocket if the address has them."""

import trio

from p2pd.core.network import Address
from p2pd.core.proxy import Proxy
from p2pd.net.errors import LinkError
from p2pd.net.transport.carriers import BROKEN, Carrier, StreamCarrier
from p2pd.net.transport.pipe import Pipe
from p2pd.net.transport.sockets import connect, open_socket, pipe_on
from p2pd.net.transport.tls import start_tls
from p2pd.net.transport.tunnels import cut_by, open_tunnel
from p2pd.net.transport.websocket import open_websocket

WEBSOCKET_TIMEOUT_S = 20.0


async def pipe_to(address: Address, host: Address) -> Pipe:
    """Without a proxy. `host` is one of those that the address resolves to."""
    if not address.web:
        return await connect(host)
    sock = await open_socket(host)
    carrier = await _websocket(trio.SocketStream(sock), sock, address, _no_websocket(address))
    return pipe_on(sock, address, carrier)


async def pipe_through(proxy: Proxy, address: Address) -> Pipe:
    stream, sock = await open_tunnel(proxy, address)
    carrier: Carrier | None = None
    if address.web:
        carrier = await _websocket(stream, sock, address, cut_by(proxy, address))
    elif isinstance(stream, trio.SSLStream):
        carrier = StreamCarrier(stream, sock)
    pipe = pipe_on(sock, address, carrier)
    pipe.proxy = proxy
    return pipe


async def _websocket(
    stream: trio.abc.Stream, sock: trio.socket.SocketType, address: Address, if_cut: LinkError
) -> Carrier:
    try:
        with trio.move_on_after(WEBSOCKET_TIMEOUT_S):
            if address.web == "wss":
                stream = await start_tls(stream, address.host, address.place)
            return await open_websocket(stream, sock, address)
        raise _no_websocket(address)
    except BaseException as error:
        sock.close()
        if isinstance(error, (EOFError, *BROKEN)):
            raise if_cut from None
        raise


def _no_websocket(address: Address) -> LinkError:
    return LinkError(
        "no_websocket",
        f"{address.place} took the connection, and no WebSocket handshake followed.",
        "Check the port, and whether it takes ws:// or wss://.",
    )
