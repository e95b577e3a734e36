"""Records a folder at every sync of the real processes that write to it."""

import os
import shlex
import socketserver
import stat
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.power_loss.disk import BLOCK, ROOT, Entry, Moment


def build_library(folder):
    library, source = folder / "report_syncs.so", Path(__file__).with_name("report_syncs.c")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library


class Recorder:
    """Owns a new folder, `root`, that stands for one disk. Commands that start with `prefix` are recorded.

    Syncs are served one at a time. So whatever other threads change during a look at the disk is
    unsynced, and a real disk too might keep any part of it.
    """

    def __init__(self, root, library, promised):
        root.mkdir()
        address = str(root.with_suffix(".sock"))
        self.prefix = ("env", f"LD_PRELOAD={library}", f"SYNC_RECORDER={address}")
        self.moments = []
        self._root = root
        self._promised = promised
        self._lock = threading.Lock()
        self._numbers = {}
        self._descriptors = []
        self._blocks = {}
        assert self._identify(root).number == ROOT
        self._server = socketserver.UnixStreamServer(address, self._serve)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def record(self, synced=None):
        """Add a moment: just before `synced` becomes durable, or one at which nothing does."""
        with self._lock:
            cached = {}
            self._read(ROOT, cached)
            entry = self._identify(synced) if synced else None
            if entry:
                self._read(entry.number, cached)  # the walk misses a file that is being moved
            path = os.path.relpath(synced.resolve(), self._root.resolve()) if synced else None
            number = entry.number if entry else None
            self.moments.append(Moment(time.monotonic(), path, number, cached, self._promised()))

    def _serve(self, connection, _address, _server):
        with connection.makefile() as lines:
            self.record(Path(lines.readline().strip()))
        connection.sendall(b"!")

    def _identify(self, path, folder=None):
        """Each file stays open until the end, so that no later one is given its inode."""
        descriptor = os.open(path, os.O_RDONLY, dir_fd=folder)
        info = os.fstat(descriptor)
        inode = info.st_dev, info.st_ino
        if inode in self._numbers:
            os.close(descriptor)
        else:
            self._numbers[inode] = len(self._descriptors)
            self._descriptors.append(descriptor)
        return Entry(self._numbers[inode], info.st_mode)

    def _read(self, number, cached):
        if number in cached:
            return
        descriptor = self._descriptors[number]
        info = os.fstat(descriptor)
        if not stat.S_ISDIR(info.st_mode):
            data = os.pread(descriptor, info.st_size, 0)
            blocks = (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))
            cached[number] = tuple(self._blocks.setdefault(block, block) for block in blocks)
            return
        names = cached[number] = {}
        for child in list(os.scandir(descriptor)):
            with suppress(FileNotFoundError):  # another thread has just removed it
                if (child.is_file() or child.is_dir()) and not child.is_symlink():
                    names[child.name] = self._identify(child.name, descriptor)
        for entry in names.values():
            self._read(entry.number, cached)
