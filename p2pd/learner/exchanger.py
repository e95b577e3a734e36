"""Following the daemon's orders between two steps: cutting the work in hand, and adopting each head."""

import logging
import math
import time
from contextlib import AbstractContextManager, suppress

from torch import Tensor
from torch.optim import Optimizer

from p2pd.control.learner_messages import Cut, Farewell, Orders, Reset
from p2pd.core.budget import Budget
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.extras import DatasetSize
from p2pd.core.records import MAX_WORK, Coverage
from p2pd.learner.background_job import BackgroundJob
from p2pd.learner.cutter import Cutter
from p2pd.learner.device_report import DeviceReport
from p2pd.learner.idle_detector import IdleDetector
from p2pd.learner.link import DaemonLink, open_weights
from p2pd.learner.orders_channel import News, OrdersChannel
from p2pd.learner.progress import ProgressMeter
from p2pd.learner.replica import Replica, Weights
from p2pd.learner.reporter import PROGRESS_S, Reporter

log = logging.getLogger("p2pd")


class Exchanger:
    """Owns the adopted tip, and which orders are carried out. `Swarm` says what each method promises.

    Rank 0 hears the daemon and all ranks act alike, so every method is collective.
    """

    def __init__(
        self,
        link: DaemonLink,
        replica: Replica,
        optimizer: Optimizer | None,
        orders: Orders,
        patience_s: float,
    ) -> None:
        self.link = link
        self._ranks = link.ranks
        self._replica = replica
        self._optimizer = optimizer
        self._job = BackgroundJob(self._ranks)
        self._cutter = Cutter(link, replica, self._job, self._announce)

        while (weights := self._open(orders)) is None:
            orders = self._ranks.decide(lambda: link.latest_orders(PROGRESS_S)) or orders
        self._weights = weights
        replica.load(weights)
        self.channel = OrdersChannel(link, orders, self._job, patience_s)
        self.tip = orders.tip
        self.finished = orders.finished
        self.amended_rate = orders.learning_rate
        self._cuts_served = orders.cuts

        self.overlaps = False  # threads write the cuts and read the heads. See `Replica.snapshot`.
        self.coverage: Coverage | None = None  # these two go with every cut
        self.data: DatasetSize | None = None
        self.resets = 0
        self._overhead_s = 0.0
        self._has_new_orders = False  # which have to wait while a job is at work
        self._said_farewell = False

        self.meter = ProgressMeter()
        self._note_progress()
        self.reporter = Reporter(self.channel, DeviceReport(replica.device, self._ranks), optimizer)
        self.reporter.tell_devices()

    @property
    def orders(self) -> Orders:
        return self.channel.orders

    @property
    def cuts(self) -> int:
        return self._cutter.cuts

    def step(self, own_work: int, loss: float) -> None:
        if self.finished:
            self._replica.load(self._weights)  # a loop that runs on must not spoil the result
            return
        news = self.channel.listen(0)
        if self._count(own_work, loss, has_news=news is not None):
            self._hear(news)
        self._obey()
        while self.orders.paused and not self.finished:
            self._idle()

    def settle(self, *, wait: bool) -> None:
        self._job.finish()
        if self._cutter.work and not self.finished:
            self._cut()
            self._job.finish()
        self._say_farewell()
        idle_detector = IdleDetector(self.link.home, alone=not wait)
        while not self.finished:
            # Asked first, so that a head which it has seen is adopted before the end.
            over = self._ranks.decide(idle_detector.is_idle)
            self._idle()
            if over and not self._cutter.work and not self._job.is_open:
                break
        self._replica.load(self._weights)

    def reset(self) -> None:
        self._job.finish()
        if self._ranks.leads:
            log.warning(
                "Training met inf or NaN. The model goes back to the tip, with a fresh optimizer state."
            )
        self.channel.report(Reset(work=self._cutter.work))
        self._restart()

    def at_head(self) -> AbstractContextManager[None]:
        return self._replica.visiting(self._weights)

    def leave(self, *, failed: bool) -> None:
        if self._cutter.work and not self.finished and self._ranks.leads:
            log.warning(
                "Work %d since the last cut is not published. To keep it, end with `swarm.settle()`.",
                self._cutter.work,
            )
        if not failed:  # a script that has failed may well be started again
            with suppress(P2pdError):
                self._say_farewell()
        self.link.close()

    # Hearing

    def _count(self, own_work: int, loss: float, *, has_news: bool) -> bool:
        """Add up a step over the ranks. Returns whether rank 0 has news, so one collective tells both."""
        weighted_loss, weight = (loss * own_work, own_work) if math.isfinite(loss) else (0, 0)
        if has_news:
            self._replica.wait_for_device()  # the step's last kernels are training, and no overhead
        took_s = self.reporter.uncounted_s() if self._ranks.leads else 0.0
        total, loss_sum, weight_sum, any_news, took_s = self._ranks.sum(
            own_work, weighted_loss, weight, int(has_news), took_s
        )
        work = int(total)
        if work:
            self._require_dataset()
            self._said_farewell = False
            self.meter.step(work, took_s, self.data.work if self.data else None)
        self._cutter.add(work, loss_sum, weight_sum)
        # Only now: the sum waits for the step's last kernels and its slowest rank, which is training time.
        self.reporter.count_training(work, loss_sum, weight_sum)
        return bool(any_news)

    def _require_dataset(self) -> None:
        budget = self.orders.budget
        if not self.reporter.steps and budget and budget.epochs and self.data is None:
            raise UsageError(
                "no_dataset",
                "This run's budget is in `epochs`, and this script reports no dataset.",
                "Call `swarm.record_dataset(name, work)` before the first step,"
                " or have the owner run `p2pd amend --work N`.",
            )

    def _idle(self) -> None:
        self._hear(self.channel.listen(PROGRESS_S))
        self._obey()

    def _hear(self, own_news: News) -> None:
        reconnections = self.channel.reconnections
        if self.channel.take_up(own_news):
            self._has_new_orders = True
        if self.channel.reconnections > reconnections:  # another daemon counts its cuts anew
            self._cuts_served = self.orders.cuts
            if self._said_farewell:  # the last one may have died before it had committed that
                self.channel.report(Farewell())

    def _obey(self) -> None:
        is_due = self._job.is_open or self._has_new_orders or self.orders.cuts > self._cuts_served
        if is_due and not self._job.is_at_work():
            began = time.monotonic()
            self._job.finish()
            self._cut_if_ordered()
            if not self._job.is_open:  # a cut comes before an adopt
                self._adopt_if_ordered()
            self._overhead_s += time.monotonic() - began
            self._note_progress()
        self.reporter.show_life()

    def _goes_on(self) -> bool:
        """The orders neither end the run nor roll it back, so the work in hand still counts."""
        return not self.orders.finished and self.orders.tip.epoch == self.tip.epoch

    # Cutting

    def _cut_if_ordered(self) -> None:
        if self.orders.cuts > self._cuts_served and self._cutter.work and self._goes_on():
            self._cuts_served = self.orders.cuts
            self._cut()

    def _cut(self) -> None:
        if not self._replica.is_finite():
            self.reset()
        elif self.overlaps:
            self._cutter.start_cut()
        else:
            self._cutter.cut()

    def _announce(self, file: str, work: int, loss: float | None) -> bool:
        cut = Cut(
            file=file,
            sequence=self.cuts,
            start=self.tip,
            work=min(work, MAX_WORK),
            loss=loss,
            coverage=self.coverage,
        )
        if self.link.protocol > 1:
            cut = cut.replace(overhead_s=self._overhead_s, data=self.data)
        self._overhead_s = 0.0
        self.reporter.show_life(at_once=True)  # the daemon times the steps by it
        self.channel.report(cut)
        is_heard = self.channel.is_heard()
        if is_heard:
            self.reporter.tell_devices()
        return is_heard

    def _say_farewell(self) -> None:
        """Then `min_peers` counts this node without its candidates, so that its peers can go on."""
        if self.link.protocol > 1 and not self._said_farewell and not self.finished:
            self._said_farewell = True
            self.channel.report(Farewell())

    # Adopting

    def _adopt_if_ordered(self) -> None:
        orders = self.orders
        must_move = self._has_new_orders and (orders.tip != self.tip or orders.finished)
        self._has_new_orders = False
        if not must_move or (weights := self._open(orders)) is None:
            return
        if self.overlaps and self._goes_on():
            self._job.start(
                lambda: self._replica.stage(weights), lambda head: self._move(orders, weights, head)
            )
        else:
            self._move(orders, weights, weights)

    def _open(self, orders: Orders) -> dict[str, Tensor] | None:
        """The ordered tip, mapped on rank 0. None if newer orders have replaced it already."""
        opened: dict[str, Tensor] = {}

        def open_() -> bool:
            weights = open_weights(orders)
            opened.update(weights or {})
            return weights is not None

        return opened if self._ranks.decide(open_) else None

    def _move(self, orders: Orders, weights: dict[str, Tensor], head: Weights) -> None:
        """Onto the ordered tip. `head` is its `weights`, or a copy that is faster to read."""
        self._weights = weights
        if orders.finished:
            self._replica.load(weights)
            self.finished = True
        elif orders.tip.epoch != self.tip.epoch:
            self._restart()
        elif self._replica.is_finite():
            self._replica.adopt(head)
        else:
            self.reset()
        self.tip = orders.tip
        self.amended_rate = orders.learning_rate
        self._cuts_served = orders.cuts

    def _restart(self) -> None:
        self._replica.load(self._weights)
        if self._optimizer is not None:
            self._optimizer.zero_grad()
            self._optimizer.state.clear()
        self.resets += 1
        self._cutter.drop()

    def _note_progress(self) -> None:
        orders = self.orders
        if orders.tip != self.tip:
            return
        if orders.budget:
            self.meter.adopt(orders.budget, orders.progress)
        elif orders.count:  # a daemon of release 0.1.0
            self.meter.adopt(Budget(count=orders.count), min(1.0, orders.tip.round / orders.count))
