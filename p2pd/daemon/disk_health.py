"""What the daemon does when its disk cannot be written."""

import errno
from collections.abc import Callable

from p2pd.core.wakeup import Wakeup
from p2pd.daemon.runtime import Runtime

RETRY_S = 0.5
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class DiskHealth:
    """Owns the pause that a failed write brings. Maintenance lifts it once the disk can be written again."""

    def __init__(self, runtime: Runtime, wake_driver: Wakeup) -> None:
        self.trouble: str | None = None  # why the node is paused
        self.full = False
        self.wake_maintenance = runtime.wakeup()
        self._runtime = runtime
        self._wake_driver = wake_driver

    def failed(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # a damaged input was set aside, and will be mended
            self.pause(f"The disk cannot be written ({error.strerror}).", full=error.errno in _NO_ROOM)
        self.wake_maintenance.set()

    def pause(self, trouble: str, *, full: bool) -> None:
        self.full |= full
        if self.trouble is None:
            self._runtime.log.warning("paused", why=trouble)
            self.trouble = trouble
            self._wake_driver.set()

    def resume(self) -> None:
        self.trouble, self.full = None, False
        self._runtime.log.info("resumed")
        self._wake_driver.set()

    async def retry_write(self, write: Callable[..., object], *arguments: object) -> None:
        """Run a write that must not be skipped, until it succeeds."""
        while True:
            try:
                await self._runtime.in_thread(write, *arguments)
            except OSError as error:
                self.failed(error)
                await self._runtime.sleep(RETRY_S)
            else:
                return
