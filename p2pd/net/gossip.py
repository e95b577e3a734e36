"""One gossipsub topic over the admitted links, routed by libp2p's router.

`Gossip` stands in for libp2p's `Pubsub`, which wants a host, greets peers before they are admitted, and
ends at the first exception. Every neighbour is in the mesh: the links are bounded already, and a hub that
pruned a peer behind NAT would cut off that peer's only source.
"""

import secrets
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import structlog
import trio
from google.protobuf.message import DecodeError
from libp2p.crypto import ed25519
from libp2p.custom_types import TProtocol
from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pb.rpc_pb2 import RPC, Message
from libp2p.pubsub.rpc_queue import RpcQueue
from libp2p.pubsub.validators import PUBSUB_SIGNING_PREFIX, signature_validator

from p2pd.core.errors import Refusal
from p2pd.core.keys import Key
from p2pd.core.text import short
from p2pd.net.frames import GOSSIP
from p2pd.net.link import CONTROL_WINDOW_BYTES, Link
from p2pd.net.transport.connection import Stream
from p2pd.net.transport.pacing import Pacer, TokenBucket

MAX_GOSSIP_BYTES = 256 << 10
MAX_RPC_BYTES = MAX_GOSSIP_BYTES + 1024
PUBLISHED_PER_S = 100
MAX_UNPUBLISHED = 256
MAX_QUEUED_RPCS = 1024
MAX_SEEN = 1 << 13
# For passing on others' gossip, to all neighbours together. Statuses bring whatever that leaves out.
RELAYED_BYTES_PER_S = 64 << 10
RELAYED_BURST_BYTES = 2 << 20

_ID_BYTES = 38 + 8  # a peer id and a sequence number

log = structlog.get_logger()


class Gossip:
    def __init__(
        self, key: Key, run: str, max_peers: int, validate: Callable[[str, str, bytes], bool]
    ) -> None:
        """`validate(neighbour, author, payload)` says whether to pass a message on."""
        self._topic = f"p2pd/1/{run}"
        self._validate = validate
        self._pair = ed25519.create_new_key_pair(key.seed)
        self._id = ID.from_pubkey(self._pair.public_key)
        # Peers remember numbers across our restart, so do not start from the same one, or from a clock.
        self._sequence = secrets.randbits(62)
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._budget = TokenBucket(RELAYED_BYTES_PER_S, RELAYED_BURST_BYTES)
        self._publish, self._unpublished = trio.open_memory_channel[bytes](MAX_UNPUBLISHED)
        # What the router reads from its `Pubsub`.
        self.peers: dict[ID, Link] = {}
        self.peer_queues: dict[ID, RpcQueue] = {}
        self.peer_topics: dict[str, set[ID]] = {self._topic: set()}
        self._router = GossipSub(
            [TProtocol(GOSSIP)],
            degree=max_peers,
            degree_low=max_peers,
            degree_high=max_peers,
            adaptive_gossip_enabled=False,
            spam_protection_enabled=False,  # it drops in silence; `Link.may_deliver` is our limit
            eclipse_protection_enabled=False,
        )
        self._router.scorer = None
        self._router.attach(cast(Any, self))
        self._router.mesh[self._topic] = set()

    def get_message_id(self, message: Message) -> bytes:
        return message.from_id + message.seqno

    def attach(self, link: Link) -> None:
        peer = ID.from_base58(link.peer_id)
        queue = self.peer_queues[peer] = RpcQueue(MAX_QUEUED_RPCS)
        self.peers[peer] = link
        # A member is subscribed by definition, so nothing published from now on has to wait for its word.
        self.peer_topics[self._topic].add(peer)
        self._router.add_peer(peer, TProtocol(GOSSIP))
        self._router.mesh[self._topic].add(peer)
        hello = RPC(subscriptions=[RPC.SubOpts(subscribe=True, topicid=self._topic)])
        hello.control.graft.add(topicID=self._topic)
        queue.push(hello)
        link.tasks.append(partial(self._write, link, queue))
        link.control_handlers[GOSSIP] = partial(self._read, link, peer)

    def detach(self, link: Link) -> None:
        peer = ID.from_base58(link.peer_id)
        if self.peers.get(peer) is link:
            del self.peers[peer], self.peer_queues[peer]
            self.peer_topics[self._topic].discard(peer)
            self._router.remove_peer(peer)

    def publish(self, payload: bytes) -> None:
        if len(payload) <= MAX_GOSSIP_BYTES:
            with suppress(trio.WouldBlock):
                self._publish.send_nowait(payload)

    def signed(self, payload: bytes) -> Message:
        self._sequence += 1
        message = Message(
            from_id=self._id.to_bytes(),
            seqno=self._sequence.to_bytes(8, "big"),
            topicIDs=[self._topic],
            data=payload,
        )
        message.signature = self._pair.private_key.sign(
            PUBSUB_SIGNING_PREFIX.encode() + message.SerializeToString()
        )
        return message

    async def run(self) -> None:
        pacer = Pacer(PUBLISHED_PER_S)
        async for payload in self._unpublished:
            message = self.signed(payload)
            self._remember(message)
            log.debug("gossip sent", number=message.seqno.hex())
            await self._route(self._id, message)
            await pacer.spend(1)

    def _remember(self, message: Message) -> None:
        self._seen[self.get_message_id(message)] = None
        if len(self._seen) > MAX_SEEN:
            self._seen.popitem(last=False)

    async def _route(self, source: ID, message: Message) -> None:
        await self._router.publish(source, message)
        # The router's heartbeat would age these. It is not run, since the mesh needs no upkeep.
        self._router.mcache.shift()
        self._router.recent_message_deliveries.clear()
        self._router.equivocation_detection.clear()

    async def _write(self, link: Link, queue: RpcQueue) -> None:
        stream = await link.control.open(GOSSIP)
        while (rpc := await queue.pop()) is not None and link.is_open:
            await stream.send(rpc.SerializeToString())

    async def _read(self, link: Link, peer: ID, stream: Stream) -> None:
        await stream.widen(CONTROL_WINDOW_BYTES)
        while True:
            try:
                rpc = RPC.FromString(await stream.receive(MAX_RPC_BYTES))
            except DecodeError:
                raise Refusal("malformed", "Not a valid gossipsub frame.") from None
            for message in rpc.publish:
                if self.get_message_id(message) not in self._seen and link.may_deliver():
                    await self._receive(link, peer, message)
            await trio.lowlevel.checkpoint()

    async def _receive(self, link: Link, peer: ID, message: Message) -> None:
        if not self._is_sound(message):
            link.refuse(Refusal("bad_signature", "Gossip with a wrong signature, topic or size."))
            return
        self._remember(message)
        author = ID(message.from_id).to_base58()
        log.debug("gossip heard", number=message.seqno.hex(), author=short(author), via=short(link.peer_id))
        if not self._validate(link.peer_id, author, message.data):
            return
        if self._budget.take(message.ByteSize() * len(self.peers.keys() - {peer, ID(message.from_id)})):
            await self._route(peer, message)
        else:
            log.debug("gossip past the budget", number=message.seqno.hex())

    def _is_sound(self, message: Message) -> bool:
        if list(message.topicIDs) != [self._topic] or len(message.data) > MAX_GOSSIP_BYTES:
            return False
        if len(message.seqno) != 8 or len(self.get_message_id(message)) != _ID_BYTES:
            return False
        # Neither is signed, so a neighbour could use them to push the message past others' size limit.
        message.ClearField("key")
        message.DiscardUnknownFields()
        return signature_validator(message)
