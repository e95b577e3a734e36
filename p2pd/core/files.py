"""Files that appear whole or not at all, and small questions about paths."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` filled in. `Path.expanduser` would raise for a typo such as `~data`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_locked(path: Path) -> bool:
    """Whether some process holds an exclusive `flock` on it."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder_durably(path: Path, mode: int = 0o777) -> None:
    """With its missing parents. A new folder's name needs a sync of the folder above it."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(mode=mode, parents=True, exist_ok=True)
    for folder in new:
        with suppress(PermissionError):  # a folder may be writable and yet not readable
            sync(folder.parent)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty file beside `path` that takes its place on success, and vanishes on failure."""
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    draft.touch(mode=mode, exist_ok=False)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as draft:
        draft.write_bytes(data)
