"""A daemon's life: starting, stopping, and looking after its learner."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import alive, environment, finish, until

pytestmark = pytest.mark.slow

TINY = {"model": {"source": "tiny"}, "train": {"batch_size": 1, "sequence_length": 16}}


def test_the_learner_is_restarted_when_it_hangs_and_ends_with_its_daemon(cluster, tmp_path):
    (tmp_path / "text.txt").write_text("All work and no play makes a dull day. " * 200)
    node = cluster.found("--data", tmp_path / "text.txt", **TINY)
    node.configure(step_timeout="8s")
    frozen = node.start().wait_round(1)["learner"]["pid"]
    assert "libtorch" in Path(f"/proc/{frozen}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{node.daemon.pid}/maps").read_text()

    os.kill(frozen, signal.SIGSTOP)
    again = node.wait(lambda s: s["learner"]["restarts"] and s["learner"]["state"] == "attached", "a restart")
    assert "made no step for 8 s" in again["learner"]["last_error"]
    assert not alive(frozen)
    before = node.wait_round(again["round"] + 1)
    node.stop()
    assert not alive(before["learner"]["pid"])
    assert not (node.home / "control.sock").exists()

    resumed = node.start().wait(lambda status: status["learner"]["state"] == "attached", "the learner")
    assert node.heads()[before["round"]]["head"] == before["head"]
    node.kill()
    until(lambda: not alive(resumed["learner"]["pid"]), "the learner to notice")


def test_a_second_daemon_a_busy_port_and_a_daemon_that_is_down(cluster):
    node = cluster.found().start()
    second = node.cli("run", check=False)
    assert (second.returncode, f"process {node.daemon.pid}" in second.stderr) == (1, True)
    assert node.status()["state"] == "waiting_for_genesis"

    address = node.status()["addresses"][0].partition("/p2p/")[0]
    busy = cluster.join("--listen", address).cli("run", check=False)
    assert busy.returncode == 2
    assert address.rpartition("/")[2] in busy.stderr.splitlines()[0]

    node.kill()
    for verb in ("status", "peers", "heads"):
        down = node.cli(verb, check=False)
        assert (down.returncode, f"p2pd run --home {node.home}" in down.stderr) == (3, True)
    assert node.start().status()["round"] is None, "the socket that the killed daemon left is no obstacle"


def test_reports_have_the_promised_fields_and_import_nothing_heavy(cluster):
    owner = cluster.found(rounds={"window": "0.2s", "count": 2}).start()
    owner.learn()
    nodes = [owner, *cluster.grow(1)]
    last = finish(nodes)

    command = [sys.executable, "-X", "importtime", "-m", "p2pd", "status", "--json", "--home", owner.home]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "p2pd" in imported
    assert not imported & {"torch", "libp2p", "transformers"}
    status = json.loads(done.stdout)
    assert (status["peer_id"], status["peers"], status["round"]) == (owner.peer_id, 1, 2)
    until(lambda: owner.peers()[0]["round"] == 2, "the peer's status")
    (peer,) = json.loads(owner.cli("peers", "--json").stdout)
    assert (peer["peer_id"], peer["head"]) == (nodes[1].peer_id, last["head"])
    before, tip = json.loads(owner.cli("heads", "--json", "--limit", "2").stdout)
    assert (tip["round"], tip["parent"], tip["artifact"]) == (2, before["head"], last["artifact"])
    assert tip["work"] == before["work"] + sum(each["work"] for each in tip["candidates"])
    assert last["artifact"] in owner.cli("status").stdout
    assert len(owner.cli("heads").stdout.splitlines()) == 4


def test_bad_requests_and_a_stuck_client_harm_nobody(cluster):
    node = cluster.found(name="deep-" * 30).start()

    def connect():
        client = socket.socket(socket.AF_UNIX)
        folder = os.open(node.home, os.O_PATH)
        client.connect(f"/proc/self/fd/{folder}/control.sock")
        os.close(folder)
        return client

    lines = {
        b"hello": "bad_request",
        b"[" * 100_000: "bad_request",
        b"\xff\xfe\x00": "bad_request",
        b'{"op": "heads", "limit": NaN}': "bad_request",
        b'{"op": "heads", "limit": "\\ud800"}': "bad_request",
        b'{"op": ["status"]}': "unknown_op",
        b'{"op": "status", "version": 2}': "control_version",
    }
    lines |= {
        b'{"op": "heads", "limit": %s%s}' % (b"[" * n, b"]" * n): "bad_request" for n in range(940, 1000)
    }
    with connect() as stuck:
        stuck.sendall(b'{"op": "status"}\n' * 2000 + b'{"op": "sta')
        for line, reason in lines.items():
            with connect() as client:
                client.sendall(line + b"\n")
                assert json.loads(client.makefile().readline())["error"]["reason"] == reason
        assert node.status()["peer_id"] == node.peer_id
