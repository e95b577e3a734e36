"""Watching and steering a running node."""

import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import termios
import urllib.error
import urllib.request
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import PATIENCE_S, ROOT, environment, until
from tests.swarm import ordeals

pytestmark = pytest.mark.slow

RUDE = '<b>"\x1b[2J[red]\n'
SPELT_OUT = '<b>"\\x1b[2J[red]\\n'


def on_a_terminal(node, *arguments, until_shown=None, columns=80):
    """What a command draws on a terminal of 24 rows. With `until_shown`, q is pressed once that appears."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    env = {name: value for name, value in environment().items() if name not in ("COLUMNS", "LINES")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = ("-m", "p2pd", *arguments, "--home", node.home)
    process = node.spawn(*command, env=env | {"TERM": "xterm", "NO_COLOR": "1", "PYTHONUTF8": "1"}, **streams)
    os.close(theirs)
    shown = b""
    with open(ours, "r+b", buffering=0) as terminal:  # noqa: PTH123 - a descriptor
        while select.select([terminal], [], [], PATIENCE_S)[0]:
            try:
                shown += terminal.read(1 << 16)
            except OSError:  # it has exited
                break
            if until_shown and until_shown.encode() in shown:
                until_shown = terminal.write(b"q") and None
    assert process.wait(PATIENCE_S) == 0, shown
    return shown.decode()


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE_S) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.fixture
def port():
    """Held, but not listening, so that only a server with SO_REUSEADDR that names it can have it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data)


def test_every_view_shows_the_run_and_a_rude_name_as_plain_text(cluster, tmp_path, port):
    owner = cluster.found(rounds={"window": "0.5s"})
    owner.configure(metrics=port)
    owner.start()
    other = cluster.join("--name", RUDE).start()
    for node in (owner, other):
        node.learn()
    ordeals.until_all_contribute([owner, other])
    assert "Round" in owner.cli("wait", "--round", "3").stdout
    learner = owner.wait(lambda status: status["learner"]["busy"] is not None, "a throughput")["learner"]
    assert learner["work_per_s"] > 0

    (peer,) = json.loads(owner.cli("peers", "--json").stdout)
    assert (peer["name"], 0.1 < peer["work_share"] < 0.9) == (RUDE, True)
    assert f"name           {SPELT_OUT}\n" in owner.cli("peers", other.peer_id[-8:]).stdout
    piped, narrow = owner.cli("peers").stdout, on_a_terminal(owner, "peers", columns=50)
    assert (len(piped.splitlines()), "ADDRESS" in piped, "\x1b" in piped + narrow) == (2, True, False)
    assert max(map(len, narrow.splitlines())) <= 50

    top = on_a_terminal(owner, "top", until_shown="adopted")
    assert "training loss" in top
    assert SPELT_OUT[:13] in top
    assert re.search("[\u2801-\u28ff]{5}", top), "a curve"
    assert "\x1b[2J[red]" not in top
    assert not re.search(r"\x1b\[(\d+;)?3\dm", top), "no colour"
    assert owner.cli("top", check=False).returncode == 2

    code, text = get(port, "/metrics")
    samples = {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}
    assert (code, samples["p2pd_peers"].value, samples["p2pd_peer_info"].labels["name"]) == (
        200,
        1,
        SPELT_OUT,
    )
    rules = (ROOT / "deploy/alerts.yml").read_text()
    assert set(re.findall(r"p2pd_\w+", rules)) - set(samples) == {"p2pd_refusals_total"}
    assert "# TYPE p2pd_refusals_total counter" in text
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
        subprocess.run(["promtool", "check", "rules", ROOT / "deploy/alerts.yml"], check=True)
    code, text = get(port, "/health")
    assert (code, json.loads(text)["ok"], get(port, "/other")[0]) == (200, True, 404)
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"\0nonsense\r\n\r\n")
        assert client.recv(100) == b""

    owner.cli("report", tmp_path / "run.html")
    page = Page((tmp_path / "run.html").read_text())
    assert {SPELT_OUT, "peer connected"} <= set(page.texts)
    assert (page.tags.count("polyline"), page.tags.count("meter")) == (3, 2)  # two losses, and the speed
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert owner.cli("report", tmp_path / "run.html", check=False).returncode == 2


