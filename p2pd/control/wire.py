"""The control socket's framing: one JSON object a line, in each direction."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError, UsageError

VERSION = 1
MAX_LINE_BYTES = 32 << 20
_MAX_SOCKET_PATH_BYTES = 100


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, **message}, separators=(",", ":")).encode() + b"\n"


def request_line(request: Record) -> bytes:
    return _line(request.model_dump(mode="json"))


def result_line(result: Record) -> bytes:
    return _line({"result": result.model_dump(mode="json")})


def error_line(error: P2pdError) -> bytes:
    fields = {"reason": error.reason, "message": error.message, "remedy": error.remedy}
    return _line({"error": fields | {"exit_code": error.exit_code}})


def read_result(line: bytes) -> Any:
    """The result in a line from the daemon, or the error in it, raised."""
    message = json.loads(line)
    if error := message.get("error"):
        kind = UsageError if error["exit_code"] == UsageError.exit_code else P2pdError
        raise kind(error["reason"], error["message"], error["remedy"])
    return message["result"]


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for `path` that fits a Unix socket address, however deep the home lies."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
