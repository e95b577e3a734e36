"""A daemon's folder in shared memory, for the files that a round makes and that need never reach a disk."""

import fcntl
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from p2pd.core.canonical import digest
from p2pd.core.home import Home

ROOT = Path("/dev/shm")
# Of the weights: three heads with momentum, a fourth that the learner still reads, a cut and its residual.
WORKING_COPIES = 9
_PREFIX = "p2pd-"
_HOME_LINK = "home"


class SharedMemory:
    """Owns that folder, and a lock on it. Its name follows from the node, so the next daemon finds it again.

    `folder` is None if this machine has no shared memory that the daemon may use.
    """

    def __init__(self, home: Home) -> None:
        self.folder: Path | None = None
        self._fits: bool | None = None
        self._lock: int | None = None
        self._home = home
        self._modes: dict[str, int] = {}  # of the folders in it
        with suppress(OSError):
            self._open(home)

    def close(self) -> None:
        """Removes the folder, unless something in it waits for the next daemon."""
        if self.folder is None or self._lock is None:
            return
        if not any(path.is_file() for path in self.folder.rglob("*")):
            shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)
        self.folder = self._lock = None

    def subfolder(self, name: str, mode: int) -> Path | None:
        if self.folder is None:
            return None
        self._modes[name] = mode
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name).chmod(mode)
        return self.folder / name

    def restore(self) -> bool:
        """Make the folders again if they are gone: systemd empties shared memory when its user logs out."""
        if self.folder is None or self._lock is None or all((self.folder / n).exists() for n in self._modes):
            return False
        os.close(self._lock)
        self.folder = self._lock = None
        self._open(self._home)
        for name, mode in self._modes.items():
            self.subfolder(name, mode)
        return True

    def has_room(self, weights_bytes: int) -> bool:
        """For one more file of a run whose weights are this large."""
        if self.folder is None or not self.folder.exists():
            return False
        free = shutil.disk_usage(self.folder).free
        if self._fits is None:  # asked once, since the run's own files would count against it later
            self._fits = WORKING_COPIES * weights_bytes <= min(free, _available_memory_bytes() // 2)
        return self._fits and free >= 3 * weights_bytes

    def _open(self, home: Home) -> None:
        _remove_orphans()
        folder = folder_of(home)
        folder.mkdir(0o700, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(lock).st_uid != os.geteuid():  # anyone may make a folder of any name there
            os.close(lock)
            return
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.folder, self._lock = folder, lock
        with suppress(FileExistsError):
            (folder / _HOME_LINK).symlink_to(home.path.resolve())
        # Whoever may enter the home by its group may be a learner. Nobody else gets in.
        info = home.path.stat()
        with suppress(PermissionError):
            os.chown(folder, -1, info.st_gid)
            folder.chmod(stat.S_ISGID | 0o700 | info.st_mode & 0o050)


def folder_of(home: Home) -> Path:
    return ROOT / (
        _PREFIX + digest("shared memory", [str(home.path.resolve()), home.identity().peer_id])[:24]
    )


def _remove_orphans() -> None:
    """What killed daemons have left, if their homes are gone."""
    for link in (folder / _HOME_LINK for folder in ROOT.glob(f"{_PREFIX}*")):
        with suppress(OSError):
            lock = os.open(link.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.geteuid() and link.is_symlink() and not link.exists():
                    # It may be in use from another container, whose home cannot be seen from here.
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(link.parent)
            finally:
                os.close(lock)


def _available_memory_bytes() -> int:
    """Shared memory counts against a container's limit, and cannot be dropped as a file's pages can."""
    available_kb = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    limits = [int(available_kb) * 1024]
    group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    for file in (Path(group, "memory.max"), "memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # it says "max" for no limit
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)
