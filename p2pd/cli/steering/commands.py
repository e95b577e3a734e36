"""`p2pd pause`, `resume`, `connect` and `wait`, which steer this node's daemon."""

import math
import time
from pathlib import Path
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, say, time_option
from p2pd.cli.peer_names import find_peer
from p2pd.cli.progress import ShowBars, progress_bars
from p2pd.cli.reports.rows import waiting_bars
from p2pd.cli.runs.overview import is_last_run
from p2pd.control.client import Client
from p2pd.control.messages import StatusReport
from p2pd.core.errors import DaemonDownError, P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.units import seconds

_POLL_S = 0.2
_DAEMON_START_S = 15.0


def pause(home: HomeOption = None) -> None:
    """Publish the work in hand and stop training, until `resume` or a restart. The node keeps serving."""
    with Client(home) as client:
        client.pause()
    say("Paused. `p2pd resume` starts training again.")


def resume(home: HomeOption = None) -> None:
    """Train again after `pause`."""
    with Client(home) as client:
        client.resume()
    say("Resumed.")


def connect(
    address: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS", help="As `p2pd status` shows it there, or a name or id from `p2pd peers`."
        ),
    ],
    home: HomeOption = None,
) -> None:
    """Dial a member now, and say why if that fails."""
    place = Home.locate(home)
    with Client(place) as client:
        if "/" not in address:
            try:
                address = find_peer(address, client.peers(), place).peer_id
            except P2pdError as error:
                if error.reason != "not_linked":  # else the daemon says what is wrong with it
                    raise
        client.connect(address)
    say("Connected.")


def wait(
    round_: Annotated[
        int | None,
        typer.Option("--round", min=0, metavar="N", help="Default: until the last run has finished."),
    ] = None,
    timeout: Annotated[str | None, time_option(help="Fail after this long, as in 2h.")] = None,
    home: HomeOption = None,
) -> None:
    """Wait until this node holds a round, or has finished its run and those that it goes on to."""
    try:
        limit_s = seconds(timeout) if timeout else math.inf
    except ValueError as error:
        raise UsageError("bad_time", f"Cannot read --timeout: {error}.") from None
    with progress_bars() as show:
        status = _wait_for(home, round_, limit_s, show)
    say(f"Round {status.round}, artifact {status.artifact}.")


def _wait_for(home: Path | None, round_: int | None, limit_s: float, show: ShowBars) -> StatusReport:
    started = seen_at = time.monotonic()
    while True:
        try:
            with Client(home) as client:
                status = client.status()
        except DaemonDownError:
            # It may be starting, or be restarted by its service.
            if time.monotonic() > min(seen_at + _DAEMON_START_S, started + limit_s):
                raise
        else:
            seen_at = time.monotonic()
            if _arrived(status, round_, Home.locate(home)):
                return status
            show(waiting_bars(status, round_))
            if seen_at > started + limit_s:
                at = "has no head" if status.round is None else f"is at round {status.round}"
                raise P2pdError("timed_out", f"After {limit_s:g} s the node {at}.", "`p2pd status` says why.")
        time.sleep(_POLL_S)


def _is_measuring(status: StatusReport, home: Home) -> bool:
    """The built-in learner leaves once it has the last head's loss, which `--head best` must know."""
    return status.learner.state == "attached" and bool(status.learner.pid) and not home.settings().script


def _arrived(status: StatusReport, round_: int | None, home: Home) -> bool:
    if round_ is None:
        if status.timing and status.count is None and status.budget is None and not status.finishing:
            raise UsageError("no_end", "This run has no budget, so it never finishes.", "Give --round.")
        return status.state == "finished" and not _is_measuring(status, home) and is_last_run(home, status)
    if (
        status.state == "finished"
        and (status.count is None or status.finishing)
        and (status.round or 0) < round_
    ):
        raise P2pdError(
            "past_count", f"The run has ended at round {status.round}.", "The owner can raise its budget."
        )
    if status.count is not None and status.count < round_:
        raise P2pdError(
            "past_count", f"The run ends at round {status.count}.", "The owner can `p2pd amend --count`."
        )
    return status.round is not None and status.round >= round_
