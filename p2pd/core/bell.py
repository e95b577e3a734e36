"""Waking a task that loops."""

import math

import trio


class Bell:
    """Wakes the one task that waits on it. A ring while that task is busy is kept for its next wait."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def ring(self) -> None:
        self._event.set()

    async def wait(self, timeout_s: float = math.inf) -> None:
        with trio.move_on_after(timeout_s):
            await self._event.wait()
        self._event = trio.Event()
