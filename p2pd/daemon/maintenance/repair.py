"""Getting the artifacts that the store should have and lacks: the base, and whatever is damaged."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import structlog
import trio

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.recipe import Recipe
from p2pd.core.text import short
from p2pd.daemon.disk_health import RETRY_S, DiskHealth
from p2pd.daemon.driver.event_queue import EventQueue
from p2pd.daemon.driver.merges import Merges
from p2pd.daemon.handover import Handover
from p2pd.daemon.maintenance.disk_space import DiskSpace
from p2pd.daemon.maintenance.pruner import Pruner
from p2pd.net.network import Network
from p2pd.rounds.events import ArtifactsLost
from p2pd.store.replay import replay_line
from p2pd.store.store import Store
from p2pd.tensors.exchange import screen_base

log = structlog.get_logger()

_PATIENCE_S = 30.0
_ROOM_POLL_S = 2.0


@dataclass
class Repairer:
    """Owns the repairs under way, and knows whether the files that a learner starts from were checked."""

    _store: Store
    _disk: DiskHealth
    _network: Network
    _events: EventQueue
    _merges: Merges
    _pruner: Pruner
    _handover: Handover
    _space: DiskSpace

    def __post_init__(self) -> None:
        self.missing: set[str] = set()  # being fetched again
        self.files_checked = False
        self.shortage: str | None = None  # why a queued run's base is not being fetched
        self._artifacts, self._ledger = self._store.artifacts, self._store.ledger

    async def check_files(self) -> None:
        """Once after each start: re-hash the tip, and get or re-hash the base."""
        for ref in self._tip_artifacts():
            await self._disk.retry_write(self._artifacts.check, ref.id)
        self._disk.wake_maintenance.set()
        manifest, genesis = self._ledger.run
        if manifest.sequel:
            await self._wait_for_room([file.artifact for file in genesis.base.files])
        for file in genesis.base.files:
            while not await self._get_sound(file.artifact):  # noqa: ASYNC110 - nothing says when to try again
                await trio.sleep(RETRY_S)
            if file.name.endswith(".safetensors"):
                await trio.to_thread.run_sync(screen_base, self._artifacts.path(file.artifact.id))
        await self._disk.retry_write(self._handover.offer_base, genesis)
        self.files_checked = True

    async def start_repairs(self, nursery: trio.Nursery) -> None:
        await trio.to_thread.run_sync(self._artifacts.check_suspects)
        if damaged := self._artifacts.take_damaged():
            log.warning("damaged on disk", artifacts=[short(ref.id) for ref in damaged])
            self._events.post(ArtifactsLost(frozenset(ref.id for ref in damaged)))
        for ref in (*damaged, *self._tip_artifacts()):
            if ref.id not in self.missing and not self._artifacts.has(ref.id):
                self.missing.add(ref.id)
                nursery.start_soon(self._mend, ref)

    async def _wait_for_room(self, base: list[ArtifactRef]) -> None:
        """Nobody chose this base for this machine, and a disk that it fills could not even serve."""
        while True:
            await self._pruner.plan()
            missing_bytes = sum(map(self._artifacts.missing_bytes, base))
            shortage = self._space.shortage(missing_bytes, self._pruner.needed_bytes)
            if shortage and not self.shortage:
                log.warning("no room for the base", why=shortage)
            self.shortage = shortage
            if shortage is None:
                return
            await trio.sleep(_ROOM_POLL_S)

    def _tip_artifacts(self) -> tuple[ArtifactRef, ...]:
        tip = self._ledger.tip()
        return tip.signed.head.artifacts if tip else ()

    async def _get_sound(self, ref: ArtifactRef) -> bool:
        try:
            if await trio.to_thread.run_sync(self._artifacts.check, ref.id):
                return True
            return not self._disk.trouble and await self._network.fetch(ref, patience_s=_PATIENCE_S)
        except OSError as error:
            self._disk.failed(error)
            return False

    async def _mend(self, ref: ArtifactRef) -> None:
        """Get a damaged artifact back, for as long as the node would have kept it."""
        while True:
            try:
                keep, _ = await self._pruner.plan()
                if ref.id not in keep:
                    break
                await self._rebuild_tip(ref)
                if await self._network.fetch(ref, patience_s=_PATIENCE_S):
                    log.info("mended", artifact=short(ref.id))
                    if self.files_checked:
                        await trio.to_thread.run_sync(self._handover.offer_base, self._ledger.run.genesis)
                    break
            except OSError as error:
                self._disk.failed(error)
            await trio.sleep(RETRY_S)
        self.missing.remove(ref.id)

    async def _rebuild_tip(self, ref: ArtifactRef) -> None:
        """The tip can be made again from its checkpoint, which a lone node depends on."""
        entry = self._ledger.tip()
        if entry is None or ref not in entry.signed.head.artifacts:
            return
        line = await trio.to_thread.run_sync(replay_line, self._ledger, entry.signed, self._artifacts.check)
        # A downloaded tip's inputs were never screened, or never here.
        with Hold(self._artifacts.holds) as hold, suppress(Refusal, FileNotFoundError):
            for parent, signed in pairwise(line):
                with Hold(self._artifacts.holds) as inputs:
                    await self._merges.run(
                        Recipe.of(signed, parent.head), inputs, expected=signed.head.artifacts
                    )
                    hold.release()
                    hold.add(*signed.head.artifacts)
