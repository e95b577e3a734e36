"""The demo's daemons: ordinary `p2pd run` processes, watched through their control sockets."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from p2pd.control import messages
from p2pd.control.client import Client
from p2pd.core.errors import DaemonDownError, P2pdError, UsageError
from p2pd.core.home import Home

POLL_S = 0.25
_HEADS = 16  # more than a run makes between two looks at it
_LEARNER_NICENESS = 10
_MAX_RESTARTS = 2
_PR_SET_PDEATHSIG = 1
_STOP_S = 30


class DemoNode:
    """One daemon's process, and its log beside its home."""

    def __init__(self, home: Home) -> None:
        self.home, self.name = home, home.path.name
        self._log = home.path.with_suffix(".log")
        prctl = ctypes.CDLL(None).prctl
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "p2pd", "run", "--home", str(self.home.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Not a session: Linux gives each of those an equal share of the CPU, whatever its priority.
                process_group=0,
                # However the demo ends, its daemons end with it.
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def status(self) -> messages.StatusReport:
        """Waits until it is up. Raises what stopped it or its learner, if something has."""
        while self._process.poll() is None:
            with suppress(DaemonDownError), Client(self.home) as client:
                status = client.status()
                if status.learner.restarts > _MAX_RESTARTS:
                    raise P2pdError("demo_failed", f"Node {self.name}: {status.learner.last_error}")
                return status
            time.sleep(POLL_S)
        lines = ["It stopped.", *self._log.read_text(errors="replace").splitlines()]
        said = next((line for line in lines if line.startswith("error: ")), lines[-1])
        kind = UsageError if self._process.returncode == UsageError.exit_code else P2pdError
        message = f"Node {self.name}: {said.removeprefix('error: ')}"
        raise kind("demo_failed", message, "Check --model and --data.")

    def wait(self, condition: Callable[[messages.StatusReport], bool]) -> messages.StatusReport:
        while not condition(status := self.status()):
            time.sleep(POLL_S)
        return status

    def heads(self) -> list[messages.HeadReport]:
        with Client(self.home) as client:
            return client.heads(_HEADS)

    def peers(self) -> tuple[messages.PeerReport, ...]:
        with Client(self.home) as client:
            return client.peers()

    def pause(self) -> None:
        with Client(self.home) as client:
            client.pause()

    def resume(self) -> None:
        with Client(self.home) as client:
            client.resume()

    def lower_learners_priority(self) -> None:
        """As on a GPU, where it leaves the CPU to the daemon.

        Otherwise the exchange crawls, and most of a round's steps start from a head that is out of date.
        """
        if pid := self.status().learner.pid:
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + _LEARNER_NICENESS
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PGRP, pid, niceness)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self.kill()
