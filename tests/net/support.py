"""Real swarms on loopback, several in one process, each with its own home and store."""

import random
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import trio
from blake3 import blake3

from p2pd.core.descriptor import Chunk, Descriptor
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.home import Home, Identity
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.manifest import Manifest, RunSettings
from p2pd.core.membership import Credential
from p2pd.core.network import Address, NetworkSettings
from p2pd.net.link_info import LinkInfo
from p2pd.net.network import Network
from p2pd.store.store import Store

PATIENCE_S = 60
LOOPBACK = "127.0.0.1:0"


async def until(condition: Callable[[], object], timeout_s: float = PATIENCE_S) -> None:
    with trio.fail_after(timeout_s):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def free_port() -> int:
    """Below the range that the kernel hands out, so nothing takes it while a node restarts."""
    for port in random.SystemRandom().sample(range(20000, 32000), 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise AssertionError("no free port")


def describe(data: bytes, chunk_bytes: int) -> Descriptor:
    pieces = [data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes)]
    chunks = tuple(Chunk(hash=blake3(piece).hexdigest(), length=len(piece)) for piece in pieces)
    return Descriptor(kind="base", format="raw", precision="full", length=len(data), chunks=chunks)


def noise(size_bytes: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size_bytes)


@dataclass
class Node:
    """A network's listener, which writes down what it is told."""

    key: Key
    identity: Identity
    home: Home
    store: Store
    nursery: trio.Nursery
    network: Network = field(init=False)
    events: list[tuple[str, str]] = field(default_factory=list)
    messages: list[tuple[str, bytes]] = field(default_factory=list)
    gossip: list[bytes] = field(default_factory=list)
    refusals: list[tuple[str, str]] = field(default_factory=list)
    may_crash: bool = False  # then what ends the network is kept in `crash`, and does not fail the test
    crash: ExceptionGroup | None = None

    def connected(self, peer_id):
        assert self.store.ledger.manifest() is not None
        self.events.append(("connected", peer_id))

    def disconnected(self, peer_id):
        self.events.append(("disconnected", peer_id))

    def received(self, peer_id, payload):
        self._judge(payload)
        self.messages.append((peer_id, payload))

    def gossiped(self, peer_id, payload):
        self._judge(payload)
        self.gossip.append(payload)

    def refused(self, peer_id, refusal):
        self.refusals.append((peer_id, refusal.reason))

    def _judge(self, payload):
        if payload == b"refuse me":
            raise Refusal("unwelcome", "As asked.")

    @property
    def id(self) -> str:
        return self.key.public

    @property
    def address(self) -> str:
        return self.network.addresses[0]

    @property
    def peers(self) -> set[str]:
        return {neighbour.peer_id for neighbour in self.network.neighbours()}

    @property
    def port(self) -> int:
        return Address.parse(self.address).port

    def link(self, other: "Node") -> LinkInfo | None:
        return next((each for each in self.network.neighbours() if each.peer_id == other.id), None)

    async def failure_to_dial(self, address: str) -> P2pdError:
        with pytest.raises(P2pdError) as caught:
            await self.network.connect(Address.parse(address))
        return caught.value

    async def fetches_from(self, other: "Node", size_bytes: int = 3_000_001) -> None:
        data = noise(size_bytes, random.getrandbits(32))
        descriptor = other.hold(data)
        assert await self.network.fetch(descriptor.ref, patience_s=PATIENCE_S, prefer=other.id)
        assert self.read(descriptor) == data

    def warns(self, words: str) -> bool:
        return any(words in warning for warning in self.network.warnings())

    async def start(self, *bootstrap: "Node | str", **settings) -> "Node":
        addresses = tuple(each if isinstance(each, str) else each.address for each in bootstrap)
        settings = NetworkSettings(**{"listen": (LOOPBACK,), "bootstrap": addresses} | settings)
        self.network = Network(self.key, self.identity, settings, self.store)
        self._scope, self._stopped = trio.CancelScope(), trio.Event()
        await self.nursery.start(self._run)
        return self

    async def _run(self, task_status):
        try:
            with self._scope:
                await self.network.run(self, task_status)
        except ExceptionGroup as errors:
            if not self.may_crash:
                raise
            self.crash = errors
        finally:
            self._stopped.set()

    async def stop(self) -> None:
        self._scope.cancel()
        await self._stopped.wait()

    async def linked(self, *others: "Node") -> None:
        await until(lambda: all(other.id in self.peers and self.id in other.peers for other in others))

    def hold(self, data: bytes, chunk_bytes: int = 1 << 20) -> Descriptor:
        descriptor = describe(data, chunk_bytes)
        with self.store.artifacts.draft() as path:
            path.write_bytes(data)
            self.store.artifacts.add(path, descriptor)
        return descriptor

    def read(self, descriptor: Descriptor) -> bytes:
        return self.store.artifacts.path(descriptor.id).read_bytes()

    def received_from(self, other: "Node") -> int:
        return sum(each.received_bytes for each in self.network.neighbours() if each.peer_id == other.id)


class Run:
    def __init__(self, folder: Path, nursery: trio.Nursery, stores: list[Store]) -> None:
        self.owner = Key.generate()
        self.manifest = Manifest(owner=self.owner.public, settings=RunSettings(name="test"))
        self._folder, self.nursery, self._stores = folder, nursery, stores

    def another(self) -> "Run":
        return Run(self._folder, self.nursery, self._stores)

    def token(self, expires_at: int | None = None) -> Token:
        return Token.issue(self.owner, self.manifest.id, expires_at=expires_at)

    def node(self, token: Token | None = None, key: Key | None = None) -> Node:
        """A joiner that is not started yet. It enrols as a forger would, without minding the expiry."""
        token, key = token or self.token(), key or Key.generate()
        credential = Credential.enrol(token.grant, token.grant_signature, Key(token.invite_seed), key.public)
        home = Home(self._folder / f"node{len(self._stores)}")
        home.path.mkdir()
        self._stores.append(Store(home, key.public))
        return Node(
            key,
            Identity(owner=self.owner.public, credential=credential),
            home,
            self._stores[-1],
            self.nursery,
        )

    def member(self, token: Token | None = None, key: Key | None = None) -> Node:
        node = self.node(token, key)
        node.store.ledger.set_fact("manifest", self.manifest)
        return node

    async def pair(self, **settings) -> tuple[Node, Node]:
        """Two linked nodes. The settings are the second one's, which dials."""
        first = await self.member().start()
        second = await self.node().start(first, **settings)
        await first.linked(second)
        return first, second

    async def star(self, spokes: int, **hub_settings) -> tuple[Node, list[Node]]:
        """Spokes listen nowhere, as if behind NAT. Unless the hub relays, each has no other link."""
        hub = await self.member().start(**{"relay": False} | hub_settings)
        nodes = [await self.node().start(hub, listen=()) for _ in range(spokes)]
        await hub.linked(*nodes)
        return hub, nodes
