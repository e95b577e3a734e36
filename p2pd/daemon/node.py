"""What the daemon's tasks share."""

from dataclasses import dataclass, field

import trio

from p2pd.core.config import NodeSettings
from p2pd.core.genesis import Genesis
from p2pd.core.home import Home, Identity
from p2pd.core.keys import Key
from p2pd.core.manifest import Manifest
from p2pd.core.records import Head, SignedCandidate, SignedHead
from p2pd.core.wakeup import Wakeup
from p2pd.daemon.maintenance.disk import Disk
from p2pd.net.network import Network
from p2pd.rounds.machine import Machine
from p2pd.rounds.tree import SUFFIX
from p2pd.store.merging import Merger
from p2pd.store.store import Store


@dataclass(frozen=True)
class Run:
    """All that exists once the node knows the genesis."""

    manifest: Manifest
    genesis: Genesis
    machine: Machine
    merger: Merger


@dataclass
class Node:
    home: Home
    identity: Identity
    key: Key
    settings: NodeSettings
    store: Store
    disk: Disk
    network: Network = field(init=False)  # made later: it hands what it hears to tasks that need the node
    run: Run | None = None
    has_run: trio.Event = field(default_factory=trio.Event)
    names: dict[str, str] = field(default_factory=dict)  # what neighbours call themselves
    has_base: bool = False
    tip_checked: bool = False  # the tip that the node started with has been re-hashed
    news: Wakeup = field(default_factory=Wakeup)  # ring it after telling the machine anything
    committing: trio.Lock = field(default_factory=trio.Lock)  # held while the ledger lags the machine

    def open_run(self) -> None:
        """Start the round machine from the ledger, if that has a genesis and the machine is not running."""
        ledger, artifacts = self.store.ledger, self.store.artifacts
        manifest, signed = ledger.manifest(), ledger.genesis()
        if self.run or manifest is None or signed is None:
            return
        machine = Machine(manifest, signed.genesis, self.identity.peer_id, self.sign_head)
        tip = ledger.tip()
        line = ledger.ancestry(tip.signed.head.id, SUFFIX) if tip else []
        candidates = ledger.candidates(line[-1].head.round) if line else []
        machine.restore(
            trio.current_time(),
            ledger.amendments(),
            line,
            candidates,
            lambda ref: artifacts.has(ref.id),
        )
        for neighbour in self.network.neighbours():
            machine.connected(neighbour.peer_id)
        self.run = Run(
            manifest, signed.genesis, machine, Merger(artifacts, signed.genesis, manifest.settings.merge)
        )
        self.has_run.set()

    async def wait_for_run(self) -> Run:
        await self.has_run.wait()
        assert self.run
        return self.run

    def sign_head(
        self, head: Head, candidates: tuple[SignedCandidate, ...] = (), passed_over: tuple[str, ...] = ()
    ) -> SignedHead:
        return SignedHead.sign(head, self.key, self.identity.credential, candidates, passed_over)

    def apply_revocations(self) -> None:
        self.network.set_revoked(self.store.ledger.revocations())

    @property
    def may_found(self) -> bool:
        return self.run is None and self.identity.founder and self.home.owner_key_file.exists()

    @property
    def ready(self) -> bool:
        """Whether a learner could start from here."""
        return (
            self.has_base and self.tip_checked and self.run is not None and self.run.machine.tip is not None
        )
