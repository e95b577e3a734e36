"""The demo's daemons: ordinary `p2pd run` processes, watched through their control sockets."""

import ctypes
import signal
import subprocess
import sys
from contextlib import suppress

from p2pd.control import messages
from p2pd.control.client import Client
from p2pd.core.errors import DaemonDownError, P2pdError, UsageError
from p2pd.core.home import Home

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
                start_new_session=True,
                # However the demo ends, its daemons end with it.
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def status(self) -> messages.StatusReport | None:
        """None until it is up. Raises what stopped it, if something has."""
        if (code := self._process.poll()) is not None:
            lines = ["It stopped.", *self._log.read_text(errors="replace").splitlines()]
            said = next((line for line in lines if line.startswith("error: ")), lines[-1])
            kind = UsageError if code == UsageError.exit_code else P2pdError
            message = f"Node {self.name}: {said.removeprefix('error: ')}"
            raise kind("demo_failed", message, "Check --model and --data.")
        with suppress(DaemonDownError), Client(self.home) as client:
            return client.status()
        return None

    def heads(self) -> list[messages.HeadReport]:
        with suppress(DaemonDownError), Client(self.home) as client:
            return client.heads(messages.MAX_HEADS)
        return []

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self.kill()
