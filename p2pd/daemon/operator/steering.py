"""What an operator can tell a running daemon: pause, resume, amend and leave."""

import structlog
import trio

from p2pd.control.messages import Done, Pause, Resume, SubmitAmendment
from p2pd.control.server import ControlConnection
from p2pd.core.errors import P2pdError
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.rounds.events import OperatorPaused
from p2pd.store import amendments
from p2pd.store.store import Store

log = structlog.get_logger()

LEAVE_S = 30.0
_POLL_S = 0.05


class Steering:
    """Turns an operator's requests into the driver's events."""

    def __init__(self, store: Store, driver: Driver, disk: DiskHealth) -> None:
        self._store = store
        self._driver = driver
        self._disk = disk

    async def pause(self, _request: Pause, _connection: ControlConnection) -> Done:
        if not self._driver.has_genesis.is_set():
            raise P2pdError("not_ready", "This node has no genesis yet.", "There is nothing to pause.")
        if await self._set_paused(True):
            log.info("paused", why="p2pd pause")
        return Done()

    async def resume(self, _request: Resume, _connection: ControlConnection) -> Done:
        if await self._set_paused(False):
            log.info("resumed")
        return Done()

    async def amend(self, request: SubmitAmendment, _connection: ControlConnection) -> Done:
        await trio.to_thread.run_sync(amendments.verify, self._store, request.amendment, request.rollback)
        await self._driver.amend(request.amendment, request.rollback)
        return Done()

    async def leave(self) -> None:
        """Publish the work in hand, and stay until a peer holds it, or for `LEAVE_S` at most."""
        with trio.move_on_after(LEAVE_S) as waited:
            await self._set_paused(True)
            while (view := self._driver.view()) and view.handing_over and not self._disk.trouble:  # noqa: ASYNC110
                await trio.sleep(_POLL_S)
        if waited.cancelled_caught:
            log.warning("leaving without handing over the last work", waited_s=LEAVE_S)

    async def _set_paused(self, paused: bool) -> bool:
        """Returns whether that is a change."""
        if (view := self._driver.view()) is None:
            return False
        self._driver.events.post(OperatorPaused(paused))
        changes = view.paused != paused
        # With a failing disk the driver may be retrying a commit, and takes the event only after it.
        while view and view.paused != paused and not self._disk.trouble:
            await trio.sleep(_POLL_S)
            view = self._driver.view()
        return changes
