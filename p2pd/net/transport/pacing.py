"""Rates: waiting for one, and refusing past one."""

import math

import trio

_BURST_S = 0.05


class Pacer:
    """Holds its users to one rate together. They are served in turn, so equal steps give equal shares."""

    def __init__(self, per_s: float) -> None:
        self.per_s = per_s
        self._free_at = -math.inf

    async def spend(self, amount: float) -> None:
        self._free_at = max(self._free_at, trio.current_time() - _BURST_S) + amount / self.per_s
        await trio.sleep_until(self._free_at)


class TokenBucket:
    """A token bucket."""

    def __init__(self, per_s: float, burst: float) -> None:
        self._per_s = per_s
        self._burst = burst
        self._left = burst
        self._counted_at = trio.current_time()

    def take(self, amount: float = 1) -> bool:
        now = trio.current_time()
        self._left = min(self._burst, self._left + (now - self._counted_at) * self._per_s)
        self._counted_at = now
        if self._left < amount:
            return False
        self._left -= amount
        return True
