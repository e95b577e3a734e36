"""`p2pd up` and `p2pd health`, with real daemons."""

import os
import re
import shlex
import signal
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.speed.relay import Relay
from p2pd.cli.container.finishing import may_leave
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.daemon.runs.changeover import Changeover, Departure
from tests.containers.support import (
    OWN_PROCESSES,
    SCRIPTED,
    children,
    holds_secret,
    need_namespaces,
    plain_environment,
    up,
)
from tests.harness import PATIENCE_S, ROOT, alive, p2pd, program, until
from tests.net.servers import PASSWORD, USER, Servers
from tests.net.support import free_port
from tests.runs.support import SCRIPT, command, run_file, runs
from tests.texts import write_text

STRANGERS_TOKEN = Token.issue(Key.generate(), "0" * 64).text()
TOGETHER = {"window": "0.3s", "count": 3, "min_peers": 2}
OWN_CODE = shlex.quote(str(ROOT / "configs/own-code.toml"))


def refusal(home, *words, **variables):
    done = p2pd("up", *words, env=plain_environment(P2PD_HOME=home, **variables), check=False)
    assert done.returncode == 2, done.stderr
    return done.stdout + done.stderr


def steps_taken(status):
    return status["learner"]["steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "Set P2PD_TOKEN or P2PD_TOKEN_FILE to join a run"),
        ({"P2PD_TOKEN": STRANGERS_TOKEN, "P2PD_DATA": "/absent.txt"}, "/absent.txt: No such file"),
        (
            {"P2PD_TOKEN": STRANGERS_TOKEN, "P2PD_JOIN_ARGS": "me:hunter2@proxy"},
            "not take P2PD_JOIN_ARGS",
        ),
        ({"P2PD_INIT_ARGS": OWN_CODE, "P2PD_DATA": ROOT / "LICENSE"}, "has no [model] table"),
        ({"P2PD_INIT_ARGS": "--help"}, "P2PD_INIT_ARGS made no home"),
    ],
    ids=["no token", "no data", "wrong arguments", "data for no model", "no founding"],
)
def test_a_refused_start_says_why_and_leaves_no_node(tmp_path, variables, words):
    said = refusal(tmp_path / "home", **variables)
    assert words in said
    assert "hunter2" not in said and STRANGERS_TOKEN not in said
    assert {path.name for path in tmp_path.rglob("*")} <= {"home", "daemon.lock"}


@pytest.mark.slow
def test_a_token_in_the_wrong_place_is_not_repeated(tmp_path):
    said = refusal(tmp_path, STRANGERS_TOKEN)
    assert "takes no arguments" in said and STRANGERS_TOKEN not in said
    assert re.search(r"p2pd up \[OPTIONS\]\s*\n", p2pd("up", "--help").stdout)
    failed = p2pd("status", "--home", STRANGERS_TOKEN, cwd=tmp_path, check=False).stderr
    assert "***" in failed and STRANGERS_TOKEN[-20:] not in failed


def test_a_batch_jobs_daemon_stays_deaf_to_sigterm_and_puts_off_its_stop_between_two_runs(tmp_path):
    heard = []
    usual = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, signal.SIG_IGN),
        signal.SIGUSR1: signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number)),
    }
    try:
        with closing(Changeover(Home(tmp_path))) as changeover:
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN, "which a learner inherits"
            changeover.begin(Departure())
            signal.raise_signal(signal.SIGUSR1)
            assert heard == []
            changeover.end(None, None)
            assert heard == [signal.SIGUSR1]
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@pytest.mark.slow
def test_it_joins_once_whenever_it_is_killed_and_keeps_its_secrets(cluster, tmp_path):
    token, node = Token.issue(Key.generate(), "1" * 64).text(), cluster.node()
    node.home.mkdir()
    (node.home / "node.key").write_text("of a home that has lost its identity.json")
    assert "already in use" in refusal(node.home, P2PD_TOKEN=token)
    assert (node.home / "node.key").exists()

    (node.home / "unfinished").touch()  # as a kill in the middle of joining leaves it
    telltale = program(tmp_path / "tell", 'echo "token=$P2PD_TOKEN$P2PD_PROXY store=$STORE"; exit 1')
    variables = {"P2PD_TOKEN": token, "P2PD_SCRIPT": telltale, "STORE": "https://me:hunter2@example.org"}
    variables["P2PD_PROXY"] = "none"
    up(node, **variables, P2PD_JOIN_ARGS="--name 'first name'")
    until(lambda: node.events("learner failed"), "the script to fail")
    first = node.wait(lambda status: not status["healthy"], "a status that is not healthy")
    assert first["name"] == "first name"
    assert node.events("learner says")[0]["line"] == "token= store=https://***@example.org"
    again = p2pd("up", env=plain_environment(P2PD_HOME=node.home, P2PD_NAME="other"), check=False)
    assert (again.returncode, "already running" in again.stderr) == (1, True)
    assert "other" not in (node.home / "node.toml").read_text()

    (daemon,) = children(node.daemon.pid)
    node.kill()
    until(lambda: not alive(daemon), "the daemon to follow")
    down = node.cli("health", check=False)
    assert (down.returncode, down.stdout) == (1, "unhealthy: The daemon is not running.\n")
    assert "for another run" in refusal(node.home, P2PD_TOKEN=STRANGERS_TOKEN)

    second = up(node, P2PD_TOKEN=token[:-9]).wait(lambda status: status, "the daemon")
    assert (second["peer_id"], second["learner"]["state"]) == (first["peer_id"], "none")
    assert node.cli("health").stdout.startswith("healthy: waiting_for_genesis")
    node.stop()
    assert "The token is passed over" in node.log()
    assert holds_secret(tmp_path, token[:-9]) == holds_secret(tmp_path, "hunter2") == []


