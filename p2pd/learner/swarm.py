"""What `attach` returns: a training loop's handle on the run."""

import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, SupportsFloat, SupportsIndex

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.optim import Optimizer

from p2pd.control.learner_messages import (
    MAX_DATA_WARNINGS,
    Cut,
    Evaluated,
    Farewell,
    Orders,
    Progress,
    Reading,
    Reset,
)
from p2pd.core.budget import Budget
from p2pd.core.canonical import Record, digest
from p2pd.core.errors import DaemonDownError, P2pdError, UsageError
from p2pd.core.extras import DatasetSize
from p2pd.core.records import LOTS, MAX_WORK, Coverage
from p2pd.core.text import printable
from p2pd.learner.device_report import DeviceReport
from p2pd.learner.idle_detector import IdleDetector
from p2pd.learner.link import DaemonLink, open_weights
from p2pd.learner.progress import ProgressMeter
from p2pd.learner.reconnect import reconnect
from p2pd.learner.replica import Replica, Weights

_PROGRESS_S = 1.0
_EARLY_STEPS = 8  # each is reported, since round 1 is timed by them

log = logging.getLogger("p2pd")


@dataclass(frozen=True)
class DataClaim:
    """What a node passed to `claim_data` before its latest candidate, and that candidate's `work`."""

    dataset: str
    passes: int
    taken: int
    work: int


@dataclass(frozen=True)
class _Job:
    """The slow part of a cut or an adopt, in a thread, and what takes up its result between two steps."""

    result: Future[Any]
    finish: Callable[[Any], None]


class _MeanLoss:
    """The loss since the last `take`, weighted by work."""

    def __init__(self) -> None:
        self._sum = self._weight = 0.0

    def add(self, weighted_loss: float, weight: float) -> None:
        self._sum += weighted_loss
        self._weight += weight

    def take(self) -> float | None:
        mean = self._sum / self._weight if self._weight else math.nan
        self._sum = self._weight = 0.0
        return mean if math.isfinite(mean) else None


