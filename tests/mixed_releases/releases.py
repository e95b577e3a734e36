"""Runs an earlier release's own code, taken from git, beside this checkout's.

Both use this interpreter and its packages. Only the folder that `p2pd` and `tests` come from differs.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.harness import ROOT, p2pd

# A row for each release. Every test in this folder runs against every row.
COMMITS = {
    "0.1.0": "1a5a90d9b1dddb7d39cd6e9af5c7d37c90df0879",
}

# The run.toml of a run that this checkout founds needs these, so that earlier releases can join it.
NEW_FOUNDER_SETTINGS = {"protocol": 1}


@dataclass(frozen=True)
class Release:
    """One release's files. A node runs them once `prefix` is its `Node.prefix`."""

    root: Path
    founder_settings: dict = field(default_factory=dict)
    extra_path: tuple[Path, ...] = ()

    @property
    def prefix(self):
        path = os.pathsep.join(map(str, [self.root, *self.extra_path]))
        # Without a safe path, `python -m` prefers the working directory, which is usually the checkout.
        return ("env", f"PYTHONPATH={path}", "PYTHONSAFEPATH=1")

    def found(self, cluster, *args, **tables):
        return cluster.found(*args, prefix=self.prefix, **self.founder_settings, **tables)

    def join(self, cluster, *args, **options):
        return cluster.join(*args, prefix=self.prefix, **options)

    def take_over(self, node):
        """From now on the node's daemons, commands and learners start from this release."""
        node.prefix = self.prefix
        return node

    def cli(self, node, *args, **options):
        """Run this release's command on the node's home, whichever release its daemon is."""
        return p2pd(*args, "--home", node.home, prefix=self.prefix, **options)

    def json(self, node, *args, **options):
        return json.loads(self.cli(node, *args, "--json", **options).stdout)


CHECKOUT = Release(ROOT, NEW_FOUNDER_SETTINGS)


def why_unavailable(commit, checkout=ROOT):
    """None if git can give the commit's files."""
    if not (checkout / ".git").exists():
        return "this is not a git checkout"
    if not shutil.which("git"):
        return "git is not installed"
    lookup = subprocess.run(["git", "cat-file", "-t", commit], cwd=checkout, capture_output=True, text=True)
    if lookup.returncode:
        said = lookup.stderr.strip().partition("\n")[0]
        return f"git cannot find commit {commit} ({said}); a shallow clone needs `git fetch --unshallow`"
    return None


def install(version, parent):
    """Unpack and build a release under `parent`, unless another pytest worker has. Skips if git lacks it."""
    commit, root = COMMITS[version], parent / f"release-{version}"
    if why := why_unavailable(commit):
        pytest.skip(f"needs release {version} from git, but {why}")
    with (parent / f"release-{version}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            draft = Path(tempfile.mkdtemp(dir=parent))
            _build(commit, draft)
            draft.rename(root)  # last, so that no worker takes a failed build for a whole one
    return Release(root)


def _build(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    # setup.py succeeds without the kernel, and the two releases' kernels would then never be compared.
    assert list(folder.glob("p2pd/tensors/_native*.so")), built.stdout + built.stderr
