"""`p2pd demo`: its options, what happens in it, and what it prints."""

import math
import os
import signal
import string
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.cli.common import path_option, say, time_option
from p2pd.cli.demo.run import DemoRun
from p2pd.cli.demo.texts import share_out
from p2pd.cli.home.create import data_path, source_path
from p2pd.control.messages import HeadReport
from p2pd.core.config import DataSettings, RunFile
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.text import size_text

_ROW_TOKENS = 64
# The best of 0.001, 0.002, 0.004 and 0.008 for one node alone. The swarm takes it untuned.
_TINY_RATE = 4e-3


def demo(
    model: Annotated[str, typer.Option(metavar="SOURCE", help='A hub id, a folder or "tiny".')] = "tiny",
    lora: Annotated[bool, typer.Option("--lora", help="Train a LoRA adapter, not every weight.")] = False,
    data: Annotated[Path | None, path_option(help="Text to share out. Default: Python's own manual.")] = None,
    nodes: Annotated[
        int | None,
        typer.Option(min=2, max=16, metavar="N", help="In the swarm. Default: 4, or 3 for a real model."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=20, metavar="N", help="For each node. Default: 400, or 40 for a real model."),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=3, metavar="N", help="End the swarm at this round, whatever its steps.")
    ] = None,
    window: Annotated[
        str | None, time_option(help="Default: auto. With --rounds 2.5s, or 30s for a real model.")
    ] = None,
    home: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the nodes' homes and logs in this new folder.")
    ] = None,
) -> None:
    """Train a small model in a swarm of daemons on this machine, and on one node alone."""
    if steps and rounds:
        raise UsageError("bad_setting", "--steps and --rounds each say when the run ends.", "Give one.")
    settings = DemoSettings(model, lora, window)
    nodes = nodes or (4 if settings.is_tiny else 3)
    run_file = settings.for_swarm(nodes, steps, rounds)
    threads = max(1, len(os.sched_getaffinity(0)) // nodes)
    data = Path(data_path(data, DataSettings())) if data else None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with ExitStack() as stack:
        folder = _new_folder(home, stack)
        texts = share_out(data, folder, list(string.ascii_lowercase[:nodes]))

        say(f"{nodes} nodes train {settings.source} together, each on a part of the text. Starting them...")
        swarm = DemoRun(run_file, texts.held_out, folder, stack)
        swarm.start(texts.shares, threads)
        before_bytes = swarm.received_bytes()
        together = _train(swarm, settings.step_work)
        received_bytes = swarm.received_bytes() - before_bytes

        say("One node trains it alone, on the whole text, for as many steps as each of them. Starting it...")
        lone = DemoRun(settings.for_one(math.ceil(together.work / nodes)), texts.held_out, folder, stack)
        lone.start({"alone": texts.all_shares}, threads)
        alone = _train(lone, settings.step_work)

        say(f"{'':<9} {'steps a node':>13} {'held-out loss':>14} {'bytes moved':>12}")
        _show_result("1 node", alone, settings.step_work, lone.received_bytes())
        _show_result(f"{nodes} nodes", together, nodes * settings.step_work, received_bytes)
        say()
        say("Both had the same first weights, settings, text, held-out text and budget for each node.")
        say("Here the swarm's nodes share one machine. On a machine each, they step side by side.")
        say()
        _outlive_founder(swarm, settings.step_work)
    if home:
        say(f"The homes are in {home}. Try `p2pd export out/ --home {home / 'b'}`.")


class DemoSettings:
    """What both runs share. They differ only in their budgets, and in how many authors a head needs."""

    def __init__(self, model: str, lora: bool, window: str | None) -> None:
        self.source = source_path(model, Path("run.toml"), hub=True)
        self.is_tiny = model == "tiny"
        self._lora, self._window = lora, window
        self._rows = 4 if self.is_tiny else 2
        self.step_work = self._rows * _ROW_TOKENS

    def for_swarm(self, nodes: int, steps: int | None, rounds: int | None) -> RunFile:
        if rounds:
            window = self._window or ("2.5s" if self.is_tiny else "30s")
            return self._run_file({"count": rounds, "window": window, "min_peers": nodes})
        work = nodes * (steps or (400 if self.is_tiny else 40)) * self.step_work
        return self._run_file({"work": work, "window": self._window or "auto", "min_peers": nodes})

    def for_one(self, work: int) -> RunFile:
        """Its window is always automatic. With the CPU to itself, a fixed one would hold far more steps."""
        return self._run_file({"work": work})

    def _run_file(self, rounds: dict[str, Any]) -> RunFile:
        real_rate = 5e-4 if self._lora else 5e-5
        train = {
            "learning_rate": _TINY_RATE if self.is_tiny else real_rate,
            "batch_size": self._rows,
            "sequence_length": _ROW_TOKENS,
            "eval_batches": 16 if self.is_tiny else 4,
        }
        table = {
            "name": "demo",
            "model": {"source": self.source},
            "adapter": {} if self._lora else None,
            "train": train,
            "rounds": rounds,
        }
        return check_settings(table, RunFile, "The options")


def _new_folder(home: Path | None, stack: ExitStack) -> Path:
    if home is None:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2pd-demo-")))
    if home.exists() and any(home.iterdir()):
        raise UsageError("home_in_use", f"{home} is not empty.", "Name a new folder.")
    home.mkdir(parents=True, exist_ok=True)
    return home.absolute()


def _train(run: DemoRun, step_work: int) -> HeadReport:
    """Returns the last head."""
    say()
    say(f"{'round':>9} {'steps a node':>13} {'held-out loss':>14}")
    last = None
    for last in run.train():
        say(f"{last.round:>9} {last.work / step_work / len(run.nodes):>13.0f} {last.eval_loss:>14.3f}")
    say()
    if last is None or last.head != run.nodes[0].status().head:
        raise P2pdError("demo_failed", "No node measured the last head.", "Use --home to keep the logs.")
    return last


def _show_result(name: str, last: HeadReport, step_work: int, received_bytes: int) -> None:
    """`step_work` is that of one step on every node."""
    say(f"{name:<9} {last.work / step_work:>13.0f} {last.eval_loss:>14.3f} {size_text(received_bytes):>12}")


def _outlive_founder(swarm: DemoRun, step_work: int) -> None:
    say("The swarm's founder is killed. A new node joins, and gets the model from the others.")
    statuses = {node.name: node.status() for node in swarm.nodes}
    swarm.kill_founder()
    statuses["new"] = swarm.add("new").wait(lambda status: status.state == "finished")
    for name, status in statuses.items():
        say(f"node {name:<4} {status.work.merged / step_work:>5.0f} steps, artifact {status.artifact}")
    if len({status.artifact for status in statuses.values()}) != 1:
        raise P2pdError("demo_failed", "The nodes hold different bytes.", "Use --home to keep the logs.")
    say("Every node of the swarm holds the same bytes.")
