"""How the daemon's tasks take turns at the store, and what they do when it cannot be written."""

import errno
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import structlog
import trio

from p2pd.core.wakeup import Wakeup

log = structlog.get_logger()

RETRY_S = 0.5
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Disk:
    def __init__(self) -> None:
        self.trouble: str | None = None  # why the node is paused
        self.full = False
        self.chores = Wakeup()  # wakes the keeper
        self.minting = 0
        self._pruning = trio.Lock()

    def failed(self, error: OSError) -> None:
        """Pause the node. The keeper lifts the pause once the disk can be written again."""
        if not isinstance(error, FileNotFoundError):  # a damaged input was set aside; the keeper mends that
            self.pause(f"The disk cannot be written ({error.strerror}).", full=error.errno in _NO_ROOM)
        self.chores.set()

    def pause(self, trouble: str, *, full: bool) -> None:
        self.full |= full
        if self.trouble is None:
            log.warning("paused", why=trouble)
            self.trouble = trouble

    def resume(self) -> None:
        self.trouble, self.full = None, False
        log.info("resumed")

    async def insist(self, write: Callable[[], object]) -> None:
        """Run a write that must not be skipped, until it succeeds."""
        while True:
            try:
                await trio.to_thread.run_sync(write)
            except OSError as error:
                self.failed(error)
                await trio.sleep(RETRY_S)
            else:
                return

    async def settled(self) -> None:
        """Wait out a pruning that was planned before the caller's artifacts were known to be in use."""
        async with self._pruning:
            pass

    @asynccontextmanager
    async def mint(self) -> AsyncIterator[None]:
        """Hold pruning off while making an artifact that no record names yet."""
        self.minting += 1
        try:
            await self.settled()
            yield
        finally:
            self.minting -= 1
            self.chores.set()

    @asynccontextmanager
    async def prune(self) -> AsyncIterator[None]:
        async with self._pruning:
            yield
