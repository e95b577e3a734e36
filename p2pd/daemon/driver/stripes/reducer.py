"""Merging one stripe for a proposer."""

import math
from dataclasses import dataclass
from statistics import median_low

from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.stripes import MAX_STRIPES, SignedSlicing, StripePlan, StripeReduction, slicings_hash
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.stripes.courier import Courier
from p2pd.daemon.driver.stripes.pulls import Pull, Pulls
from p2pd.daemon.runtime import Runtime
from p2pd.daemon.signer import Signer
from p2pd.rounds.stripe_messages import MAX_SUSPECTS, Report, SlicingWant, StripeMessage, Task
from p2pd.store.slices import Slicer
from p2pd.store.store import Store

MAX_TASKS = 4 * MAX_STRIPES
KEPT_HEADS = 1
LATE_TIMES = 3  # a typical author's time
_PARENT_POLL_S = 0.1


@dataclass
class _Work:
    hold: Hold
    parent: str
    overdue_at: float
    report: Report | None = None
    slicings: tuple[SignedSlicing, ...] = ()
    heads: int = 0


@dataclass
class Reducer:
    """Owns the tasks that proposers have given this node, and a hold on each result."""

    _runtime: Runtime
    _store: Store
    _disk: DiskHealth
    _slicer: Slicer
    _signer: Signer
    _courier: Courier
    _pulls: Pulls

    def __post_init__(self) -> None:
        self._work: dict[tuple[str, int, str, int], _Work] = {}

    def hear(self, peer_id: str, task: Task) -> None:
        key, plan = (peer_id, task.number, task.plan_id, task.stripe), task.plan
        if work := self._work.get(key):
            report = work.report or Report.on(task, "working")
            self._tell(peer_id, report.replace(slicings=work.slicings) if task.show else report)
        elif plan is None:
            self._tell(peer_id, Report.on(task, "needs_plan"))
        elif plan.id != task.plan_id or task.stripe >= plan.count or not self._can_work(plan):
            self._tell(peer_id, Report.on(task, "declined"))
        else:
            hold, overdue_at = Hold(self._store.artifacts.holds), self._runtime.now() + task.patience_s
            work = self._work[key] = _Work(hold, plan.parent, overdue_at)
            self._runtime.spawn(self._run, peer_id, task, plan, work)

    def move_on(self) -> None:
        for key, work in list(self._work.items()):
            work.heads += 1
            if work.report and work.heads > KEPT_HEADS:
                self._work.pop(key).hold.release()

    def _can_work(self, plan: StripePlan) -> bool:
        now = self._runtime.now()
        overdue = (work for work in self._work.values() if not work.report and now > work.overdue_at)
        if any(work.parent != plan.parent for work in overdue):
            return False  # its line cannot keep up with the rounds
        oldest = next((key for key, work in self._work.items() if work.report), None)
        if oldest and len(self._work) >= MAX_TASKS:
            self._work.pop(oldest).hold.release()
        return len(self._work) < MAX_TASKS and not self._pulls.is_full and self._disk.trouble is None

    def _tell(self, peer_id: str, report: Report) -> None:
        self._courier.reply(peer_id, StripeMessage(report=report))

    async def _run(self, peer_id: str, task: Task, plan: StripePlan, work: _Work) -> None:
        try:
            work.report = await self._reduce(task, plan, work)
        except Refusal:  # the mean overflows, which a merge of whole candidates can lay at someone's door
            work.report = Report.on(task, "declined")
        except OSError as error:
            self._disk.failed(error)
            work.report = Report.on(task, "declined")
        self._tell(peer_id, work.report)

    async def _reduce(self, task: Task, plan: StripePlan, work: _Work) -> Report:
        stripe, pulls = task.stripe, []
        for term in plan.terms:
            for candidate_id, norm in zip(term.candidates, term.norms, strict=True):
                want = SlicingWant(candidate=candidate_id, count=plan.count)
                pulls.append(self._pulls.get(term.author, want, stripe, norm, task.patience_s))
        await self._wait_for(pulls, task.slack_s)
        if lacks := tuple(pull.want.candidate for pull in pulls if not pull.is_sound):
            bad = tuple(pull.signed for pull in pulls if pull.is_bad)
            return Report.on(task, "done", lacks=lacks, bad=bad[:MAX_SUSPECTS])
        if self._slicer.parent_needed(plan, stripe) and not await self._hold_parent(task, plan, work.hold):
            return Report.on(task, "declined")
        work.slicings = tuple(pull.signed for pull in pulls if pull.signed)
        slicings = {signed.slicing.candidate: signed.slicing for signed in work.slicings}
        reduction = StripeReduction(
            run=self._store.ledger.run.genesis.run,
            reducer=self._signer.peer_id,
            plan=plan.id,
            stripe=stripe,
            slicings=slicings_hash(slicings.values()),
            artifact=await self._runtime.in_thread(self._slicer.reduce, plan, stripe, slicings, work.hold),
        )
        return Report.on(task, "done", reduction=self._signer.reduction(reduction))

    async def _wait_for(self, pulls: list[Pull], slack_s: float) -> None:
        """For all; but once half are here, only so much longer that one link cannot set everyone's pace."""
        began, wakeup = self._runtime.now(), self._runtime.wakeup()
        left = {pull for pull in pulls if pull.author != self._signer.peer_id or pull.took_s is None}
        half = math.ceil(sum(pull.author != self._signer.peer_id for pull in pulls) / 2)
        times_s: list[float] = []

        def note_end(pull: Pull) -> None:
            left.discard(pull)
            if pull.is_sound and pull.author != self._signer.peer_id:
                times_s.append(pull.took_s or 0.0)
            if not left or len(times_s) == half:
                wakeup.set()

        for pull in [pull for pull in pulls if pull in left]:
            if pull.took_s is None:
                pull.on_end.append(note_end)
            else:
                note_end(pull)
        ends_at = math.inf
        while left and self._runtime.now() < ends_at:
            if ends_at == math.inf and len(times_s) >= max(1, half):
                ends_at = began + LATE_TIMES * median_low(times_s) + slack_s
            await wakeup.wait(max(0.0, ends_at - self._runtime.now()))

    async def _hold_parent(self, task: Task, plan: StripePlan, hold: Hold) -> bool:
        """Buffers are screened beside it. This node may be about to adopt it."""
        ends_at = self._runtime.now() + task.patience_s
        while self._runtime.now() < ends_at:
            if parent := self._store.ledger.head(plan.parent):
                hold.add(parent.head.weights)
                return self._store.artifacts.has(parent.head.weights.id)
            await self._runtime.sleep(_PARENT_POLL_S)
        return False
