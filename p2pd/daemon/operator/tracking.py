"""Runs `p2pd track` for each tracker in node.toml.

Each is a process of its own that only reads the ledger. So a tracker that hangs or crashes holds up
nothing, not even the others, and the daemon never loads their libraries.
"""

import contextlib
import os
import signal
import subprocess
import sys

import structlog
import trio

from p2pd.core.config import TRACKERS
from p2pd.core.home import Home
from p2pd.core.redaction import redacted
from p2pd.core.stopping import stop_times
from p2pd.core.text import printable
from p2pd.daemon.settings import LiveSettings

log = structlog.get_logger()

FIRST_BACK_OFF_S = 5.0
MAX_BACK_OFF_S = 300.0
_LOOK_S = 1.0
_STOP_S = 5.0
_KEPT_BYTES = 4096


class Tracking:
    """Owns those processes, and why each last failed."""

    def __init__(self, home: Home, settings: LiveSettings) -> None:
        self._home = home
        self._settings = settings
        self._failures: dict[str, str] = {}

    def warnings(self) -> list[str]:
        return [
            f"The curves do not reach `{kind}`, and are sent when that is mended. {why}"
            for kind, why in self._failures.items()
        ]

    async def run(self, has_genesis: trio.Event) -> None:
        await has_genesis.wait()
        while True:
            wanted = self._wanted()
            async with trio.open_nursery() as nursery:
                for kind in wanted:
                    nursery.start_soon(self._keep_running, kind)
                while self._wanted() == wanted:  # noqa: ASYNC110 - until a reload
                    await trio.sleep(_LOOK_S)
                nursery.cancel_scope.cancel()
            self._failures.clear()

    def _wanted(self) -> dict[str, str]:
        return {kind: where for kind in TRACKERS if (where := getattr(self._settings.current, kind))}

    async def _keep_running(self, kind: str) -> None:
        back_off_s = FIRST_BACK_OFF_S
        while True:
            why = await self._run_once(kind)
            if kind not in self._failures:
                back_off_s = FIRST_BACK_OFF_S
                log.warning("tracker failed", tracker=kind, why=why)
            self._failures[kind] = why
            await trio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, MAX_BACK_OFF_S)

    async def _run_once(self, kind: str) -> str:
        """Returns why it ended."""
        command = ["-m", "p2pd", "track", kind, "--follow", "--supervised", "--home", str(self._home.path)]
        try:
            process = await trio.lowlevel.open_process(
                [sys.executable, "-P", *command],
                stdin=subprocess.PIPE,  # it ends when this closes, and so follows a daemon that is killed
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,
            )
        except OSError as error:
            return f"Its process did not start: {error.strerror}."
        assert process.stdin and process.stdout and process.stderr
        complaint = bytearray()
        async with process.stdin, process.stdout, process.stderr, trio.open_nursery() as nursery:
            nursery.start_soon(self._note_successes, kind, process.stdout)
            nursery.start_soon(_keep_the_end, process.stderr, complaint)
            try:
                await process.wait()
            finally:
                await _stop(process)
                nursery.cancel_scope.relative_deadline = 2
        _, is_ours, said = complaint.decode(errors="replace").strip().rpartition("error: ")
        why = " ".join(said.split()) if is_ours else said.rpartition("\n")[2]
        return printable(redacted(why), 600) or f"Its process ended with code {process.returncode}."

    async def _note_successes(self, kind: str, stdout: trio.abc.ReceiveStream) -> None:
        """It prints a line once it has caught up."""
        async for _ in stdout:
            if self._failures.pop(kind, None):
                log.info("tracker is back", tracker=kind)


async def _keep_the_end(stream: trio.abc.ReceiveStream, kept: bytearray) -> None:
    async for data in stream:
        kept[:] = (kept + data)[-_KEPT_BYTES:]


async def _stop(process: trio.Process) -> None:
    """It gets a moment to send the last round."""
    with trio.CancelScope(shield=True):
        process.terminate()
        with trio.move_on_after(min(_STOP_S, stop_times().script_s)):
            await process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