class Swarm:
    """A learner's session with its daemon: the orders heard, the head adopted and the work in hand.

    With several ranks, rank 0 hears the daemon and all act alike, so every attribute agrees on all.
    """

    def __init__(
        self,
        link: DaemonLink,
        replica: Replica,
        optimizer: Optimizer | None,
        orders: Orders,
        patience_s: float,
    ) -> None:
        self._patience_s = patience_s
        self._coverage: Coverage | None = None
        self._reading: Reading | None = None
        self._data: DatasetSize | None = None
        self._link, self._ranks = link, link.ranks
        self._replica = replica
        self._optimizer = optimizer
        self._closed = self._is_done = False
        self._resets = self._sequence = self._steps = self._total_work = self._work = 0
        self._cut_loss, self._recent_loss = _MeanLoss(), _MeanLoss()
        self._progress_due = 0.0
        self._lost_daemon: P2pdError | None = None
        self._job: _Job | None = None
        self._unheeded = False  # orders have come during a job
        self._overlaps = False
        while (weights := self._open(orders)) is None:
            orders = self._ranks.decide(lambda: link.latest_orders(_PROGRESS_S)) or orders
        self._weights = weights
        replica.load(self._weights)
        self._orders, self._tip, self._finished = orders, orders.tip, orders.finished
        self._cuts_served = orders.cuts
        self._amended_rate = orders.learning_rate
        self._attached_at = self._counted_at = time.monotonic()
        self._waited_s = self._overhead_s = 0.0
        self._meter = ProgressMeter()
        self._note_progress()
        self._devices = DeviceReport(replica.device, self._ranks)
        self._tell_devices()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._is_done |= failure is not None  # a script that has failed may well be started again
        self.close()

    def close(self) -> None:
        """Leave the run. Work since the last cut is not published."""
        if not self._closed:
            if self._work and not self._finished and self._ranks.leads:
                log.warning(
                    "Work %d since the last cut is not published. To keep it, end with `swarm.settle()`.",
                    self._work,
                )
            with suppress(P2pdError):
                self._say_done()
        self._closed = True
        self._link.close()

    @property
    def finished(self) -> bool:
        """The run has spent its budget, and the model is exactly its last head."""
        return self._finished

    @property
    def round(self) -> int:
        """The round of the head that the model last adopted."""
        return self._tip.round

    @property
    def head(self) -> str:
        """That head's id."""
        return self._tip.head

    @property
    def epoch(self) -> int:
        """How many rollbacks lie before that head."""
        return self._tip.epoch

    @property
    def count(self) -> int | None:
        """The round at which the run ends, if it has one."""
        return self._orders.count

    @property
    def progress(self) -> float | None:
        """The share of the run's budget that is spent, from 0 to 1, or None if it has none.

        It moves with each step, and alike on fast, slow and late nodes, so a schedule can follow it.
        """
        return self._meter.value

    @property
    def learning_rate(self) -> float | None:
        """The peak rate that the owner has set with `p2pd amend`, or None. All nodes change at one head."""
        return self._amended_rate

    @property
    def cuts(self) -> int:
        """How many candidates this learner has cut since it attached."""
        return self._sequence

    @property
    def resets(self) -> int:
        """How often the model was put back on the tip and the optimizer cleared. Warm up after each."""
        return self._resets

    @property
    def peer_id(self) -> str:
        """This node's id. Seed the order of your data with it, so that nodes see different batches."""
        return self._link.peer_id

    @property
    def data_claims(self) -> dict[str, DataClaim]:
        """By peer id, the latest claim of each node that has trained lately, this one too."""
        claims = {}
        for peer, claim in self._orders.claims.items():
            coverage = claim.coverage
            claims[peer] = DataClaim(coverage.dataset, coverage.passes, int(coverage.taken, 16), claim.work)
        return claims

    def step(self, work: SupportsIndex, loss: SupportsFloat | None = None) -> None:
        """Count `work`, then cut and adopt if they are due. Call it after `optimizer.step()`.

        It waits only while the node is paused or its daemon is away. Raises `DaemonDownError` if it stays so.
        """
        self._require_open()
        amount = _checked_work(work)
        if self._finished:
            self._replica.load(self._weights)  # a loop that runs on must not spoil the result
            return
        if isinstance(loss, Tensor):
            loss = loss.detach()
        value = math.nan if loss is None else float(loss)
        weighted_loss, weight = (value * amount, amount) if math.isfinite(value) else (0, 0)
        news = self._listen(0)
        # Whether rank 0 has news rides on this sum, so that a quiet step costs one collective.
        heard = 0 if news is None else 1
        if news is not None:
            self._replica.wait_for_device()  # the step's last kernels are training, and no overhead
        took_s = time.monotonic() - self._counted_at if self._ranks.leads else 0.0
        total, loss_sum, weight_sum, any_heard, took_s = self._ranks.sum(
            amount, weighted_loss, weight, heard, took_s
        )
        if total > 0:
            self._require_dataset()
            self._steps += 1
            self._is_done = False
            self._meter.step(int(total), took_s, self._data.work if self._data else None)
            if self._steps <= _EARLY_STEPS:
                self._progress_due = 0.0
        self._work += int(total)
        self._total_work += int(total)
        self._cut_loss.add(loss_sum, weight_sum)
        self._recent_loss.add(loss_sum, weight_sum)
        # The sum above waits for the step's last kernels and its slowest rank, which is training time.
        self._counted_at = time.monotonic()
        fresh = self._hear(news) if any_heard else False
        self._obey(fresh=fresh)
        self._show_life()
        while self._orders.paused and not self._finished:
            self._idle()

    def settle(self, *, wait: bool = True) -> None:
        """For a loop that has no more steps to take: publish the work in hand, and end exactly on a head.

        It follows the run until that finishes or nobody trains any more, so all who call it end on one head.
        Without `wait`, it follows only until its own work is merged.
        """
        self._require_open()
        self._finish_job()
        if self._work and not self._finished:
            self._cut()
            self._finish_job()
        self._say_done()
        idle_detector = IdleDetector(self._link.home, alone=not wait)
        while not self._finished:
            # Asked first, so that a head which it has seen is adopted before the end.
            over = self._ranks.decide(idle_detector.is_idle)
            self._idle()
            if over and not self._work:
                break
        self._replica.load(self._weights)

    def reset(self) -> None:
        """Drop the work since the last cut, go back to `head` and clear the optimizer's state.

        For a loop that sees its loss turn inf or NaN. Weights that do so are caught at the next cut anyway.
        """
        self._require_open()
        self._finish_job()
        if self._ranks.leads:
            log.warning(
                "Training met inf or NaN. The model goes back to the tip, with a fresh optimizer state."
            )
        self._report(Reset(work=self._work))
        self._restart()

    def evaluate(self, measure: Callable[[], SupportsFloat], sample: str | None = None) -> float:
        """Call `measure` with the model exactly at `head`, and record the result as its held-out loss.

        The model is then as it was. With several ranks, the result is the mean of theirs. `sample` names
        the held-out data: when it changes, the node forgets the earlier losses.
        """
        with self.at_head(), torch.no_grad():
            (total,) = self._ranks.sum(float(measure()))
        loss = total / self._ranks.size
        self.record_eval_loss(loss, sample)
        return loss

    @contextmanager
    def at_head(self) -> Iterator[None]:
        """Have the model exactly at `head` for a while, and then as it was."""
        self._require_open()
        with self._replica.visiting(self._weights):
            yield

    def record_eval_loss(self, loss: float, sample: str | None = None, *, wins: float | None = None) -> None:
        """Record a loss that was measured `at_head`, and in what share of any pairs the chosen answer won."""
        if math.isfinite(loss):
            name = None if sample is None else digest("sample", sample)
            with _checking_data("`wins` from 0 to 1"):
                share = None if wins is None else float(wins)
                evaluated = Evaluated(head=self.head, loss=float(loss), sample=name, wins=share)
            self._report(evaluated)

    def claim_data(self, dataset: str, *, passes: int, taken: int) -> None:
        """Tell the peers, with every later cut, which parts of a dataset are taken after `passes` passes.

        `dataset` is a fingerprint of 16 hexadecimal digits, and bit `n` of `taken` stands for part `n`.
        """
        self._require_open()
        with _checking_data(f"16 lowercase hex digits, 0 to 2**40 passes and up to {LOTS} bits"):
            bits = operator.index(taken)
            self._coverage = Coverage(dataset=dataset, passes=operator.index(passes), taken=f"{bits:x}")

    def record_dataset(self, name: str, work: SupportsIndex) -> None:
        """Say what this node trains on, and how much work one pass over it is. A budget in `epochs` needs it.

        Nodes that give one `name` share a dataset, and it counts once. Peers see only a hash of the name.
        Call it before the first step, and again whenever you have a better figure.
        """
        self._require_open()
        with _checking_data("a name, and the work of one pass as a whole number above 0"):
            dataset = digest("dataset", [self._link.run, name])[:16]
            self._data = DatasetSize(dataset=dataset, work=operator.index(work))

    def record_data(
        self,
        *,
        passes: int = 0,
        shared_with: int = 0,
        skipped: int = 0,
        truncated: int = 0,
        empty: int = 0,
        warnings: Sequence[str] = (),
    ) -> None:
        """Set the totals that `p2pd status` shows of this node's data. They stay on the node."""
        self._require_open()
        with _checking_data("whole numbers from 0 up"):
            self._reading = Reading(
                passes=operator.index(passes),
                shared_with=operator.index(shared_with),
                skipped=operator.index(skipped),
                truncated=operator.index(truncated),
                empty=operator.index(empty),
                warnings=tuple(printable(each, 500) for each in warnings[:MAX_DATA_WARNINGS]) or None,
            )

    # For the built-in learner only

    def record_plan(self, plan: dict[str, Any], warnings: Sequence[str]) -> None:
        """Have `status` show how this rank uses its device. Collective."""
        self._devices.plan, self._devices.warnings = plan, warnings
        self._tell_devices()

    def overlap(self) -> None:
        """Let threads write the cuts and read the heads, while training goes on. See `Replica.snapshot`."""
        self._overlaps = True

    # Talking to the daemon

    def _tell_devices(self) -> None:
        if self._orders.committed is not None:  # release 0.1.0 would end the session
            self._report(self._devices.gather())

    def _idle(self) -> None:
        fresh = self._hear(self._listen(_PROGRESS_S))
        self._obey(fresh=fresh)
        self._show_life()

    def _hear(self, own_news: Orders | P2pdError | None) -> bool:
        """Take up what rank 0 has heard. Returns whether there are new orders."""
        news = self._ranks.decide(lambda: own_news)
        if isinstance(news, DaemonDownError):
            self._lost_daemon = news
            self._finish_job()
            news = reconnect(self._link, news, self._patience_s)
            self._lost_daemon, self._cuts_served = None, news.cuts
        elif isinstance(news, P2pdError):
            raise news
        self._orders = news or self._orders
        return news is not None

    def _obey(self, *, fresh: bool) -> None:
        self._unheeded |= fresh
        if self._job and not self._ranks.all(self._job.result.done()):
            return
        if self._job or self._unheeded or self._orders.cuts > self._cuts_served:
            began = time.monotonic()
            self._finish_job()
            self._cut_and_adopt()
            self._overhead_s += time.monotonic() - began
            self._note_progress()

    def _note_progress(self) -> None:
        orders = self._orders
        if orders.tip != self._tip:
            return
        if orders.budget:
            self._meter.adopt(orders.budget, orders.progress)
        elif orders.count:  # a daemon of release 0.1.0
            self._meter.adopt(Budget(count=orders.count), min(1.0, orders.tip.round / orders.count))

    def _cut_and_adopt(self) -> None:
        orders = self._orders
        goes_on = not orders.finished and orders.tip.epoch == self._tip.epoch
        if orders.cuts > self._cuts_served and self._work and goes_on:
            self._cuts_served = orders.cuts
            self._cut()
        if self._job:
            return  # the cut comes before an adopt
        fresh, self._unheeded = self._unheeded, False
        must_move = fresh and (orders.tip != self._tip or orders.finished)
        if not must_move or (weights := self._open(orders)) is None:
            return
        if goes_on and self._overlaps:
            self._start_job(
                lambda: self._replica.stage(weights), lambda head: self._move(orders, weights, head)
            )
        else:
            self._move(orders, weights, weights)

    def _move(self, orders: Orders, weights: dict[str, Tensor], head: Weights) -> None:
        """Onto the ordered tip. `head` is its `weights`, or a copy that is faster to read."""
        self._weights = weights
        if orders.finished:
            self._replica.load(weights)
            self._finished = True
        elif orders.tip.epoch != self._tip.epoch:
            self._restart()
        elif self._replica.is_finite():
            self._replica.adopt(head)
        else:
            self.reset()
        self._tip, self._cuts_served = orders.tip, orders.cuts
        self._amended_rate = orders.learning_rate

    def _open(self, orders: Orders) -> dict[str, Tensor] | None:
        """The ordered tip, mapped on rank 0. None if newer orders have replaced it already."""
        opened: dict[str, Tensor] = {}

        def open_() -> bool:
            weights = open_weights(orders)
            opened.update(weights or {})
            return weights is not None

        return opened if self._ranks.decide(open_) else None

    def _cut(self) -> None:
        if not self._replica.is_finite():
            self.reset()
            return
        work = self._work
        if not self._overlaps:
            self._publish(
                self._hand_over(self._replica.write_delta), work, self._cut_loss, self._replica.mark
            )
            return
        write, loss, self._cut_loss = self._replica.snapshot(), self._cut_loss, _MeanLoss()
        self._start_job(
            lambda: self._hand_over(write),
            lambda file: self._publish(file, work, loss, self._replica.mark_snapshot),
        )

    def _hand_over(self, write: Callable[[Path], None]) -> str | None:
        try:
            return self._link.hand_over(write)
        except P2pdError as error:
            log.warning("%s The work stays in hand until the next cut.", error.message)
            return None

    def _publish(self, written: str | None, work: int, loss: _MeanLoss, mark: Callable[[], None]) -> None:
        if (file := self._ranks.decide(lambda: written)) is None:
            return
        cut = Cut(
            file=file,
            sequence=self._sequence,
            start=self._tip,
            work=min(work, MAX_WORK),
            loss=loss.take(),
            coverage=self._coverage,
        )
        if self._link.protocol > 1:
            cut = cut.replace(overhead_s=self._overhead_s, data=self._data)
        self._overhead_s = self._progress_due = 0.0
        self._show_life()  # the daemon times the steps by it
        self._report(cut)
        if not self._ranks.all(self._lost_daemon is None):
            return  # the work stays in hand for the next daemon
        mark()
        self._sequence += 1
        self._work -= work
        self._tell_devices()

    def _start_job(self, work: Callable[[], Any], finish: Callable[[Any], None]) -> None:
        thread = ThreadPoolExecutor(1, "exchange")
        self._job = _Job(thread.submit(work), finish)
        thread.shutdown(wait=False)

    def _finish_job(self) -> None:
        job, self._job = self._job, None
        if job:
            job.finish(job.result.result())

    def _say_done(self) -> None:
        """Then `min_peers` counts this node without its candidates, so that its peers can go on."""
        if self._link.protocol > 1 and not (self._is_done or self._finished):
            self._is_done = True
            self._report(Farewell())

    def _restart(self) -> None:
        self._replica.load(self._weights)
        if self._optimizer is not None:
            self._optimizer.zero_grad()
            self._optimizer.state.clear()
        self._resets += 1
        self._work = 0
        self._cut_loss.take()

    def _listen(self, timeout_s: float) -> Orders | P2pdError | None:
        """What rank 0 has heard. An error is returned, so that all ranks can raise it together."""
        if not self._ranks.leads:
            return None
        try:
            return self._lost_daemon or self._link.latest_orders(timeout_s)
        except P2pdError as error:
            return error

    def _report(self, report: Record) -> None:
        if self._ranks.leads and not self._lost_daemon:
            try:
                self._link.report(report)
            except DaemonDownError as error:
                self._lost_daemon = error

    def _show_life(self) -> None:
        now = time.monotonic()
        self._waited_s += now - self._counted_at
        self._counted_at = now
        if now >= self._progress_due:
            self._progress_due = now + _PROGRESS_S
            progress = Progress(
                steps=self._steps,
                work=self._total_work,
                loss=self._recent_loss.take(),
                elapsed_s=now - self._attached_at,
                waited_s=self._waited_s,
            )
            self._report(progress)
            if self._reading:
                self._report(self._reading)

    def _require_dataset(self) -> None:
        budget = self._orders.budget
        if not self._steps and budget and budget.epochs and self._data is None:
            raise UsageError(
                "no_dataset",
                "This run's budget is in `epochs`, and this script reports no dataset.",
                "Call `swarm.record_dataset(name, work)` before the first step,"
                " or have the owner run `p2pd amend --work N`.",
            )

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("detached", "This learner has left the run.", "Call `p2pd.attach` again.")


@contextmanager
def _checking_data(wanted: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValidationError):
        raise UsageError("bad_data_report", "The data report is not valid.", f"Pass {wanted}.") from None


def _checked_work(work: SupportsIndex) -> int:
    try:
        amount = operator.index(work)
    except TypeError:
        amount = -1
    if not 0 <= amount <= MAX_WORK:
        raise UsageError(
            "bad_work",
            f"`work` must be a whole number from 0 to 2**40, not {work!r}.",
            "Pass the tokens or examples that this step trained on.",
        )
    return amount
