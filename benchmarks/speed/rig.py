"""The daemons and learners of one part of the benchmark."""

import argparse
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

from benchmarks.speed.figures import MB
from benchmarks.speed.relay import Relay
from benchmarks.speed.rival import Rival
from p2pd.core.home import Home
from p2pd.core.network import Address
from tests.harness import PATIENCE_S, Cluster, Node


def logged_at(node: Node, event: str, meanwhile: Callable[[], object] = lambda: None) -> float:
    """Wait for an event. Reading the log, unlike asking for a status, costs the daemon nothing."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := node.events(event)):
        assert node.daemon.poll() is None and time.monotonic() < deadline, f"no `{event}`:\n{node.log()}"
        meanwhile()
        time.sleep(0.02)
    return datetime.fromisoformat(found[0]["timestamp"]).timestamp()


class Rig:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.repeats: int = options.repeats
        self._options = options
        self._stack = ExitStack()
        self._folder = folder
        self._cluster = Cluster(folder)

    def close(self) -> None:
        self._stack.close()

    def size_bytes(self, megabytes: int) -> int:
        return max(1, round(megabytes * self._options.scale)) * MB

    def found(self, merge: dict[str, object] | None = None, **rounds: object) -> Node:
        """Every other node joins the run that was founded last."""
        return self._configured(self.new_cluster().found(rounds=rounds, merge=merge or {}))

    def new_cluster(self) -> Cluster:
        folder = self._folder / f"run{len(list(self._folder.iterdir()))}"
        folder.mkdir()
        self._cluster = self._stack.enter_context(closing(Cluster(folder)))
        return self._cluster

    def join(self, **settings: object) -> Node:
        return self._configured(self._cluster.join(), **settings)

    def end_run(self) -> None:
        self._cluster.close()
        shutil.rmtree(self._cluster.folder)

    def holder(self, size_bytes: int) -> Node:
        """A daemon with a head of this size, and no learner."""
        owner = self.found().start()
        assert self.learn(owner, size_bytes, "--leave").wait(PATIENCE_S) == 0, owner.log()
        return owner

    def learn(self, node: Node, size_bytes: int, *args: object) -> subprocess.Popen[bytes]:
        return node.spawn("-m", "benchmarks.speed.learner", node.home, size_bytes, *args)

    def behind_relay(self, node: Node, delay_s: float, **settings: object) -> Relay:
        """Restart a node so that it is dialled through a relay alone."""
        address = Address.parse(Home(node.home).settings().listen[0])
        relay = self._stack.enter_context(closing(Relay(address.port, delay_s)))
        node.stop()
        node.configure(announce=[f"127.0.0.1:{relay.port}"], **settings)
        node.start().wait_state("serving")
        return relay

    def rival(self, peers: int, size_bytes: int) -> Rival | None:
        if self._options.hivemind is None:
            return None
        rival = self._stack.enter_context(closing(Rival(self._options.hivemind, self._folder)))
        rival.start(peers, size_bytes)
        return rival

    def _configured(self, node: Node, **settings: object) -> Node:
        node.configure(transport=self._options.transport, **settings)
        return node
