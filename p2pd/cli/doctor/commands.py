"""Commands that find out why a node does not connect."""

from dataclasses import asdict
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, JsonOption, print_json, say
from p2pd.cli.peer_names import find_peer
from p2pd.control.client import Client
from p2pd.control.net_messages import MAX_PINGS, PingPeer, PingReport
from p2pd.core.home import Home
from p2pd.core.text import size_text

commands = typer.Typer()

_PING_TIMEOUT_S = 240


@commands.command(rich_help_panel="Inspect")
def doctor(json: JsonOption = False, home: HomeOption = None) -> None:
    """Check this node and its way to its peers, and say how to fix what is wrong."""
    from p2pd.cli.doctor.sequence import examine

    done = []
    for check in examine(Home.locate(home)):
        done.append(check)
        if not json:
            say(f"{check.outcome:<5} {check.name:<14} {check.message}")
            if check.remedy:
                say(f"{'':<5} {'':<14} fix: {check.remedy}")
    healthy = all(check.outcome != "fail" for check in done)
    if json:
        print_json(
            {"ok": healthy, "checks": [asdict(check) | {"remedy": check.remedy or None} for check in done]}
        )
    if not healthy:
        raise typer.Exit(1)


@commands.command(rich_help_panel="Inspect")
def ping(
    peer: Annotated[str, typer.Argument(metavar="PEER", help="A name or id from `p2pd peers`.")],
    count: Annotated[int, typer.Option(min=1, max=MAX_PINGS, metavar="N", help="Round trips to time.")] = 5,
    json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Measure the round trip to a connected peer, and the throughput each way."""
    place = Home.locate(home)
    with Client(place) as client:
        linked = [each for each in client.peers() if each.connected]
        request = PingPeer(peer_id=find_peer(peer, linked, place).peer_id, count=count)
        report = client.call(request, PingReport, _PING_TIMEOUT_S)
    if json:
        print_json(report.model_dump())
        return
    answered = [rtt_s * 1000 for rtt_s in report.rtts_s if rtt_s is not None]
    say(f"peer        {report.peer_id}")
    say(
        f"round trip  {report.rtt_s * 1000:.1f} ms "
        f"({min(answered):.1f} to {max(answered):.1f}; {len(answered)} of {count} answered)"
    )
    for name, rate in (("upload", report.upload_bytes_per_s), ("download", report.download_bytes_per_s)):
        say(f"{name:<11} {size_text(rate)}/s ({rate * 8 / 1e6:,.1f} Mbit/s)")
