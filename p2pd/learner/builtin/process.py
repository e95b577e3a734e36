"""The learner's contract with whoever starts it. It imports nothing slow.

- When the pipe on stdin closes, the process and its ranks die at once. So do they on SIGTERM.
- It exits with 0 when the run is finished, or when the node has no data.
- An expected failure is one line of JSON on stdout, and that error's exit code. Nothing else goes there.
"""

import os
import signal
import stat
import threading

from p2pd.core.errors import P2pdError

LOST_RANK = "rank_lost"
_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")
_LOST_RANK_SIGNS = ("closed by peer", "reset by peer", "broken pipe")


def start_parent_watchdog() -> None:
    mode = os.fstat(0).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return  # started by hand

    def watch() -> None:
        while os.read(0, 4096):
            pass
        # A group that we do not lead is not ours to kill. Our ranks then see their own pipes close.
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent watchdog", daemon=True).start()


def is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    return isinstance(error, MemoryError) or any(sign in text for sign in _MEMORY_SIGNS)


def expected_failure(error: Exception) -> P2pdError | None:
    """None for a bug."""
    if isinstance(error, P2pdError):
        return error
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    if is_out_of_memory(error):
        return P2pdError(
            "out_of_memory",
            "The learner ran out of memory.",
            "Lower `batch_size` in node.toml, or give it more `devices`. The next restart reads them.",
        )
    if "gloo" in text and any(sign in text for sign in _LOST_RANK_SIGNS):
        return P2pdError(
            LOST_RANK, "A rank lost touch with the others.", "All ranks start again from the tip."
        )
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return P2pdError(
            "os_error", f"{place}{error.strerror or error}.", "Check the path, permissions and free space."
        )
    return None
