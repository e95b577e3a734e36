"""WebSocket as libp2p uses it: a stream of bytes in binary messages, whose boundaries mean nothing."""

import logging
import re
import socket
import ssl
from dataclasses import replace
from http import HTTPStatus

import trio
from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, Frame
from websockets.http11 import Request
from websockets.protocol import Protocol, State
from websockets.server import ServerProtocol
from websockets.uri import WebSocketURI

from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.transport.byte_queue import ByteQueue
from p2pd.net.transport.carriers import SocketCarrier, StreamCarrier
from p2pd.net.transport.pipe import Pipe
from p2pd.net.transport.sockets import tune

MAX_HEAD_BYTES = 16 << 10
MAX_FRAME_BYTES = 4 << 20

_STEP_BYTES = 256 << 10  # small enough for a frame's several copies to stay in the processor's cache
_LEAST_READ_BYTES = 2048
_TLS_HANDSHAKE, _HTTP_GET = b"\x16", b"G"
_NO_TLS = b"HTTP/1.1 400 Bad Request\r\n\r\n"  # as web servers answer it, so the dialer can say what is wrong
_STATUS_LINE = re.compile(rb"HTTP/[0-9.]+ ([0-9]{3})")

logging.getLogger("websockets").setLevel(logging.CRITICAL)  # it logs what strangers send


class WebSocketCarrier(StreamCarrier):
    """Owns an open WebSocket, and what has been unframed and not yet taken."""

    def __init__(self, stream: trio.abc.Stream, sock: trio.socket.SocketType, protocol: Protocol) -> None:
        super().__init__(stream, sock)
        self._protocol = protocol
        self._payload = ByteQueue()
        self._sending = trio.StrictFIFOLock()
        self._unframe()  # what came along with the handshake

    async def receive_into(self, buffer: memoryview) -> int:
        if not self._payload.size_bytes:
            self._require_open()
            self._protocol.receive_data(await self._receive(_clamp(len(buffer))))
            self._unframe()
            await self._flush()  # the answer to a ping
        count = 0
        for piece in self._payload.take(len(buffer)):
            buffer[count : count + len(piece)] = piece
            count += len(piece)
        return count

    async def send(self, parts: list[memoryview]) -> None:
        batch: list[memoryview] = []
        size_bytes = 0
        for index, part in enumerate(parts, start=1):
            batch.append(part)
            size_bytes += len(part)
            if size_bytes >= _STEP_BYTES or index == len(parts):
                self._require_open()
                self._protocol.send_binary(b"".join(batch))
                await self._flush()
                batch, size_bytes = [], 0

    def _require_open(self) -> None:
        if self._protocol.state is not State.OPEN:
            raise trio.BrokenResourceError

    def _unframe(self) -> None:
        for event in self._protocol.events_received():
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._payload.add(memoryview(event.data))

    async def _flush(self) -> None:
        if data := b"".join(self._protocol.data_to_send()):
            async with self._sending:
                await self._send(data)


def _clamp(size_bytes: int) -> int:
    return min(max(size_bytes, _LEAST_READ_BYTES), _STEP_BYTES)


async def _read_head(stream: trio.abc.Stream, start: bytes) -> bytes:
    """Up to the end of the headers, and perhaps beyond. It stops early unless they begin with `start`."""
    data = b""
    while b"\r\n\r\n" not in data and start.startswith(data[: len(start)]) and len(data) < MAX_HEAD_BYTES:
        more = await stream.receive_some(MAX_HEAD_BYTES - len(data))
        if not more:
            raise EOFError
        data += more
    return data


def status_text(status: int) -> str:
    """The standard words, and never the server's own."""
    return next((f"{status} {each.phrase}" for each in HTTPStatus if each == status), str(status))


async def open_websocket(
    stream: trio.abc.Stream, sock: trio.socket.SocketType, address: Address
) -> WebSocketCarrier:
    """The client's side. Raises `EOFError` or `BROKEN` if the other side merely hangs up."""
    uri = WebSocketURI(address.web == "wss", address.host, address.port, f"/{address.path}", "")
    protocol = ClientProtocol(uri, max_size=MAX_FRAME_BYTES)
    protocol.send_request(protocol.connect())
    await stream.send_all(b"".join(protocol.data_to_send()))
    head = await _read_head(stream, b"HTTP/")
    status = _STATUS_LINE.match(head)
    if status and int(status[1]) != HTTPStatus.SWITCHING_PROTOCOLS:
        raise _turned_away(address, int(status[1]))
    protocol.receive_data(head)
    if protocol.state is not State.OPEN:
        raise LinkError(
            "no_websocket",
            f"{address.place} took the connection, and does not speak WebSocket.",
            "Check the port. A node of release 0.1.0 takes plain TCP only: dial it without ws://.",
        )
    return WebSocketCarrier(stream, sock, protocol)


def _turned_away(address: Address, status: int) -> LinkError:
    answer = f"The web server at {address.place} answered {status_text(status)}"
    if status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT):
        return LinkError(
            "node_behind_is_down",
            f"{answer}: the node behind it does not answer.",
            "Check that `p2pd run` is running there, on the port that the reverse proxy passes to.",
        )
    if status in (HTTPStatus.UPGRADE_REQUIRED, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED):
        return LinkError(
            "no_upgrade",
            f"{answer}: a reverse proxy passed the request on without its WebSocket headers.",
            "Have it pass `Upgrade` and `Connection`, over HTTP/1.1. docs/networking.md shows how.",
        )
    remedy = "Check the host, port and path, and that the server passes that path to the node."
    if address.web == "ws" and status in (301, 302, 307, 308, HTTPStatus.BAD_REQUEST):
        remedy = f"It may want TLS: try wss://. {remedy}"
    return LinkError("not_p2pd", f"{answer}, and is no p2pd node.", remedy)


async def answer_websocket(pipe: Pipe, tls: ssl.SSLContext | None) -> None:
    """If an accepted pipe begins with TLS or HTTP, put a WebSocket under it. Raises if none comes of it."""
    if not isinstance(pipe.carrier, SocketCarrier):
        return
    sock = pipe.carrier.socket
    first = await sock.recv(1, socket.MSG_PEEK)
    if first not in (_TLS_HANDSHAKE, _HTTP_GET):
        return
    secure = tls if first == _TLS_HANDSHAKE else None
    if first == _TLS_HANDSHAKE and not secure:
        await sock.recv(MAX_HEAD_BYTES)  # closing with that unread would reset the connection
        await sock.send(_NO_TLS)
        raise EOFError
    stream: trio.abc.Stream = trio.SocketStream(sock)
    tune(sock)  # the stream has set options of its own
    if secure:
        stream = trio.SSLStream(stream, secure, server_side=True, https_compatible=True)
    protocol = ServerProtocol(max_size=MAX_FRAME_BYTES)
    protocol.receive_data(await _read_head(stream, b"GET "))
    match protocol.events_received():
        case [Request() as request]:
            protocol.send_response(protocol.accept(request))
            await stream.send_all(b"".join(protocol.data_to_send()))
    if protocol.state is not State.OPEN:
        raise EOFError
    pipe.carrier = WebSocketCarrier(stream, sock, protocol)
    pipe.remote = replace(pipe.remote, web="wss" if secure else "ws")
