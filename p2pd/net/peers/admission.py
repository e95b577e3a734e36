"""The first exchange on every connection, in which both sides show that they belong to the run.

    dialer  -> Hello
    listener -> Hello and Welcome, or a refusal
    dialer  -> Welcome, or a refusal

A stranger who dials learns only why it was refused. The manifest goes to proven members alone.
"""

import math
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

import trio

import p2pd
from p2pd.core import membership
from p2pd.core.canonical import Record, unpack
from p2pd.core.errors import Refusal
from p2pd.core.home import Identity
from p2pd.core.keys import Key
from p2pd.core.membership import Chain, Chains, Credential, Revocations, Voucher, time_text, vouches
from p2pd.core.text import printable, short
from p2pd.net import frames
from p2pd.net.errors import LinkError, Rejected
from p2pd.net.frames import Greeting, Hello, PeerRecord, Problem, Purpose, Welcome
from p2pd.net.transport.connection import LINGER_S, Connection, Stream
from p2pd.store.ledger import Ledger

ADMISSION_TIMEOUT_S = 30.0
VOUCHERS_FACT = "net.vouchers"

_JOIN_AGAIN = "Ask the owner for a new token, and join with it in a new home."
# A peer names the reason, but what to do about it is never the peer's to say.
REMEDIES = {
    "other_version": "Install the same release of p2pd on both.",
    "wrong_run": "Check the `bootstrap` list in node.toml, or join with a token for that run.",
    "not_a_member": _JOIN_AGAIN,
    "invite_expired": f"{_JOIN_AGAIN} If the date is wrong, correct that peer's clock.",
    "revoked": _JOIN_AGAIN,
    "copied_identity": "Stop the copy, and give it a home of its own with `p2pd join`.",
    "no_manifest": "Start a node that has it, such as the owner's.",
    "full": "Raise `max_peers` on that peer, or add another reachable node.",
}


class Vouchers(Record):
    version: Literal[1] = 1
    chains: Chains = ()


class TooManyPeers(Refusal):
    """A refusal that names other members to try."""

    def __init__(self, message: str, peers: tuple[PeerRecord, ...]) -> None:
        super().__init__("full", message)
        self.peers = peers


class Revoked(Refusal):
    """A refusal that comes with the owner's own word, which the refused node can pass on."""

    def __init__(self, message: str, proof: bytes) -> None:
        super().__init__("revoked", message)
        self.proof = proof


def rejection(peer_id: str, problem: Problem) -> Rejected:
    message = f"Peer {short(peer_id)} refused this node: {printable(problem.message, 500)}"
    return Rejected(problem.reason, message, REMEDIES.get(problem.reason, ""))


def read_greeting(data: bytes) -> Greeting:
    """Check the version before the rest, whose form may differ between versions."""
    fields = unpack(data)
    if isinstance(fields, dict):
        version, release = fields.get("version"), fields.get("release")
        if isinstance(version, int) and version != frames.VERSION:
            release = printable(release, 40) if isinstance(release, str) else "(unknown)"
            theirs = f"p2pd {release} speaks protocol {version}"
            ours = f"p2pd {p2pd.__version__} speaks protocol {frames.VERSION}"
            raise Refusal("other_version", f"{theirs}, and {ours}.", REMEDIES["other_version"])
    return Greeting.decode(data)


