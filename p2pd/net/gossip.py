"""One gossipsub topic over the admitted links, with libp2p's messages and signatures.

Every neighbour is in the mesh: the links are bounded already, and a hub that pruned a peer behind NAT would
cut off that peer's only source. That leaves a router nothing to choose, so a message goes to all who lack it.
A large one is only offered, since most neighbours get it from someone else.
libp2p's `Pubsub` also wants a host, greets peers before they are admitted, and ends at the first exception.
"""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import structlog
import trio
from google.protobuf.message import DecodeError
from libp2p.crypto import ed25519
from libp2p.peer.id import ID
from libp2p.pubsub.pb.rpc_pb2 import RPC, Message
from libp2p.pubsub.validators import PUBSUB_SIGNING_PREFIX, signature_validator

from p2pd.core.errors import Refusal
from p2pd.core.keys import Key
from p2pd.core.text import short
from p2pd.net.frames import GOSSIP
from p2pd.net.link import CONTROL_WINDOW_BYTES, Link, Outbox
from p2pd.net.transport.connection import Stream
from p2pd.net.transport.pacing import Pacer, TokenBucket

MAX_GOSSIP_BYTES = 256 << 10
MAX_RPC_BYTES = MAX_GOSSIP_BYTES + 1024
PUBLISHED_PER_S = 100
MAX_UNPUBLISHED = 256
MAX_QUEUED_RPCS = 1024
MAX_SEEN = 1 << 13
MAX_PUSHED_BYTES = 16 << 10  # of a payload that is passed on unasked
MAX_OFFERS = 16
# For passing on others' gossip, to all neighbours together. Statuses bring whatever that leaves out.
RELAYED_BYTES_PER_S = 64 << 10
RELAYED_BURST_BYTES = 2 << 20

_ID_BYTES = 38 + 8  # a peer id and a sequence number

T = TypeVar("T")

log = structlog.get_logger()


class _Offer(NamedTuple):
    message: Message
    peer_ids: set[str]  # of those who may still ask for it


