"""Where the control socket lies: in the home if that can hold one, and else behind a link there.

Either way a client dials `control.sock` in the home, as those of every release do.
"""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2pd.control import wire
from p2pd.core.errors import UsageError
from p2pd.core.home import Home

# Not $TMPDIR, which on a cluster is often on the same network file system.
_LOCAL_FOLDERS = ("/tmp", "/dev/shm")
_PREFIX = "p2pd-control-"


@contextmanager
def listening(home: Home, backlog: int) -> Iterator[socket.socket]:
    """The caller holds the home's lock, so whatever is there already is stale."""
    _remove(home.socket_file)
    try:
        try:
            listener = _listen(home.socket_file, backlog)
        except OSError:
            listener = _listen_behind_link(home.socket_file, backlog)
        with listener:
            yield listener
    finally:
        _remove(home.socket_file)


def is_planted(file: Path) -> bool:
    """Whether it is a link into another user's folder. Anyone may remake that of a daemon that is gone."""
    with suppress(OSError):
        if file.is_symlink():
            return file.readlink().parent.lstat().st_uid not in (0, os.geteuid(), file.lstat().st_uid)
    return False


def _listen(file: Path, backlog: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        with wire.socket_address(file) as address, socket.socket(socket.AF_UNIX) as trial:
            listener.bind(address)
            file.chmod(0o660)  # before it listens, so nobody else gets in meanwhile
            listener.listen(backlog)
            trial.connect(address)  # some file systems make the file, and then do not know it for a socket
    except OSError:
        listener.close()
        raise
    return listener


def _listen_behind_link(link: Path, backlog: int) -> socket.socket:
    """The folder is this user's alone, since the folders above the home no longer keep others out."""
    for parent in _LOCAL_FOLDERS:
        _remove(link)
        try:
            file = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent), link.name)
        except OSError:
            continue
        link.symlink_to(file)
        with suppress(OSError):
            return _listen(file, backlog)
    raise UsageError(
        "no_socket",
        f"The control socket can be made neither in {link.parent} nor in {' or '.join(_LOCAL_FOLDERS)}.",
        "Make /tmp writable, or put the home on a local disk.",
    )


def _remove(file: Path) -> None:
    if file.is_symlink() and (target := file.readlink()).parent.name.startswith(_PREFIX):
        with suppress(OSError):  # it may be on another machine
            target.unlink(missing_ok=True)
            target.parent.rmdir()
    file.unlink(missing_ok=True)
