"""A tunnel through an HTTP or SOCKS5 proxy, which resolves the name. No error quotes the proxy's words."""

import base64
from http import HTTPStatus
from typing import cast

import h11
import trio
from python_socks import ProxyConnectionError, ProxyError, ProxyType
from python_socks.async_.trio.v2 import Proxy as SocksProxy

from p2pd.core.network import Address
from p2pd.core.proxy import Proxy
from p2pd.net.errors import LinkError
from p2pd.net.transport.carriers import BROKEN
from p2pd.net.transport.tls import start_tls
from p2pd.net.transport.websocket import status_text

TUNNEL_TIMEOUT_S = 20.0

_CHECK_PROXY = "Check the proxy's address in `proxy` in node.toml, or in the environment."
_SOCKS_NOT_ALLOWED = 2

Tunnel = tuple[trio.abc.Stream, trio.socket.SocketType]


async def open_tunnel(proxy: Proxy, address: Address) -> Tunnel:
    with trio.move_on_after(TUNNEL_TIMEOUT_S):
        return await (_socks if proxy.scheme == "socks5" else _http)(proxy, address)
    raise LinkError(
        "proxy_silent",
        f"The proxy {proxy} made no tunnel to {address.host_port} within {TUNNEL_TIMEOUT_S:g} s.",
        f"Either it or that node does not answer. {_CHECK_PROXY}",
    )


def cut_by(proxy: Proxy, address: Address) -> LinkError:
    return LinkError(
        "proxy_cut",
        f"The proxy {proxy} cut the connection to {address.host_port} before the handshake was over.",
        "It may pass nothing but TLS: dial a member's wss:// address. Else check that the node is running.",
    )


async def _http(proxy: Proxy, address: Address) -> Tunnel:
    """Not python-socks's, which takes one read for the whole answer: that may be less, or more."""
    try:
        plain = await trio.open_tcp_stream(proxy.host, proxy.port)
    except OSError as error:
        raise _unreachable(proxy, error) from None
    try:
        stream = await start_tls(plain, proxy.host, str(proxy)) if proxy.scheme == "https" else plain
        status = await _ask_to_connect(stream, proxy, address)
        if status in (HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, HTTPStatus.UNAUTHORIZED):
            raise _wants_password(proxy)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED:
            raise _cannot_reach(proxy, address, status_text(status))
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            raise _refuses(proxy, address, status_text(status))
    except BaseException as error:
        plain.socket.close()
        if isinstance(error, (EOFError, *BROKEN)):
            raise _hung_up(proxy) from None
        if isinstance(error, h11.RemoteProtocolError):
            raise _not_a_proxy(proxy) from None
        raise
    return stream, plain.socket


async def _ask_to_connect(stream: trio.abc.Stream, proxy: Proxy, address: Address) -> int:
    headers = [("Host", address.host_port)]
    if proxy.user:
        credentials = base64.b64encode(f"{proxy.user}:{proxy.password}".encode(errors="surrogateescape"))
        headers.append(("Proxy-Authorization", f"Basic {credentials.decode()}"))
    client = h11.Connection(h11.CLIENT)
    request = h11.Request(method="CONNECT", target=address.host_port, headers=headers)
    await stream.send_all(client.send(request) + client.send(h11.EndOfMessage()))
    while not isinstance(event := client.next_event(), h11.Response):
        if event is h11.NEED_DATA:
            byte = await stream.receive_some(1)  # what follows the answer is the peer's
            if not byte:
                raise EOFError
            client.receive_data(bytes(byte))
    return event.status_code


async def _socks(proxy: Proxy, address: Address) -> Tunnel:
    client = SocksProxy(ProxyType.SOCKS5, proxy.host, proxy.port, proxy.user, proxy.password, rdns=True)
    try:
        stream = cast(trio.SocketStream, (await client.connect(address.host, address.port)).trio_stream)
    except ProxyConnectionError as error:
        raise _unreachable(proxy, cast(OSError, error.__cause__)) from None
    except ProxyError as error:
        why = str(error).lower()  # the library's words
        if error.error_code == _SOCKS_NOT_ALLOWED:
            raise _refuses(proxy, address, why) from None
        if error.error_code:
            raise _cannot_reach(proxy, address, why) from None
        if "authentication" in why:
            raise _wants_password(proxy) from None
        raise (_hung_up(proxy) if "closed" in why else _not_a_proxy(proxy)) from None
    except BROKEN:
        raise _hung_up(proxy) from None
    except ValueError:  # an address in its answer that is none
        raise _not_a_proxy(proxy) from None
    return stream, stream.socket


def _unreachable(proxy: Proxy, error: BaseException) -> LinkError:
    while error.__cause__ or isinstance(error, BaseExceptionGroup):  # trio sums up each host's failure
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error
    why = str(getattr(error, "strerror", error)).rpartition(": ")[2].lower()
    return LinkError("proxy_unreachable", f"Cannot reach the proxy {proxy}: {why}.", _CHECK_PROXY)


def _hung_up(proxy: Proxy) -> LinkError:
    message = f"The proxy {proxy} closed the connection without an answer."
    return LinkError("proxy_cut", message, f"It may be of another kind, or not serve you. {_CHECK_PROXY}")


def _not_a_proxy(proxy: Proxy) -> LinkError:
    kind = "a SOCKS5" if proxy.scheme == "socks5" else "an HTTP"
    return LinkError("not_a_proxy", f"What answers at {proxy} is not {kind} proxy.", _CHECK_PROXY)


def _wants_password(proxy: Proxy) -> LinkError:
    what = "does not accept the user and password" if proxy.user else "wants a user and password"
    form = str(proxy).replace("://", "://USER:PASSWORD@")
    return LinkError("proxy_password", f"The proxy {proxy} {what}.", f"Give the proxy as {form}.")


def _refuses(proxy: Proxy, address: Address, why: str) -> LinkError:
    remedy = "Ask its administrator to allow that address."
    if address.port != 443:
        remedy = "Many proxies allow only port 443. Have a member take wss:// there, and dial that."
    return LinkError("proxy_refused", f"The proxy {proxy} refuses {address.host_port}: {why}.", remedy)


def _cannot_reach(proxy: Proxy, address: Address, why: str) -> LinkError:
    return LinkError(
        "proxy_no_route",
        f"The proxy {proxy} cannot reach {address.host_port}: {why}.",
        "Check that address, and that `p2pd run` is running there.",
    )
