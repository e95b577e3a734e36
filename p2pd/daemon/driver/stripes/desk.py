"""Where the messages and jobs of striped rounds arrive."""

from functools import partial

from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.recipe import plan_of
from p2pd.core.records import Head
from p2pd.core.text import short
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.event_queue import EventQueue
from p2pd.daemon.driver.sender import MessageSender
from p2pd.daemon.driver.stripes.author import SliceAuthor
from p2pd.daemon.driver.stripes.courier import Courier
from p2pd.daemon.driver.stripes.pulls import Pulls
from p2pd.daemon.driver.stripes.reducer import Reducer
from p2pd.daemon.runtime import Runtime
from p2pd.daemon.signer import Signer
from p2pd.net.network import Network
from p2pd.rounds import actions
from p2pd.rounds.actions import JobResult, Outcome
from p2pd.rounds.agreement import Agreement, AgreementResult
from p2pd.rounds.events import FollowTimed, Reduced, SuspectChecked
from p2pd.rounds.stripe_messages import ASKS, StripeMessage, Task
from p2pd.store.slices import Slicer
from p2pd.store.store import Store

_BATCH_S = 0.01  # reports come in bursts, and each look at them takes in every seat


class StripeDesk:
    """Owns this node's three parts in striped rounds, and the agreement that it is seeking as a proposer."""

    def __init__(
        self,
        runtime: Runtime,
        events: EventQueue,
        store: Store,
        disk: DiskHealth,
        network: Network,
        sender: MessageSender,
        signer: Signer,
        slicer: Slicer,
    ) -> None:
        self._runtime = runtime
        self._events = events
        self._holds = store.artifacts.holds
        self._disk = disk
        self._network = network
        self._courier = courier = Courier(runtime, signer.peer_id, network, sender)
        self._pulls = Pulls(runtime, store, disk, network, slicer, courier)
        self._author = SliceAuthor(runtime, store, disk, slicer, signer, courier)
        self._reducer = Reducer(runtime, store, disk, slicer, signer, courier, self._pulls)
        self._agreement: Agreement | None = None
        self._tries = 0
        self._reported = runtime.wakeup()
        self._tip_left = runtime.flag()
        courier.to_self = self.hear

    def hear(self, peer_id: str, message: StripeMessage) -> None:
        """Its signatures have been checked."""
        if message.task:
            self._reducer.hear(peer_id, message.task)
        if message.report and self._agreement:
            self._agreement.hear(self._runtime.now(), peer_id, message.report)
            self._reported.set()
        if message.want:
            self._author.hear(peer_id, message.want)
        if message.answer:
            self._pulls.hear(peer_id, message.answer)

    def move_to(self, tip: Head) -> None:
        self._tip_left.set()
        self._tip_left = self._runtime.flag()
        self._reported.set()
        self._author.move_to(tip)
        self._reducer.move_on()
        self._pulls.move_on()

    async def run(self, job: actions.StripeJob) -> None:
        match job:
            case actions.Deliver(peer_id, records):
                await self._courier.send(peer_id, records)
            case actions.ReduceJob():
                verdict = await self._seek_agreement(job)
                await self._events.send(Reduced(verdict))
            case actions.PrefetchJob():
                await self._prefetch(job)
            case actions.SuspectJob():
                tip_left = self._tip_left
                with Hold(self._holds) as hold:
                    outcome = await self._check(job, hold)
                    await self._events.send(SuspectChecked(job, outcome))
                    if isinstance(outcome, Refusal):
                        await tip_left.wait()  # neighbours want to see the slice too

    async def _seek_agreement(self, job: actions.ReduceJob) -> AgreementResult:
        recipe, now, tip_left = job.recipe, self._runtime.now, self._tip_left
        plan = plan_of(recipe.parent.id, recipe.contributions, recipe.candidates, len(job.seating.seats))
        candidates = {signed.candidate.id: signed for signed in recipe.candidates}
        self._tries += 1
        agreement = Agreement(now(), self._tries, plan, candidates, job.seating, job.waits, job.revoked)
        self._agreement = agreement
        while (verdict := agreement.verdict(now())) is None and not tip_left.is_set():
            for peer_id, task in agreement.tasks(now()):
                self._runtime.spawn(self._give, agreement, peer_id, task)
            await self._reported.wait(min(job.waits.patience_s / ASKS, job.waits.slack_s / 2))
            await self._runtime.sleep(_BATCH_S)
        self._agreement = None
        verdict = verdict or AgreementResult(job.seating)
        for peer_id in sorted(verdict.seating.benched - job.seating.benched):
            self._runtime.log.info("reducer replaced", peer=short(peer_id))
        for author in sorted({plan.authors[id_] for id_ in verdict.absent}):
            self._runtime.log.info("slices missing", author=short(author))
        return verdict

    async def _give(self, agreement: Agreement, peer_id: str, task: Task) -> None:
        if not await self._courier.send(peer_id, StripeMessage(task=task)):
            agreement.drop(peer_id)
            self._reported.set()

    async def _prefetch(self, job: actions.PrefetchJob) -> None:
        """Every node does, while the proposer does. So the stripes spread from neighbour to neighbour."""
        tip_left, began = self._tip_left, self._runtime.now()

        async def fetch(index: int) -> bool:
            try:
                return await self._network.fetch(job.stripes[index], patience_s=job.patience_s, prefer=None)
            except OSError as error:
                self._disk.failed(error)
                return False

        with Hold(self._holds, job.stripes):
            if all(await self._runtime.gather([partial(fetch, index) for index in range(len(job.stripes))])):
                self._events.post(FollowTimed(self._runtime.now() - began))
            await tip_left.wait()

    async def _check(self, job: actions.SuspectJob, hold: Hold) -> Outcome:
        candidate, slicings = job.suspect.candidate.candidate, [s.slicing for s in job.suspect.slicings]
        if len({slicing.id for slicing in slicings}) > 1:
            return Refusal(
                "two_slicings", f"It signed two sets of slices for candidate {short(candidate.id)}."
            )
        if job.is_first:
            await self._courier.link(candidate.author)
        try:
            found = await self._pulls.screen(
                slicings[0], job.suspect.stripe, candidate.norm, hold, job.patience_s, ask_all=True
            )
        except Refusal as refusal:
            return refusal
        return JobResult.OK if found else JobResult.UNAVAILABLE
