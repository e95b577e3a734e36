"""Runs the built-in learner or a user's script as a child, and restarts it when it crashes or hangs."""

import contextlib
import os
import signal
import subprocess
import sys
from collections import deque
from dataclasses import dataclass

import structlog
import trio

from p2pd.control import wire
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.redaction import redacted
from p2pd.core.scripts import script_command
from p2pd.core.stopping import stop_times
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.learner.founding import Founder
from p2pd.daemon.learner.run_ends import EndWatch
from p2pd.daemon.learner.seat import LearnerSeat
from p2pd.daemon.settings import LiveSettings

log = structlog.get_logger()

FIRST_BACK_OFF_S = 1.0
MAX_BACK_OFF_S = 300.0
HEALTHY_S = 600.0  # a learner that lived this long starts the back-off afresh
LOAD_S = 1800.0
_WATCH_S = 0.25
_WATCHDOG = "p2pd.daemon.learner.parent_watchdog"
_MAX_LINE_BYTES = 1 << 16


@dataclass
class Supervisor:
    """Owns the learner's process."""

    _home: Home
    _settings: LiveSettings
    _disk: DiskHealth
    _driver: Driver
    _founder: Founder
    _seat: LearnerSeat
    pid: int | None = None
    restarts: int = 0
    backing_off: bool = False
    failure: P2pdError | None = None  # the last, until a learner takes a step again

    async def run(self) -> None:
        """Raises `UsageError` if the learner's first start fails in a way that only the operator can mend.

        In a queued run nobody may be watching, so there the node goes on serving instead.
        """
        back_off_s = FIRST_BACK_OFF_S
        while True:
            if not self._wanted():
                await trio.sleep(_WATCH_S * 4)
                continue
            started = trio.current_time()
            scripted = bool(self._settings.current.script) and not self._must_found()
            end = EndWatch(self._driver.view())
            error = await self._run_once(scripted, end)
            self._seat.clear_if_free()
            self._note(end)
            if error is None and scripted and not end.has_moved:
                log.info(
                    "script ended", why="It exited with code 0, so only a raised budget starts it again."
                )
                await self._rest_until_moved(end)
            if error is None and (end.has_moved or not self._wanted()):
                continue
            if error is None and self._settings.current.script and self._driver.has_genesis.is_set():
                continue  # the built-in learner has made the genesis for it
            error = error or P2pdError("learner_exited", "The learner stopped before the run's end.")
            if isinstance(error, UsageError) and not (self._seat.was_taken or self._founder.is_queued_run):
                raise error
            if isinstance(error, UsageError) and self._must_found():
                error = UsageError(error.reason, error.message, "Correct the run's file, and queue it again.")
            self.failure = error
            if trio.current_time() - started > HEALTHY_S:
                back_off_s = FIRST_BACK_OFF_S
            self._seat.note_error(str(error))
            self.backing_off = True
            log.error("learner failed", reason=error.reason, why=str(error), restart_in_s=back_off_s)
            await trio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, MAX_BACK_OFF_S)
            self.restarts, self.backing_off = self.restarts + 1, False

    async def _rest_until_moved(self, end: EndWatch) -> None:
        async with trio.open_nursery() as nursery:
            if self._seat.was_taken and not self._run_is_over():
                nursery.start_soon(self._seat.say_done)  # it waits, if another learner has the seat
            while not end.has_moved:
                await trio.sleep(_WATCH_S)
                self._note(end)
            nursery.cancel_scope.cancel()

    def _wanted(self) -> bool:
        if self._disk.trouble:
            return False
        trains = bool(self._settings.current.data or self._settings.current.script)
        if (view := self._driver.view()) is None:
            return trains or self._must_found()
        return trains and not (view.run_is_over or view.paused)

    def _steps(self) -> int:
        return self._seat.session.progress[-1].steps if self._seat.session else 0

    def _note(self, end: EndWatch) -> None:
        end.note(self._driver.view(), self._steps())
        if self._steps():
            self.failure = None

    def _run_is_over(self) -> bool:
        view = self._driver.view()
        return view is not None and view.run_is_over

    def _must_found(self) -> bool:
        sources = self._founder.sources or self._settings.current
        return self._founder.may_found and sources.model_source is not None

    async def _run_once(self, scripted: bool, end: EndWatch) -> P2pdError | None:
        home = self._home.path
        arguments = ["p2pd.learner", "--home", str(home)]
        if scripted:
            try:
                arguments = [_WATCHDOG, *script_command(self._settings.current.script, home)]
            except UsageError as error:
                return error
        # The learner ends itself when its stdin closes, which is how it notices a killed daemon.
        process = await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", *arguments],
            cwd=home if scripted else None,
            env=os.environ | {"P2PD_HOME": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Not a session: Linux gives each of those an equal share of the CPU, which starves the daemons.
            process_group=0,
        )
        assert process.stdin and process.stdout and process.stderr
        self.pid = process.pid
        log.info("learner started", pid=process.pid)
        said, complained = deque[str](maxlen=1), deque[str](maxlen=1)
        async with process.stdin, trio.open_nursery() as nursery:
            nursery.start_soon(_read_lines, process.stdout, said, False)
            nursery.start_soon(_read_lines, process.stderr, complained, True)
            try:
                hung = await self._watch(process, scripted, end)
            finally:
                await _stop(process, scripted)
                self.pid = None
                nursery.cancel_scope.relative_deadline = 2
        if hung:
            return P2pdError(
                "learner_hung",
                f"The learner made no step for {self._settings.current.step_timeout:g} s.",
                "If steps are that slow, raise `step_timeout` in node.toml.",
            )
        return _failure(process.returncode or 0, "".join(said), "".join(complained))

    async def _watch(self, process: trio.Process, scripted: bool, end: EndWatch) -> bool:
        """Wait for the learner to exit. Returns True if it hangs instead."""
        alive_at = trio.current_time()
        while True:
            with trio.move_on_after(_WATCH_S):
                await process.wait()
                return False
            session = self._seat.session
            self._note(end)
            # After the run, a script may evaluate or upload for as long as it likes.
            is_excused = scripted and (self._run_is_over() or end.wrapping_up(self._steps()))
            if not self._seat.ready or self._seat.busy or is_excused:
                alive_at = trio.current_time()
            elif session:
                alive_at = max(alive_at, session.heard_at)
            timeout_s = self._settings.current.step_timeout
            if session is None:  # loading a model may take far longer than a step
                timeout_s = max(timeout_s, LOAD_S)
            if trio.current_time() - alive_at > timeout_s:
                return True


