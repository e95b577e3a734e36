"""Real daemons on loopback, driven through the real command line."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import tomli_w

from p2pd.control import messages
from p2pd.control.client import Client
from p2pd.core.errors import DaemonDownError, P2pdError
from p2pd.core.home import Home
from p2pd.store import shared_memory
from tests.forking import SERVERS

ROOT = Path(__file__).parent.parent
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
PATIENCE_S = 180  # only a failing test waits this long
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), "COLUMNS": "120"}


def is_proxy_variable(name):
    """Nodes obey these, and no test may dial the machine's own proxy."""
    return name.lower().endswith("_proxy")


def environment():
    unwanted = ("P2PD_HOME", "PYTHONDONTWRITEBYTECODE")  # hundreds of processes would each compile p2pd
    kept = (name for name in os.environ if name not in unwanted and not is_proxy_variable(name))
    return {name: os.environ[name] for name in kept} | ENVIRONMENT


def p2pd(*args, check=True, prefix=(), **options):
    """Run a command to its end. No command may ever show a traceback."""
    words = ["-m", "p2pd", *map(str, args)]
    if options.keys() <= {"cwd"} and (server := SERVERS.suited_to(prefix, words, environment())):
        done = server.run(words, PATIENCE_S, **options)
    else:
        options = {"timeout": PATIENCE_S, "env": environment()} | options
        done = subprocess.run([*prefix, sys.executable, *words], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, (
        f"{args} exited with {done.returncode}: {done.stdout}{done.stderr}"
    )
    return done


def until(condition, what="the condition", timeout_s=PATIENCE_S):
    """Poll until `condition` gives something true, and return that."""
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, f"timed out waiting for {what}"
        time.sleep(min(0.05 + waited_s / 20, 0.25))  # asking takes CPU time from whatever is awaited
    return result


def program(file, text):
    """A shell script, to stand in for a tool."""
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return file


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Node:
    """One home. `prefix` goes before each of its commands, as `ip netns exec NAME` does."""

    def __init__(self, folder, prefix=()):
        self.home = folder
        self.prefix = tuple(prefix)
        self.log_file = folder.with_suffix(".log")
        self.daemon = None
        self.children = []

    @property
    def peer_id(self):
        return Home(self.home).identity().peer_id

    def artifact_file(self, artifact_id):
        return self.home / "store/artifacts" / artifact_id

    def cli(self, verb, *args, **options):
        return p2pd(verb, *args, "--home", self.home, prefix=self.prefix, **options)

    def configure(self, **settings):
        """Change node.toml. A value of None removes the setting."""
        file = self.home / "node.toml"
        table = tomllib.loads(file.read_text()) | settings
        file.write_text(tomli_w.dumps({name: value for name, value in table.items() if value is not None}))

    def spawn(self, *args, **options):
        """Start a Python process that logs with this node, and is ended with it."""
        words = [str(each) for each in args]
        with self.log_file.open("ab") as log:
            is_plain = options.keys() <= {"stderr"} and options.get("stderr") != subprocess.PIPE
            if is_plain and (server := SERVERS.suited_to(self.prefix, words, environment())):
                self.children.append(server.start(words, log, options.get("stderr", log)))
            else:
                usual = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, "env": environment()}
                self.children.append(
                    subprocess.Popen([*self.prefix, sys.executable, *words], **usual | options)
                )
        return self.children[-1]

    def start(self, wait=True, launcher=("-m", "p2pd")):
        self.daemon = self.spawn(*launcher, "run", "--home", self.home)
        return self.wait_until_up() if wait else self

    def wait_until_up(self):
        """Then keep the port that it was given, so that a restart is found where its peers left it."""
        addresses = self.wait(lambda status: status, "the daemon to answer")["addresses"]
        if Home(self.home).settings().listen == (LOOPBACK,) and not Home(self.home).settings().announce:
            self.configure(listen=[addresses[0].partition("/p2p/")[0]])
        return self

    def learn(self, *args):
        """Attach tests/scripted_learner.py, which needs no torch. It attaches again after a restart."""
        return self.spawn("-m", "tests.scripted_learner", "--home", self.home, *args)

    def stop(self):
        self.daemon.terminate()
        assert self.daemon.wait(PATIENCE_S) == 0, self.log()

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()

    def ask(self, request, result):
        with Client(Home(self.home)) as client:
            return client.call(request, result, PATIENCE_S)

    def status(self):
        """As `p2pd status --json`, or None while the daemon is down."""
        try:
            return json.loads(self.ask(messages.GetStatus(), messages.StatusReport).model_dump_json())
        except DaemonDownError:
            return None

    def peers(self):
        return [peer.model_dump() for peer in self.ask(messages.GetPeers(), messages.PeersReport).peers]

    def heads(self, limit=None):
        found = messages.read_heads(lambda request: self.ask(request, messages.HeadsReport), limit)
        return [head.model_dump() for head in found]

    def wait(self, condition, what="the condition", timeout_s=PATIENCE_S):
        """Poll the status until `condition` holds, and return that status."""

        def met():
            assert self.daemon.poll() is None, (
                f"the daemon exited with {self.daemon.returncode}:\n{self.log()}"
            )
            status = self.status()
            return status if status and condition(status) else None

        try:
            return until(met, what, timeout_s)
        except AssertionError as failure:
            raise AssertionError(
                f"{self.home.name}: {failure}\n{self.status()}\n{self.log()[-6000:]}"
            ) from None

    def wait_round(self, round_):
        return self.wait(lambda s: s["round"] is not None and s["round"] >= round_, f"round {round_}")

    def wait_state(self, state):
        return self.wait(lambda status: status["state"] == state, state)

    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def events(self, name):
        lines = (json.loads(line) for line in self.log().split("\n")[:-1] if line.startswith('{"'))
        return [line for line in lines if line.get("event") == name]


