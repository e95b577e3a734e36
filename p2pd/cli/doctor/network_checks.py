"""What `p2pd doctor` makes of the network: whom this node reaches, and who reaches it."""

from collections.abc import Iterator, Sequence

import trio

from p2pd.cli.doctor import route_checks
from p2pd.cli.doctor.local_checks import Check, CheckOutcome
from p2pd.control.net_messages import LinkReport
from p2pd.core.config import NodeSettings
from p2pd.core.home import Identity
from p2pd.core.keys import Key
from p2pd.core.network import Address, NetworkSettings
from p2pd.core.text import short
from p2pd.net.diagnostics.probe import Findings, probe
from p2pd.net.peers.admission import REMEDIES
from p2pd.net.peers.own_addresses import is_public, remedy_for
from p2pd.store.store import Store


def examine(
    key: Key, identity: Identity, settings: NodeSettings, store: Store, links: tuple[LinkReport, ...] | None
) -> Iterator[Check]:
    revoked = store.ledger.revocations()
    if revoked.cover(identity.credential):
        message = "The owner revoked this node or its token."
        yield Check("membership", "fail", message, REMEDIES["revoked"], "revoked")
    findings = trio.run(probe, key, identity, settings, store.ledger, revoked, links is not None)
    yield listening(settings, findings)
    yield from bootstrap(findings, links or ())
    yield from route_checks.ways_out(findings)
    yield from route_checks.router(settings, findings, links or ())
    yield from dial_back(settings, findings, links or ())


def listening(settings: NetworkSettings, findings: Findings) -> Check:
    if findings.listen_error:
        return Check.of("listen", findings.listen_error)
    if not settings.listen:
        return Check("listen", "ok", "This node listens nowhere, and only dials out.")
    places = ", ".join(address.place for address in findings.addresses)
    if all(address.is_loopback for address in findings.addresses):
        remedy = 'For other machines to dial it, set listen = ["0.0.0.0:4710"] in node.toml.'
        message = f"Only this machine can dial {places or 'it'}."
        return Check("listen", "warn", message, remedy, "loopback_only")
    message = f"Peers are told to dial {places}."
    if not settings.announce and not any(map(is_public, findings.addresses)):
        message += " That is private: to be dialled from other networks, this node needs `announce`."
    return Check("listen", "ok", message)


def bootstrap(findings: Findings, links: Sequence[LinkReport]) -> Iterator[Check]:
    if not findings.bootstrap:
        message = "None is set. This node dials the peers it has met, and waits for others."
        yield Check("bootstrap", "ok", message)
    has_way_in = bool(links or findings.dialled_back_by) or any(not a.error for a in findings.bootstrap)
    for attempt in findings.bootstrap:
        place = f"{attempt.address.place} ({short(str(attempt.address.peer_id))})"
        if (error := attempt.error) is None:
            first = "proxy" if attempt.proxy else "resolve"
            yield Check("bootstrap", "ok", f"{place}: {first}, connect, handshake and admission all work.")
            continue
        # A token lists every address of its node, and some are bound to be of no use from here.
        outcome: CheckOutcome = "warn" if has_way_in and attempt.failed_at != "admission" else "fail"
        message = f"{place}: {attempt.failed_at} failed. {error.message}"
        remedy = error.remedy if attempt.failed_at == "admission" else remedy_for(attempt.address, error)
        yield Check("bootstrap", outcome, message, remedy, error.reason)


def dial_back(settings: NetworkSettings, findings: Findings, links: Sequence[LinkReport]) -> Iterator[Check]:
    if not settings.listen or findings.listen_error:
        return
    if findings.dialled_back_by is None or not findings.dial_back:
        inbound = [link for link in links if link.inbound and link.route != "relayed" and not link.punched]
        if callers := [short(link.peer_id) for link in inbound]:
            yield Check("dial back", "ok", f"Peers have dialled this node: {', '.join(callers)}.")
        else:
            message = "Not tried: there is no peer to ask."
            yield Check("dial back", "warn", message, "Run `p2pd doctor` on a node that joins.", "no_peer")
        return
    who = f"Peer {short(findings.dialled_back_by)}"
    tried = {Address.parse(result.address): result.problem for result in findings.dial_back}
    reached = [address for address, problem in tried.items() if problem is None]
    if told := [address for address in reached if address in findings.addresses]:
        yield Check("dial back", "ok", f"{who} reaches this node at {told[0].place}.")
    elif reached:
        place = reached[0].place
        message = f"{who} reaches this node at {place}, but peers are told other addresses."
        remedy = f'Set announce = ["{place}"] in node.toml.'
        yield Check("dial back", "warn", message, remedy, "not_announced")
    else:
        # The last is the host that the peer sees this node as, which says most unless one is announced.
        address = next(iter(tried)) if settings.announce else list(tried)[-1]
        problem = tried[address]
        assert problem
        remedy = (
            f"To be reachable, open TCP port {address.port} in the firewall, or forward it on the router."
        )
        if address.web:
            remedy = "Check the reverse proxy and its certificate."
        if settings.announce:
            remedy = f"{remedy} Or correct `announce` in node.toml."
        else:
            remedy = f"That is fine while one peer is reachable: this node dials out. {remedy}"
        message = f"{who} cannot dial this node. {problem.message}"
        yield Check("dial back", "fail" if settings.announce else "warn", message, remedy, problem.reason)
