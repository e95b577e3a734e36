"""An attached learner's connection: orders go out, and cuts and reports come back."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import structlog
import trio
from pydantic import TypeAdapter

from p2pd.control.learner_messages import (
    Cut,
    Devices,
    Evaluated,
    Farewell,
    Orders,
    Progress,
    Reading,
    Report,
    Reset,
)
from p2pd.control.server import ControlConnection, parse
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.records import MAX_TOTAL, Claim
from p2pd.daemon.disk_health import RETRY_S, DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.handover import Handover
from p2pd.daemon.learner.publisher import Publisher
from p2pd.daemon.learner.step_timer import StepTimer
from p2pd.rounds.events import CutAnswered, LearnerAttached, LearnerDone
from p2pd.store.store import Store

log = structlog.get_logger()

_REPORT: TypeAdapter[Report] = TypeAdapter(Report)
_RECENT = 300  # progress reports, which come about once a second


@dataclass
class Session:
    """Owns what one learner was last told, and what it has reported."""

    _store: Store
    _disk: DiskHealth
    _driver: Driver
    _handover: Handover
    _folder: Path  # the hand-over folder that this learner was given
    _publisher: Publisher
    _on_error: Callable[[str], None]

    def __post_init__(self) -> None:
        self.heard_at = trio.current_time()
        self.progress = deque([Progress(steps=0, work=0)], _RECENT)
        self.reading: Reading | None = None
        self.devices = Devices(devices=())
        self._cuts_told = 0
        self._rate_told: float | None = None
        self._step_timer = StepTimer()
        last = self._store.ledger.last_cut()
        self._last_sequence = last.sequence if last and last.attach_id == self._publisher.attach_id else -1
        self._publishing = False

    async def run(self, connection: ControlConnection) -> P2pdError | None:
        """Until the learner leaves, or does something wrong, which is returned."""
        try:
            await self._driver.events.send(LearnerAttached(True))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._give_orders, connection)
                error = await self._take_reports(connection)
                nursery.cancel_scope.cancel()
            return error
        finally:
            self._driver.events.post(LearnerAttached(False))

    async def _give_orders(self, connection: ControlConnection) -> None:
        while True:
            await self._driver.wake_learner.wait()
            orders = self._driver.orders
            assert orders
            # On a disk slower than the window, cuts would otherwise pile up in the hand-over folder.
            cuts = self._cuts_told if self._publishing else orders.cuts
            if cuts != self._cuts_told:
                await trio.to_thread.run_sync(self._store.evict_last_round)
            try:
                weights = await self._handover.offer_head(orders.tip, self._folder)
            except OSError as error:
                self._disk.failed(error)
                await trio.sleep(RETRY_S / 5)
                self._driver.wake_learner.set()
                continue
            self._cuts_told = cuts
            if orders.learning_rate != self._rate_told:
                self._rate_told = orders.learning_rate
                log.info("learning rate", rate=orders.learning_rate, from_round=orders.tip.round)
            await connection.send(
                Orders(
                    cuts=cuts,
                    tip=orders.tip.start,
                    weights_file=str(weights),
                    paused=orders.paused,
                    finished=orders.finished,
                    count=orders.budget.count,
                    claims=self._claims(),
                    committed=min(self._last_sequence + 1, MAX_TOTAL),
                    budget=orders.budget,
                    progress=orders.progress,
                    learning_rate=orders.learning_rate,
                )
            )

    def _claims(self) -> dict[str, Claim]:
        """The view has the last few rounds' candidates, so a node that has left soon drops out."""
        view = self._driver.view()
        recent = sorted(view.candidates if view else (), key=lambda each: (each.start.round, each.sequence))
        return {c.author: Claim(coverage=c.coverage, work=c.work) for c in recent if c.coverage}

    async def _take_reports(self, connection: ControlConnection) -> P2pdError | None:
        try:
            while (message := await connection.receive()) is not None:
                match parse(message, _REPORT):
                    case Cut() as cut:
                        self._step_timer.note_overhead(cut.overhead_s or 0.0)
                        self._publishing = True
                        await self._publish(cut, self._cuts_told if cut.order is None else cut.order)
                        self._publishing, self._last_sequence = False, cut.sequence
                        self._driver.wake_learner.set()
                    case Progress() as progress:
                        loss = self.progress[-1].loss if progress.loss is None else progress.loss
                        self.progress.append(progress.replace(loss=loss))
                        if timed := self._step_timer.note_progress(progress):
                            self._driver.events.post(timed)
                    case Reset(work=work):
                        why = f"It went non-finite, dropped work {work} and reloaded the tip."
                        await self._drop_work(why, self._cuts_told)
                    case Farewell():
                        await self._driver.events.send(LearnerDone(self._store.ledger.next_offset()))
                    case Evaluated(head=head, loss=loss, sample=sample, wins=wins):
                        await self._disk.retry_write(
                            self._store.ledger.set_eval_loss, head, loss, sample, wins
                        )
                    case Reading() as reading:
                        self.reading = reading
                    case Devices() as devices:
                        self._note_devices(devices)
                self.heard_at = trio.current_time()
        except P2pdError as error:
            return error
        return None

    def _note_devices(self, devices: Devices) -> None:
        if not self.devices.devices:
            log.info("learner computes", on=[f"{each.device} ({each.name})" for each in devices.devices])
        self.devices = devices

    async def _publish(self, cut: Cut, order: int) -> None:
        source = self._handover.taken(cut.file)
        try:
            while True:
                try:
                    await self._publisher.publish(cut, source, order)
                    break
                except OSError as error:
                    self._disk.failed(error)
                    self._handover.taken(cut.file)
                    await trio.sleep(RETRY_S)
        except Refusal as refusal:
            await self._drop_work(f"Its cut was not published. {refusal.message}", order)
        else:
            self._handover.leave_as_spare(cut.file)
            log.info("cut", round=cut.start.round, work=cut.work, loss=cut.loss and round(cut.loss, 4))
        self._handover.discard(cut.file)  # not if the daemon ends first: the next one publishes it

    async def _drop_work(self, why: str, order: int) -> None:
        self._on_error(why)
        log.warning("learner reset", why=why)
        await self._driver.events.send(CutAnswered(order, None))
