"""The daemon's end of the control socket. Each client has a task of its own, so none can hold up another."""

import json
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import trio
from pydantic import TypeAdapter, ValidationError

from p2pd.control import wire
from p2pd.control.callers import caller_sees, check_caller
from p2pd.control.socket_place import listening
from p2pd.core.canonical import Record, first_problem
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.text import printable

MAX_CLIENTS = 128

T = TypeVar("T")
# Given a request and its connection, returns the answer, or None if it has conducted a session instead.
Handler = Callable[[Any, "ControlConnection"], Awaitable[Record | None]]


class ControlConnection:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._buffer = bytearray()

    def caller_sees(self, path: Path) -> bool:
        return caller_sees(self._stream.socket, path)

    async def receive(self) -> dict[str, Any] | None:
        """The next request, or None once the client has left."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if searched > wire.MAX_LINE_BYTES:
                raise UsageError("bad_request", f"A request may have {wire.MAX_LINE_BYTES} bytes at most.")
            try:
                data = await self._stream.receive_some(1 << 16)
            except trio.BrokenResourceError:
                data = b""
            if not data:
                return None
            self._buffer += data
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise UsageError(
                "bad_request", "A request is one JSON object on one line.", 'Try {"op":"status"}.'
            )
        if message.pop("version", wire.VERSION) != wire.VERSION:
            raise UsageError(
                "control_version",
                f"This daemon speaks version {wire.VERSION}.",
                "Restart it after an upgrade.",
            )
        return message

    async def send(self, answer: Record | P2pdError) -> None:
        line = wire.error_line(answer) if isinstance(answer, P2pdError) else wire.result_line(answer)
        try:
            await self._stream.send_all(line)
        except trio.BrokenResourceError:
            return  # what it sent before leaving still counts, and `receive` then reports the end


def parse(message: dict[str, Any], kind: TypeAdapter[T]) -> T:
    try:
        return kind.validate_json(json.dumps(message))
    except ValidationError as error:
        raise UsageError("bad_request", f"Not a valid request: {first_problem(error)}.") from None
    except RecursionError:
        raise UsageError("bad_request", "The request is nested too deeply.") from None


async def serve(
    home: Home,
    handlers: Mapping[type[Record], Handler],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """The caller holds the home's lock."""
    by_op = {kind.model_fields["op"].default: (TypeAdapter(kind), call) for kind, call in handlers.items()}
    clients, group = trio.CapacityLimiter(MAX_CLIENTS), home.path.stat().st_gid

    async def answer(message: dict[str, Any], connection: ControlConnection) -> Record | None:
        op = message.get("op")
        if not isinstance(op, str) or op not in by_op:
            raise UsageError(
                "unknown_op", f"There is no op {printable(repr(op), 40)}.", f"Use one of: {', '.join(by_op)}."
            )
        kind, handler = by_op[op]
        return await handler(parse(message, kind), connection)

    async def talk(stream: trio.SocketStream) -> None:
        connection = ControlConnection(stream)
        try:
            check_caller(stream.socket, group)
            if not clients.available_tokens:
                raise P2pdError("too_many_clients", f"The daemon has {MAX_CLIENTS} clients.", "Close some.")
            async with clients:
                while (message := await connection.receive()) is not None:
                    if (result := await answer(message, connection)) is None:
                        return
                    await connection.send(result)
        except P2pdError as error:
            await connection.send(error)
        except OSError as error:
            await connection.send(
                P2pdError("os_error", f"The daemon met an error: {error}.", "Check its disk.")
            )

    with listening(home, MAX_CLIENTS) as listener:
        task_status.started()
        await trio.serve_listeners(talk, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])
