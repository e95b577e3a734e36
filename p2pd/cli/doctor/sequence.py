"""The order of `p2pd doctor`'s checks. Each is yielded when it is done, as the network's take seconds."""

from collections.abc import Generator, Iterator

import trio

from p2pd.cli.doctor import machine
from p2pd.cli.doctor.machine import Check
from p2pd.control.client import Client
from p2pd.control.messages import GetStatus, StatusReport
from p2pd.control.net_messages import GetLinks, LinkReport, LinksReport
from p2pd.core.config import NodeSettings
from p2pd.core.errors import DaemonDownError, P2pdError
from p2pd.core.home import Home, Identity
from p2pd.core.keys import Key
from p2pd.core.text import short
from p2pd.store.store import Store

_DAEMON_TIMEOUT_S = 15


def examine(home: Home) -> Iterator[Check]:
    identity = home.identity()
    yield from machine.permissions(home)
    try:
        settings, key = home.settings(), home.node_key()
        store = Store(home)
    except P2pdError as error:
        yield Check.of("configuration", error)  # every later check needs all three
        return
    with store:
        yield Check(
            "configuration",
            "ok",
            f"Node {short(identity.peer_id)} of run {short(identity.run)}, in {home.path}.",
        )
        yield from machine.genesis(home, settings, store)
        yield machine.disk(home, settings, store)
        yield from machine.data(home, settings)
        yield machine.devices(settings)
        links = yield from _daemon(home)
        yield from _network(key, identity, settings, store, links)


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


def _network(
    key: Key, identity: Identity, settings: NodeSettings, store: Store, links: tuple[LinkReport, ...] | None
) -> Iterator[Check]:
    from p2pd.cli.doctor import connectivity
    from p2pd.net.diagnostics.probe import probe
    from p2pd.net.peers.admission import REMEDIES

    revoked = store.ledger.revocations()
    if revoked.cover(identity.credential):
        yield Check(
            "membership", "fail", "The owner revoked this node or its token.", REMEDIES["revoked"], "revoked"
        )
    findings = trio.run(probe, key, identity, settings, store.ledger, revoked, links is not None)
    yield connectivity.listening(settings, findings)
    yield from connectivity.bootstrap(findings, links or ())
    yield from connectivity.dial_back(settings, findings, links or ())
