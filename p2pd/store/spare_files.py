"""Files in shared memory that are kept to be overwritten, which takes a third as long as filling new ones."""

import fcntl
import signal
import threading
from pathlib import Path

_KEPT = 4


class SpareFiles:
    def __init__(self) -> None:
        self._paths: list[Path] = []
        self._lock = threading.Lock()

    def add(self, path: Path) -> None:
        spare = path.with_name(f"spare-{path.stat().st_ino}")
        with self._lock:
            self._paths.append(path.replace(spare))
            if len(self._paths) > _KEPT:
                self._paths.pop(0).unlink(missing_ok=True)

    def move_to(self, draft: Path) -> None:
        """One that nobody reads any more, if there is one."""
        with self._lock:
            for path in self._paths:
                if _is_unused(path):
                    self._paths.remove(path)
                    path.replace(draft).chmod(0o644)
                    return

    def clear(self) -> None:
        with self._lock:
            while self._paths:
                self._paths.pop().unlink(missing_ok=True)


def _is_unused(path: Path) -> bool:
    """A learner or an export may still map it. The kernel grants this lease only if no process does."""
    try:
        with path.open("rb", buffering=0) as file:
            if path.stat().st_nlink > 1:
                return False
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's usual signal would kill us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return False
    return True
