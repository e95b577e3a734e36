"""Starting `p2pd up` as a container's engine would, and a folder that several machines mount."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness import LOOPBACK, PATIENCE_S, environment, until

OWN_PROCESSES = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
OUTSIDE = ("P2PD_", "SLURM_", "RUNPOD_", "VAST_")
SCRIPTED = ("python", "-m", "tests.scripted_learner", "--home", ".")
# Runs p2pd as on a file system that has no sockets.
NO_SOCKETS = """
import errno, os, runpy, sys

def refuse(event, arguments):
    if event == "socket.bind" and isinstance(arguments[1], str):
        if os.path.samefile(os.path.dirname(arguments[1]), sys.argv[-1]):
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")

sys.addaudithook(refuse)
runpy.run_module("p2pd", run_name="__main__")
"""


def plain_environment(**variables):
    """The tests may themselves run in a rented container, or as a job."""
    return {name: value for name, value in environment().items() if not name.startswith(OUTSIDE)} | {
        name: str(value) for name, value in variables.items()
    }


def up(node, **variables):
    defaults = {"P2PD_HOME": node.home, "P2PD_LISTEN": LOOPBACK, "P2PD_STOP_TIMEOUT": PATIENCE_S}
    env = plain_environment(**defaults | variables)
    node.daemon = node.spawn("-m", "p2pd", "up", env=env)
    return node


def children(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def need_namespaces():
    if (
        not shutil.which("unshare")
        or subprocess.run([*OWN_PROCESSES, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs root and unshare, to make namespaces")


def holds_secret(folder, secret):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@contextmanager
def mounted(source, target, *options):
    """By FUSE. Like a machine on NFS with `nolock`, each mount has locks and a cache of its own."""
    if not shutil.which("bindfs") or not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs bindfs and FUSE")
    source.mkdir(exist_ok=True)
    target.mkdir()
    fresh = "attr_timeout=0,entry_timeout=0"
    with subprocess.Popen(
        ["bindfs", "-f", "--no-allow-other", "-o", fresh, *options, source, target]
    ) as server:
        try:
            until(lambda: target.is_mount() or server.poll() is not None, "the mount")
            if not target.is_mount():
                pytest.skip("needs the right to mount with FUSE")
            yield target
        finally:
            server.terminate()
            server.wait(PATIENCE_S)
