"""Makes a machine slow, by letting its learner run for only a share of the time."""

import os
import signal
import threading
import time
from contextlib import suppress

_PERIOD_S = 0.2
_PERIODS_PER_LOOK = 8
_LOADING_STEPS = 3  # the first steps import and check much, and are left at full speed


class Throttle:
    """Owns a thread that stops and continues whichever learner the node has, with all its ranks."""

    def __init__(self, node, share):
        self._node, self._share = node, share
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self._is_closed.set()
        self._thread.join()

    def _run(self):
        while not self._is_closed.is_set():
            status = self._node.status()
            learner = status and status["learner"]
            if learner and learner["pid"] and learner["steps"] >= _LOADING_STEPS:
                with suppress(ProcessLookupError):
                    self._hold_back(learner["pid"])
            else:
                self._is_closed.wait(_PERIODS_PER_LOOK * _PERIOD_S)

    def _hold_back(self, group):
        for _ in range(_PERIODS_PER_LOOK):
            os.killpg(group, signal.SIGSTOP)
            time.sleep((1 - self._share) * _PERIOD_S)
            os.killpg(group, signal.SIGCONT)
            time.sleep(self._share * _PERIOD_S)