async def _stop(process: trio.Process, scripted: bool) -> None:
    """End the learner and every rank that it started. The built-in one has nothing to tidy up."""
    with trio.CancelScope(shield=True):
        for number in (signal.SIGTERM, signal.SIGKILL) if scripted else (signal.SIGKILL,):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
                os.killpg(process.pid, signal.SIGCONT)
            with trio.move_on_after(stop_times().script_s):
                await process.wait()


async def _read_lines(stream: trio.abc.ReceiveStream, last: deque[str], logged: bool) -> None:
    pending = b""
    async with stream:
        async for data in stream:
            *lines, pending = (pending + data).split(b"\n")
            lines = [line.rstrip().rpartition(b"\r")[2] for line in lines]  # a progress bar's last state
            pending = pending[-_MAX_LINE_BYTES:]
            for line in filter(None, (redacted(each.decode(errors="replace").rstrip()) for each in lines)):
                last.append(line)
                if logged:
                    log.info("learner says", line=line)


def _failure(exit_code: int, said: str, complained: str) -> P2pdError | None:
    if exit_code == 0:
        return None
    try:
        wire.read_result(said.encode())
    except P2pdError as error:
        return error
    except (ValueError, KeyError, AttributeError, TypeError):
        pass  # it died without explaining
    if exit_code == -signal.SIGKILL:
        return P2pdError(
            "learner_killed",
            "The learner was killed.",
            "If the kernel ran out of memory, lower `batch_size`.",
        )
    how = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
    return P2pdError("learner_crashed", f"The learner ended with {how}. {complained[:500]}".strip())
