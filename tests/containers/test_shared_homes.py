"""A home on a network file system: its lease, its socket, and what is refused."""

import errno
import fcntl
import os
import shutil
import socket
import time
from contextlib import ExitStack

import pytest

from p2pd.cli.home.create import create
from p2pd.control import socket_place
from p2pd.control.client import Client
from p2pd.core import file_system, lease
from p2pd.core.errors import DaemonDownError, P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.lock import locked
from p2pd.store.store import Store
from tests.containers.support import NO_SOCKETS, mounted, up
from tests.harness import PATIENCE_S, Node, until


def new_home(path):
    create(home := Home(path), Token.issue(Key.generate(), "0" * 64), {})
    return home


def age(home, by_s):
    os.utime(lease.lease_file(home), (time.time() - by_s,) * 2)


@pytest.fixture
def machines(tmp_path):
    """One folder, as each of two machines sees it."""
    with ExitStack() as stack:
        yield [stack.enter_context(mounted(tmp_path / "server", tmp_path / name)) for name in "ab"]


def test_only_the_machine_with_the_lease_opens_the_home(machines, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setattr(lease, "LEASE_S", 3600)
    here, there = new_home(machines[0] / "home"), Home(machines[1] / "home")
    with locked(here):
        Store(here).close()
        for opening in (Store, Client, lambda home: locked(home).__enter__()):
            with pytest.raises(P2pdError, match=f"in use on {socket.gethostname()}.*srun --jobid 77"):
                opening(there)
        with pytest.raises(P2pdError, match="already running"), locked(here):
            pass
    with locked(there), pytest.raises(P2pdError, match="in use on"):
        Store(here)
    Store(here).close()


def test_a_lease_is_renewed_and_that_of_a_dead_machine_runs_out(tmp_path, monkeypatch):
    home, file = new_home(tmp_path / "home"), tmp_path / "home/lease.json"
    monkeypatch.setattr(lease, "may_be_shared", lambda _: True)
    monkeypatch.setattr(lease, "_RENEW_S", 0.01)
    monkeypatch.setattr(lease, "LEASE_S", 3600)
    with locked(home):
        age(home, 7200)
        until(lambda: file.stat().st_mtime > time.time() - 3600, "the renewal")
        own = file.read_text()

    file.write_text(own)  # as a kill leaves it
    Store(home).close()
    file.write_text(own.replace('"mount":"', '"later":1,"mount":"another-'))
    with pytest.raises(P2pdError, match="in use on"):
        Store(home)
    age(home, 7200)
    with home.lock_file.open("r+b") as suspended:
        fcntl.flock(suspended, fcntl.LOCK_EX)
        with pytest.raises(P2pdError, match="in use on"):
            Store(home)
    with locked(home):
        assert "another-" not in file.read_text()


def test_a_file_system_that_lacks_something_is_refused_with_the_way_out(tmp_path):
    with mounted(tmp_path / "server", tmp_path / "mount", "--chmod-deny") as folder:
        with pytest.raises(UsageError, match=r"fuse.* cannot change a file's mode.*--home or P2PD_HOME"):
            new_home(folder / "home")
        assert list((folder / "home").iterdir()) == []


def test_one_without_locks_is_refused_and_a_full_one_is_not(tmp_path, monkeypatch):
    home = new_home(tmp_path / "home")
    monkeypatch.setattr(file_system, "may_be_shared", lambda _: True)

    def failing(number):
        def fail(*_):
            raise OSError(number, os.strerror(number))

        return fail

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", failing(errno.ENOSYS))
        with pytest.raises(UsageError, match=r"cannot lock a file.*-o flock"), locked(home):
            pass
    monkeypatch.setattr(os, "symlink", failing(errno.EDQUOT))
    file_system.check_file_system(home.path)
    assert list(home.path.glob(".trial*")) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make another user's folder")
def test_a_client_does_not_follow_a_stale_link_into_another_users_folder(tmp_path):
    home, folder = new_home(tmp_path / "home"), tmp_path / "remade"
    folder.mkdir()
    home.socket_file.symlink_to(folder / "control.sock")
    with socket_place.listening(Home(folder), 8):
        Client(home).close()
        os.chown(folder, 61003, 61003)
        with pytest.raises(DaemonDownError):
            Client(home)


@pytest.mark.slow
def test_a_deep_home_that_can_hold_no_socket_has_a_link_to_one(cluster):
    node = cluster.found(name="deep-" * 30).start(launcher=("-c", NO_SOCKETS))
    first = (node.home / "control.sock").readlink()
    assert first.parent.stat().st_mode & 0o777 == 0o700
    node.kill()
    second = (node.start(launcher=("-c", NO_SOCKETS)).home / "control.sock").readlink()
    assert not first.parent.exists()
    node.stop()
    assert not second.parent.exists() and not (node.home / "control.sock").is_symlink()


@pytest.mark.long
def test_a_node_moves_between_machines_and_never_runs_on_two(machines, cluster):
    here, there = (Node(machine / "home") for machine in machines)
    here.log_file, there.log_file = cluster.folder / "here.log", cluster.folder / "there.log"
    owner = cluster.found(rounds={"window": "0.5s", "min_peers": 2}).start()
    cluster.nodes += [here, there]
    owner.learn("--size", 100_000)
    up(here, P2PD_TOKEN=owner.cli("invite").stdout.strip())
    until(lambda: here.events("started"), "the daemon")
    here.learn()
    before = here.wait(lambda status: status["work"]["merged"] and status["round"] > 3, "its work in a head")
    for command in (["status"], ["heads", "--offline"], ["run"]):
        refused = there.cli(*command, check=False)
        assert (refused.returncode, "is in use on" in refused.stderr) == (1, True)

    # The machine dies, and the job is started again on the other.
    up(there)
    until(lambda: "Waiting up to" in there.log(), "it to wait")
    here.kill()
    here.children[1].kill()
    until(lambda: there.events("started"), "the lease to run out")
    there.learn()
    after = there.wait(lambda status: status["work"]["merged"] > before["work"]["cut"], "more work in a head")
    assert (after["peer_id"], after["work"]["lost"]) == (before["peer_id"], 0)
    assert "recomputed" in there.cli("verify").stdout

    # A daemon that slept through its lease finds another's, and writes nothing more.
    (there.home / "lease.json").write_text("another's")
    assert there.daemon.wait(PATIENCE_S) == 1
    assert "Another machine has taken over" in there.log()


def test_a_home_that_was_copied_to_a_local_disk_needs_no_lease(tmp_path, monkeypatch):
    home = new_home(tmp_path / "home")
    with monkeypatch.context() as patch:
        patch.setattr(lease, "may_be_shared", lambda _: True)
        with locked(home):
            copy = Home(shutil.copytree(home.path, tmp_path / "copy"))
    monkeypatch.setattr(lease, "may_be_shared", lambda _: False)
    with locked(copy):
        assert not lease.lease_file(copy).exists()
