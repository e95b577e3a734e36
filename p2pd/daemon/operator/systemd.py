"""Telling systemd how the daemon is. Without systemd all of this does nothing."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable

import trio

from p2pd.core.text import printable

_STATUS_S = 1.0
_PATIENCE_S = 10.0


def logs_to_journal() -> bool:
    info = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"


class Notifier:
    """Owns systemd's socket and the watchdog's beat."""

    def __init__(self) -> None:
        # Taken out of the environment, so that the learner's libraries cannot speak for the daemon.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watchdog_us = os.environ.pop("WATCHDOG_USEC", "")
        self._beat_s = min(_STATUS_S, int(watchdog_us) / 3e6) if watchdog_us.isdecimal() else _STATUS_S

    def send(self, *lines: str, patience_s: float = _PATIENCE_S) -> None:
        """It waits for room in systemd's queue: a lost READY=1 would fail the start or the reload."""
        if self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
                sock.settimeout(patience_s)
                sock.connect(self._address)
                sock.send("\n".join(lines).encode())

    async def beat(self, status_line: Callable[[], str]) -> None:
        """Feed the watchdog. This runs on the event loop, so a stuck loop starves it."""
        while self._address:
            self.send("WATCHDOG=1", f"STATUS={printable(status_line(), 200)}", patience_s=0)
            await trio.sleep(self._beat_s)
