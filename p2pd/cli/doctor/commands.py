"""`p2pd doctor`, with the order of its checks, and `p2pd ping`."""

from collections.abc import Generator, Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from p2pd.cli.common import HomeOption, JsonOption, print_json, say
from p2pd.cli.doctor import device_checks, local_checks
from p2pd.cli.doctor.local_checks import Check
from p2pd.cli.peer_names import find_peer
from p2pd.control.client import Client
from p2pd.control.messages import GetStatus, StatusReport
from p2pd.control.net_messages import MAX_PINGS, GetLinks, LinkReport, LinksReport, PingPeer, PingReport
from p2pd.core.errors import DaemonDownError, P2pdError
from p2pd.core.home import Home
from p2pd.core.text import short, size_text
from p2pd.store.store import Store

_DAEMON_TIMEOUT_S = 15
_PING_TIMEOUT_S = 240


def doctor(json: JsonOption = False, home: HomeOption = None) -> None:
    """Check this node and its way to its peers, and say how to fix what is wrong."""
    done = []
    for check in _examine(Home.locate(home)):
        done.append(check)
        if not json:
            say(f"{check.outcome:<5} {check.name:<14} {check.message}")
            if check.remedy:
                say(f"{'':<5} {'':<14} fix: {check.remedy}")
    healthy = all(check.outcome != "fail" for check in done)
    if json:
        checks = [asdict(check) | {"remedy": check.remedy or None} for check in done]
        print_json({"ok": healthy, "checks": checks})
    if not healthy:
        raise typer.Exit(1)


def _examine(home: Home) -> Iterator[Check]:
    """Each check is yielded when it is done, as the network's take seconds."""
    identity = home.identity()
    yield from local_checks.permissions(home)
    try:
        settings, key = home.settings(), home.node_key()
        store = Store(home)
    except P2pdError as error:
        yield Check.of("configuration", error)  # every later check needs all three
        return
    with store:
        message = f"Node {short(identity.peer_id)} of run {short(identity.run)}, in {home.path}."
        yield Check("configuration", "ok", message)
        yield from local_checks.genesis(home, settings, store)
        yield local_checks.disk(home, settings, store)
        yield from local_checks.data(home, settings)
        yield from device_checks.examine(home, settings, store)
        links = yield from _daemon(home)
        from p2pd.cli.doctor import network_checks  # imports libp2p

        yield from network_checks.examine(key, identity, settings, store, links)


def _daemon(home: Home) -> Generator[Check, None, tuple[LinkReport, ...] | None]:
    """Returns the daemon's links, or None if there is no daemon."""
    try:
        with Client(home) as client:
            status = client.call(GetStatus(), StatusReport, _DAEMON_TIMEOUT_S)
            links = client.call(GetLinks(), LinksReport, _DAEMON_TIMEOUT_S).links
    except DaemonDownError as error:
        yield Check.of("daemon", error, "warn")
        return None
    except P2pdError as error:
        yield Check.of("daemon", error)
        return ()
    yield Check("daemon", "ok", f"It is running, in state {status.state}. Peers connected: {status.peers}.")
    for warning in status.warnings:
        yield Check("daemon", "warn", warning, reason="daemon_warning")
    return links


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
