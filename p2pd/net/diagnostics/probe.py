"""Trying addresses step by step, as the daemon would, without becoming anyone's neighbour."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import trio

from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.home import Identity
from p2pd.core.keys import Key
from p2pd.core.membership import Revocations
from p2pd.core.network import Address, NetworkSettings
from p2pd.core.proxy import Proxy
from p2pd.net.diagnostics.router import Router, examine_router
from p2pd.net.errors import LinkError
from p2pd.net.frames import DialBack, DialBackResult
from p2pd.net.peers import dialback, observation
from p2pd.net.peers.admission import REMEDIES, Admission
from p2pd.net.peers.own_addresses import LISTENING_FACT, Listening, dialable
from p2pd.net.peers.saved_addresses import saved_book
from p2pd.net.transport.connection import Connection
from p2pd.net.transport.handshake import Transport
from p2pd.net.transport.pipe import Pipe
from p2pd.net.transport.proxy_choice import ProxyChoice
from p2pd.net.transport.sockets import Port, open_ports
from p2pd.net.transport.tls import server_context
from p2pd.store.ledger import Ledger

MAX_EXTRA_PEERS = 3

Step = Literal["resolve", "connect", "proxy", "TLS", "WebSocket", "handshake", "admission"]

_STEPS: dict[str, Step] = {
    "unresolved": "resolve",
    "port_closed": "connect",
    "unreachable": "connect",
    "no_answer": "connect",
    "no_handshake": "handshake",
    "wrong_peer_id": "handshake",
    "not_p2pd": "handshake",
    "not_a_proxy": "proxy",
    **{
        f"proxy_{what}": "proxy"
        for what in ("unreachable", "silent", "password", "refused", "no_route", "cut")
    },
    "bad_certificate": "TLS",
    "no_tls": "TLS",
    "no_websocket": "WebSocket",
    "no_upgrade": "WebSocket",
    "node_behind_is_down": "WebSocket",
}


@dataclass(frozen=True)
class Attempt:
    address: Address
    failed_at: Step | None = None
    error: P2pdError | None = None
    proxy: Proxy | None = None  # that it went through
    ends: tuple[Address, Address] | None = None  # the peer's and this node's, if plain TCP joined them

    @property
    def got_through(self) -> bool:
        return self.failed_at in (None, "admission")


@dataclass
class Findings:
    bootstrap: list[Attempt]
    addresses: list[Address]  # what this node tells its peers
    listen_error: UsageError | None = None
    dialled_back_by: str | None = None
    dial_back: tuple[DialBackResult, ...] = ()
    proxies: ProxyChoice = field(default_factory=ProxyChoice)
    ways: list[Attempt] = field(default_factory=list)  # each bootstrap address, with the proxy and without
    router: Router | None = None


async def probe(
    key: Key,
    identity: Identity,
    settings: NetworkSettings,
    ledger: Ledger,
    revoked: Revocations,
    daemon_up: bool,
) -> Findings:
    """With the daemon down this listens in its place, so that a peer has something to dial back."""
    known = saved_book(ledger).known
    met = {each.record.peer_id for each in known if each.met}
    admission = Admission(key, identity, ledger, met.__contains__)
    admission.revoked = revoked
    with ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            transport = Transport(key, nursery, stock=settings.transport == "stock")
            transport.proxies = ProxyChoice.of(settings)
            bound: Sequence[str] = ()
            listen_error = None
            try:
                transport.tls = server_context(settings)
                if daemon_up:
                    listening = ledger.fact(LISTENING_FACT, Listening)
                    bound = listening.bound if listening else settings.listen
                else:
                    ports, bound = await open_ports(settings.listen, stack)
                    for port in ports:
                        nursery.start_soon(_answer_handshakes, transport, port)
            except UsageError as error:
                listen_error = error
            findings = Findings([], dialable(settings, bound), listen_error, proxies=transport.proxies)
            await _try_bootstrap(transport, admission, settings.bootstrap_for(identity.peer_id), findings)
            reached = [attempt for attempt in findings.bootstrap if attempt.error is None]
            helpers = [attempt.address for attempt in reached]
            if (bound and not reached) or _wants_second_view(reached):
                peers = {each.peer_id for each in helpers}
                met_there = [each for each in known if each.reached_at and each.record.peer_id not in peers]
                others = [each.addresses[0] for each in reversed(met_there)][:MAX_EXTRA_PEERS]
                reached += [a for a in await _try_all(transport.dial, admission, others) if a.error is None]
                helpers = helpers or [attempt.address for attempt in reached]
            findings.router = await examine_router(transport, admission, [a.ends for a in reached if a.ends])
            if bound and helpers:
                # A peer on this machine can reach it whatever the firewall says, so prefer another.
                helper = min(helpers, key=lambda address: address.is_loopback)
                # It answered a moment ago. Without a result, the check says so.
                with suppress(LinkError, Refusal):
                    await _ask_to_dial_back(transport, admission, helper, bound, findings)
            nursery.cancel_scope.cancel()
    return findings


async def _answer_handshakes(transport: Transport, port: Port) -> None:
    async def shake_hands(pipe: Pipe) -> None:
        with suppress(LinkError), trio.move_on_after(dialback.TIMEOUT_S):
            connection = await transport.upgrade(pipe, dialer=False)
            await connection.accept()  # a daemon that means to stay, and had better try again later
        await pipe.close()

    async with trio.open_nursery() as nursery:
        while True:
            nursery.start_soon(shake_hands, await port.accept())


def _wants_second_view(reached: list[Attempt]) -> bool:
    """It takes two members to tell what a router does with ports."""
    return len({each.ends[0].host for each in reached if each.ends and not each.ends[0].is_loopback}) == 1


async def _try_bootstrap(
    transport: Transport, admission: Admission, addresses: list[Address], findings: Findings
) -> None:
    proxy, by_way = transport.proxies.proxy, dict[Proxy | None, list[Attempt]]()

    async def try_way(way: Proxy | None, chosen: list[Address]) -> None:
        attempts = await _try_all(partial(transport.dial_by, way), admission, chosen)
        by_way[way] = [replace(attempt, proxy=way) for attempt in attempts]

    async with trio.open_nursery() as nursery:
        if proxy:
            nursery.start_soon(try_way, None, addresses)
            nursery.start_soon(try_way, proxy, list(filter(transport.proxies.can_reach, addresses)))
        findings.bootstrap = await _try_all(transport.dial, admission, addresses)
    findings.ways = [*by_way[None], *by_way[proxy]] if proxy else findings.bootstrap


async def _try_all(
    dial: Callable[[Address], Awaitable[Connection]], admission: Admission, addresses: Sequence[Address]
) -> list[Attempt]:
    attempts: dict[Address, Attempt] = {}

    async def attempt(address: Address) -> None:
        try:
            with closing(await dial(address)) as connection:
                await admission.request(connection, "probe")
            pipe = connection.pipe
            ends = None if pipe.proxy or address.web else (pipe.remote.of(address.peer_id), pipe.local)
            attempts[address] = Attempt(address, proxy=pipe.proxy, ends=ends)
        except LinkError as error:
            attempts[address] = Attempt(address, _STEPS.get(error.reason, "admission"), error)
        except Refusal as refusal:
            remedy = "Remove it from `bootstrap`."
            if refusal.reason == "other_version":
                remedy = REMEDIES["other_version"]
            ours = Refusal(refusal.reason, f"This node refuses that peer: {refusal.message}", remedy)
            attempts[address] = Attempt(address, "admission", ours)

    async with trio.open_nursery() as nursery:
        for address in dict.fromkeys(addresses):
            nursery.start_soon(attempt, address)
    return [attempts[address] for address in dict.fromkeys(addresses)]


async def _ask_to_dial_back(
    transport: Transport, admission: Admission, helper: Address, bound: Sequence[str], findings: Findings
) -> None:
    with closing(await transport.dial(helper)) as connection:
        _, stream = await admission.request(connection, "probe")
        local = connection.pipe.remote.is_loopback
        addresses = [each for each in findings.addresses if local or not each.is_loopback]
        if any(each.web for each in addresses):
            try:
                await observation.seen_as(connection)
            except LinkError:  # release 0.1.0, which could not read them
                addresses = [each for each in addresses if not each.web]
        # Through a proxy, the host that the peer sees is the proxy's.
        ports = () if connection.pipe.proxy else {Address.parse(text).port for text in bound} - {0}
        request = DialBack(addresses=tuple(map(str, addresses)), ports=tuple(ports))
        findings.dial_back = await dialback.ask(stream, request)
        findings.dialled_back_by = helper.peer_id
