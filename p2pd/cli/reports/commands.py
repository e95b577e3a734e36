"""`p2pd status`, `peers`, `heads`, `events`, `top` and `report`."""

import json as json_module
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from p2pd.cli.common import (
    ForceOption,
    HomeOption,
    JsonOption,
    RunOption,
    print_json,
    print_rows,
    print_table,
    say,
)
from p2pd.cli.peer_names import find_peer
from p2pd.cli.reports import peer_rows, rows
from p2pd.control import messages
from p2pd.control.client import Client
from p2pd.core.errors import DaemonDownError, UsageError
from p2pd.core.home import Home

OfflineOption = Annotated[bool, typer.Option("--offline", help="Read the ledger, without the daemon.")]
_FOLLOW_S = 0.2
_HEADS_IN_DEPTH = 12


def status(json: JsonOption = False, home: HomeOption = None) -> None:
    """Show what this node is doing, and anything that needs attention."""
    with Client(home) as client:
        report = client.status()
        if json:
            print_json(report.model_dump())
        else:
            print_rows(rows.status_rows(report, client.peers()))


def peers(
    which: Annotated[
        str | None, typer.Argument(metavar="[PEER]", help="Show one in depth: its name, or its id's end.")
    ] = None,
    json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List every trainer and neighbour: state, speed, share, loss, warnings, devices and link."""
    place = Home.locate(home)
    with Client(place) as client:
        found = client.peers()
        recent = client.heads(_HEADS_IN_DEPTH) if which and not json else []
    if which and json:
        print_json(find_peer(which, found, place).model_dump())
    elif which:
        print_rows(peer_rows.peer_rows_in_depth(find_peer(which, found, place), recent))
    elif json:
        print_json([peer.model_dump() for peer in found])
    elif found:
        print_table(peer_rows.PEER_COLUMNS, map(peer_rows.peer_row, peer_rows.by_name(found)))
    else:
        say("No peers are connected. `p2pd doctor` finds out why.")


def _client_or_hint(home: Home) -> Client:
    try:
        return Client(home)
    except DaemonDownError as down:
        raise DaemonDownError(down.reason, down.message, f"{down.remedy} Or add --offline.") from None


def heads(
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last N.")] = None,
    run: RunOption = None,
    offline: OfflineOption = False,
    json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List the chain of heads, oldest first."""
    from p2pd.control.history import heads_report  # not above, where `status` would wait for them
    from p2pd.store.store import Store

    if offline or run:
        with Store(Home.locate(home).at_run(run)) as store:
            found = messages.read_heads(partial(heads_report, store), limit)
    else:
        with _client_or_hint(Home.locate(home)) as client:
            found = client.heads(limit)
    if json:
        print_json([head.model_dump() for head in found])
    elif found:
        print_table(rows.HEAD_COLUMNS, map(rows.head_row, found))
    else:
        say("This node holds no head yet.")


def events(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new ones.")] = False,
    limit: Annotated[
        int, typer.Option(min=1, max=messages.MAX_EVENTS, metavar="N", help="Start with the last N.")
    ] = 50,
    run: RunOption = None,
    offline: OfflineOption = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    home: HomeOption = None,
) -> None:
    """Show what has happened on this node: heads, peers, refusals and faults."""
    from p2pd.store.store import Store

    place, after = Home.locate(home), 0
    with Store(place.at_run(run)) if offline or run else _client_or_hint(place) as source:
        read = source.events.last if isinstance(source, Store) else source.events
        while True:
            for event in read(limit, after):
                say(json_module.dumps(event.model_dump()) if json else event.line())
                after = event.number
            if not follow:
                return
            limit = messages.MAX_EVENTS
            time.sleep(_FOLLOW_S)


def top(home: HomeOption = None) -> None:
    """Watch the loss, the round, every trainer and transfers, live. Press q to leave."""
    from p2pd.cli.reports.top import watch

    watch(Home.locate(home))


def report(
    out: Annotated[Path, typer.Argument(metavar="OUT.HTML", help="The page to write.")],
    compare: Annotated[
        list[Path] | None,
        typer.Option(metavar="HOME", help="Lay the run in another home over this one's. Repeatable."),
    ] = None,
    force: ForceOption = False,
    run: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="RUN", help="A number or name from `p2pd runs`, or `all`. Repeatable."),
    ] = None,
    home: HomeOption = None,
) -> None:
    """Write one self-contained page: the curves, each trainer's part, and a timeline of rounds and faults."""
    from p2pd.cli.reports.html_report import write_page
    from p2pd.cli.reports.loaded_run import load_run, named_runs

    if out.is_dir() or not out.absolute().parent.is_dir():
        raise UsageError("bad_output", f"Cannot write {out}.", "Name a file in a folder that exists.")
    if out.exists() and not force:
        raise UsageError("output_exists", f"{out} exists.", "Name another file, or add --force.")
    homes = [*named_runs(Home.locate(home), run or ()), *map(Home.locate, compare or ())]
    write_page([load_run(each) for each in homes], out)
    say(f"Wrote {out}.")
