"""Asking neighbours for the past that this node lacks: first the genesis, then the heads under its tip."""

import random
from contextlib import suppress
from functools import partial

import trio

from p2pd.core.records import SignedAmendment, SignedGenesis
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.net.network import Network
from p2pd.rounds.amendment_tree import AmendmentTree
from p2pd.rounds.messages import Message, Records, Want
from p2pd.store.ledger import Ledger

_ASK_AGAIN_S = 2.0


class Backfill:
    """Owns those questions, and the commits of their answers. What it drops, it asks for again."""

    def __init__(self, ledger: Ledger, disk: DiskHealth, network: Network, driver: Driver) -> None:
        self._ledger = ledger
        self._disk = disk
        self._network = network
        self._driver = driver
        self._ask_at = float("-inf")
        self._put, self._work = trio.open_memory_channel[tuple[str, Records | None]](2)

    def heard_from(self, peer_id: str) -> None:
        if trio.current_time() >= self._ask_at:
            self._ask_later()
            self.take(peer_id, None)

    def take(self, peer_id: str, verified: Records | None) -> None:
        with suppress(trio.WouldBlock):
            self._put.send_nowait((peer_id, verified))

    async def run(self) -> None:
        async for peer_id, found in self._work:
            try:
                await self._handle(peer_id, found)
            except OSError as error:
                self._disk.failed(error)

    async def _handle(self, peer_id: str, found: Records | None) -> None:
        if found and found.genesis:
            await self._driver.begin(partial(self._commit_genesis, found.genesis, found.amendments))
        elif found:
            if await trio.to_thread.run_sync(self._ledger.extend_history, found.heads):
                await self._ask_for_the_gap(peer_id)
        elif not self._driver.has_genesis.is_set():
            self._network.send(peer_id, Message(want=Want(genesis=True, amendments_after=0)).encode())
        else:
            await self._ask_for_the_gap(peer_id)

    async def _ask_for_the_gap(self, peer_id: str) -> None:
        if head := await trio.to_thread.run_sync(self._ledger.above_gap):
            self._ask_later()
            self._network.send(peer_id, Message(want_history=head.parent).encode())

    def _ask_later(self) -> None:
        """Asking at random times spreads the question over the neighbours, some of whom may not know."""
        self._ask_at = trio.current_time() + random.uniform(0.5, 1.5) * _ASK_AGAIN_S

    def _commit_genesis(self, genesis: SignedGenesis, amendments: tuple[SignedAmendment, ...]) -> None:
        """Revocations come first, so that a joiner never serves a revoked peer."""
        manifest = self._ledger.manifest()
        assert manifest, "admission brings the manifest"
        known = AmendmentTree(manifest, (signed.amendment for signed in self._ledger.amendments()))
        for signed in amendments:
            if known.add(signed.amendment):
                self._ledger.add_amendment(signed)
        self._ledger.set_fact("genesis", genesis)
