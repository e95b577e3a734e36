"""Being the daemon's parent, which in a container is process 1.

The daemon cannot be that itself: collecting every orphan would also take its own children's exit codes.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.stopping import STOP_TIMEOUT

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.25


class DaemonParent:
    """Owns the daemon's process: starts it, passes signals on, collects orphans, and ends a stop in time."""

    def __init__(self, home: Home, kill_s: float) -> None:
        self._kill_s = kill_s
        self._signals = SimpleQueue[int]()
        self._kill_at: float | None = None
        # Slurm sends SIGTERM to every process of a job, which would end the learner before its last cut.
        self._shields = "SLURM_JOB_ID" in os.environ
        self._stop_signal = signal.SIGUSR1 if self._shields else signal.SIGTERM
        for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, lambda number, _: self._signals.put(number))
        self._daemon = self._start(home)

    def stop(self) -> None:
        """From any thread."""
        self._signals.put(signal.SIGTERM)

    def wait(self) -> int:
        """Until the daemon has ended. Returns the exit code to end with."""
        while (code := _collect_children(self._daemon)) is None:
            with suppress(Empty):
                self._obey(self._signals.get(timeout=_POLL_S))
            if self._kill_at and time.monotonic() > self._kill_at:
                self._daemon.kill()
                raise P2pdError(
                    "stop_timeout",
                    f"The daemon had not stopped after {self._kill_s:g} s, and was killed."
                    " What it had published or adopted is safe.",
                    f"Raise {STOP_TIMEOUT}, and with it the time that the container or job gets to stop.",
                )
        if code >= 0 or -code == self._stop_signal:  # that is how it stops while it is still starting
            return max(code, 0)
        hint = "If the kernel ran out of memory, give it more." if -code == signal.SIGKILL else ""
        raise P2pdError("daemon_killed", f"The daemon ended with signal {-code}.", hint)

    def _start(self, home: Home) -> subprocess.Popen[bytes]:
        prctl = ctypes.CDLL(None).prctl

        def in_child() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # outside a container nothing else would end it with us
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until it can reload
            if self._shields:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the built-in learner inherits that

        return subprocess.Popen(
            [sys.executable, "-P", "-m", "p2pd", "run", "--home", str(home.path)],
            stdin=subprocess.DEVNULL,
            process_group=0,  # or it would get Ctrl-C twice, and take the second for "at once"
            preexec_fn=in_child,
        )

    def _obey(self, number: int) -> None:
        """Only a person's second Ctrl-C cuts a stop short. Programs repeat their signals."""
        if number == signal.SIGHUP and self._kill_at is None:
            os.kill(self._daemon.pid, number)
        elif number == signal.SIGINT or (number in STOP_SIGNALS and self._kill_at is None):
            self._kill_at = self._kill_at or time.monotonic() + self._kill_s
            os.kill(self._daemon.pid, self._stop_signal)


def _collect_children(daemon: subprocess.Popen[bytes]) -> int | None:
    """Returns the daemon's exit code, if it is among those that have ended."""
    while daemon.returncode is None:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            break
        if pid == daemon.pid:
            daemon.returncode = os.waitstatus_to_exitcode(status)
    return daemon.returncode
