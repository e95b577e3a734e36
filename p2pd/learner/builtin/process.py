"""The learner's contract with whoever starts it. Nothing slow is imported before the lifeline is up.

- When the pipe on stdin closes, the process and its ranks die at once. So do they on SIGTERM.
- It exits with 0 when the run is finished, or when the node has no data.
- An expected failure is one line of JSON on stdout, and that error's exit code. Nothing else goes there.
"""

import argparse
import os
import signal
import stat
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from p2pd.control.wire import error_line
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.startup import importing
from p2pd.learner.libraries import tame_libraries

LOST_RANK = "rank_lost"
_LOST_RANK_SIGNS = ("closed by peer", "reset by peer", "broken pipe")


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="python -m p2pd.learner", description="p2pd's built-in learner.")
    parser.add_argument("--home", type=Path)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--rendezvous", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    _die_with_parent()
    verdict = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints belongs in the log
    tame_libraries()
    try:
        with importing():
            from p2pd.learner.builtin import launch

        home = Home.locate(arguments.home)
        if arguments.rank is None:
            launch.run_learner(home)
        else:
            launch.run_rank(home, arguments.rank, arguments.rendezvous)
    except Exception as error:  # noqa: BLE001 - a bug keeps its traceback
        if (failure := _expected(error)) is None:
            traceback.print_exc()
            _exit(1)
        os.write(verdict, error_line(failure))
        _exit(failure.exit_code)
    _exit(0)


def _exit(code: int) -> NoReturn:
    # An orderly exit can wait for ever on a collective that a dead rank never joins.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _die_with_parent() -> None:
    mode = os.fstat(0).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return  # started by hand

    def watch() -> None:
        while os.read(0, 4096):
            pass
        # A group that we do not lead is not ours to kill. Our ranks then see their own pipes close.
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _expected(error: Exception) -> P2pdError | None:
    if isinstance(error, P2pdError):
        return error
    text = str(error).lower()
    no_memory = isinstance(error, RuntimeError) and (
        "out of memory" in text or "can't allocate memory" in text
    )
    if no_memory or isinstance(error, MemoryError):
        return P2pdError(
            "out_of_memory",
            "The learner ran out of memory.",
            "Lower `batch_size` in node.toml, or give it more `devices`. The next restart reads them.",
        )
    if isinstance(error, RuntimeError) and "gloo" in text and any(sign in text for sign in _LOST_RANK_SIGNS):
        return P2pdError(
            LOST_RANK, "A rank lost touch with the others.", "All ranks start again from the tip."
        )
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return P2pdError(
            "os_error", f"{place}{error.strerror or error}.", "Check the path, permissions and free space."
        )
    return None
