"""Waking a task that loops."""

import math

import trio


class Wakeup:
    """Wakes the one task that waits on it. If that task is busy, its next wait ends at once."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout_s: float = math.inf) -> None:
        with trio.move_on_after(timeout_s):
            await self._event.wait()
        self._event = trio.Event()
