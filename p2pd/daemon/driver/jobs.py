"""The round machine's jobs: pulling, screening and merging artifacts."""

from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.recipe import Recipe, step_inputs
from p2pd.core.records import Head, SignedCandidate
from p2pd.core.stripes import Stripe
from p2pd.core.text import short
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.event_queue import EventQueue
from p2pd.daemon.driver.merges import Merges
from p2pd.daemon.runtime import Flag, Runtime
from p2pd.net.network import Network
from p2pd.rounds import actions
from p2pd.rounds.actions import JobResult, Outcome
from p2pd.rounds.events import BranchScreened, Fetched, Followed, FollowTimed, Merged
from p2pd.store.merging import Refs
from p2pd.store.screening import Screener
from p2pd.store.store import Store

T = TypeVar("T")


@dataclass
class Jobs:
    """Owns the jobs under way. Each holds its artifacts until the driver has committed its result."""

    _runtime: Runtime
    _events: EventQueue
    _store: Store
    _disk: DiskHealth
    _network: Network
    _screener: Screener
    merges: Merges

    def __post_init__(self) -> None:
        self._screening = self._runtime.semaphore(2)
        self._pulls: dict[str, Flag] = {}

    async def run(self, job: actions.Job) -> None:
        with Hold(self._store.artifacts.holds) as hold:
            match job:
                case actions.FetchJob(signed, patience_s):
                    hold.add(signed.candidate.delta)
                    outcome = await self._outcome(self._pull(signed, patience_s))
                    await self._events.send(Fetched(signed.candidate.id, outcome))
                case actions.MergeJob():
                    await self._events.send(Merged(await self._outcome(self._propose(job, hold))))
                case actions.ForecastJob(recipe):
                    await self.merges.forecast(recipe, hold)
                case actions.RecomputeJob(signed):
                    outcome = await self._outcome(self._recompute(job, hold))
                    await self._events.send(Followed(signed.head.id, outcome))
                case actions.DownloadJob(signed):
                    outcome = await self._outcome(self._download(job, hold))
                    await self._events.send(Followed(signed.head.id, outcome))
                case actions.BranchJob(line):
                    outcome = await self._outcome(self._get_branch(job, hold))
                    await self._events.send(BranchScreened(line[0].head.id, outcome))

    async def _outcome(self, work: Awaitable[T]) -> T | Outcome:
        try:
            return await work
        except Refusal as refusal:
            return refusal
        except OSError as error:
            self._disk.failed(error)
            return JobResult.UNAVAILABLE

    async def _pull(self, signed: SignedCandidate, patience_s: float) -> JobResult:
        """A head and its candidates are announced apart, so two jobs often want the same one."""
        candidate = signed.candidate
        while (pull := self._pulls.get(candidate.id)) is not None:
            await pull.wait()
        if self._is_screened(signed):
            return JobResult.OK
        self._pulls[candidate.id] = self._runtime.flag()
        began = self._runtime.now()
        try:
            if not await self._network.fetch(candidate.delta, patience_s=patience_s, prefer=candidate.author):
                return JobResult.UNAVAILABLE
            # A round's candidates come side by side, so one takes about as long as all.
            self._events.post(FollowTimed(self._runtime.now() - began))
            async with self._screening:
                await self._runtime.in_thread(self._screen_and_record, signed)
            return JobResult.OK
        finally:
            self._pulls.pop(candidate.id).set()

    def _screen_and_record(self, signed: SignedCandidate) -> None:
        self._screener.candidate(signed.candidate)
        self._store.ledger.add_candidate(signed)

    async def _pull_all(self, candidates: Iterable[SignedCandidate], patience_s: float) -> bool:
        async def pull(signed: SignedCandidate) -> Outcome:
            return await self._outcome(self._pull(signed, patience_s))

        missing = [partial(pull, signed) for signed in candidates if not self._is_screened(signed)]
        outcomes = await self._runtime.gather(missing)
        for outcome in outcomes:
            if isinstance(outcome, Refusal):
                message = f"Its head merges a candidate that is refused. {outcome.message}"
                raise Refusal("bad_candidate", message)
        return JobResult.UNAVAILABLE not in outcomes

    async def _pull_stripe(self, stripe: Stripe, donors: Iterable[str | None], patience_s: float) -> bool:
        for donor in donors:
            fetch = self._network.fetch(stripe.artifact, patience_s=patience_s, prefer=donor)
            if (found := await self._outcome(fetch)) is not False:
                return found is True
        return False

    async def _propose(self, job: actions.MergeJob, hold: Hold) -> Refs | JobResult:
        recipe = job.recipe
        hold.add(*recipe.inputs)
        pulls = [partial(self._pull_stripe, each, each.reducers, job.patience_s) for each in recipe.stripes]
        if pulls and not all(await self._runtime.gather(pulls)):
            return JobResult.UNAVAILABLE
        # Nobody checks a proposer before it adopts its own head, so it checks its files.
        return await self.merges.run(recipe, hold, check_inputs=True)

    async def _pull_inputs(self, recipe: Recipe, patience_s: float) -> bool:
        """Of a peer's head. Only its proposer turns to the reducers, or they would send to everyone."""
        if recipe.stripes:
            pulls = [partial(self._pull_stripe, each, [None], patience_s) for each in recipe.stripes]
            found = all(await self._runtime.gather(pulls))
        else:
            found = await self._pull_all(recipe.candidates, patience_s)
        for branch in recipe.branches:
            found = found and await self._pull_head(branch.head, patience_s, None)
        return found

    async def _recompute(self, job: actions.RecomputeJob, hold: Hold) -> Outcome:
        """A mismatch may be the fault of this node's disk, so the proposer is blamed only for a second."""
        recipe, head = Recipe.of(job.signed, job.parent), job.signed.head
        hold.add(*recipe.inputs, *head.artifacts)
        for is_last_try in (False, True):
            if not (self._has(job.parent.artifacts) and await self._pull_inputs(recipe, job.patience_s)):
                break
            refusal = await self._mismatch(recipe, head, hold)
            if refusal is None:
                return JobResult.OK
            are_sound = await self.merges.inputs_sound(recipe)  # this drops a damaged one
            if are_sound and is_last_try:
                return refusal
        return JobResult.UNAVAILABLE

    async def _mismatch(self, recipe: Recipe, head: Head, hold: Hold) -> Refusal | None:
        if await self.merges.forecast_of(recipe) == head.artifacts and self._has(head.artifacts):
            return None
        try:
            found = await self.merges.run(recipe, hold, expected=head.artifacts)
        except Refusal as refusal:
            return refusal
        if found == head.artifacts:
            return None
        named, merged = ("+".join(short(ref.id) for ref in refs) for refs in (head.artifacts, found))
        message = f"Its round {head.round} names {named}, and its candidates merge to {merged}."
        return Refusal("wrong_merge", message)

    async def _download(self, job: actions.DownloadJob, hold: Hold) -> JobResult:
        head = job.signed.head
        deltas = step_inputs(head.stripes, job.signed.candidates)
        hold.add(*head.artifacts, *deltas)
        began = self._runtime.now()
        if not await self._pull_head(head, job.patience_s, job.donor):
            return JobResult.UNAVAILABLE
        if deltas:
            share = sum(ref.length for ref in deltas) / max(1, sum(ref.length for ref in head.artifacts))
            self._events.post(FollowTimed(min(1.0, share) * (self._runtime.now() - began)))
        return JobResult.OK

    async def _get_branch(self, job: actions.BranchJob, hold: Hold) -> JobResult:
        head = job.line[0].head
        hold.add(*head.artifacts, job.tip.weights)
        if not await self._pull_head(head, job.patience_s, job.donor):
            return JobResult.UNAVAILABLE
        if self._has([job.tip.weights]):  # else the run has gone on, and the merge will tell
            await self.merges.screen_branch(head, job.tip)
        await self._runtime.in_thread(self._store.ledger.add_heads, job.line)
        return JobResult.OK

    async def _pull_head(self, head: Head, patience_s: float, donor: str | None) -> bool:
        for ref in head.artifacts:
            if not await self._network.fetch(ref, patience_s=patience_s, prefer=donor):
                return False
        async with self._screening:
            await self._runtime.in_thread(self._screener.head, head)
        return True

    def _is_screened(self, signed: SignedCandidate) -> bool:
        return self._store.ledger.has_candidate(signed.candidate.id) and self._has([signed.candidate.delta])

    def _has(self, refs: Iterable[ArtifactRef]) -> bool:
        return all(self._store.artifacts.has(ref.id) for ref in refs)