@pytest.mark.slow
def test_as_process_1_it_collects_orphans_passes_signals_on_and_publishes_at_a_stop(cluster, tmp_path):
    need_namespaces()
    node = cluster.node(prefix=OWN_PROCESSES)
    (tmp_path / "run.toml").write_text('name = "x"\n[rounds]\nwindow = "1h"')
    script = program(tmp_path / "train", f"(sleep 3600 &); exec {sys.executable} {shlex.join(SCRIPTED[1:])}")
    up(node, P2PD_INIT_ARGS=tmp_path / "run.toml", P2PD_SCRIPT=script)
    until(lambda: node.events("started"), "the daemon")
    node.wait(steps_taken, "a step")

    (first,) = children(node.daemon.pid)
    assert Path(f"/proc/{first}/status").read_text().count("\t1\nNSpgid") == 1
    (orphan,) = (pid for pid in children(first) if Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    os.kill(orphan, signal.SIGKILL)
    until(lambda: not Path(f"/proc/{orphan}").exists(), "the orphan to be collected")
    os.kill(first, signal.SIGHUP)
    until(lambda: node.events("reloaded"), "the reload")

    assert node.events("cut") == []
    os.kill(first, signal.SIGTERM)
    assert node.daemon.wait(PATIENCE_S) == 0
    assert (len(node.events("cut")), len(node.events("stopped"))) == (1, 1)


@pytest.mark.long
def test_a_daemon_that_cannot_stop_is_killed_in_time_and_that_is_said(cluster):
    node = up(cluster.node(), P2PD_INIT_ARGS=OWN_CODE, P2PD_STOP_TIMEOUT="1s")
    until(lambda: node.events("started"), "the daemon")
    (daemon,) = children(node.daemon.pid)
    os.kill(daemon, signal.SIGSTOP)
    node.daemon.terminate()
    assert node.daemon.wait(PATIENCE_S) == 1
    assert "Raise P2PD_STOP_TIMEOUT" in node.log()
    until(lambda: not alive(daemon), "the daemon to be gone")


def test_a_finished_node_stays_for_a_neighbour_that_lacks_the_last_head_but_not_for_ever():
    def peer(connected, holds_tip):
        return SimpleNamespace(connected=connected, holds_tip=holds_tip)

    assert not may_leave(1, [])
    assert may_leave(60, [peer(True, True), peer(False, False)])
    assert not may_leave(60, [peer(True, True), peer(True, False)])
    assert may_leave(600, [peer(True, False)])


@pytest.mark.long
def test_killed_and_started_with_another_outside_port_it_rejoins_as_the_same_node(cluster, tmp_path):
    need_namespaces()
    owner = cluster.found(rounds={"window": "1s", "min_peers": 2}).start()
    owner.learn()
    token, inner = owner.cli("invite").stdout.strip(), free_port()
    pod = cluster.node(prefix=OWN_PROCESSES)

    def start(forward):
        starts = len(pod.events("started"))
        provider = {"RUNPOD_PUBLIC_IP": "127.0.0.1", f"RUNPOD_TCP_PORT_{inner}": forward.port}
        own = {"P2PD_LISTEN": f"127.0.0.1:{inner}", "P2PD_SCRIPT": shlex.join(SCRIPTED)}
        up(pod, P2PD_TOKEN=token, P2PD_STOP_TIMEOUT="", **own, **provider)
        until(lambda: len(pod.events("started")) > starts, "the daemon")
        status = pod.wait(lambda status: status["peers"], "its peer")
        assert status["addresses"] == [f"/ip4/127.0.0.1/tcp/{forward.port}/p2p/{status['peer_id']}"]
        return status

    with closing(Relay(inner, 0)) as first_port, closing(Relay(inner, 0)) as second_port:
        first = start(first_port)
        before = pod.wait(lambda status: status["work"]["merged"], "its work in a head")
        os.kill(children(pod.daemon.pid)[0], signal.SIGKILL)
        pod.daemon.wait(PATIENCE_S)
        second = start(second_port)
        assert (second["peer_id"], second["round"] >= before["round"]) == (first["peer_id"], True)
        after = pod.wait(
            lambda status: status["work"]["merged"] > second["work"]["cut"], "new work in a head"
        )
        assert (after["work"]["lost"], after["warnings"]) == (0, [])
        assert [peer["peer_id"] for peer in owner.peers()] == [first["peer_id"]]

        # A node that never listens can only have dialled the new port, which it heard of from the owner.
        third = cluster.join(token=token)
        third.configure(listen=[])
        third.start(wait=False).wait(lambda status: status["peers"] == 2, "both peers")
        places = {peer["peer_id"]: peer["address"] for peer in third.peers()}
        assert str(second_port.port) in places[first["peer_id"]]

        os.kill(children(pod.daemon.pid)[0], signal.SIGTERM)
        assert pod.daemon.wait(10) == 0
    assert len(pod.events("stopped")) == 1
    assert holds_secret(tmp_path, token) == []


@pytest.mark.long
def test_through_a_proxy_and_a_websocket_it_follows_every_run_and_then_stops_by_itself(cluster, tmp_path):
    owner = cluster.found(*SCRIPT, "--listen", f"127.0.0.1:{free_port()}/ws", rounds=TOGETHER).start()
    token = owner.cli("invite").stdout.strip()
    command(owner.home, "next", run_file(tmp_path, "second", rounds=TOGETHER))
    with closing(Servers(tmp_path)) as servers:
        proxy = servers.http_proxy(f"BasicAuth {USER} {PASSWORD}")
        node = up(
            cluster.node(),
            P2PD_TOKEN=token,
            P2PD_PROXY=f"http://{USER}:{PASSWORD}@{proxy}",
            P2PD_LISTEN="[]",
            P2PD_SCRIPT=shlex.join(SCRIPTED),
            P2PD_FOLLOW="1",
            P2PD_UNTIL_FINISHED='"yes"',
            P2PD_LOG_LEVEL="debug",
        )
        until(lambda: node.events("started"), "the daemon")
        node.wait(lambda status: status["peers"], "its peer")
        shown = [command(node.home, verb, "--json") for verb in ("peers", "status", "events")]
        assert "proxied" in shown[0] and "/ws" in shown[0]
        assert node.daemon.wait(PATIENCE_S) == 0, node.log()
    assert [run["head"] for run in runs(node.home)] == [run["head"] for run in runs(owner.home)]
    assert [run["state"] for run in runs(node.home)] == ["finished", "finished"]
    command(node.home, "report", tmp_path / "report.html")
    assert PASSWORD not in "".join(shown)
    assert {path.suffix for path in holds_secret(tmp_path, PASSWORD)} == {".conf", ".toml"}
    assert holds_secret(tmp_path, token) == []


@pytest.mark.long
def test_it_founds_a_run_with_no_file_and_trains_it_to_its_end(cluster, tmp_path):
    variables = {
        "P2PD_INIT_ARGS": "--model tiny --work 20k",
        "P2PD_DATA": write_text(tmp_path / "text.txt"),
        "P2PD_DEVICES": "cpu",
        "P2PD_UNTIL_FINISHED": "true",
    }
    node = up(cluster.node(), **variables)
    assert node.daemon.wait(PATIENCE_S) == 0, node.log()
    assert "tokens of text on this node" in node.log()
    assert [run["state"] for run in runs(node.home)] == ["finished"]
