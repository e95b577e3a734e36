"""Trying addresses step by step, as the daemon would, without becoming anyone's neighbour."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Literal

import trio

from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.home import Identity
from p2pd.core.keys import Key
from p2pd.core.membership import Revocations
from p2pd.core.network import Address, NetworkSettings
from p2pd.net.errors import LinkError
from p2pd.net.frames import DialBack, DialBackResult
from p2pd.net.peers import dialback
from p2pd.net.peers.admission import REMEDIES, Admission
from p2pd.net.peers.own_addresses import LISTENING_FACT, Listening, dialable
from p2pd.net.peers.saved_addresses import saved_book
from p2pd.net.transport.handshake import Transport
from p2pd.net.transport.sockets import Pipe, Port
from p2pd.store.ledger import Ledger

MAX_EXTRA_PEERS = 3

Step = Literal["resolve", "connect", "handshake", "admission"]

_STEPS: dict[str, Step] = {
    "unresolved": "resolve",
    "port_closed": "connect",
    "unreachable": "connect",
    "no_answer": "connect",
    "no_handshake": "handshake",
    "wrong_peer_id": "handshake",
}


@dataclass(frozen=True)
class Attempt:
    address: Address
    failed_at: Step | None = None
    error: P2pdError | None = None


@dataclass
class Findings:
    bootstrap: list[Attempt]
    addresses: list[Address]  # what this node tells its peers
    listen_error: UsageError | None = None
    dialled_back_by: str | None = None
    dial_back: tuple[DialBackResult, ...] = ()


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
            bound, listen_error = [], None
            if daemon_up:
                listening = ledger.fact(LISTENING_FACT, Listening)
                bound = list(listening.bound if listening else settings.listen)
            else:
                for text in dict.fromkeys(settings.listen):
                    try:
                        port = stack.enter_context(closing(await Port.open(text)))
                        bound.append(str(port.address))
                        nursery.start_soon(_answer_handshakes, transport, port)
                    except UsageError as error:
                        listen_error = error
            attempts = await _try_all(transport, admission, settings.bootstrap_for(identity.peer_id))
            findings = Findings(attempts, dialable(settings, bound), listen_error)
            helpers = [attempt.address for attempt in findings.bootstrap if attempt.error is None]
            if bound and not helpers:
                others = [each.addresses[0] for each in reversed(known) if each.reached_at][:MAX_EXTRA_PEERS]
                helpers = [a.address for a in await _try_all(transport, admission, others) if a.error is None]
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


async def _try_all(transport: Transport, admission: Admission, addresses: Sequence[Address]) -> list[Attempt]:
    attempts: dict[Address, Attempt] = {}

    async def attempt(address: Address) -> None:
        try:
            with closing(await transport.dial(address)) as connection:
                await admission.request(connection, "probe")
            attempts[address] = Attempt(address)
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
    transport: Transport, admission: Admission, helper: Address, bound: list[str], findings: Findings
) -> None:
    with closing(await transport.dial(helper)) as connection:
        _, stream = await admission.request(connection, "probe")
        local = connection.pipe.remote.is_loopback
        request = DialBack(
            addresses=tuple(str(each) for each in findings.addresses if local or not each.is_loopback),
            ports=tuple({Address.parse(text).port for text in bound} - {0}),
        )
        findings.dial_back = await dialback.ask(stream, request)
        findings.dialled_back_by = helper.peer_id
