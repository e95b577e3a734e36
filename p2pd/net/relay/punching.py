"""DCUtR: two members on a relayed link dial each other at the same moment, so that both routers let it pass.

A link is two connections, so each side offers two ports. They are fresh for every attempt, and a reachable
member says which outside port the router gave each.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat

import structlog
import trio
from libp2p.relay.circuit_v2.pb.dcutr_pb2 import HolePunch

from p2pd.core.errors import Refusal
from p2pd.core.network import Address
from p2pd.core.text import short
from p2pd.net.errors import LinkError
from p2pd.net.frames import DCUTR
from p2pd.net.link import Link
from p2pd.net.peers.connections import ConnectionManager
from p2pd.net.peers.dialback import may_dial
from p2pd.net.peers.observation import PortMapping, observe
from p2pd.net.relay.circuits import Circuits
from p2pd.net.transport.connection import Connection, Stream
from p2pd.net.transport.pacing import TokenBucket
from p2pd.net.transport.pipe import Pipe
from p2pd.net.transport.protobuf import address_bytes, read_address, receive_message, send_message
from p2pd.net.transport.sockets import Port, connect

ATTEMPTS = 3
PUNCH_S = 4.0  # long enough for TCP to send its first packet three times
FIRST_RETRY_S = 15.0
TRY_AGAIN_S = 600.0

_CONNECTIONS = 2
_ATTEMPT_TIMEOUT_S = 60.0
_REDIAL_S = 0.25
_ADMISSION_S = 5.0

log = structlog.get_logger()


class HolePuncher:
    """Owns the attempts to replace each relayed link with a direct one. The side that was dialled leads."""

    def __init__(self, connections: ConnectionManager, circuits: Circuits) -> None:
        self._connections = connections
        self._circuits = circuits

    def attach(self, link: Link) -> None:
        if link.relay and link.control.outbound:
            allowance = TokenBucket(per_s=2 * ATTEMPTS / TRY_AGAIN_S, burst=2 * ATTEMPTS)
            link.control_handlers[DCUTR] = partial(self._follow, link, allowance)
        elif link.relay:
            link.tasks.append(partial(self._lead, link))

    def detach(self, link: Link) -> None:
        pass

    async def _lead(self, link: Link) -> None:
        await link.bulk()
        for wait_s in chain([FIRST_RETRY_S], repeat(TRY_AGAIN_S)):
            try:
                await self._lead_attempts(link)
            except LinkError as error:
                if link.is_open and wait_s == FIRST_RETRY_S:
                    log.info("link stays relayed", peer=short(link.peer_id), why=error.message)
            await trio.sleep(wait_s)

    async def _lead_attempts(self, link: Link) -> None:
        observer = self._observer(link)
        try:
            stream = await link.control.open(DCUTR)
        except LinkError:
            raise LinkError("declined", "The peer only dials out.") from None
        try:
            for _ in range(ATTEMPTS):
                with trio.move_on_after(_ATTEMPT_TIMEOUT_S) as scope, ExitStack() as stack:
                    ours = await self._map_ports(observer, stack)
                    await send_message(stream, _offer(ours))
                    theirs = await _receive_offer(stream, observer.control.pipe.remote)
                    # Not the time that the answer took, in which the peer also had its ports looked at.
                    rtt_s = await link.ping(PUNCH_S) or 0
                    await send_message(stream, HolePunch(type=HolePunch.SYNC))
                    await trio.sleep(rtt_s / 2)
                    if made := await self._punch(link, ours, theirs):
                        for connection in made:
                            self._connections.nursery.start_soon(self._connections.answer_secured, connection)
                        await trio.sleep(_ADMISSION_S)
                if scope.cancelled_caught or not link.is_open:
                    break
        finally:
            await stream.abandon()
        raise LinkError("no_hole", "The routers let no direct connection through.")

    async def _follow(self, link: Link, allowance: TokenBucket, stream: Stream) -> None:
        with suppress(LinkError):
            observer = self._observer(link)
            while link.is_open and allowance.take():
                with trio.move_on_after(2 * _ATTEMPT_TIMEOUT_S) as scope, ExitStack() as stack:
                    theirs = await _receive_offer(stream, observer.control.pipe.remote)
                    ours = await self._map_ports(observer, stack)
                    await send_message(stream, _offer(ours))
                    if (await receive_message(stream, HolePunch)).type != HolePunch.SYNC:
                        raise Refusal("malformed", "A hole punch went on without its SYNC.")
                    if made := await self._punch(link, ours, theirs):
                        self._connections.nursery.start_soon(self._link_over, made)
                if scope.cancelled_caught:
                    return

    async def _link_over(self, made: list[Connection]) -> None:
        async def take(bulk: bool) -> Connection:
            return made[bulk]

        if await self._connections.establish(made[0].peer_id, take):
            for connection in made:
                connection.close()

    def _observer(self, link: Link) -> Link:
        """A member that this node dials with nothing between them, at best the relay and a far one."""
        pipes = {each: each.control.pipe for each in self._circuits.reserved if each.dialled}
        plain = [each for each, pipe in pipes.items() if not pipe.proxy and not pipe.remote.web]
        if not plain:
            raise LinkError(
                "no_observer", "This node dials no member over plain TCP, to learn its address from."
            )
        return min(plain, key=lambda each: (pipes[each].remote.is_private, each.peer_id != link.relay))

    async def _map_ports(self, observer: Link, stack: ExitStack) -> list[PortMapping]:
        pipe, connections = observer.control.pipe, self._connections
        member, source = pipe.remote.of(observer.peer_id), replace(pipe.local, port=0)
        mappings = []
        for _ in range(_CONNECTIONS):
            mapping = await observe(connections.transport, connections.admission, member, source)
            mappings.append(stack.enter_context(closing(mapping)))
        return mappings

    async def _punch(self, link: Link, ours: list[PortMapping], theirs: list[Address]) -> list[Connection]:
        """The control and the bulk connection, or neither."""
        pipes: dict[int, Pipe] = {}
        made: list[Connection] = []

        async def meet(index: int) -> None:
            pipes[index] = await _meet(ours[index].inside, theirs[index])

        try:
            with trio.move_on_after(PUNCH_S):
                async with trio.open_nursery() as nursery:
                    for index in range(_CONNECTIONS):
                        nursery.start_soon(meet, index)
            if len(pipes) < _CONNECTIONS:
                return []
            secure = self._connections.transport.secure
            with suppress(LinkError):
                for index in range(_CONNECTIONS):
                    made.append(await secure(pipes[index], link.peer_id, dialer=link.control.outbound))
        finally:
            if len(made) < _CONNECTIONS:
                made.clear()
                for pipe in pipes.values():
                    pipe.fail(LinkError("no_hole", "Only one of the two connections came through."))
        return made


def _offer(mappings: Sequence[PortMapping]) -> HolePunch:
    return HolePunch(type=HolePunch.CONNECT, ObsAddrs=[address_bytes(each.outside) for each in mappings])


async def _receive_offer(stream: Stream, observer: Address) -> list[Address]:
    try:
        offer = await receive_message(stream, HolePunch)
    except LinkError:
        raise LinkError("declined", "The peer cannot punch a hole from where it is.") from None
    if offer.type != HolePunch.CONNECT or len(offer.ObsAddrs) != _CONNECTIONS:
        raise Refusal("malformed", "A hole punch did not begin with two addresses.")
    addresses = [read_address(each) for each in offer.ObsAddrs]
    if not all(each.family == observer.family and may_dial(each.host, observer.host) for each in addresses):
        raise LinkError("private_address", "The peer is in a network that this node may not dial.")
    return addresses


async def _meet(inside: Address, theirs: Address) -> Pipe:
    """Dial and listen on one port. Which of the two succeeds depends on whose packet passes first."""
    met: list[Pipe] = []

    async def dial() -> None:
        while not met:
            try:
                met.append(await connect(theirs, inside))
            except LinkError:  # a router that answers strangers with a reset, or it is not listening yet
                await trio.sleep(_REDIAL_S)
        nursery.cancel_scope.cancel()

    async def listen() -> None:
        with suppress(OSError), closing(await Port.shared(inside)) as port:
            while (pipe := await port.accept()).remote.host != theirs.host:
                await pipe.close()
            met.append(pipe)
            nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            nursery.start_soon(dial)
        met[0].punched = True
        return met.pop(0)
    finally:
        for spare in met:
            spare.fail(LinkError("duplicate", "Another connection came first."))
