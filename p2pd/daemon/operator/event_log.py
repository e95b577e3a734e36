"""Keeps what the daemon logs as events, whatever the log level."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import trio

from p2pd.control.messages import EventsReport, GetEvents
from p2pd.control.server import ControlConnection
from p2pd.core.events import Event
from p2pd.core.text import printable
from p2pd.store.events import KEPT, Events

_SAVE_S = 2.0
_MAX_TEXT = 1000


def _plain(value: Any) -> str | int | float | bool:
    if isinstance(value, int | float) and math.isfinite(value) and abs(value) < 1 << 62:
        return value
    return printable(", ".join(map(str, value)) if isinstance(value, list) else str(value), _MAX_TEXT)


class EventLog:
    """Owns the events that are not in the ledger yet."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._unsaved: deque[Event] = deque(maxlen=KEPT)
        self._number = max((event.number for event in events.last(1)), default=0)

    def note(self, level: str, logged: Mapping[str, Any]) -> None:
        self._number += 1
        fields = {k: _plain(v) for k, v in logged.items() if v is not None and k not in ("event", "level")}
        values = {"number": self._number, "at": time.time(), "level": level, "name": logged["event"]}
        self._unsaved.append(Event.model_validate(values | {"fields": fields}))

    async def run(self) -> None:
        while True:
            await trio.sleep(_SAVE_S)
            if batch := list(self._unsaved):
                with contextlib.suppress(OSError):  # they wait in memory for the disk to recover
                    await trio.to_thread.run_sync(self._events.add, batch)
                    while self._unsaved and self._unsaved[0].number <= batch[-1].number:
                        self._unsaved.popleft()

    def flush(self) -> None:
        self._events.add(self._unsaved)
        self._unsaved.clear()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()

    async def report(self, request: GetEvents, _connection: ControlConnection) -> EventsReport:
        unsaved = [event for event in self._unsaved if event.number > request.after]
        saved = await trio.to_thread.run_sync(self._events.last, request.limit, request.after)
        older = [event for event in saved if not unsaved or event.number < unsaved[0].number]
        return EventsReport(events=tuple((older + unsaved)[-request.limit :]))
