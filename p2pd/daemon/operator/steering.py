"""What an operator can tell a running daemon: pause, resume, amend and leave."""

import structlog
import trio

from p2pd.control.messages import Done, Pause, Resume, SubmitAmendment
from p2pd.control.server import ControlConnection
from p2pd.core.errors import P2pdError
from p2pd.core.stopping import STOP_TIMEOUT, stop_times
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.rounds.events import OperatorPaused
from p2pd.store import amendments
from p2pd.store.store import Store

log = structlog.get_logger()

_POLL_S = 0.05
_TAKEN_S = 10.0


class Steering:
    """Turns an operator's requests into the driver's events."""

    def __init__(self, store: Store, driver: Driver, disk: DiskHealth, is_paused: bool = False) -> None:
        self.is_paused = is_paused  # the operator's last word
        self._store = store
        self._driver = driver
        self._disk = disk
        self._leave_s = stop_times().leave_s

    async def keep_pause(self) -> None:
        """One from the run before this."""
        await self._driver.has_genesis.wait()
        if self.is_paused:
            self._driver.events.post(OperatorPaused(True))
            log.info("paused", why="p2pd pause, in an earlier run")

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
        """Publish the work in hand, and stay until a peer holds it, or the time for that is up."""
        with trio.move_on_after(self._leave_s) as waited:
            while not self._disk.trouble:
                view = self._driver.view()
                if view is None or (view.paused and not view.handing_over):
                    break
                self._driver.events.post(OperatorPaused(True))
                await trio.sleep(_POLL_S)
        if waited.cancelled_caught:
            why = (
                "Steps that were not cut are lost, and a cut that no peer holds waits for the next start."
                f" {STOP_TIMEOUT} allows more time."
            )
            log.warning("leaving without handing over the last work", waited_s=self._leave_s, why=why)

    async def _set_paused(self, paused: bool) -> bool:
        """Returns whether that is a change."""
        self.is_paused = paused
        if (view := self._driver.view()) is None:
            return False
        with trio.move_on_after(_TAKEN_S):  # a driver that is retrying a commit takes it only afterwards
            await self._driver.events.send(OperatorPaused(paused))
        return view.paused != paused
