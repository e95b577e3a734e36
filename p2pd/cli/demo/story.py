"""`p2pd demo`: its options, what happens in it, and what it prints."""

import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.cli.common import path_option, say, time_option
from p2pd.cli.demo.nodes import DemoNode
from p2pd.cli.demo.texts import share_out
from p2pd.cli.home.create import create, data_path, source_path
from p2pd.control.messages import HeadReport, StatusReport
from p2pd.core.config import DataSettings, RunFile, check_settings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.text import short

NAMES = ["a", "b", "c", "d"]
_POLL_S = 0.25
_MAX_RESTARTS = 2


def demo(
    model: Annotated[str, typer.Option(metavar="SOURCE", help='A hub id, a folder or "tiny".')] = "tiny",
    lora: Annotated[bool, typer.Option("--lora", help="Train a LoRA adapter, not every weight.")] = False,
    data: Annotated[Path | None, path_option(help="Text to share out. Default: Python's own manual.")] = None,
    rounds: Annotated[
        int | None, typer.Option(min=3, metavar="N", help="Default: 15, or 8 for a real model.")
    ] = None,
    window: Annotated[str | None, time_option(help="Default: 2.5s, or 30s for a real model.")] = None,
    home: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the nodes' homes and logs in this new folder.")
    ] = None,
) -> None:
    """Train a small model in a swarm of daemons on this machine."""
    tiny = model == "tiny"
    rounds = rounds or (15 if tiny else 8)
    real_rate = 5e-4 if lora else 5e-5
    train = {"learning_rate": 2e-3 if tiny else real_rate, "batch_size": 8 if tiny else 2}
    table: dict[str, Any] = {
        "name": "demo",
        "model": {"source": source_path(model, Path("run.toml"), hub=True)},
        "train": train | {"sequence_length": 64},
        "rounds": {"window": window or ("2.5s" if tiny else "30s"), "count": rounds, "min_peers": 2},
        "adapter": {} if lora else None,
    }
    run_file = check_settings(table, RunFile, "The options")
    data = Path(data_path(data, DataSettings())) if data else None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with ExitStack() as stack:
        if home is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2pd-demo-")))
        elif home.exists() and any(home.iterdir()):
            raise UsageError("home_in_use", f"{home} is not empty.", "Name a new folder.")
        else:
            folder = home.absolute()
            folder.mkdir(parents=True, exist_ok=True)
        story = _Story(run_file, data, folder, stack)
        story.train(rounds)
        story.conclude()
    if home:
        say(f"The homes are in {home}. Try `p2pd export out/ --home {home / 'b'}`.")


class _Story:
    """The demo's nodes, which it starts and kills, and the rounds that it has shown."""

    def __init__(self, run_file: RunFile, data: Path | None, folder: Path, stack: ExitStack) -> None:
        assert run_file.model
        self._folder, self._stack = folder, stack
        self._source = run_file.model.source
        self._held_out, self._texts = share_out(data, folder, NAMES)
        self._owner = Key.generate()
        self._manifest = run_file.manifest(self._owner.public)
        self._nodes: list[DemoNode] = []
        self._names: dict[str, str] = {}
        self._losses: list[float] = []
        self._shown = -1

    def train(self, rounds: int) -> None:
        say(f"Node a founds a run of {self._source}, and b and c join it. Each trains on a text of its own.")
        founder = self._start("a", ())
        addresses = self._statuses()[0].addresses
        for name in ("b", "c"):
            self._start(name, addresses)
        say()
        say(f"{'round':>5}  {'held-out loss':>13}  {'tokens':>9}  {'artifact':<12}  contributors")
        while True:
            statuses = self._statuses()
            over = all(status.state == "finished" and status.learner.pid is None for status in statuses)
            self._show_new_rounds(over)
            all_have_a_head = all(status.round is not None for status in statuses)
            if founder in self._nodes and self._shown >= rounds // 3 and all_have_a_head:
                founder.kill()
                self._nodes.remove(founder)
                say("       The founder, a, is killed. Node d joins late, and gets the model from b and c.")
                self._start("d", statuses[1].addresses)
            elif over and len({status.head for status in statuses}) == 1:
                return
            time.sleep(_POLL_S)

    def conclude(self) -> None:
        statuses = self._statuses()
        if self._losses:
            say()
            say(f"Held-out loss: {self._losses[0]:.3f} at first, {self._losses[-1]:.3f} now. A sample:")
        from p2pd.learner.sample import sample_text  # imports torch

        say("    " + " ".join(sample_text(self._nodes[-1].home, "The ", 160).split()))
        say()
        for status in statuses:
            say(f"node {self._names[status.peer_id]} holds artifact {status.artifact}")
        if len({status.artifact for status in statuses}) != 1:
            raise P2pdError(
                "demo_failed", "The nodes hold different bytes.", "Run it with --home to keep the logs."
            )
        say("Every surviving node holds the same bytes.")

    def _start(self, name: str, bootstrap: tuple[str, ...]) -> DemoNode:
        table = {
            "listen": ["/ip4/127.0.0.1/tcp/0"],
            "bootstrap": list(bootstrap),
            "data": str(self._texts[name]),
            "eval_data": str(self._held_out),
            "threads": max(1, len(os.sched_getaffinity(0)) // 3),
        }
        token, home = Token.issue(self._owner, self._manifest.id), Home(self._folder / name)
        if self._nodes:
            create(home, token, table)
        else:
            create(home, token, table | {"model_source": self._source}, (self._owner, self._manifest))
        node = DemoNode(home)
        self._stack.callback(node.stop)
        self._nodes.append(node)
        self._names[home.identity().peer_id] = name
        return node

    def _statuses(self) -> list[StatusReport]:
        statuses = []
        for node in self._nodes:
            while (status := node.status()) is None:
                time.sleep(_POLL_S)
            if status.learner.restarts > _MAX_RESTARTS:
                raise P2pdError("demo_failed", f"Node {node.name}: {status.learner.last_error}")
            statuses.append(status)
        return statuses

    def _show_new_rounds(self, over: bool) -> None:
        chains = [node.heads() for node in self._nodes]
        losses = {
            head.head: head.eval_loss for chain in chains for head in chain if head.eval_loss is not None
        }
        chain = max(chains, key=lambda heads: heads[-1].round if heads else -1)
        for head in chain:
            # A head's loss comes a moment after the head, unless every learner skipped it.
            if head.round > self._shown and (head.head in losses or over or head.round < chain[-1].round):
                self._show(head, losses.get(head.head))

    def _show(self, head: HeadReport, loss: float | None) -> None:
        self._shown = head.round
        if loss is not None:
            self._losses.append(loss)
        authors = " ".join(sorted({self._names[each.peer_id] for each in head.candidates}))
        shown = "-" if loss is None else f"{loss:.3f}"
        say(f"{head.round:>5}  {shown:>13}  {head.work:>9,}  {short(head.artifact)}  {authors}".rstrip())