class Admission:
    """Owns what this node shows at admission (its instance, vouchers and manifest), and judges the peer's."""

    def __init__(self, key: Key, identity: Identity, ledger: Ledger, has_met: Callable[[str], bool]) -> None:
        self.instance = secrets.token_hex(8)
        self.revoked = Revocations()
        self.suggested: Callable[[tuple[PeerRecord, ...]], None] = lambda records: None
        self.proof_for: Callable[[Credential], bytes] = lambda credential: b""
        self.heard_proof: Callable[[str, bytes], object] = lambda peer_id, proof: None
        self._key = key
        self._identity = identity
        self._ledger = ledger
        self._has_met = has_met
        self._manifest = ledger.first_manifest()
        self._chains = (ledger.fact(VOUCHERS_FACT, Vouchers) or Vouchers()).chains

    async def request(self, connection: Connection, purpose: Purpose) -> tuple[Hello, Stream]:
        """The dialer's side. Raises `Rejected` if the peer says no, and `Refusal` if this node does."""
        async with _deadline():
            stream = await connection.open(frames.ADMISSION)
            async with _sending_refusals(connection, stream):
                await _send(stream, hello=self._hello(purpose))
                answer = await self._receive(connection, stream)
                hello = self._check(connection, answer, purpose)
                await self._accept(answer, hello)
                await _send(stream, welcome=self._welcome(hello))
        return hello, stream

    @asynccontextmanager
    async def hear(self, connection: Connection) -> AsyncIterator[tuple[Hello, Stream]]:
        """The listener's side, up to a sound Hello. In the block, call `admit` or raise `Refusal`."""
        async with _deadline():
            stream = await connection.accept()
            while not await connection.agree(stream, [frames.ADMISSION]):
                stream = await connection.accept()  # a stock libp2p host asks for `identify` first
            async with _sending_refusals(connection, stream):
                # Not `_receive`: a stranger's "refusal" would put its words before the operator.
                greeting = read_greeting(await stream.receive(frames.MAX_GREETING_BYTES))
                yield self._check(connection, greeting, None), stream

    async def admit(self, connection: Connection, stream: Stream, hello: Hello) -> None:
        await _send(stream, hello=self._hello(hello.purpose), welcome=self._welcome(hello))
        await self._accept(await self._receive(connection, stream), hello)

    def _hello(self, purpose: Purpose) -> Hello:
        return Hello(
            purpose=purpose,
            credential=self._identity.credential,
            vouchers=self._chains,
            instance=self.instance,
            has_manifest=self._manifest is not None,
        )

    async def _receive(self, connection: Connection, stream: Stream) -> Greeting:
        greeting = read_greeting(await stream.receive(frames.MAX_GREETING_BYTES))
        if greeting.refusal:
            self.suggested(greeting.peers or ())
            if greeting.refusal.reason == "revoked" and self._manifest:
                await self._receive_proof(connection, stream)
            raise rejection(connection.peer_id, greeting.refusal)
        return greeting

    async def _receive_proof(self, connection: Connection, stream: Stream) -> None:
        with trio.move_on_after(LINGER_S), suppress(LinkError):  # release 0.1.0 sends none
            if proof := await stream.receive(frames.MAX_GREETING_BYTES):
                self.heard_proof(connection.peer_id, proof)

    def _check(self, connection: Connection, greeting: Greeting, purpose: Purpose | None) -> Hello:
        hello = greeting.hello
        if hello is None or purpose not in (None, hello.purpose):
            raise Refusal("malformed", "Admission did not start with a matching hello.")
        credential, who = hello.credential, short(connection.peer_id)
        if credential.grant.run != self._identity.run:
            raise Refusal(
                "wrong_run", f"Node {who} has an invite to another run, {short(credential.grant.run)}."
            )
        credential.check(self._identity.run, self._identity.owner)
        if credential.peer_id != connection.peer_id:
            raise Refusal("not_a_member", f"Node {who} showed another node's credential.")
        self.check_revoked(hello)
        expires_at = credential.grant.expires_at
        if expires_at is not None and credential.grant.expired(time.time()) and not self._enrolled(hello):
            raise Refusal(
                "invite_expired",
                f"The invite of node {who} expired at {time_text(expires_at)}, before it joined.",
            )
        if hello.purpose == "control" and not hello.has_manifest and self._manifest is None:
            raise Refusal("no_manifest", "Neither node has the run's manifest yet.")
        return hello

    def check_revoked(self, hello: Hello) -> None:
        credential = hello.credential
        if self.revoked.cover(credential):
            what = f"node {short(credential.peer_id)}"
            if credential.grant.id in self.revoked.grants:
                what = f"the token that {what} joined with"
            raise Revoked(f"The owner revoked {what}.", self.proof_for(credential))

    def _enrolled(self, hello: Hello) -> bool:
        if self._has_met(hello.credential.peer_id):
            return True
        owner, now = self._identity.owner, time.time()
        return any(vouches(chain, hello.credential, owner, self.revoked, now) for chain in hello.vouchers)

    def _welcome(self, hello: Hello) -> Welcome:
        if hello.purpose != "control":
            return Welcome()
        voucher = None
        if hello.credential.grant.expires_at is not None:
            own = self._identity.credential
            support = next(filter(self._lasts, self._chains), ())
            voucher = (Voucher.sign(hello.credential, self._key, own), *support)[: membership.MAX_CHAIN]
        return Welcome(manifest=None if hello.has_manifest else self._manifest, voucher=voucher)

    def _lasts(self, chain: Chain) -> bool:
        """Whether a chain for this node will hold when every invite that can expire has."""
        return vouches(chain, self._identity.credential, self._identity.owner, self.revoked, math.inf)

    async def _accept(self, greeting: Greeting, hello: Hello) -> None:
        if greeting.welcome is None:
            raise Refusal("malformed", "Admission did not end with a welcome.")
        if hello.purpose != "control":
            return
        if self._manifest is None:
            manifest = greeting.welcome.manifest
            if not manifest or (manifest.id, manifest.owner) != (self._identity.run, self._identity.owner):
                raise Refusal("wrong_manifest", "The peer did not send the manifest that the run id names.")
            await self._store("manifest", manifest)
            self._manifest = manifest
        if (chain := greeting.welcome.voucher) and self._lasts(chain):
            lasting = filter(self._lasts, (*self._chains, chain))
            by_witness = {each[0].witness.peer_id: each for each in lasting}
            chains = tuple(sorted(by_witness.values(), key=len)[: membership.MAX_CHAINS])
            if chains != self._chains:
                self._chains = chains
                with suppress(LinkError):  # every later admission brings another
                    await self._store(VOUCHERS_FACT, Vouchers(chains=chains))

    async def _store(self, name: str, record: Record) -> None:
        try:
            await trio.to_thread.run_sync(self._ledger.set_fact, name, record)
        except OSError as error:
            raise LinkError(
                "disk", f"Cannot write the ledger: {error.strerror}.", "Free some space."
            ) from None


async def _send(stream: Stream, **fields: object) -> None:
    greeting = Greeting.model_validate({"version": frames.VERSION, "release": p2pd.__version__, **fields})
    await stream.send(greeting.encode())


@asynccontextmanager
async def _deadline() -> AsyncIterator[None]:
    with trio.move_on_after(ADMISSION_TIMEOUT_S) as scope:
        yield
    if scope.cancelled_caught:
        raise LinkError(
            "no_admission",
            f"The peer did not finish admission within {ADMISSION_TIMEOUT_S:g} s.",
            "It may be overloaded or frozen. Look at its log.",
        )


@asynccontextmanager
async def _sending_refusals(connection: Connection, stream: Stream) -> AsyncIterator[None]:
    try:
        yield
    except Refusal as refusal:
        # yamux drops unread data when a connection closes, so let the peer hang up first.
        with trio.move_on_after(LINGER_S), suppress(LinkError):
            peers = refusal.peers if isinstance(refusal, TooManyPeers) else None
            await _send(stream, refusal=Problem.of(refusal), peers=peers)
            if isinstance(refusal, Revoked):
                await stream.send(refusal.proof)
            await connection.pipe.closed.wait()
        raise
