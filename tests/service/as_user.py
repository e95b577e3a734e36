"""For root: `as_user.py UID GID[,GID...] COMMAND...` runs a command as that user, with no privilege.

Python or the checkout may lie in a folder that is closed to others, such as /root. In a mount namespace of
the command's own, such a folder is replaced by an open one that holds nothing else.
"""

import ctypes
import os
import sys
from pathlib import Path

_CLONE_NEWNS, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind, flags):
    assert libc.mount(source.encode(), bytes(target), kind, flags, None) == 0, os.strerror(ctypes.get_errno())


def reveal(folders):
    assert libc.unshare(_CLONE_NEWNS) == 0, os.strerror(ctypes.get_errno())
    mount("none", Path("/"), None, _MS_REC | _MS_PRIVATE)
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    os.umask(0o022)
    for folder, handle in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                mount("tmpfs", parent, b"tmpfs", 0)
        if not folder.exists():
            folder.mkdir(parents=True)
            mount(f"/proc/self/fd/{handle}", folder, None, _MS_BIND | _MS_REC)


if __name__ == "__main__":
    user, groups, *command = sys.argv[1:]
    primary, *others = map(int, groups.split(","))
    reveal({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])})
    os.chdir("/")
    os.setgroups(others)
    os.setgid(primary)
    os.setuid(int(user))
    os.umask(0o027)
    os.execvpe(command[0], command, os.environ | {"HOME": "/nonexistent"})
