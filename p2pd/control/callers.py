"""Who may use the control socket. The kernel names the caller, so a loosened file mode opens nothing."""

import os
import socket
import struct
from array import array
from pathlib import Path

import trio

from p2pd.core.errors import UsageError

_SO_PEERGROUPS = 59
_MAX_OPTION_BYTES = 1024  # Python's limit, which is 256 groups


def check_caller(connection: trio.socket.SocketType, group: int) -> None:
    """Allow root, the daemon's own user and members of `group`."""
    _, user, primary = _credentials(connection)
    if user in (0, os.geteuid()) or primary == group:
        return
    try:
        groups = array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_OPTION_BYTES))
    except OSError:
        groups = array("I")
    if group not in groups:
        raise UsageError(
            "not_allowed",
            "You may not use this daemon.",
            "Run as its user, or join its home's group and log in again.",
        )


def caller_sees(connection: trio.socket.SocketType, path: Path) -> bool:
    """Whether that path is the same file for the caller. False if the kernel will not tell."""
    pid, _, _ = _credentials(connection)
    try:
        return path.samefile(f"/proc/{pid}/root{path}")
    except OSError:
        return False


def _credentials(connection: trio.socket.SocketType) -> tuple[int, int, int]:
    """The caller's process, user and group."""
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
