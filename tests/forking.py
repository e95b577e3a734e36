"""Starts the tests' Python processes by forking one that has done the imports, which are most of their cost.

Each is still a process of its own, with the product's own entry point. One that needs a mount, a pipe, a
terminal or another environment is started in the usual way, and so are the learners that a daemon starts.
"""

import contextlib
import copy
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests import fork_server

_DAEMON = ("p2pd.cli.main", "p2pd.daemon.main", "safetensors.numpy")
_TORCH = ("torch", "torch._dynamo", "p2pd.learner.attach")  # every optimizer imports the second
_DAEMON_MODULES = ("p2pd", "tests.scripted_learner", "tests.swarm.faulty_daemon", "tests.runs.dying_daemon")


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, reports):
        self.args = args
        self.returncode = None
        self._reports = reports
        self.pid = int(reports.readline())

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Server:
    """Owns one process of fork_server.py."""

    def __init__(self, prefix, modules, environment):
        self._namespace = None
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [*prefix, sys.executable, "-P", fork_server.__file__, str(theirs.fileno()), *modules]
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], **streams)

    def inside(self, namespace):
        """This server, for processes that are to run in that network namespace."""
        entering = copy.copy(self)
        entering._namespace = namespace
        return entering

    def start(self, args, stdout, stderr, cwd=None):
        os.umask(umask := os.umask(0o022))
        folder = str(Path(cwd or ".").absolute())
        request = json.dumps({"args": args, "folder": folder, "umask": umask, "namespace": self._namespace})
        reading, writing = os.pipe()
        with Path(os.devnull).open("rb") as stdin, os.fdopen(writing, "wb") as reports:
            descriptors = [file.fileno() for file in (stdin, stdout, stderr, reports)]
            socket.send_fds(self._requests, [request.encode()], descriptors)
        return Forked(args, os.fdopen(reading, "rb", buffering=0))

    def run(self, args, timeout, cwd=None):
        """As `subprocess.run` with captured text."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self.start(args, stdout, stderr, cwd)
            try:
                process.wait(timeout)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(args, process.returncode, stdout.read(), stderr.read())

    def close(self):
        self._requests.close()
        self._process.wait()


class Servers:
    """Owns a server for each release and kind of process. It has none until it is opened."""

    def __init__(self):
        self._environment = None
        self._servers = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def opened(self, environment):
        self._environment = _lasting(environment)
        yield
        self._environment = None
        while self._servers:
            self._servers.popitem()[1].close()

    def suited_to(self, prefix, args, environment):
        """None if the process must be started in the usual way. A release's prefix only sets variables."""
        namespace = None
        if len(prefix) == 4 and tuple(prefix[1:3]) == ("netns", "exec"):
            namespace, prefix = prefix[3], ()
        is_plain = _lasting(environment) == self._environment and tuple(prefix[:1]) in ((), ("env",))
        if not is_plain or not (modules := _modules_for(args)) or (prefix and modules == _TORCH):
            return None
        with self._lock:
            if (key := (tuple(prefix), modules)) not in self._servers:
                self._servers[key] = Server(prefix, modules, self._environment)
            return self._servers[key].inside(namespace)


def _lasting(environment):
    return {name: value for name, value in environment.items() if name != "PYTEST_CURRENT_TEST"}


def _modules_for(args):
    if args[0] == "-m":
        return _DAEMON if args[1] in _DAEMON_MODULES else None
    if args[0] == "-c":
        return _TORCH if "torch" in args[1] else None
    return _TORCH if args[0].endswith(".py") and "import torch" in Path(args[0]).read_text() else None


SERVERS = Servers()
