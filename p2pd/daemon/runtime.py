"""The clock, tasks, threads and log under the driver."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import structlog
import trio

from p2pd.core.wakeup import Wakeup

T = TypeVar("T")
Flag = trio.Event  # set once, and awaited by any number of tasks


class Runtime:
    """trio, as much of it as the driver and its jobs use. The simulator puts its own in this place."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.now = trio.current_time
        self.sleep = trio.sleep
        self.spawn = nursery.start_soon
        self.in_thread = trio.to_thread.run_sync
        self.flag = Flag
        self.semaphore = trio.Semaphore
        self.wakeup = Wakeup
        self.log = structlog.get_logger()

    async def gather(self, tasks: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
        """Run them at once. The results are in the order of their ends."""
        results: list[T] = []

        async def run(task: Callable[[], Awaitable[T]]) -> None:
            results.append(await task())

        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(run, task)
        return results
