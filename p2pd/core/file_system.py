"""What kind of file system a home is on, and whether that can do what a home needs."""

import errno
import fcntl
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from p2pd.core.errors import UsageError
from p2pd.core.files import sync

# Any other may be mounted on several machines, as NFS, Lustre, GPFS and most of FUSE are.
_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def file_system_of(path: Path) -> str:
    """Its type, as `mount` names it."""
    import psutil  # most commands never ask

    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), "unknown")


def may_be_shared(path: Path) -> bool:
    return file_system_of(path) not in _LOCAL


def _lock(file: Path) -> None:
    with file.open("r+b") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(opened, fcntl.LOCK_UN)
        fcntl.lockf(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)  # SQLite's kind


def _map(file: Path) -> None:
    with file.open("r+b") as opened:
        mmap.mmap(opened.fileno(), 0).close()  # as SQLite maps the index of its log


def _link(file: Path) -> None:
    file.with_name("link").symlink_to(file)


def _replace(file: Path) -> None:
    other = file.with_name("other")
    other.write_bytes(b"1")
    other.replace(file)


def _sync(file: Path) -> None:
    sync(file)
    sync(file.parent)


_NEEDS: dict[str, Callable[[Path], None]] = {
    "lock a file": _lock,
    "map a file into memory": _map,
    "make a symbolic link": _link,
    "rename one file over another": _replace,
    "change a file's mode": lambda file: file.chmod(0o640),
    "sync a file and its folder": _sync,
}


def check_file_system(home: Path) -> None:
    """Try each thing that a daemon will do there, so that none fails in the middle of a run."""
    if not may_be_shared(home):
        return
    try:
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=home, ignore_cleanup_errors=True) as folder:
            file = Path(folder, "file")
            file.write_bytes(b"0")
            for need, attempt in _NEEDS.items():
                _try(home, need, attempt, file)
    except OSError as error:
        if error.errno not in _NO_ROOM:  # the daemon copes with a full disk, and may even mend it
            raise


def _try(home: Path, need: str, attempt: Callable[[Path], None], file: Path) -> None:
    try:
        attempt(file)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise
        mounting = ", or have it mounted with locks (on Lustre, `-o flock`)" if attempt is _lock else ""
        raise UsageError(
            "unfit_file_system",
            f"{home} is on a {file_system_of(home)} file system that cannot {need}:"
            f" {os.strerror(error.errno or errno.EIO)}.",
            f"Name a folder on another with --home or P2PD_HOME, such as a local disk{mounting}."
            " The data may stay where it is.",
        ) from None
