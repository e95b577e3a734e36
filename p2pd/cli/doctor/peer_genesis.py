"""Asking a peer for the genesis, so that a node learns the model's size before its first `p2pd run`."""

from contextlib import suppress

import structlog
import trio

from p2pd.control.client import Client
from p2pd.core.config import NodeSettings
from p2pd.core.errors import DaemonDownError, P2pdError, Refusal
from p2pd.core.home import Home
from p2pd.core.network import Address
from p2pd.core.records import SignedGenesis
from p2pd.core.wakeup import Wakeup
from p2pd.net.network import Network
from p2pd.rounds.messages import Message, Want
from p2pd.store.store import Store

_PATIENCE_S = 20.0


def ask_for_genesis(home: Home, settings: NodeSettings, store: Store) -> SignedGenesis | None:
    """None if no bootstrap peer has it, or a daemon runs. It is not stored: the daemon asks for itself."""
    if _has_daemon(home):  # peers would take a second link of this node for a copy of it
        return None
    identity = home.identity()
    # The checks of the network say what went wrong, and say it better than its log.
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())

    async def ask() -> SignedGenesis | None:
        network = Network(home.node_key(), identity, settings.replace(listen=(), bootstrap=()), store)
        network.set_revoked(store.ledger.revocations())
        return await _Question(network, store).ask(settings.bootstrap_for(identity.peer_id))

    return trio.run(ask)


def _has_daemon(home: Home) -> bool:
    try:
        Client(home).close()
    except P2pdError as error:
        return not isinstance(error, DaemonDownError)
    return True


class _Question:
    """The network's listener. Owns who has yet to answer, and the answer."""

    def __init__(self, network: Network, store: Store) -> None:
        self._network, self._ledger = network, store.ledger
        self._genesis: SignedGenesis | None = None
        self._asked: set[str] = set()
        self._fewer_asked = Wakeup()

    async def ask(self, addresses: list[Address]) -> SignedGenesis | None:
        with trio.move_on_after(_PATIENCE_S) as self._scope:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._network.run, self)
                async with trio.open_nursery() as dials:
                    for address in addresses:
                        dials.start_soon(self._dial, address)
                while self._asked:
                    await self._fewer_asked.wait()
                self._scope.cancel()
        return self._genesis

    async def _dial(self, address: Address) -> None:
        with suppress(P2pdError):
            await self._network.connect(address)

    def connected(self, peer_id: str) -> None:
        self._asked.add(peer_id)
        self._network.send(peer_id, Message(want=Want(genesis=True)).encode())

    def received(self, peer_id: str, payload: bytes) -> None:
        if (records := Message.decode(payload).records) is None:
            return
        self._wait_no_more_for(peer_id)
        if records.genesis and (manifest := self._ledger.manifest()):
            records.genesis.verify(manifest)
            self._genesis = records.genesis
            self._scope.cancel()

    def gossiped(self, peer_id: str, payload: bytes) -> None:
        raise Refusal("not_listening", "This node passes nothing on.")

    def disconnected(self, peer_id: str) -> None:
        self._wait_no_more_for(peer_id)

    def refused(self, peer_id: str, refusal: Refusal) -> None:
        pass

    def _wait_no_more_for(self, peer_id: str) -> None:
        self._asked.discard(peer_id)
        self._fewer_asked.set()
