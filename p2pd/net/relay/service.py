"""Being a relay: joining a stream from one neighbour to a stream to another.

A circuit that is asked for on a link's control connection goes on over the other link's, and so for bulk. So
the relay's caps hold for relayed chunks as for its own, and no relayed note waits behind a chunk.
"""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import trio
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, PeerId, Reservation, Status, StopMessage

from p2pd.core.errors import Refusal
from p2pd.net.errors import LinkError
from p2pd.net.frames import HOP, STOP
from p2pd.net.link import Link
from p2pd.net.transport.connection import LINGER_S, Connection, Stream
from p2pd.net.transport.pipe import BandwidthCaps
from p2pd.net.transport.protobuf import receive_message, send_message

RESERVATION_S = 3600
ANSWER_TIMEOUT_S = 30.0
MAX_CIRCUITS = 256  # two to a link
MAX_CIRCUITS_EACH = 16  # on one connection, which has room for 32 streams
CIRCUIT_WINDOW_BYTES = 4 << 20  # of a bulk circuit

_BULK_STEP_BYTES = 1 << 20
_CONTROL_STEP_BYTES = 16 << 10


class RelayService:
    """Owns neighbours' reservations, and the count of circuits. It dials nobody."""

    def __init__(self, links: Mapping[str, Link], caps: BandwidthCaps) -> None:
        self.enabled = True
        self._links = links
        self._caps = caps
        self._reserved_until: dict[Link, float] = {}
        self._circuits = Counter[Connection]()  # each counts at both of its ends

    def attach(self, link: Link) -> None:
        if not link.relay:
            link.control_handlers[HOP] = partial(self._serve, link, False)
            link.bulk_handlers[HOP] = partial(self._serve, link, True)

    def detach(self, link: Link) -> None:
        self._reserved_until.pop(link, None)

    async def _serve(self, link: Link, bulk: bool, stream: Stream) -> None:
        with suppress(LinkError), trio.move_on_after(ANSWER_TIMEOUT_S) as deadline:
            request = await receive_message(stream, HopMessage)
            answer = HopMessage(type=HopMessage.STATUS, status=Status.UNEXPECTED_MESSAGE)
            if not link.is_open:  # it is being turned away
                answer.status = Status.PERMISSION_DENIED
            elif request.type == HopMessage.RESERVE:
                answer = self._reserve(link)
            elif request.type == HopMessage.CONNECT:
                answer.status = await self._connect(link, bulk, stream, ID(request.peer.id), deadline)
            await send_message(stream, answer)
            with trio.move_on_after(LINGER_S):  # a reset from this side could discard the answer
                await stream.read(1)

    def _reserve(self, link: Link) -> HopMessage:
        if not self.enabled:
            return HopMessage(type=HopMessage.STATUS, status=Status.RESERVATION_REFUSED)
        self._reserved_until[link] = trio.current_time() + RESERVATION_S
        reservation = Reservation(expire=int(time.time()) + RESERVATION_S)
        return HopMessage(type=HopMessage.STATUS, status=Status.OK, reservation=reservation)

    async def _connect(
        self, source: Link, bulk: bool, stream: Stream, peer: ID, deadline: trio.CancelScope
    ) -> Status.ValueType:
        """Returns why there is no circuit. If there is one, this raises `LinkError` when it ends."""
        target = self._links.get(peer.to_base58()) if len(peer.to_bytes()) < 64 else None
        if target is None or target is source or self._reserved_until.get(target, 0) <= trio.current_time():
            return Status.NO_RESERVATION
        if not self.enabled or not target.is_open:
            return Status.PERMISSION_DENIED
        ends = [await link.bulk() if bulk else link.control for link in (source, target)]
        is_full = self._circuits.total() >= 2 * MAX_CIRCUITS
        if is_full or any(self._circuits[end] >= MAX_CIRCUITS_EACH for end in ends):
            return Status.RESOURCE_LIMIT_EXCEEDED
        self._circuits.update(ends)
        onward = None
        try:
            try:
                onward = await ends[1].open(STOP)
                caller = PeerId(id=ID.from_base58(source.peer_id).to_bytes())
                await send_message(onward, StopMessage(type=StopMessage.CONNECT, peer=caller))
                if (await receive_message(onward, StopMessage)).status != Status.OK:
                    return Status.CONNECTION_FAILED
            except (LinkError, Refusal):  # the target's doing, which must not end the source's link
                return Status.CONNECTION_FAILED
            await send_message(stream, HopMessage(type=HopMessage.STATUS, status=Status.OK))
            deadline.deadline = float("inf")
            await self._join(stream, onward, bulk)
            raise LinkError("closed", "The circuit was closed.")
        finally:
            if onward:
                await onward.abandon()
            self._circuits -= Counter(ends)

    async def _join(self, one: Stream, other: Stream, bulk: bool) -> None:
        async def carry(source: Stream, sink: Stream) -> None:
            with suppress(LinkError):
                if bulk:
                    await source.widen(CIRCUIT_WINDOW_BYTES)
                while True:
                    pieces = await source.read_some(_BULK_STEP_BYTES if bulk else _CONTROL_STEP_BYTES)
                    if not bulk:  # the control connection has no caps of its own
                        for cap in filter(None, (self._caps.download, self._caps.upload)):
                            await cap.spend(sum(map(len, pieces)))
                    for piece in pieces:
                        await sink.write(piece)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(carry, one, other)
            nursery.start_soon(carry, other, one)
