"""One of the demo's two runs: starting its nodes, and following its heads."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from p2pd.cli.demo.nodes import POLL_S, DemoNode
from p2pd.cli.home.create import create
from p2pd.control.messages import HeadReport
from p2pd.core.config import RunFile
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.store import shared_memory


class DemoRun:
    """Owns a run's key and its living nodes, which `stack` stops. Their homes are in `folder`."""

    def __init__(self, run_file: RunFile, held_out: Path, folder: Path, stack: ExitStack) -> None:
        assert run_file.model
        self.nodes: list[DemoNode] = []
        self._source = run_file.model.source
        self._held_out, self._folder, self._stack = held_out, folder, stack
        self._owner = Key.generate()
        self._manifest = run_file.manifest(self._owner.public)

    def start(self, texts: dict[str, Path], threads: int) -> None:
        """A trainer for each name. Each is paused until all have the model, so none has a head start."""
        for name, text in texts.items():
            self.add(name, data=str(text), eval_data=str(self._held_out), threads=threads)
        for node in self.nodes:
            # A node that is paused any earlier starts no learner.
            node.wait(lambda status: status.learner.pid is not None and status.round is not None)
            node.pause()
        for node in self.nodes:
            node.wait(lambda status: status.learner.state == "attached")

    def add(self, name: str, **settings: Any) -> DemoNode:
        """The first node founds the run, and the others join it."""
        token = Token.issue(self._owner, self._manifest.id, protocol=self._manifest.version)
        home = Home(self._folder / name)
        table = settings | {"listen": ["/ip4/127.0.0.1/tcp/0"]}
        if self.nodes:
            create(home, token, table | {"bootstrap": list(self.nodes[0].status().addresses)})
        else:
            create(home, token, table | {"model_source": self._source}, (self._owner, self._manifest))
        node = DemoNode(home)
        self._stack.callback(node.stop)
        self.nodes.append(node)
        return node

    def kill_founder(self) -> None:
        """After the run, whose last head is on the disk. No later daemon would clear its shared memory."""
        founder = self.nodes.pop(0)
        founder.kill()
        shutil.rmtree(shared_memory.folder_of(founder.home), ignore_errors=True)

    def train(self) -> Iterator[HeadReport]:
        """Heads whose held-out loss a node has measured, as they come. The last one is the run's result."""
        for node in self.nodes:
            node.lower_learners_priority()
        for node in self.nodes:
            node.resume()
        shown = -1
        while True:
            is_over = self._is_over()
            for head in self._measured_heads():
                # Until the run is over, work that comes late may still go into its tip.
                if head.round > shown and (is_over or head.round < (self.nodes[0].status().round or 0)):
                    shown = head.round
                    yield head
            if is_over:
                return
            time.sleep(4 * POLL_S)  # asking takes CPU time from the learners

    def received_bytes(self) -> int:
        """By all nodes so far, on the wire."""
        return sum(peer.received_bytes for node in self.nodes for peer in node.peers())

    def _is_over(self) -> bool:
        statuses = [node.status() for node in self.nodes]
        have_ended = all(status.state == "finished" and status.learner.pid is None for status in statuses)
        return have_ended and len({status.head for status in statuses}) == 1

    def _measured_heads(self) -> list[HeadReport]:
        """Those of the first node's chain. Each learner measures only some heads, on the same text."""
        chains = [node.heads() for node in self.nodes]
        measured = {head.head: head for chain in chains for head in chain if head.eval_loss is not None}
        return [measured[head.head] for head in chains[0] if head.head in measured]