class Gossip:
    """Owns this node's sequence numbers, what it has seen and offered, and a queue for each neighbour."""

    def __init__(self, key: Key, run: str, validate: Callable[[str, str, bytes], bool]) -> None:
        """`validate(neighbour, author, payload)` says whether to pass a message on."""
        self._topic = f"p2pd/1/{run}"
        self._validate = validate
        self._pair = ed25519.create_new_key_pair(key.seed)
        # Peers remember numbers across our restart, so do not start from the same one, or from a clock.
        self._sequence = secrets.randbits(62)
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._asked: OrderedDict[bytes, None] = OrderedDict()
        self._offers: OrderedDict[bytes, _Offer] = OrderedDict()
        self._budget = TokenBucket(RELAYED_BYTES_PER_S, RELAYED_BURST_BYTES)
        self._publish, self._unpublished = trio.open_memory_channel[bytes](MAX_UNPUBLISHED)
        self._outboxes: dict[Link, Outbox] = {}

    def attach(self, link: Link) -> None:
        # A member is subscribed by definition, so nothing published from now on has to wait for its word.
        outbox = self._outboxes[link] = link.open_outbox(GOSSIP, MAX_QUEUED_RPCS)
        hello = RPC(subscriptions=[RPC.SubOpts(subscribe=True, topicid=self._topic)])
        hello.control.graft.add(topicID=self._topic)
        outbox.put(hello.SerializeToString())
        link.control_handlers[GOSSIP] = partial(self._read, link)

    def detach(self, link: Link) -> None:
        self._outboxes.pop(link, None)

    def publish(self, payload: bytes) -> None:
        if len(payload) <= MAX_GOSSIP_BYTES:
            with suppress(trio.WouldBlock):
                self._publish.send_nowait(payload)

    def signed(self, payload: bytes) -> Message:
        self._sequence += 1
        message = Message(
            from_id=ID.from_pubkey(self._pair.public_key).to_bytes(),
            seqno=self._sequence.to_bytes(8, "big"),
            topicIDs=[self._topic],
            data=payload,
        )
        signed_bytes = PUBSUB_SIGNING_PREFIX.encode() + message.SerializeToString()
        message.signature = self._pair.private_key.sign(signed_bytes)
        return message

    async def run(self) -> None:
        pacer = Pacer(PUBLISHED_PER_S)
        async for payload in self._unpublished:
            message = self.signed(payload)
            self._remember(message)
            log.debug("gossip sent", number=message.seqno.hex())
            self._send(message, (link for link in self._outboxes if not link.aside))
            await pacer.spend(1)

    def _remember(self, message: Message) -> None:
        _keep(self._seen, _id_of(message), None, MAX_SEEN)

    def _send(self, message: Message, links: Iterable[Link]) -> None:
        frame = RPC(publish=[message]).SerializeToString()
        for link in links:
            self._outboxes[link].put(frame)

    async def _read(self, link: Link, stream: Stream) -> None:
        await stream.widen(CONTROL_WINDOW_BYTES)
        while True:
            try:
                rpc = RPC.FromString(await stream.receive(MAX_RPC_BYTES))
            except DecodeError:
                raise Refusal("malformed", "Not a valid gossipsub frame.") from None
            for message in rpc.publish:
                if _id_of(message) not in self._seen and link.may_deliver():
                    self._receive(link, message)
                    await trio.lowlevel.checkpoint()  # a frame may hold thousands of signatures to check
            for offer in rpc.control.ihave[:1]:
                self._ask(link, offer.messageIDs[:MAX_OFFERS])
            for want in rpc.control.iwant[:1]:
                self._answer(link, want.messageIDs[:MAX_OFFERS])
            await trio.lowlevel.checkpoint()

    def _ask(self, link: Link, message_ids: list[bytes]) -> None:
        for id_ in message_ids:
            is_new = len(id_) == _ID_BYTES and id_ not in self._seen and id_ not in self._asked
            if is_new and link.may_deliver():
                _keep(self._asked, id_, None, MAX_SEEN)
                rpc = RPC()
                rpc.control.iwant.add(messageIDs=[id_])
                self._outboxes[link].put(rpc.SerializeToString())

    def _answer(self, link: Link, message_ids: list[bytes]) -> None:
        for offer in filter(None, map(self._offers.get, message_ids)):
            if link.is_open and link.peer_id in offer.peer_ids:
                offer.peer_ids.remove(link.peer_id)
                self._pass_on(offer.message, [link])

    def _receive(self, link: Link, message: Message) -> None:
        if not self._is_sound(message):
            link.refuse(Refusal("bad_signature", "Gossip with a wrong signature, topic or size."))
            return
        self._remember(message)
        author = ID(message.from_id).to_base58()
        log.debug("gossip heard", number=message.seqno.hex(), author=short(author), via=short(link.peer_id))
        if not self._validate(link.peer_id, author, message.data):
            return
        # A relay is a neighbour of both ends, and passes gossip on itself.
        direct = (other for other in self._outboxes if not (other.relay or other.aside))
        others = [other for other in direct if other.peer_id not in (link.peer_id, author)]
        if len(message.data) > MAX_PUSHED_BYTES:
            self._offer(message, others)
        else:
            self._pass_on(message, others)

    def _offer(self, message: Message, links: list[Link]) -> None:
        _keep(self._offers, _id_of(message), _Offer(message, {link.peer_id for link in links}), MAX_OFFERS)
        rpc = RPC()
        rpc.control.ihave.add(topicID=self._topic, messageIDs=[_id_of(message)])
        for link in links:
            self._outboxes[link].put(rpc.SerializeToString())

    def _pass_on(self, message: Message, links: list[Link]) -> None:
        if self._budget.take(message.ByteSize() * len(links)):
            self._send(message, links)
        else:
            log.debug("gossip past the budget", number=message.seqno.hex())

    def _is_sound(self, message: Message) -> bool:
        if list(message.topicIDs) != [self._topic] or len(message.data) > MAX_GOSSIP_BYTES:
            return False
        if len(message.seqno) != 8 or len(_id_of(message)) != _ID_BYTES:
            return False
        # Neither is signed, so a neighbour could use them to push the message past others' size limit.
        message.ClearField("key")
        message.DiscardUnknownFields()
        return signature_validator(message)


def _keep(recent: OrderedDict[bytes, T], id_: bytes, value: T, most: int) -> None:
    recent[id_] = value
    if len(recent) > most:
        recent.popitem(last=False)


def _id_of(message: Message) -> bytes:
    return message.from_id + message.seqno
