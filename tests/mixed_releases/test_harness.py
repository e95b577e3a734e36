"""Each process runs the release that it is meant to. Otherwise the other tests here would prove nothing."""

import dataclasses
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.harness import ROOT, finish
from tests.mixed_releases.releases import COMMITS, why_unavailable
from tests.mixed_releases.support import assert_one_history, train_to
from tests.texts import write_text

pytestmark = pytest.mark.slow
SPY = Path(__file__).parent / "spy"


@pytest.fixture
def listings(tmp_path, monkeypatch):
    """The folder in which each spied process lists the files that it loads."""
    folder = tmp_path / "loaded"
    folder.mkdir()
    monkeypatch.setenv("LOADED_FILES", str(folder))
    return folder


def spied(release):
    return dataclasses.replace(release, extra_path=(SPY,))


def own_files(listing, release):
    """What a process loaded of the project, by path within the release. Fails if any came from elsewhere."""
    files = [Path(line) for line in listing.read_text().splitlines()]
    assert [file for file in files if not file.is_relative_to(release.root)] == []
    return {str(file.relative_to(release.root)) for file in files}


def test_commands_daemons_and_scripted_learners_load_one_release(cluster, pair, listings, monkeypatch):
    release, other = pair
    monkeypatch.chdir(other.root)  # where `python -m` would look first
    node = spied(release).found(cluster, rounds={"window": "0.1s", "count": 1})
    (command,) = listings.iterdir()
    train_to(1, [node.start()])

    daemon, learner = (own_files(listings / str(child.pid), release) for child in node.children)
    assert "p2pd/__main__.py" in own_files(command, release) & daemon
    assert f"p2pd/tensors/_native{sysconfig.get_config_var('EXT_SUFFIX')}" in daemon
    assert {"tests/scripted_learner.py", "p2pd/__init__.py"} <= learner


def test_built_in_learners_load_their_daemons_release_and_train_together(
    cluster, old, new, listings, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    data = ("--data", write_text(tmp_path / "text.txt"))
    run = {
        "model": {"source": "tiny"},
        "train": {"batch_size": 1, "sequence_length": 16},
        "rounds": {"window": "0.3s", "count": 2, "min_peers": 2},
    }
    owner = spied(old).found(cluster, *data, **run).start()
    member = spied(new).join(cluster, *data).start()
    pids = [
        node.wait(lambda s: s["learner"]["pid"], "a learner")["learner"]["pid"] for node in (owner, member)
    ]

    assert finish([owner, member])["round"] == 2

    assert_one_history([owner, member])
    for pid, release in zip(pids, (old, new), strict=True):
        assert "p2pd/learner/__main__.py" in own_files(listings / str(pid), release)


def test_a_missing_release_is_explained(tmp_path):
    commit = next(iter(COMMITS.values()))
    assert why_unavailable(commit, tmp_path) == "this is not a git checkout"
    if shutil.which("git"):
        subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
        assert f"cannot find commit {commit}" in why_unavailable(commit, tmp_path)
