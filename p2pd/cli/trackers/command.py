"""`p2pd track`: its options, and finding the tracker."""

import importlib.util
import shlex
import signal
import sys
from typing import Annotated, Literal

import typer

from p2pd.cli.common import HomeOption, RunOption
from p2pd.core.config import TENSORBOARD_FOLDER
from p2pd.core.errors import UsageError
from p2pd.core.files import expanded
from p2pd.core.home import Home
from p2pd.core.training_packages import is_service_install
from p2pd.store.store import Store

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
    from p2pd.cli.trackers.sender import CurveSender
    from p2pd.learner.builtin.process import start_parent_watchdog

    if supervised:
        start_parent_watchdog()
    place = Home.locate(home)
    with Store(place.at_run(run)) as store:
        earlier_runs = [each.number for each in store.runs.own().kept]
    where = _destination(place, tracker, to)
    _require_client(tracker)
    sender = CurveSender(place, tracker, where)
    if follow:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sender.stopped.set())
    if supervised:  # the tracker may have been down, or still starting, when the daemon left those runs
        sender.complete(earlier_runs)
    if follow:
        sender.follow(run)
    else:
        sender.send_once(run)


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
