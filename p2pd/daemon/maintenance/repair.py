"""Looks after the store: gets the base, mends what is damaged, prunes, and watches the free space."""

import contextlib
import shutil
from functools import partial

import structlog
import trio

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.files import sync
from p2pd.core.recipe import Recipe
from p2pd.core.text import short, size_text
from p2pd.daemon.learner.handover import Handover
from p2pd.daemon.node import Node, Run
from p2pd.rounds.tree import SUFFIX
from p2pd.store.pruning import retention
from p2pd.tensors.exchange import screen_base

log = structlog.get_logger()

SPARE_BYTES = 1 << 20
_IDLE_S = 5.0
_RETRY_S = 0.5
_PATIENCE_S = 30.0


class Keeper:
    def __init__(self, node: Node, handover: Handover) -> None:
        self.missing: dict[str, ArtifactRef] = {}  # being fetched again
        self.needed_bytes = 0  # what cannot be pruned
        self._node = node
        self._handover = handover
        self._artifacts = node.store.artifacts

    def usage(self) -> tuple[int, int, int]:
        """Bytes used by artifacts, allowed for them, and free. By default they may take half of the room."""
        used, free = self._artifacts.total_bytes(), shutil.disk_usage(self._node.home.path).free
        return used, self._node.settings.disk_budget or (used + free) // 2, free

    async def run(self) -> None:
        node, disk = self._node, self._node.disk
        while node.run is None:
            await self._watch_space(0)
            with trio.move_on_after(_RETRY_S):
                await node.has_run.wait()
        run = node.run
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._get_base, run)
            nursery.start_soon(self._check_tip, run)
            while True:
                try:
                    if not disk.minting:
                        await self._prune(run)
                    await trio.to_thread.run_sync(self._artifacts.check_suspects)
                    for ref in self._newly_missing(run):
                        nursery.start_soon(self._mend, run, ref)
                except OSError as error:
                    disk.failed(error)
                # A round writes a cut, its residual, the next weights and the next momentum.
                await self._watch_space(4 * run.genesis.weights.length)
                await trio.sleep(_RETRY_S if disk.trouble else 0.05)
                await disk.chores.wait(0 if disk.trouble else _IDLE_S)

    async def _get_base(self, run: Run) -> None:
        for file in run.genesis.base.files:
            await self._insist_on(file.artifact)
            if file.name.endswith(".safetensors"):
                await trio.to_thread.run_sync(screen_base, self._artifacts.path(file.artifact.id))
        await self._node.disk.insist(partial(self._handover.offer_base, run.genesis))
        self._node.has_base = True

    async def _insist_on(self, ref: ArtifactRef) -> None:
        while True:
            try:
                if await trio.to_thread.run_sync(self._artifacts.check, ref.id):
                    return
                if not self._node.disk.trouble and await self._node.network.fetch(
                    ref, patience_s=_PATIENCE_S
                ):
                    return
            except OSError as error:
                self._node.disk.failed(error)
            await trio.sleep(_RETRY_S)

    async def _check_tip(self, run: Run) -> None:
        for ref in run.machine.tip.artifacts if run.machine.tip else ():
            await self._node.disk.insist(partial(self._artifacts.check, ref.id))
        self._node.tip_checked = True
        self._node.disk.chores.set()

    def _newly_missing(self, run: Run) -> list[ArtifactRef]:
        damaged, machine = self._artifacts.take_damaged(), run.machine
        if damaged:
            log.warning("damaged on disk", artifacts=[short(ref.id) for ref in damaged])
            machine.dropped({ref.id for ref in damaged})
            self._node.news.set()
        refs = [*damaged, *(machine.tip.artifacts if machine.tip else ())]
        new = {ref.id: ref for ref in refs if ref.id not in self.missing and not self._artifacts.has(ref.id)}
        self.missing |= new
        return list(new.values())

    async def _mend(self, run: Run, ref: ArtifactRef) -> None:
        """Get a damaged artifact back, for as long as the node would have kept it."""
        try:
            while ref.id in self._keep(run):
                try:
                    await self._node.disk.settled()
                    await self._rebuild_tip(run, ref)
                    if await self._node.network.fetch(ref, patience_s=_PATIENCE_S):
                        log.info("mended", artifact=short(ref.id))
                        if self._node.has_base:
                            await trio.to_thread.run_sync(self._handover.offer_base, run.genesis)
                        return
                except OSError as error:
                    self._node.disk.failed(error)
                await trio.sleep(_RETRY_S)
        finally:
            del self.missing[ref.id]

    async def _rebuild_tip(self, run: Run, ref: ArtifactRef) -> None:
        """The tip can be made again from its parent and candidates, which a lone node depends on."""
        tip = run.machine.tip
        line = self._node.store.ledger.ancestry(tip.id, 2) if tip and ref in tip.artifacts else []
        if len(line) == 2 and line[0].candidates:
            recipe = Recipe.of(line[0], line[1].head)
            if await trio.to_thread.run_sync(run.merger.inputs_sound, recipe):
                with contextlib.suppress(Refusal):  # a downloaded tip's inputs were never screened
                    await trio.to_thread.run_sync(run.merger.store, recipe, line[0].head.artifacts)

    def _keep(self, run: Run) -> set[str]:
        node, machine = self._node, run.machine
        leases = [s.lease for _, s in machine.neighbours.fresh(trio.current_time()) if s.lease is not None]
        kept = retention(node.store.ledger, run.genesis, machine.in_use(), leases)
        held = self._artifacts.lengths()
        self.needed_bytes = sum(held.get(id_, 0) for id_ in {ref.id for ref in kept.needed})
        # When the disk is full, going on matters more than old heads.
        return kept.keep(held, 0 if node.disk.full else self.usage()[1])

    async def _prune(self, run: Run) -> None:
        node, machine = self._node, run.machine
        async with node.disk.prune():
            if node.disk.minting:
                return
            keep = self._keep(run)
            doomed = self._artifacts.lengths().keys() - keep
            if doomed:
                machine.dropped(doomed)
                await trio.to_thread.run_sync(self._artifacts.remove, doomed)
            if doomed and machine.tip:
                await trio.to_thread.run_sync(node.store.ledger.forget_candidates, machine.tip.round - SUFFIX)
                await trio.to_thread.run_sync(self._artifacts.remove_partial_downloads, keep)

    async def _watch_space(self, needed_bytes: int) -> None:
        node, disk = self._node, self._node.disk
        before, free = disk.trouble, shutil.disk_usage(node.home.path).free
        if free < needed_bytes + SPARE_BYTES:
            needed = size_text(needed_bytes + SPARE_BYTES)
            disk.pause(f"The disk is full: {size_text(free)} is free, and a round needs {needed}.", full=True)
        elif disk.trouble is not None and await trio.to_thread.run_sync(self._can_write):
            disk.resume()
        if before or disk.trouble:
            node.news.set()

    def _can_write(self) -> bool:
        """Free space says nothing of quotas, or of a disk that has gone read-only."""
        try:
            with self._artifacts.draft() as draft:
                draft.write_bytes(bytes(SPARE_BYTES // 2))
                sync(draft)
        except OSError:
            return False
        return True
