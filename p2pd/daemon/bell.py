"""Waking a task that loops."""

import math

import trio


class Bell:
    """A ring while the task is busy is not lost, and several rings are one."""

    def __init__(self) -> None:
        self._rung = trio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, deadline: float = math.inf) -> None:
        with trio.move_on_at(deadline):
            await self._rung.wait()
        self._rung = trio.Event()