def test_pausing_and_stopping_hand_over_the_work_in_hand(cluster):
    owner = cluster.found(rounds={"window": "1h"}).start()
    (other,) = cluster.grow(1)
    follower = other.spawn(
        "-m", "p2pd", "events", "--follow", "--json", "--home", other.home, stdout=subprocess.PIPE
    )
    other.learn(), owner.learn()
    other.wait(lambda status: status["learner"]["steps"], "a step")
    assert other.cli("wait", "--round", "1", "--timeout", "0.1s", check=False).returncode == 1
    assert "never finishes" in other.cli("wait", check=False).stderr

    other.cli("pause")
    paused = other.wait(lambda status: status["state"] == "paused" and status["work"]["open"], "a cut")
    assert "p2pd resume" in paused["warnings"][0]
    until(lambda: not owner.peers()[0]["training"], "the peer to know")
    other.cli("resume")
    other.wait(lambda status: status["learner"]["work"] > paused["work"]["cut"], "more steps")
    other.stop()

    cuts = [event["work"] for event in other.events("cut")]
    owner.cli("amend", "--window", "0.2s", "--count", "1")
    owner.cli("wait")
    merged = [c["work"] for c in owner.heads()[1]["candidates"] if c["peer_id"] == other.peer_id]
    assert (merged, len(cuts)) == (cuts, 2)
    followed = [json.loads(line) for line in follower.communicate(timeout=PATIENCE_S)[0].splitlines()]
    stored = [json.loads(line) for line in other.cli("events", "--offline", "--json").stdout.splitlines()]
    assert (follower.returncode, stored[: len(followed)]) == (3, followed)
    assert [e["name"] for e in stored if e["name"] in ("paused", "resumed", "stopped")] == [
        "paused",
        "resumed",
        "stopped",
    ]


def test_reload_and_connect_bring_peers_together(cluster):
    owner = cluster.found().start()
    first, second = cluster.join(), cluster.join()
    for node in (first, second):
        node.configure(bootstrap=[], log_level="error", listen=[])
        node.start()
    (address,) = owner.status()["addresses"]

    def reload(node, **settings):
        count = len(node.cli("events").stdout.split("reload"))
        node.configure(**settings)
        node.daemon.send_signal(signal.SIGHUP)
        until(lambda: len(node.cli("events").stdout.split("reload")) > count, "the reload")
        return node.status()["warnings"]

    assert "Did you mean `bootstrap`?" in reload(first, bootstrp=[address])[0]
    assert first.cli("config", "check", check=False).returncode == 2
    assert not first.events("started")
    changes = {"bootstrap": [address], "log_level": "info", "upload_limit": "1MB/s", "max_peers": 9}
    assert reload(first, bootstrp=None, **changes) == ["Restart the daemon to apply the new max_peers."]
    until(lambda: first.events("peer connected"), "the new bootstrap peer, at the new log level")
    assert json.loads(first.cli("ping", owner.peer_id, "--json").stdout)["upload_bytes_per_s"] < 1.5e6

    wrong = second.cli("connect", address.replace(owner.peer_id, first.peer_id), check=False)
    assert (wrong.returncode, owner.peer_id[-8:] in wrong.stderr) == (1, True), wrong.stderr
    assert second.cli("connect", "nowhere", check=False).returncode == 2
    second.cli("connect", address)
    assert owner.peer_id in {peer["peer_id"] for peer in second.peers()}


def test_version_completion_and_config_check(cluster):
    def run(*arguments, **variables):
        command = [sys.executable, "-m", "p2pd", *map(str, arguments)]
        return subprocess.run(command, env=environment() | variables, capture_output=True, text=True).stdout

    assert re.fullmatch(r"p2pd \d+\.\d+\.\d+\n", run("--version"))
    assert run(_P2PD_COMPLETE="complete_bash", COMP_WORDS="p2pd re", COMP_CWORD="1").split() == [
        "revoke",
        "report",
        "resume",
    ]
    assert "is valid" in run("config", "check", ROOT / "configs/lora.toml")
    node = cluster.found()
    node.configure(data="~typo/gone.txt")
    assert "gone.txt: No such file" in node.cli("config", "check", check=False).stderr
