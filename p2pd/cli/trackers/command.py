"""`p2pd track`: its options, and following the run."""

import importlib.util
import shlex
import signal
import sys
import threading
import time
from typing import Annotated, Literal

import typer

from p2pd.cli.common import HomeOption, RunOption, say
from p2pd.core.config import TENSORBOARD_FOLDER
from p2pd.core.errors import UsageError
from p2pd.core.files import expanded
from p2pd.core.home import Home
from p2pd.core.training_packages import is_service_install
from p2pd.store.store import Store, has_head

_LOOK_S = 2.0
_HISTORY_S = 60.0
_WHERE = {"wandb": "a project", "mlflow": "a tracking URI, such as http://localhost:5000"}
_PACKAGES = {"tensorboard": "tensorboard", "wandb": "wandb", "mlflow": "mlflow-skinny"}


def track(
    tracker: Annotated[
        Literal["tensorboard", "wandb", "mlflow"],
        typer.Argument(metavar="[TRACKER]", help="tensorboard, wandb or mlflow."),
    ] = "tensorboard",
    to: Annotated[
        str | None,
        typer.Option(
            metavar="WHERE", help="A folder, a project or a tracking URI. Default: as in node.toml."
        ),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep sending new rounds.")] = False,
    run: RunOption = None,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
    home: HomeOption = None,
) -> None:
    """Send the losses, rate and speed so far to TensorBoard, Weights & Biases or MLflow."""
    from p2pd.cli.trackers.feed import Feed
    from p2pd.learner.builtin.process import start_parent_watchdog

    if supervised:
        start_parent_watchdog()
    place, stopped = Home.locate(home), threading.Event()
    with Store(place.at_run(run)) as store:
        kept = store.runs.own().kept
    where = _destination(place, tracker, to)
    _require_client(tracker)
    if follow:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopped.set())
    # The tracker may have been down, or still starting, when the daemon left those.
    for each in kept if supervised else ():
        if has_head(place, each.number) and not stopped.is_set():
            with Store(place.at_run(str(each.number))) as store:
                if (feed := Feed(place, store, tracker, where)).is_behind():
                    with feed:
                        feed.catch_up()
    while not stopped.is_set():
        with Store(place.at_run(run)) as store:
            if follow and not store.is_earlier_run:
                while store.ledger.tip() is None and not stopped.wait(_LOOK_S):
                    pass
                _wait_for_history(store, stopped)
            if stopped.is_set():
                return
            with Feed(place, store, tracker, where) as feed:
                rounds = feed.catch_up()
                say(f"Sent {rounds} new round(s) to {tracker}, as {feed.name}.")
                if tracker == "tensorboard":
                    say(f"To see them: tensorboard --logdir {shlex.quote(str(feed.folder.parent))}")
                if not follow:
                    return
                while not store.is_earlier_run and feed.is_current() and not stopped.is_set():
                    stopped.wait(_LOOK_S)
                    _wait_for_history(store, stopped)
                    feed.catch_up()
            # A run that the node has just left is opened once more, for its last rounds.
            run = _run_after(place, store, feed.run_number) if store.is_earlier_run else str(feed.run_number)


def _run_after(home: Home, store: Store, number: int) -> str:
    present = store.runs.number
    return str(next((each for each in range(number + 1, present) if has_head(home, each)), present))


def _destination(home: Home, kind: str, given: str | None) -> str:
    if given:
        return str(expanded(given).absolute()) if kind == "tensorboard" else given
    if where := getattr(home.settings(), kind):
        return str(where)
    if kind == "tensorboard":
        return TENSORBOARD_FOLDER
    raise UsageError(
        "no_tracker", f"`{kind}` needs {_WHERE[kind]}.", f"Give it with --to, or set `{kind}` in node.toml."
    )


def _require_client(kind: str) -> None:
    if importlib.util.find_spec(kind) is None:
        remedy = f"Add it with `{shlex.quote(sys.executable)} -m pip install {_PACKAGES[kind]}`."
        if is_service_install():
            remedy = f"Run `sudo deploy/install.sh` again in p2pd's checkout, and add `--with {kind}`."
        raise UsageError("no_client", f"The client of `{kind}` is not installed.", remedy)


def _wait_for_history(store: Store, stopped: threading.Event) -> None:
    """A node that joins or comes back takes the tip first, and a curve cannot be filled in behind it."""
    give_up_at = time.monotonic() + _HISTORY_S
    while store.ledger.above_gap() and time.monotonic() < give_up_at and not stopped.wait(_LOOK_S):
        pass
