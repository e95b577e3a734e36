"""The records that the network layer itself sends. protocols/wire.md says when each is sent."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints

from p2pd.core.canonical import Count, Id, Record, digest
from p2pd.core.descriptor import MAX_CHUNKS
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.keys import Key, PeerId, Signature, signed_by
from p2pd.core.manifest import Manifest
from p2pd.core.membership import Chain, Chains, Credential
from p2pd.core.network import MAX_ADDRESSES, DialableAddress, TcpAddress

VERSION = 1

ADMISSION = "/p2pd/admission/1"  # never renamed, so that any two releases can tell each other their versions
NOTES = "/p2pd/notes/1"
MESSAGES = "/p2pd/messages/1"
CHUNKS = "/p2pd/chunks/1"
SPEED = "/p2pd/speed/1"
GOSSIP = "/meshsub/1.1.0"
# Release 0.1.0 declines these.
ROUTES = "/p2pd/routes/1"
HOP = "/libp2p/circuit/relay/0.2.0/hop"
STOP = "/libp2p/circuit/relay/0.2.0/stop"
DCUTR = "/libp2p/dcutr"
IDENTIFY = "/ipfs/id/1.0.0"

MAX_STREAMS = 32
MAX_GREETING_BYTES = 96 << 10
MAX_NOTE_BYTES = 256 << 10
MAX_RECORDS_PER_NOTE = 16
MAX_INDEXES_PER_NOTE = 4096
MAX_WANTS = 1024
MAX_GETS = 64
MAX_RELAYS = 4

Purpose = Literal["control", "bulk", "probe"]
Nonce = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
Index = Annotated[int, Field(ge=0, lt=MAX_CHUNKS)]
Addresses = Annotated[tuple[DialableAddress, ...], Field(max_length=MAX_ADDRESSES)]
Serial = Annotated[int, Field(ge=0, lt=1 << 62)]


class Problem(Record):
    reason: Annotated[str, StringConstraints(pattern=r"^[a-z_]{1,40}$")]
    message: Annotated[str, StringConstraints(max_length=500)]

    @classmethod
    def of(cls, error: P2pdError) -> Self:
        return cls(reason=error.reason, message=error.message[:500])


class PeerRecord(Record):
    """Where a member can be dialled, in its own words. The higher sequence wins: no clock is involved."""

    version: Literal[1] = 1
    credential: Credential
    instance: Nonce
    sequence: Serial
    addresses: Annotated[tuple[TcpAddress, ...], Field(max_length=MAX_ADDRESSES)]
    signature: Signature

    @classmethod
    def sign(
        cls, key: Key, credential: Credential, instance: str, sequence: int, addresses: tuple[str, ...]
    ) -> Self:
        signature = key.sign(digest("peer", [credential.grant.id, instance, sequence, addresses]))
        return cls(
            credential=credential,
            instance=instance,
            sequence=sequence,
            addresses=addresses,
            signature=signature,
        )

    @property
    def peer_id(self) -> str:
        return self.credential.peer_id

    @property
    def rank(self) -> tuple[int, str]:
        """Copies of a home start at one sequence. Breaking the tie lets each hear of the other."""
        return self.sequence, self.instance

    def verify(self, run: str, owner: str) -> None:
        self.credential.check(run, owner)
        signed = digest("peer", [self.credential.grant.id, self.instance, self.sequence, self.addresses])
        if not signed_by(self.peer_id, signed, self.signature):
            raise Refusal("bad_signature", "The signature on a peer record is wrong.")


PeerRecords = Annotated[tuple[PeerRecord, ...], Field(max_length=MAX_RECORDS_PER_NOTE)]


class RouteRecord(Record):
    """The ways to a member that its peer record cannot hold. It has that record's instance and sequence."""

    version: Literal[1] = 1
    credential: Credential
    instance: Nonce
    sequence: Serial
    revision: Serial
    addresses: Addresses
    relays: Annotated[tuple[PeerId, ...], Field(max_length=MAX_RELAYS)]
    signature: Signature

    @classmethod
    def sign(
        cls, key: Key, beside: PeerRecord, revision: int, addresses: tuple[str, ...], relays: tuple[str, ...]
    ) -> Self:
        signed = [beside.credential.grant.id, beside.instance, beside.sequence, revision, addresses, relays]
        return cls(
            credential=beside.credential,
            instance=beside.instance,
            sequence=beside.sequence,
            revision=revision,
            addresses=addresses,
            relays=relays,
            signature=key.sign(digest("routes", signed)),
        )

    @property
    def peer_id(self) -> str:
        return self.credential.peer_id

    @property
    def rank(self) -> tuple[int, str, int]:
        return self.sequence, self.instance, self.revision

    def verify(self, run: str, owner: str) -> None:
        self.credential.check(run, owner)
        grant = self.credential.grant.id
        signed = [grant, self.instance, self.sequence, self.revision, self.addresses, self.relays]
        if not signed_by(self.peer_id, digest("routes", signed), self.signature):
            raise Refusal("bad_signature", "The signature on a route record is wrong.")


