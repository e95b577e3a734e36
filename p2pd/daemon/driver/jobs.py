"""The round machine's jobs: pulling, screening and merging artifacts."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from p2pd.core.descriptor import ArtifactKind, ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.recipe import Recipe
from p2pd.core.records import SignedCandidate
from p2pd.core.text import short
from p2pd.daemon.node import Node, Run
from p2pd.rounds.actions import DownloadJob, FetchJob, Job, JobResult, MergeJob, Outcome, RecomputeJob
from p2pd.tensors.exchange import screen_delta, screen_momentum, screen_weights

NORM_TOLERANCE = 1e-6  # relative: the norm is a reduction, so its last bits may differ between CPUs


@dataclass
class Forecast:
    """A merge that runs beside the proposer's, and not after it."""

    merge: MergeJob
    refs: tuple[ArtifactRef, ...] | None = None
    done: trio.Event = field(default_factory=trio.Event)
    overtaken: trio.Event = field(default_factory=trio.Event)  # by a real head, like it or not


class Jobs:
    def __init__(self, node: Node, run: Run) -> None:
        self._node = node
        self._run = run
        self._artifacts = node.store.artifacts
        self._merging = trio.CapacityLimiter(1)  # a merge uses every core by itself
        self._screening = trio.CapacityLimiter(2)
        self._pulls: dict[str, trio.Event] = {}
        self._forecast: Forecast | None = None

    def forecast(self) -> Forecast | None:
        """At most one for a tip, so that a wrong one wastes one merge."""
        machine, last = self._run.machine, self._forecast
        if last and machine.tip and last.merge.parent.id == machine.tip.id:
            return None
        if (merge := machine.forecast(trio.current_time())) is None:
            return None
        self._forecast = Forecast(merge)
        return self._forecast

    async def merge_early(self, forecast: Forecast) -> None:
        async with self._node.disk.mint():
            with suppress(Refusal, OSError):  # the real merge meets it again, and knows what to do
                forecast.refs = await self._timed(lambda: self._run.merger.store(forecast.merge))
            forecast.done.set()
            with trio.move_on_after(self._run.machine.timeouts.takeover_s):  # until then nothing is pruned
                await forecast.overtaken.wait()

    async def do(self, job: Job) -> None:
        machine, disk = self._run.machine, self._node.disk
        if self._forecast and not isinstance(job, FetchJob):
            self._forecast.overtaken.set()
        if isinstance(job, MergeJob):
            async with disk.mint():
                result = await self._merge(job)
                machine.merged(trio.current_time(), result)
        else:
            await disk.settled()
            outcome = await self._follow(job)
            if isinstance(job, FetchJob):
                machine.fetched(trio.current_time(), job.signed.candidate.id, outcome)
            else:
                machine.followed(trio.current_time(), job.signed.head.id, outcome)
        self._node.news.set()

    async def _follow(self, job: FetchJob | RecomputeJob | DownloadJob) -> Outcome:
        try:
            match job:
                case FetchJob():
                    return await self._candidate(job.signed, job.patience_s)
                case RecomputeJob():
                    return await self._recompute(job)
                case DownloadJob():
                    return await self._download(job)
        except Refusal as refusal:
            return refusal
        except OSError as error:
            self._node.disk.failed(error)
            return JobResult.UNAVAILABLE

    async def _candidate(self, signed: SignedCandidate, patience_s: float) -> Outcome:
        """A head and its candidates are announced apart, so two jobs often want the same one."""
        candidate, ledger = signed.candidate, self._node.store.ledger
        while (pull := self._pulls.get(candidate.id)) is not None:
            await pull.wait()
        if ledger.has_candidate(candidate.id) and self._artifacts.has(candidate.delta.id):
            return JobResult.OK
        self._pulls[candidate.id] = trio.Event()
        try:
            if not await self._node.network.fetch(
                candidate.delta, patience_s=patience_s, prefer=candidate.author
            ):
                return JobResult.UNAVAILABLE
            await trio.to_thread.run_sync(self._screen_candidate, signed, limiter=self._screening)
        except Refusal as refusal:
            return refusal
        except OSError as error:
            self._node.disk.failed(error)
            return JobResult.UNAVAILABLE
        finally:
            self._pulls.pop(candidate.id).set()
        return JobResult.OK

    def _screen_candidate(self, signed: SignedCandidate) -> None:
        candidate, specs, codec = (
            signed.candidate,
            self._run.genesis.exchanged,
            self._run.manifest.settings.merge.codec,
        )

        def screen(path: Path) -> None:
            norm = screen_delta(path, specs, codec)
            if not math.isclose(norm, candidate.norm, rel_tol=NORM_TOLERANCE):
                raise Refusal("wrong_norm", f"It signs a norm of {candidate.norm:.6g}, and has {norm:.6g}.")

        self._screen(candidate.delta, "delta", screen)
        self._node.store.ledger.add_candidate(signed)

    def _screen(self, ref: ArtifactRef, kind: ArtifactKind, screen: Callable[[Path], None]) -> None:
        descriptor = self._artifacts.descriptor(ref.id)
        expected = kind, "safetensors", self._run.genesis.schema_hash, ref.length
        if (
            descriptor
            and (descriptor.kind, descriptor.format, descriptor.schema_hash, descriptor.length) != expected
        ):
            raise Refusal(
                "bad_descriptor", f"Artifact {short(ref.id)} is not described as this run's {kind}."
            )
        try:
            screen(self._artifacts.path(ref.id))
        except Refusal:
            if self._artifacts.check(ref.id):
                raise
            raise FileNotFoundError(ref.id) from None  # our disk's fault, not the peer's

    async def _merge(self, job: MergeJob) -> tuple[ArtifactRef, ArtifactRef | None] | Outcome:
        merger = self._run.merger

        def merge() -> tuple[ArtifactRef, ...]:
            # Nobody checks a proposer before it adopts its own head, so it checks its files.
            if not merger.inputs_sound(job):
                raise FileNotFoundError(job.parent.id)
            return merger.store(job)

        try:
            weights, *momentum = await self._timed(merge)
        except Refusal as refusal:
            return refusal
        except OSError as error:
            self._node.disk.failed(error)
            return JobResult.UNAVAILABLE
        return weights, momentum[0] if momentum else None

    async def _recompute(self, job: RecomputeJob) -> Outcome:
        signed, merger = job.signed, self._run.merger
        recipe, expected = Recipe.of(signed, job.parent), signed.head.artifacts
        for last_try in (False, True):
            if not all(self._artifacts.has(ref.id) for ref in job.parent.artifacts):
                return JobResult.UNAVAILABLE
            if (outcome := await self._candidates(signed.candidates, job.patience_s)) is not JobResult.OK:
                return outcome
            if await self._was_forecast(job):
                return JobResult.OK
            try:
                found = await self._timed(lambda: merger.store(recipe, expected))
                if found == expected:
                    return JobResult.OK
                refusal = Refusal(
                    "wrong_merge",
                    f"Its round {signed.head.round} names {'+'.join(short(ref.id) for ref in expected)},"
                    f" and its candidates merge to {'+'.join(short(ref.id) for ref in found)}.",
                )
            except Refusal as error:
                refusal = error
            if await trio.to_thread.run_sync(merger.inputs_sound, recipe) and last_try:
                return refusal
        return JobResult.UNAVAILABLE

    async def _was_forecast(self, job: RecomputeJob) -> bool:
        forecast, head = self._forecast, job.signed.head
        if forecast is None or forecast.merge.parent.id != job.parent.id:
            return False
        if forecast.merge.contributions != head.contributions:
            return False
        await forecast.done.wait()
        return forecast.refs == head.artifacts and all(self._artifacts.has(ref.id) for ref in head.artifacts)

    async def _candidates(self, candidates: tuple[SignedCandidate, ...], patience_s: float) -> Outcome:
        outcomes: list[Outcome] = []

        async def pull(signed: SignedCandidate) -> None:
            outcomes.append(await self._candidate(signed, patience_s))

        async with trio.open_nursery() as nursery:
            for signed in candidates:
                nursery.start_soon(pull, signed)
        for outcome in outcomes:
            if isinstance(outcome, Refusal):
                return Refusal(
                    "bad_candidate", f"Its head merges a candidate that is refused. {outcome.message}"
                )
        return JobResult.UNAVAILABLE if JobResult.UNAVAILABLE in outcomes else JobResult.OK

    async def _download(self, job: DownloadJob) -> Outcome:
        head, genesis = job.signed.head, self._run.genesis
        for ref in head.artifacts:
            if not await self._node.network.fetch(ref, patience_s=job.patience_s, prefer=job.donor):
                return JobResult.UNAVAILABLE

        def screen() -> None:
            self._screen(
                head.weights, genesis.head_kind, lambda path: screen_weights(path, genesis.exchanged)
            )
            if head.momentum:
                self._screen(head.momentum, "momentum", lambda path: screen_momentum(path, genesis.exchanged))

        await trio.to_thread.run_sync(screen, limiter=self._screening)
        return JobResult.OK

    async def _timed(self, merge: Callable[[], tuple[ArtifactRef, ...]]) -> tuple[ArtifactRef, ...]:
        async with self._merging:
            started = trio.current_time()
            refs = await trio.to_thread.run_sync(merge)
            self._run.machine.merge_took(trio.current_time() - started)
            return refs
