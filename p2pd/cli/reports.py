"""Commands that show what a node is doing."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, JsonOption, print_json, print_table, say
from p2pd.control import messages
from p2pd.control.client import Client
from p2pd.core.errors import DaemonDownError
from p2pd.core.home import Home
from p2pd.core.text import short, size_text
from p2pd.store.store import Store

commands = typer.Typer()


def _loss(loss: float | None) -> str | None:
    return None if loss is None else f"{loss:.4f}"


def _learner_line(learner: messages.LearnerReport) -> str:
    parts: list[str] = [learner.state]
    if learner.state == "attached":
        parts += [f"{learner.steps:,} steps"] + (
            [f"loss {_loss(learner.loss)}"] if learner.loss is not None else []
        )
    return ", ".join(parts + ([f"{learner.restarts} restarts"] if learner.restarts else []))


@commands.command(rich_help_panel="Inspect")
def status(json: JsonOption = False, home: HomeOption = None) -> None:
    """Show what this node is doing, and anything that needs attention."""
    with Client(Home.locate(home)) as client:
        report = client.call(messages.GetStatus(), messages.StatusReport)
    if json:
        print_json(report.model_dump())
        return
    work, disk = report.work, report.disk
    rows = [
        ("run", f"{report.run_name} ({short(report.run)})" if report.run_name else short(report.run)),
        ("state", report.state),
        (
            "round",
            None
            if report.round is None
            else f"{report.round}" + (f" of {report.count}" if report.count else ""),
        ),
        ("head", report.head),
        ("artifact", report.artifact),
        ("held-out loss", _loss(report.eval_loss)),
        ("peers", report.peers),
        ("waiting for", ", ".join(map(short, report.waiting_for)) or None),
        ("learner", _learner_line(report.learner)),
        ("last error", report.learner.last_error),
        ("own work", f"{work.merged:,} merged, {work.open:,} open, {work.lost:,} lost" if work.cut else None),
        ("disk", f"{size_text(disk.used_bytes)} of {size_text(disk.budget_bytes)}"),
        ("peer id", report.peer_id),
        *(("address", address) for address in report.addresses),
        *(("warning", warning) for warning in report.warnings),
    ]
    for label, value in rows:
        if value is not None:
            say(f"{label:<15}{value}")


@commands.command(rich_help_panel="Inspect")
def peers(json: JsonOption = False, home: HomeOption = None) -> None:
    """List the connected peers, and why anything of theirs was refused."""
    with Client(Home.locate(home)) as client:
        found = client.call(messages.GetPeers(), messages.PeersReport).peers
    if json:
        print_json([peer.model_dump() for peer in found])
        return
    if not found:
        say("No peers are connected. `p2pd doctor` finds out why.")
        return
    print_table(
        ("PEER", "STATE", "ROUND", "HEAD", "RTT", "SENT", "RECEIVED", "ADDRESS"),
        (
            (
                peer.peer_id,
                "quarantined"
                if peer.quarantined
                else "training"
                if peer.training
                else "serving"
                if peer.connected
                else "indirect",
                peer.round,
                peer.head and short(peer.head),
                None if peer.rtt_s is None else f"{peer.rtt_s * 1000:.0f}ms",
                size_text(peer.sent_bytes),
                size_text(peer.received_bytes),
                peer.address,
            )
            for peer in found
        ),
    )
    for peer in found:
        if last := peer.last_refusal:
            counts = ", ".join(f"{reason} x{count}" for reason, count in peer.refusals.items())
            say(f"Refused from {short(peer.peer_id)}: {counts}. Last, {last.age_s:.0f} s ago: {last.message}")


def read_heads(
    ask: Callable[[messages.GetHeads], messages.HeadsReport], limit: int | None
) -> list[messages.HeadReport]:
    """The chain's last `limit` heads, oldest first, asked for a page at a time."""
    found: list[messages.HeadReport] = []
    while limit is None or len(found) < limit:
        size = messages.MAX_HEADS if limit is None else min(messages.MAX_HEADS, limit - len(found))
        page = ask(messages.GetHeads(limit=size, before_round=found[0].round if found else None)).heads
        found[:0] = page
        if len(page) < size:
            break
    return found


def _mean_loss(head: messages.HeadReport) -> float | None:
    known = [(each.loss, each.work) for each in head.candidates if each.loss is not None]
    return sum(loss * work for loss, work in known) / sum(work for _, work in known) if known else None


@commands.command(rich_help_panel="Inspect")
def heads(
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last N.")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Read the ledger, without the daemon.")] = False,
    json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List the chain of heads, oldest first."""
    place = Home.locate(home)
    with ExitStack() as stack:
        if offline:
            found = read_heads(partial(messages.HeadsReport.of, stack.enter_context(Store(place))), limit)
        else:
            try:
                client = stack.enter_context(Client(place))
            except DaemonDownError as down:
                raise DaemonDownError(down.reason, down.message, f"{down.remedy} Or add --offline.") from None
            found = read_heads(lambda request: client.call(request, messages.HeadsReport), limit)
    if json:
        print_json([head.model_dump() for head in found])
        return
    if not found:
        say("This node holds no head yet.")
        return
    print_table(
        ("ROUND", "HEAD", "ARTIFACT", "WORK", "LOSS", "HELD-OUT", "STORED", "AUTHORS"),
        (
            (
                head.round,
                short(head.head),
                short(head.artifact),
                head.work,
                _loss(_mean_loss(head)),
                _loss(head.eval_loss),
                "pinned" if head.pinned else "yes" if head.held else "no",
                ",".join(sorted({short(each.peer_id) for each in head.candidates})) or None,
            )
            for head in found
        ),
    )
