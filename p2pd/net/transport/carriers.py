"""What a pipe's bytes travel on. WebSocket and relayed circuits are carriers too, in their own modules."""

from abc import ABC, abstractmethod

import trio

# What a socket, or TLS over one, raises when the connection is gone.
BROKEN = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class Carrier(ABC):
    """One task may receive while another sends. The counts include the carrier's own framing."""

    sent_bytes = 0
    received_bytes = 0

    @abstractmethod
    async def receive_into(self, buffer: memoryview) -> int:
        """How much came, which is 0 if it was all framing. At the end it raises `EOFError` or `BROKEN`."""

    @abstractmethod
    async def send(self, parts: list[memoryview]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """At once, and so that waiting calls raise."""


class SocketCarrier(Carrier):
    """Owns a TCP socket, and copies nothing."""

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self.socket = sock

    async def receive_into(self, buffer: memoryview) -> int:
        count = await self.socket.recv_into(buffer)
        if not count:
            raise EOFError
        self.received_bytes += count
        return count

    async def send(self, parts: list[memoryview]) -> None:
        while parts:
            sent = await self.socket.sendmsg(parts)
            self.sent_bytes += sent
            while parts and sent >= len(parts[0]):
                sent -= len(parts.pop(0))
            if parts:
                parts[0] = parts[0][sent:]

    def close(self) -> None:
        self.socket.close()


class StreamCarrier(Carrier):
    """Owns a stream over a TCP socket, which may be TLS."""

    def __init__(self, stream: trio.abc.Stream, sock: trio.socket.SocketType) -> None:
        self._stream = stream
        self._socket = sock

    async def receive_into(self, buffer: memoryview) -> int:
        data = await self._receive(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    async def send(self, parts: list[memoryview]) -> None:
        await self._send(b"".join(parts))

    def close(self) -> None:
        self._socket.close()

    async def _receive(self, limit_bytes: int) -> bytes | bytearray:
        data = await self._stream.receive_some(limit_bytes)
        if not data:
            raise EOFError
        self.received_bytes += len(data)
        return data

    async def _send(self, data: bytes) -> None:
        await self._stream.send_all(data)
        self.sent_bytes += len(data)
