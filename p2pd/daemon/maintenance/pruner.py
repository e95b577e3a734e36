"""Removing the artifacts that nobody holds, and that `store/pruning_policy.py` does not keep."""

from collections.abc import Callable, Iterable

from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.runtime import Runtime
from p2pd.rounds.events import ArtifactsLost
from p2pd.rounds.tree import SUFFIX
from p2pd.store.checkpoints import Checkpoints
from p2pd.store.pruning_policy import retention
from p2pd.store.runs import KeptRun
from p2pd.store.store import Store


class Pruner:
    """Owns the removal of artifacts. It keeps nobody waiting, and the ledger is read in a thread."""

    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        checkpoints: Checkpoints,
        driver: Driver,
        budget: Callable[[], int],
        earlier_runs: Callable[[], Iterable[KeptRun]] = tuple,
    ) -> None:
        self.needed_bytes = 0  # what cannot be pruned
        self.is_over_budget = False
        self._runtime = runtime
        self._artifacts = store.artifacts
        self._ledger = store.ledger
        self._checkpoints = checkpoints
        self._driver = driver
        self._budget = budget
        self._earlier_runs = earlier_runs

    async def prune(self) -> None:
        self._artifacts.holds.begin_pruning()
        keep, rest = await self.plan()
        if doomed := self._artifacts.holds.condemn(rest):
            self._driver.events.post(ArtifactsLost(frozenset(doomed)))
            view = self._driver.view()
            pooled = [candidate.id for candidate in view.candidates] if view else []
            await self._runtime.in_thread(self._remove, doomed, keep, pooled)

    async def plan(self) -> tuple[set[str], set[str]]:
        """The artifacts to keep, stored or not, and the other stored ones."""
        view = self._driver.view()
        assert view
        return await self._runtime.in_thread(self._plan, view.leases)

    def _plan(self, leases: frozenset[int]) -> tuple[set[str], set[str]]:
        held, working = self._artifacts.holds.held(), self._artifacts.working_ids()
        lengths = self._artifacts.lengths()
        worth_keeping = retention(self._ledger, leases, self._checkpoints.spare, working)
        budget = self._budget()
        keep, self.needed_bytes = worth_keeping.plus(self._earlier_runs()).keep(held, lengths, budget)
        self.is_over_budget = self.needed_bytes > budget
        return keep, (lengths.keys() | working) - keep

    def _remove(self, doomed: set[str], keep: set[str], pooled: list[str]) -> None:
        self._artifacts.remove(doomed)
        if tip := self._ledger.tip():
            self._ledger.forget_candidates(tip.signed.head.round - SUFFIX, pooled)
            self._ledger.compact()
            self._artifacts.remove_partial_downloads(keep | self._artifacts.holds.held())
