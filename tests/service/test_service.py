"""The daemon as systemd runs it: its own user, a notify socket, and other local users beside it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.harness import PATIENCE_S, ROOT, Cluster, environment, p2pd, until

pytestmark = pytest.mark.slow

SERVICE, MEMBER, STRANGER = 61001, 61002, 61003  # user and group ids; no account is made


def as_user(user, *groups):
    ids = ",".join(map(str, (user, *groups)))
    return (sys.executable, str(ROOT / "tests/service/as_user.py"), str(user), ids)


@pytest.fixture
def cluster():
    """In a folder that every user may enter."""
    if subprocess.run([*as_user(STRANGER), "true"], capture_output=True).returncode:
        pytest.skip("needs root, to run commands as other users")
    with tempfile.TemporaryDirectory(prefix="p2pd-") as folder, closing(Cluster(Path(folder))) as made:
        made.folder.chmod(0o755)
        yield made
        assert not any("Traceback" in node.log() for node in made.nodes)


def service_node(cluster, *arguments):
    """As after deploy/install.sh and `sudo p2pd init`, by a root with a strict umask."""
    node = cluster.node()
    node.home.mkdir(mode=0o750)
    os.chown(node.home, SERVICE, SERVICE)
    run_file = cluster.folder / "run.toml"
    run_file.write_text(
        'name = "service"\n[rounds]\nwindow = "0.3s"\n' + "[model]\nsource = 'tiny'" * bool(arguments)
    )
    return node, node.cli("init", run_file, "--listen", "127.0.0.1:0", *arguments, umask=0o077)


def test_ready_watchdog_reload_and_stop_and_who_may_use_the_socket(cluster):
    node, _ = service_node(cluster)
    assert "sudo -u" in node.cli("run", check=False).stderr
    node.prefix = as_user(SERVICE)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(cluster.folder / "notify"))
        (cluster.folder / "notify").chmod(0o777)
        systemd.settimeout(PATIENCE_S)
        node.log_file.touch()
        journal = node.log_file.stat()
        variables = {
            "NOTIFY_SOCKET": systemd.getsockname(),
            "WATCHDOG_USEC": "600000",
            "JOURNAL_STREAM": f"{journal.st_dev}:{journal.st_ino}",
        }
        node.daemon = node.spawn("-m", "p2pd", "run", "--home", node.home, env=environment() | variables)

        def hear(wanted):
            until(lambda: f"\n{wanted}" in "\n" + systemd.recv(4096).decode(), wanted)

        assert systemd.recv(4096) == b"READY=1"
        assert node.status(), "ready means that the socket answers"
        assert f"Uid:\t{SERVICE}\t" in Path(f"/proc/{node.daemon.pid}/status").read_text()
        assert systemd.recv(4096) == b"WATCHDOG=1\nSTATUS=waiting_for_genesis, 0 peer(s)"

        # A member of the group attaches a script, inspects and exports, and cannot read the keys.
        node.prefix = as_user(MEMBER, SERVICE)
        node.learn()
        hear("STATUS=training, round")
        node.wait_round(2)
        assert json.loads(node.cli("status", "--json").stdout)["learner"]["state"] == "attached"
        assert "recomputed" in node.cli("verify").stdout
        assert "Cannot read the key" in node.cli("invite", check=False).stderr

        # Anyone else is stopped by the home's mode, and without that by the daemon.
        stranger = ("status", "--home", node.home)
        assert "You may not read" in p2pd(*stranger, prefix=as_user(STRANGER), check=False).stderr
        for path in (node.home, node.home / "identity.json", node.home / "control.sock"):
            path.chmod(0o777)
        refused = p2pd(*stranger, prefix=as_user(STRANGER), check=False)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert "You may not use this daemon" in refused.stderr

        (node.home / "node.toml").write_text("nonsense")
        node.daemon.send_signal(signal.SIGHUP)
        for wanted in ("RELOADING=1", "READY=1", "WATCHDOG=1"):
            hear(wanted)
        node.daemon.terminate()
        hear("STOPPING=1")
        assert node.daemon.wait(PATIENCE_S) == 0

    logged = {json.loads(line[3:])["event"]: line[:3] for line in node.log().splitlines()}
    assert (logged["started"], logged["reload failed"]) == ("<6>", "<3>")
    assert "ROUND" in node.cli("heads", "--offline").stdout


def test_sudo_init_leaves_the_service_its_files_and_warns_of_data_that_it_cannot_read(cluster):
    private, public = cluster.folder / "private.txt", cluster.folder / "public.txt"
    for path, mode in ((private, 0o600), (public, 0o644)):
        path.write_text("words")
        path.chmod(mode)

    node, done = service_node(cluster, "--data", private, "--eval-data", public)

    assert (f"cannot read {private}" in done.stderr, str(public) in done.stderr) == (True, False)
    assert {(path.stat().st_uid, path.stat().st_gid) for path in node.home.rglob("*")} == {(SERVICE, SERVICE)}
    assert {path.stat().st_mode & 0o777 for path in node.home.glob("*.key")} == {0o600}
