"""What `attach` returns: a training loop's handle on the run."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, SupportsFloat, SupportsIndex

import torch
from torch import Tensor
from torch.optim import Optimizer

from p2pd.control.learner_messages import Cut, Farewell, Orders, Progress, Reading, Reset
from p2pd.core.budget import Budget
from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.extras import DatasetSize
from p2pd.core.records import MAX_WORK, Coverage
from p2pd.learner import script_input
from p2pd.learner.background_job import BackgroundJob
from p2pd.learner.cutter import Cutter
from p2pd.learner.device_report import DeviceReport
from p2pd.learner.idle_detector import IdleDetector
from p2pd.learner.link import DaemonLink, open_weights
from p2pd.learner.mean_loss import MeanLoss
from p2pd.learner.orders_channel import News, OrdersChannel
from p2pd.learner.progress import ProgressMeter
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


class Swarm:
    """A learner's session with its daemon: the head adopted, and when to cut and adopt again.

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
        self._coverage: Coverage | None = None
        self._reading: Reading | None = None
        self._data: DatasetSize | None = None
        self._link, self._ranks = link, link.ranks
        self._replica = replica
        self._optimizer = optimizer
        self._closed = self._is_done = False
        self._resets = self._steps = self._total_work = 0
        self._recent_loss = MeanLoss()
        self._progress_due = 0.0
        self._job = BackgroundJob(self._ranks)
        self._cutter = Cutter(link, replica, self._job, self._announce)
        self._unheeded = False  # orders have come during a job
        self._overlaps = False
        while (weights := self._open(orders)) is None:
            orders = self._ranks.decide(lambda: link.latest_orders(_PROGRESS_S)) or orders
        self._channel = OrdersChannel(link, orders, self._job, patience_s)
        self._weights = weights
        replica.load(self._weights)
        self._tip, self._finished = orders.tip, orders.finished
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
            if self._cutter.work and not self._finished and self._ranks.leads:
                log.warning(
                    "Work %d since the last cut is not published. To keep it, end with `swarm.settle()`.",
                    self._cutter.work,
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
        return self._cutter.cuts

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
        amount = script_input.work(work)
        if self._finished:
            self._replica.load(self._weights)  # a loop that runs on must not spoil the result
            return
        if isinstance(loss, Tensor):
            loss = loss.detach()
        value = math.nan if loss is None else float(loss)
        weighted_loss, weight = (value * amount, amount) if math.isfinite(value) else (0, 0)
        news = self._channel.listen(0)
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
        self._total_work += int(total)
        self._cutter.add(int(total), loss_sum, weight_sum)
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
        self._job.finish()
        if self._cutter.work and not self._finished:
            self._cut()
            self._job.finish()
        self._say_done()
        idle_detector = IdleDetector(self._link.home, alone=not wait)
        while not self._finished:
            # Asked first, so that a head which it has seen is adopted before the end.
            over = self._ranks.decide(idle_detector.is_idle)
            self._idle()
            if over and not self._cutter.work and not self._job.is_open:
                break
        self._replica.load(self._weights)

    def reset(self) -> None:
        """Drop the work since the last cut, go back to `head` and clear the optimizer's state.

        For a loop that sees its loss turn inf or NaN. Weights that do so are caught at the next cut anyway.
        """
        self._require_open()
        self._job.finish()
        if self._ranks.leads:
            log.warning(
                "Training met inf or NaN. The model goes back to the tip, with a fresh optimizer state."
            )
        self._report(Reset(work=self._cutter.work))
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
            self._report(script_input.evaluated(self.head, loss, sample, wins))

    def claim_data(self, dataset: str, *, passes: int, taken: int) -> None:
        """Tell the peers, with every later cut, which parts of a dataset are taken after `passes` passes.

        `dataset` is a fingerprint of 16 hexadecimal digits, and bit `n` of `taken` stands for part `n`.
        """
        self._require_open()
        self._coverage = script_input.coverage(dataset, passes, taken)

    def record_dataset(self, name: str, work: SupportsIndex) -> None:
        """Say what this node trains on, and how much work one pass over it is. A budget in `epochs` needs it.

        Nodes that give one `name` share a dataset, and it counts once. Peers see only a hash of the name.
        Call it before the first step, and again whenever you have a better figure.
        """
        self._require_open()
        self._data = script_input.dataset_size(self._link.run, name, work)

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
        self._reading = script_input.reading(passes, shared_with, skipped, truncated, empty, warnings)

    # For the built-in learner only

    def record_plan(self, plan: dict[str, Any], warnings: Sequence[str]) -> None:
        """Have `status` show how this rank uses its device. Collective."""
        self._devices.plan, self._devices.warnings = plan, warnings
        self._tell_devices()

    def overlap(self) -> None:
        """Let threads write the cuts and read the heads, while training goes on. See `Replica.snapshot`."""
        self._overlaps = True

    # Following the daemon's orders

    @property
    def _orders(self) -> Orders:
        return self._channel.orders

    def _report(self, report: Record) -> None:
        self._channel.report(report)

    def _tell_devices(self) -> None:
        if self._orders.committed is not None:  # release 0.1.0 would end the session
            self._report(self._devices.gather())

    def _idle(self) -> None:
        fresh = self._hear(self._channel.listen(_PROGRESS_S))
        self._obey(fresh=fresh)
        self._show_life()

    def _hear(self, own_news: News) -> bool:
        reconnections = self._channel.reconnections
        fresh = self._channel.take_up(own_news)
        if self._channel.reconnections > reconnections:  # another daemon counts its cuts anew
            self._cuts_served = self._orders.cuts
        return fresh

    def _obey(self, *, fresh: bool) -> None:
        self._unheeded |= fresh
        if self._job.is_at_work():
            return
        if self._job.is_open or self._unheeded or self._orders.cuts > self._cuts_served:
            began = time.monotonic()
            self._job.finish()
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
        if orders.cuts > self._cuts_served and self._cutter.work and goes_on:
            self._cuts_served = orders.cuts
            self._cut()
        if self._job.is_open:
            return  # the cut comes before an adopt
        fresh, self._unheeded = self._unheeded, False
        must_move = fresh and (orders.tip != self._tip or orders.finished)
        if not must_move or (weights := self._open(orders)) is None:
            return
        if goes_on and self._overlaps:
            self._job.start(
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
        elif self._overlaps:
            self._cutter.start_cut()
        else:
            self._cutter.cut()

    def _announce(self, file: str, work: int, loss: float | None) -> bool:
        cut = Cut(
            file=file,
            sequence=self.cuts,
            start=self._tip,
            work=min(work, MAX_WORK),
            loss=loss,
            coverage=self._coverage,
        )
        if self._link.protocol > 1:
            cut = cut.replace(overhead_s=self._overhead_s, data=self._data)
        self._overhead_s = self._progress_due = 0.0
        self._show_life()  # the daemon times the steps by it
        self._report(cut)
        if is_heard := self._channel.is_heard():
            self._tell_devices()
        return is_heard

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
        self._cutter.drop()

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
                learning_rate=self._learning_rate(),
            )
            self._report(progress)
            if self._reading:
                self._report(self._reading)

    def _learning_rate(self) -> float | None:
        """Of the optimizer's first group. A daemon of release 0.1.0 would end the session over it."""
        if self._optimizer is None or self._orders.committed is None:
            return None
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # Adafactor may have none
            rate = float(self._optimizer.param_groups[0]["lr"])
            return rate if math.isfinite(rate) else None
        return None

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
