"""What stands in for trio under a simulated daemon's driver: coroutines on the world's virtual clock."""

import types
from collections import deque

NEVER = float("inf")


@types.coroutine
def _suspend():
    yield


class Runtime:
    """One life of a daemon. Its clock may run fast or slow, a freeze holds it back, and a crash ends it."""

    def __init__(self, world, clock_rate):
        self.frozen = None  # or what waits for the thaw
        self.log = types.SimpleNamespace(info=_unlogged, warning=_unlogged)
        self.task = None  # the one that is running
        self._world = world
        self._clock_rate = clock_rate
        self._boot_s = world.random.uniform(0, 1e5)
        self._tasks = {}  # in a dict for its order
        self._work_s = 0.0
        self._ended = False

    def after(self, delay_s, call, *arguments):
        self._world.after(delay_s, self._happen, call, arguments)

    def freeze(self):
        self.frozen = self.frozen or []

    def thaw(self):
        waiting, self.frozen = self.frozen or [], None
        for call, arguments in waiting:
            self.after(0, call, *arguments)

    def end(self):
        self._ended = True
        self._world.after(0, self._close_tasks)  # not at once: one of them may be the caller

    def takes(self, seconds):
        """For work in a thread, to say how long it would really last."""
        self._work_s += seconds

    def resume(self, task):
        self.task = task
        try:
            task.send(None)
        except StopIteration:
            del self._tasks[task]

    # What the driver uses

    def now(self):
        return self._boot_s + self._clock_rate * self._world.now

    def spawn(self, function, *arguments):
        self.after(0, self._start, function, arguments)

    async def sleep(self, seconds):
        self.after(seconds, self.resume, self.task)
        await _suspend()

    async def in_thread(self, function, *arguments):
        """The caller hears of the result only later, so other tasks come between, as beside a thread."""
        self._work_s = 0.0
        try:
            result = function(*arguments)
        except Exception:
            await self.sleep(self._work_s)
            raise
        await self.sleep(self._work_s)
        return result

    async def gather(self, tasks):
        results, done = [], self.flag()

        async def run(task):
            results.append(await task())
            if len(results) == len(tasks):
                done.set()

        for task in tasks:
            self.spawn(run, task)
        if tasks:
            await done.wait()
        return results

    def flag(self):
        return Flag(self)

    def semaphore(self, count):
        return Semaphore(self, count)

    def wakeup(self):
        return Wakeup(self, self._clock_rate)

    def _start(self, function, arguments):
        task = function(*arguments)
        self._tasks[task] = None
        self.resume(task)

    def _happen(self, call, arguments):
        if self._ended:
            return
        if self.frozen is None:
            call(*arguments)
        else:
            self.frozen.append((call, arguments))

    def _close_tasks(self):
        for task in self._tasks:
            task.close()


def _unlogged(_event, **_fields):
    pass


class Flag:
    __bool__ = None  # trio refuses that too

    def __init__(self, runtime):
        self._runtime = runtime
        self._waiting = []  # None once it is set

    def is_set(self):
        return self._waiting is None

    def set(self):
        waiting, self._waiting = self._waiting or (), None
        for task in waiting:
            self._runtime.after(0, self._runtime.resume, task)

    async def wait(self):
        if self._waiting is not None:
            self._waiting.append(self._runtime.task)
            await _suspend()


class Semaphore:
    def __init__(self, runtime, count):
        self._runtime = runtime
        self._free = count
        self._waiting = deque()

    async def __aenter__(self):
        if self._free:
            self._free -= 1
        else:
            self._waiting.append(self._runtime.task)
            await _suspend()

    async def __aexit__(self, *_):
        if self._waiting:
            self._runtime.after(0, self._runtime.resume, self._waiting.popleft())
        else:
            self._free += 1


class Wakeup:
    def __init__(self, runtime, clock_rate):
        self._runtime = runtime
        self._clock_rate = clock_rate
        self._is_set = False
        self._waiter = None
        self._deadline = self._timer_at = NEVER

    def set(self):
        self._is_set = True
        waiter, self._waiter = self._waiter, None
        if waiter:
            self._runtime.after(0, self._runtime.resume, waiter)

    async def wait(self, timeout_s=NEVER):
        if not self._is_set:
            self._waiter, self._deadline = self._runtime.task, self._runtime.now() + timeout_s
            if self._deadline < self._timer_at - 1e-6:  # most waits end early, and share one timer
                self._start_timer()
            await _suspend()
        self._is_set = False

    def _start_timer(self):
        self._timer_at = self._deadline
        delay_s = (self._deadline - self._runtime.now()) / self._clock_rate
        self._runtime.after(max(0, delay_s) + 1e-7, self._expire, self._timer_at)

    def _expire(self, timer_at):
        if timer_at != self._timer_at:
            return
        self._timer_at = NEVER
        if self._deadline <= self._runtime.now():
            self.set()
        elif self._waiter and self._deadline != NEVER:
            self._start_timer()
