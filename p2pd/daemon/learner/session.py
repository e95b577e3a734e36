"""The daemon's side of a learner's session: orders go out, and cuts come back and become candidates."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import structlog
import trio
from pydantic import TypeAdapter

from p2pd.control.learner_messages import (
    Attach,
    Cut,
    Describe,
    Description,
    Evaluated,
    Found,
    Orders,
    Progress,
    Reading,
    Report,
    Reset,
)
from p2pd.control.server import ControlConnection, parse
from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.manifest import RunSettings
from p2pd.core.records import Claim
from p2pd.core.text import short
from p2pd.core.wakeup import Wakeup
from p2pd.daemon.learner import founding
from p2pd.daemon.learner.handover import Handover
from p2pd.daemon.learner.publisher import Publisher
from p2pd.daemon.maintenance.disk import RETRY_S
from p2pd.daemon.node import Node, Run
from p2pd.rounds.actions import LearnerOrders

log = structlog.get_logger()

_REPORT: TypeAdapter[Cut | Progress | Reset | Evaluated | Reading] = TypeAdapter(Report)
_POLL_S = 0.1
_RECENT = 300  # progress reports, which come once a second at most
_SEAT_WAIT_S = 5.0
_UNKNOWN = RunSettings(name="unknown")  # until a joiner meets its first peer; it has no genesis either


@dataclass
class Session:
    publisher: Publisher
    heard_at: float
    progress: deque[Progress] = field(default_factory=lambda: deque([Progress(steps=0, work=0)], _RECENT))
    direction: LearnerOrders | None = None
    changed: Wakeup = field(default_factory=Wakeup)
    publishing: bool = False
    reading: Reading | None = None


def _claims(run: Run) -> dict[str, Claim]:
    """The pool holds the last few rounds, so a node that has left soon drops out."""
    recent = sorted(run.machine.pool.unrefused(), key=lambda each: (each.start.round, each.sequence))
    return {c.author: Claim(coverage=c.coverage, work=c.work) for c in recent if c.coverage}


class LearnerLink:
    def __init__(self, node: Node, handover: Handover) -> None:
        self.session: Session | None = None
        self.attaches = 0
        self.answers = 0  # to orders to cut
        self.last_error: str | None = None
        self._node = node
        self._handover = handover
        self._seat = trio.Lock()
        self._founding = trio.Lock()

    async def describe(
        self, _request: Describe | None = None, _connection: ControlConnection | None = None
    ) -> Description:
        node = self._node
        manifest = node.store.ledger.manifest()
        return Description(
            peer_id=node.identity.peer_id,
            settings=manifest.settings if manifest else _UNKNOWN,
            handover_folder=str(self._handover.folder),
            may_found=node.may_found,
            genesis=node.run.genesis if node.run and node.ready else None,
            base_folder=str(self._handover.base_folder) if node.ready else None,
        )

    async def found(self, request: Found, _connection: ControlConnection) -> Description:
        node = self._node
        try:
            async with self._founding, node.disk.mint():
                if node.run is None:
                    await trio.to_thread.run_sync(founding.found, node, self._handover, request)
                    node.open_run()
                    log.info("founded", run=short(node.identity.run), tensors=len(request.tensors))
        finally:
            for name in (request.weights, *request.base_files.values()):
                (self._handover.folder / name).unlink(missing_ok=True)
        while not node.ready:  # noqa: ASYNC110 - once in a run's life
            await trio.sleep(_POLL_S)
        return await self.describe()

    async def attach(self, request: Attach, connection: ControlConnection) -> None:
        run = self._check(request)
        # A learner that was killed a moment ago may still have a cut in the socket.
        with trio.move_on_after(_SEAT_WAIT_S) as waited:
            await self._seat.acquire()
        if waited.cancelled_caught:
            raise P2pdError(
                "learner_attached",
                "This node already has a learner.",
                "Stop it, or remove `data` or `script` from node.toml.",
            )
        files = ExitStack()
        residual = files.enter_context(self._node.store.artifacts.draft())
        publisher = Publisher(self._node, run, request.attach_id, residual)
        session = self.session = Session(publisher, trio.current_time())
        self.attaches += 1
        log.info("learner attached")
        try:
            run.machine.attached(trio.current_time())
            self._node.news.set()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._give_orders, run, session, connection)
                error = await self._take_reports(run, session, connection)
                nursery.cancel_scope.cancel()
            if error:
                self.last_error = str(error)
                raise error
        finally:
            run.machine.detached()
            self._node.news.set()
            self.session = None
            self._handover.clear()
            self._seat.release()
            files.close()
            log.info("learner detached")

    @property
    def busy(self) -> bool:
        """Whether the daemon is the one keeping the learner's files and reports waiting."""
        return self._founding.locked() or self._node.disk.trouble is not None

    def direct(self, direction: LearnerOrders) -> None:
        if session := self.session:
            if session.direction and session.direction.tip.epoch != direction.tip.epoch:
                self.forget_residual()
            session.direction = direction
            session.changed.set()

    def forget_residual(self) -> None:
        if self.session:
            self.session.publisher.forget_residual()

    def _check(self, request: Attach) -> Run:
        run = self._node.run
        if run is None or not self._node.ready:
            raise P2pdError(
                "not_ready", "This node has no tip yet.", "Ask `describe` until it names a genesis."
            )
        pinned = (run.genesis.schema_hash, run.genesis.layout_hash, run.genesis.base.fingerprint)
        for name, ours in zip(("schema_hash", "layout_hash", "base_fingerprint"), pinned, strict=True):
            if (theirs := getattr(request, name)) != ours:
                raise UsageError(
                    name,
                    f"The model's {name.replace('_', ' ')} is {short(theirs)}, not the run's {short(ours)}.",
                    "Build the model exactly as the owner did.",
                )
        return run

    async def _give_orders(self, run: Run, session: Session, connection: ControlConnection) -> None:
        cuts = 0
        while True:
            await session.changed.wait()
            if (direction := session.direction) is None:
                continue
            # On a disk slower than the window, cuts would otherwise pile up in the hand-over folder.
            if direction.cuts != cuts and not session.publishing:
                cuts = direction.cuts
                await trio.to_thread.run_sync(self._node.store.evict_last_round)
            try:
                weights = self._handover.offer_head(direction.tip)
            except OSError as error:
                self._node.disk.failed(error)
                await trio.sleep(_POLL_S)
                session.changed.set()
                continue
            orders = Orders(
                cuts=cuts,
                tip=direction.tip.start,
                weights_file=str(weights),
                paused=direction.paused,
                finished=direction.finished,
                count=direction.count,
                claims=_claims(run),
            )
            await connection.send(orders)

    async def _take_reports(
        self, run: Run, session: Session, connection: ControlConnection
    ) -> P2pdError | None:
        node = self._node
        try:
            while (message := await connection.receive()) is not None:
                match parse(message, _REPORT):
                    case Cut() as cut:
                        session.publishing = True
                        await self._publish(run, session, cut)
                        session.publishing = False
                        session.changed.set()
                    case Progress() as progress:
                        loss = session.progress[-1].loss if progress.loss is None else progress.loss
                        session.progress.append(progress.replace(loss=loss))
                    case Reset(work=work):
                        self._went_wrong(
                            run, f"It went non-finite, dropped work {work} and reloaded the tip."
                        )
                    case Evaluated(head=head, loss=loss, sample=sample):
                        await node.disk.insist(partial(node.store.ledger.set_eval_loss, head, loss, sample))
                    case Reading() as reading:
                        session.reading = reading
                session.heard_at = trio.current_time()
        except P2pdError as error:
            return error
        return None

    async def _publish(self, run: Run, session: Session, cut: Cut) -> None:
        node, source = self._node, self._handover.taken(cut.file)
        try:
            while True:
                try:
                    async with node.disk.mint():
                        signed = await session.publisher.publish(cut, source)
                        run.machine.cut(trio.current_time(), signed)
                    break
                except OSError as error:
                    node.disk.failed(error)
                    self._handover.taken(cut.file)
                    await trio.sleep(RETRY_S)
        except Refusal as refusal:
            self._went_wrong(run, f"Its cut was not published. {refusal.message}")
            return
        finally:
            source.unlink(missing_ok=True)
        self.answers += 1
        node.news.set()
        log.info("cut", round=cut.start.round, work=cut.work, loss=cut.loss and round(cut.loss, 4))

    def _went_wrong(self, run: Run, what: str) -> None:
        self.last_error, self.answers = what, self.answers + 1
        self.forget_residual()
        run.machine.cut(trio.current_time(), None)
        self._node.news.set()
        log.warning("learner reset", why=what)
