"""The only way to tell the round machine anything."""

from collections.abc import Hashable

from p2pd.daemon.runtime import Flag, Runtime
from p2pd.rounds import events

MAX_WAITING = 1024

_LATEST_ONLY = (events.StatusHeard, events.PeerConnected, events.PeerDisconnected)
_DROPPABLE = (events.RecordsReceived, events.ListedWanted, events.PeerRefused)


class EventQueue:
    """Owns the events that the driver has not taken yet.

    They wait while it has no genesis or retries a commit, so peers must not be able to pile them up.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.wake_driver = runtime.wakeup()
        self._runtime = runtime
        self._waiting: dict[Hashable, tuple[float, events.MachineEvent]] = {}
        self._senders: list[Flag] = []

    def post(self, event: events.MachineEvent) -> None:
        if isinstance(event, _DROPPABLE) and len(self._waiting) >= MAX_WAITING:
            return  # statuses bring the records again
        key = (type(event), event.peer_id) if isinstance(event, _LATEST_ONLY) else object()
        self._waiting.pop(key, None)
        self._waiting[key] = self._runtime.now(), event
        self.wake_driver.set()

    async def send(self, event: events.MachineEvent) -> None:
        """Post it, and wait until the driver has committed whatever follows from it."""
        done = self._runtime.flag()
        self._senders.append(done)
        self.post(event)
        await done.wait()

    def take(self) -> tuple[list[tuple[float, events.MachineEvent]], list[Flag]]:
        """For the driver: the events with their times, in order, and those who wait for them."""
        taken = list(self._waiting.values()), self._senders
        self._waiting, self._senders = {}, []
        return taken
