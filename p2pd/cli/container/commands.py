"""`p2pd up` and `p2pd health`."""

import os
import signal
import sys
import threading
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, say
from p2pd.cli.container.finishing import wait_until_finished
from p2pd.cli.container.parent import STOP_SIGNALS, DaemonParent
from p2pd.cli.container.preparing import prepare
from p2pd.cli.container.variables import SPENT, TOKEN, UNTIL_FINISHED, is_on, value_of
from p2pd.control.client import Client
from p2pd.control.messages import GetStatus, StatusReport
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.stopping import STOP_TIMEOUT, stop_times

_USUAL_STOP_TIMEOUT = "10s"  # Docker's
_HEALTH_TIMEOUT_S = 20


def up(
    context: typer.Context,
    until_finished: Annotated[
        bool, typer.Option("--until-finished", help="Stop once the last run has finished.")
    ] = False,
    home: HomeOption = None,
) -> None:
    """Join if need be, and run the daemon: for containers and batch jobs. P2PD_ variables set it."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))
    if context.args:  # Typer's own complaint would copy a token into the container's log
        raise UsageError("bad_usage", "`p2pd up` takes no arguments.", f"A token goes in {TOKEN}.")
    until_finished = until_finished or is_on(UNTIL_FINISHED)
    place = Home.locate(home or value_of("P2PD_HOME"))
    os.environ[STOP_TIMEOUT] = value_of(STOP_TIMEOUT) or _USUAL_STOP_TIMEOUT
    kill_s = stop_times().kill_s
    assert kill_s is not None
    prepare(place)
    for variable in SPENT:
        os.environ.pop(variable, None)
    parent = DaemonParent(place, kill_s)

    def stop_when_finished() -> None:
        wait_until_finished(place)
        say("The run has finished, so this node stops.")
        parent.stop()

    if until_finished:
        threading.Thread(target=stop_when_finished, daemon=True).start()
    raise typer.Exit(parent.wait())


def health(home: HomeOption = None) -> None:
    """Exit with 0 if the daemon answers and is well, and else with 1: a container's health check."""
    try:
        with Client(Home.locate(home or value_of("P2PD_HOME"))) as client:
            status = client.call(GetStatus(), StatusReport, _HEALTH_TIMEOUT_S)
    except P2pdError as error:
        say(f"unhealthy: {error.message}")  # with 1 too, since Docker reserves other codes
        raise typer.Exit(1) from None
    is_healthy = status.healthy is not False  # an older daemon does not say
    where = "" if status.round is None else f", round {status.round}"
    say(f"{'healthy' if is_healthy else 'unhealthy'}: {status.state}{where}, {status.peers} peer(s)")
    if status.learner.state == "restarting":
        say(f"The learner has failed. {status.learner.last_error}")
    for warning in status.warnings:
        say(warning)
    if not is_healthy:
        raise typer.Exit(1)