class Cluster:
    """Makes nodes, and ends every process that they started."""

    def __init__(self, folder):
        self.folder = folder
        self.nodes = []
        self._token = None

    def node(self, name=None, prefix=()):
        self.nodes.append(Node(self.folder / (name or f"node{len(self.nodes)}"), prefix))
        return self.nodes[-1]

    def found(self, *args, name=None, prefix=(), **tables):
        """`p2pd init`, with run.toml's tables as keywords. The daemon is not started."""
        node = self.node(name, prefix)
        run_file = node.home.with_suffix(".toml")
        run_file.write_text(tomli_w.dumps({"name": "test", "rounds": {"window": "1s"}} | tables))
        node.cli("init", run_file, *args, *(() if "--listen" in args else ("--listen", LOOPBACK)))
        return node

    def join(self, *args, token=None, name=None, prefix=()):
        """`p2pd join`, by default with one token from the first node, which must have run by now."""
        if token is None:
            token = self._token = self._token or self.nodes[0].cli("invite").stdout.strip()
        node = self.node(name, prefix)
        node.cli("join", token, *args, *(() if "--listen" in args else ("--listen", LOOPBACK)))
        return node

    def grow(self, count, *args):
        """Join and start several nodes at once."""
        nodes = [self.join(*args).start(wait=False) for _ in range(count)]
        return [node.wait_until_up() for node in nodes]

    def close(self):
        children = [child for node in self.nodes for child in node.children]
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                child.send_signal(signal.SIGKILL)
        for child in children:
            child.wait()
        for node in self.nodes:
            with contextlib.suppress(P2pdError):  # it never became a home
                shutil.rmtree(shared_memory.folder_of(Home(node.home)), ignore_errors=True)


def finish(nodes):
    """Wait until all have finished on one head, and return the status of the first."""
    for node in nodes:
        node.wait_state("finished")

    def agreed():
        statuses = [node.status() for node in nodes]
        return (
            len({(each["state"], each["head"], each["artifact"]) for each in statuses}) == 1 and statuses[0]
        )

    return until(agreed, "one last head")
