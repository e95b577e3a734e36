"""Using relays: reserving a place with each neighbour, and making pipes of the circuits through them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, PeerId, Status, StopMessage

from p2pd.core.errors import Refusal
from p2pd.core.text import short
from p2pd.net.errors import LinkError
from p2pd.net.frames import HOP, STOP
from p2pd.net.link import Link
from p2pd.net.peers.route_book import RouteBook
from p2pd.net.relay.service import ANSWER_TIMEOUT_S, CIRCUIT_WINDOW_BYTES, RESERVATION_S
from p2pd.net.transport.carriers import Carrier
from p2pd.net.transport.connection import Connection, Stream
from p2pd.net.transport.pipe import Pipe
from p2pd.net.transport.protobuf import receive_message, send_message

_ASK_AGAIN_S = 60.0  # a neighbour that would not relay may have changed its mind
_REFUSALS = {
    Status.NO_RESERVATION: ("no_reservation", "has no link to it, or does not relay"),
    Status.RESOURCE_LIMIT_EXCEEDED: ("relay_full", "carries as many links as it may"),
}


class CircuitCarrier(Carrier):
    """A stream to a relay. Whoever opened or accepted it resets it, once the pipe is closed."""

    def __init__(self, connection: Connection, stream: Stream) -> None:
        self._connection = connection
        self._stream = stream

    async def receive_into(self, buffer: memoryview) -> int:
        try:
            pieces = await self._stream.read_some(len(buffer))
        except LinkError:
            raise self.why_ended() from None
        count = 0
        for piece in pieces:
            buffer[count : count + len(piece)] = piece
            count += len(piece)
        self.received_bytes += count
        return count

    async def send(self, parts: list[memoryview]) -> None:
        data = b"".join(parts)
        try:
            await self._stream.write(data)
        except LinkError:
            raise self.why_ended() from None
        self.sent_bytes += len(data)

    def close(self) -> None:
        pass

    def why_ended(self) -> LinkError:
        if self._connection.pipe.failure:
            return LinkError("relay_lost", f"The link to relay {short(self._connection.peer_id)} ended.")
        return LinkError("closed", "The peer closed the connection.")


class Circuits:
    """Owns this node's reservations, and the streams under its relayed connections."""

    def __init__(
        self, routes: RouteBook, answer: Callable[[Pipe], Awaitable[None]], nursery: trio.Nursery
    ) -> None:
        self.reserved: list[Link] = []  # oldest first
        self._routes = routes
        self._answer = answer
        self._nursery = nursery

    def attach(self, link: Link) -> None:
        if not link.relay:
            link.control_handlers[STOP] = partial(self._accept, link, False)
            link.bulk_handlers[STOP] = partial(self._accept, link, True)
            link.tasks.append(partial(self._keep_reserved, link))

    def detach(self, link: Link) -> None:
        self._note(link, reserved=False)

    def _note(self, link: Link, reserved: bool) -> None:
        if reserved and link not in self.reserved:
            self.reserved.append(link)
        elif not reserved and link in self.reserved:
            self.reserved.remove(link)
        # Others are told of those that this node could dial, since they probably can too.
        dialled = [each for each in self.reserved if each.dialled]
        dialled.sort(key=lambda each: each.control.pipe.remote.is_private)
        self._routes.set_own_relays(each.peer_id for each in dialled)

    async def _keep_reserved(self, link: Link) -> None:
        await link.bulk()
        while True:
            status = None
            with suppress(LinkError):  # release 0.1.0 declines
                stream, status = await _ask(link.control, HopMessage(type=HopMessage.RESERVE))
                await stream.reset()
            self._note(link, reserved=status == Status.OK and link.is_open)
            await trio.sleep(RESERVATION_S / 2 if status == Status.OK else _ASK_AGAIN_S)

    async def open(self, relay: Link, peer_id: str, bulk: bool) -> Pipe:
        request = HopMessage(type=HopMessage.CONNECT, peer=PeerId(id=ID.from_base58(peer_id).to_bytes()))
        connection = None
        with trio.move_on_after(ANSWER_TIMEOUT_S):
            connection = await relay.bulk() if bulk else relay.control
        try:
            if connection is None:
                raise _no_answer(relay.peer_id)
            stream, status = await _ask(connection, request)
        except Refusal as refusal:  # the relay's fault, and not that of the peer behind it
            relay.close(refusal)
            raise LinkError("relay_failed", f"Relay {short(relay.peer_id)}: {refusal.message}") from None
        if status != Status.OK:
            await stream.abandon()
            reason, why = _REFUSALS.get(status, ("relay_failed", "could not reach it"))
            raise LinkError(reason, f"No circuit to peer {short(peer_id)}: {short(relay.peer_id)} {why}.")
        pipe = _pipe_over(connection, stream, bulk)
        self._nursery.start_soon(_hold, pipe, stream, bulk)
        return pipe

    async def _accept(self, relay: Link, bulk: bool, stream: Stream) -> None:
        """Whom the relay names does not matter: the handshake and admission follow, as on any connection."""
        agreed = False
        with trio.move_on_after(ANSWER_TIMEOUT_S), suppress(LinkError):
            await receive_message(stream, StopMessage)
            await send_message(stream, StopMessage(type=StopMessage.STATUS, status=Status.OK))
            agreed = True
        if agreed and relay.is_open:
            pipe = _pipe_over(await relay.bulk() if bulk else relay.control, stream, bulk)
            self._nursery.start_soon(self._answer, pipe)
            await _hold(pipe, stream, bulk)


def _pipe_over(connection: Connection, stream: Stream, bulk: bool) -> Pipe:
    pipe = Pipe(CircuitCarrier(connection, stream), connection.pipe.remote, connection.pipe.local)
    pipe.relay, pipe.capped_below = connection.peer_id, bulk
    return pipe


async def _hold(pipe: Pipe, stream: Stream, bulk: bool) -> None:
    assert isinstance(pipe.carrier, CircuitCarrier)
    try:
        if bulk:
            with suppress(LinkError):
                await stream.widen(CIRCUIT_WINDOW_BYTES)
        await pipe.closed.wait()
    finally:
        pipe.fail(pipe.carrier.why_ended())
        await stream.abandon()


async def _ask(connection: Connection, request: HopMessage) -> tuple[Stream, Status.ValueType]:
    with trio.move_on_after(ANSWER_TIMEOUT_S):
        stream = await connection.open(HOP)
        try:
            await send_message(stream, request)
            return stream, (await receive_message(stream, HopMessage)).status
        except BaseException:
            await stream.abandon()
            raise
    raise _no_answer(connection.peer_id)


def _no_answer(relay: str) -> LinkError:
    return LinkError("relay_failed", f"Relay {short(relay)} did not answer within {ANSWER_TIMEOUT_S:g} s.")
