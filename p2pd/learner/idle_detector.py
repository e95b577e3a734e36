"""Telling when no further head is to come, for a learner that has run out of steps."""

import time

from p2pd.control.client import Client
from p2pd.core.errors import DaemonDownError
from p2pd.core.home import Home


class IdleDetector:
    """Keeps the time at which the run was last active. With `alone`, only this node's own work counts."""

    def __init__(self, home: Home, *, alone: bool) -> None:
        self._home, self._alone = home, alone
        self._began = self._active_at = time.monotonic()
        self._head: str | None = None

    def is_idle(self) -> bool:
        now = time.monotonic()
        try:
            with Client(self._home) as client:
                status, peers = client.status(), client.peers()
        except DaemonDownError:
            self._active_at = now
            return False
        if (timing := status.timing) is None:
            return False
        if self._alone and not status.work.open and now - self._began > timing.grace_s:
            return True
        # Before the first head, those that `min_peers` asks for may still be starting.
        expected = (status.round == 0 and status.work.open) or any(peer.training for peer in peers)
        if status.head != self._head or status.state == "syncing" or (expected and not self._alone):
            self._head, self._active_at = status.head, now
        # By then the last in rank would have proposed whatever is open.
        ranks = len([peer for peer in peers if peer.connected or peer.training]) + 2
        longest_round_s = timing.window_s + timing.grace_s + timing.takeover_s * ranks
        return now - self._active_at > longest_round_s
