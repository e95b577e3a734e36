"""One writer of a home's history at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.file_system import check_file_system
from p2pd.core.files import is_locked
from p2pd.core.home import Home
from p2pd.core.lease import leased, refuse_if_elsewhere


@contextmanager
def locked(home: Home) -> Iterator[None]:
    """The kernel drops the lock with its holder, so a killed daemon leaves nothing stale on its machine."""
    try:
        descriptor = os.open(home.lock_file, os.O_RDWR | os.O_CREAT, 0o660)
    except PermissionError:
        raise UsageError(
            "home_unreadable", f"You may not write to {home.path}.", "Run as its user."
        ) from None
    with os.fdopen(descriptor, "r+b", buffering=0) as file:
        refuse_if_elsewhere(home)
        check_file_system(home.path)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = "unknown"
            with suppress(PermissionError):  # on SMB a lock forbids reading too
                holder = file.read(10).decode(errors="replace").strip()
            raise P2pdError(
                "already_running",
                f"A daemon is already running on {home.path} (process {holder}).",
                "Stop it first, or give this one its own --home.",
            ) from None
        file.write(f"{os.getpid():<10}".encode())
        with leased(home):
            yield


@contextmanager
def changing_runs(home: Home) -> Iterator[None]:
    """Tells commands that the daemon is gone only for a moment."""
    with home.changing_file.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that is being started has the file open too


def is_changing_runs(home: Home) -> bool:
    return is_locked(home.changing_file)