class RouteNote(Record):
    records: Annotated[tuple[RouteRecord, ...], Field(max_length=MAX_RECORDS_PER_NOTE)]
    proxied: bool | None = None  # the sender dialled this link through a proxy


class Hello(Record):
    purpose: Purpose
    credential: Credential
    vouchers: Chains
    instance: Nonce  # drawn when the process starts, which tells a copy of a node from the node
    has_manifest: bool


class Welcome(Record):
    manifest: Manifest | None = None
    voucher: Chain | None = None


class Greeting(Record):
    """A frame of admission. `version`, `release` and `refusal` keep their form in every release."""

    version: int
    release: Annotated[str, StringConstraints(max_length=40)]
    hello: Hello | None = None
    welcome: Welcome | None = None
    refusal: Problem | None = None
    peers: PeerRecords | None = None  # whom to try instead, when this node is full


class DialBack(Record):
    """Asks a peer to dial these addresses, and these ports at the host that it sees the request from."""

    addresses: Addresses
    ports: Annotated[tuple[Annotated[int, Field(ge=1, le=65535)], ...], Field(max_length=MAX_ADDRESSES)]


class DialBackResult(Record):
    address: DialableAddress
    problem: Problem | None = None


class DialBackResults(Record):
    results: Annotated[tuple[DialBackResult, ...], Field(max_length=2 * MAX_ADDRESSES)]


class Ping(Record):
    kind: Literal["ping"] = "ping"
    number: Count


class Pong(Record):
    kind: Literal["pong"] = "pong"
    number: Count


class Peers(Record):
    kind: Literal["peers"] = "peers"
    records: PeerRecords


class OperatorNotice(Record):
    """Something that the receiver's operator should know, such as why the link is about to close."""

    kind: Literal["notice"] = "notice"
    problem: Problem


class WantArtifact(Record):
    kind: Literal["want"] = "want"
    artifact: Id


class UnwantArtifact(Record):
    kind: Literal["unwant"] = "unwant"
    artifact: Id


class Have(Record):
    """The sender holds the descriptor, and either every chunk or these besides those it named before."""

    kind: Literal["have"] = "have"
    artifact: Id
    whole: bool
    chunks: Annotated[tuple[Index, ...], Field(max_length=MAX_INDEXES_PER_NOTE)] = ()


class Coming(Record):
    """The sender has nothing more to offer yet, but a holder is sending to it."""

    kind: Literal["coming"] = "coming"
    artifact: Id


class Get(Record):
    kind: Literal["get"] = "get"
    artifact: Id
    chunk: Index | None = None  # None asks for the descriptor


class Aside(Record):
    """The link is a side link from now on, or no longer. Only runs with striped rounds send it."""

    kind: Literal["aside"] = "aside"
    aside: bool


NoteBody = Aside | Ping | Pong | Peers | OperatorNotice | WantArtifact | UnwantArtifact | Have | Coming | Get


class Note(Record):
    body: Annotated[NoteBody, Field(discriminator="kind")]
