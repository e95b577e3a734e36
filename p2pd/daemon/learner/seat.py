"""The node's one seat for a learner: describing the run to it, and letting it attach."""

from dataclasses import dataclass
from pathlib import Path

import structlog
import trio

from p2pd.control.learner_messages import Attach, Describe, Description, Found
from p2pd.control.server import ControlConnection
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.manifest import RunSettings
from p2pd.core.records import Head
from p2pd.core.stripes import MAX_TRAINERS
from p2pd.core.text import short
from p2pd.core.wakeup import Wakeup
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.handover import Handover
from p2pd.daemon.learner.founding import Founder
from p2pd.daemon.learner.publisher import Publisher
from p2pd.daemon.learner.rescue import CutRescuer
from p2pd.daemon.learner.session import Session
from p2pd.daemon.maintenance.repair import Repairer
from p2pd.daemon.signer import Signer
from p2pd.rounds.events import LearnerDone
from p2pd.rounds.pace import UNMEASURED_WINDOW_S
from p2pd.store.store import Store

log = structlog.get_logger()

_POLL_S = 0.1
_SEAT_WAIT_S = 5.0
_RECENT_ROUNDS = 3
_UNKNOWN = RunSettings(name="unknown")  # until a joiner meets its first peer; it has no genesis either


@dataclass
class LearnerSeat:
    """Owns the attached learner's session, and the last error of any learner."""

    _store: Store
    _disk: DiskHealth
    _driver: Driver
    _signer: Signer
    _handover: Handover
    _founder: Founder
    _repairer: Repairer

    def __post_init__(self) -> None:
        self.session: Session | None = None
        self.was_taken = False
        self.last_error: str | None = None
        self._seat = trio.Lock()
        self._vacated = Wakeup()
        self._rescuer = CutRescuer(self._store, self._driver, self._signer, self._handover, self.note_error)

    async def rescue_cuts(self) -> None:
        """Publish what the last daemon or learner left behind, even if no other learner ever comes."""
        while not self.ready:  # noqa: ASYNC110 - once in a daemon's life
            await trio.sleep(_POLL_S)
        while True:
            if not self._seat.locked():
                await self._rescuer.publish_left_cuts()
            await self._vacated.wait()

    @property
    def ready(self) -> bool:
        """Whether a learner could start from here."""
        view = self._driver.view()
        return self._repairer.files_checked and view is not None and view.tip is not None

    @property
    def shortage(self) -> str | None:
        """Why the node does not fetch the base that a learner needs."""
        return self._repairer.shortage

    def note_error(self, text: str) -> None:
        self.last_error = text

    async def say_done(self) -> None:
        """For a script that has ended well without a word."""
        async with self._seat:  # its last cut comes first
            await self._driver.events.send(LearnerDone(self._store.ledger.next_offset()))

    def clear_if_free(self) -> None:
        """Remove what a learner that never attached has left."""
        if self.session is None and not self.busy:
            self._handover.clear()

    @property
    def busy(self) -> bool:
        """Whether the daemon is the one keeping the learner's files and reports waiting."""
        return self._founder.busy or self._disk.trouble is not None

    async def describe(self, _request: Describe | Found, connection: ControlConnection) -> Description:
        manifest, ready = self._store.ledger.manifest(), self.ready
        return Description(
            peer_id=self._signer.peer_id,
            settings=_for_release_1(manifest.settings) if manifest else _UNKNOWN,
            handover_folder=str(self._folder_for(connection) if ready else self._handover.folder),
            may_found=self._founder.may_found,
            genesis=self._store.ledger.run.genesis if ready else None,
            base_folder=str(self._handover.base_folder) if ready else None,
            manifest=manifest,
            sources=self._founder.sources if self._founder.may_found else None,
        )

    async def found(self, request: Found, connection: ControlConnection) -> Description:
        await self._founder.found(request)
        while not self.ready:  # noqa: ASYNC110 - once in a run's life
            await trio.sleep(_POLL_S)
        return await self.describe(request, connection)

    async def attach(self, request: Attach, connection: ControlConnection) -> None:
        self._check(request)
        # A learner that was killed a moment ago may still have a cut in the socket.
        with trio.move_on_after(_SEAT_WAIT_S) as waited:
            await self._seat.acquire()
        if waited.cancelled_caught:
            remedy = "Stop it, or remove `data` or `script` from node.toml."
            raise P2pdError("learner_attached", "This node already has a learner.", remedy)
        try:
            await self._rescuer.publish_left_cuts()
            weights_bytes = self._store.ledger.run.genesis.weights.length
            with self._store.artifacts.working_draft(weights_bytes) as residual:
                publisher = Publisher(self._store, self._driver, self._signer, request.attach_id, residual)
                self.session = Session(
                    self._store,
                    self._disk,
                    self._driver,
                    self._handover,
                    self._folder_for(connection),
                    publisher,
                    self.note_error,
                )
                self.was_taken = True
                log.info("learner attached")
                if self._store.ledger.run.manifest.settings.merge.whitens and request.protocol is None:
                    why = "It is older than this run's recipe, so its work counts for less. Upgrade its p2pd."
                    log.warning("learner does not whiten", why=why)
                if error := await self.session.run(connection):
                    self.note_error(str(error))
                    raise error
        finally:
            self.session = None
            self._seat.release()
            self._handover.clear()  # before the next learner's task can run
            self._vacated.set()
            log.info("learner detached")

    def _folder_for(self, connection: ControlConnection) -> Path:
        """A learner in another container may share the home, and no memory."""
        shared = self._handover.shared_folder(self._store.ledger.run.genesis.weights.length)
        return shared if shared and connection.caller_sees(shared) else self._handover.folder

    def _check(self, request: Attach) -> None:
        if not self.ready:
            raise P2pdError(
                "not_ready", "This node has no tip yet.", "Ask `describe` until it names a genesis."
            )
        view = self._driver.view()
        if view and view.tip:
            require_room(view.tip, self._signer.peer_id)
        if view and view.rules.budget.epochs and request.protocol is None:
            raise UsageError(
                "no_dataset",
                "This run's budget is in `epochs`, and this learner is too old to report its dataset.",
                "Upgrade the p2pd that it imports, or have the owner run `p2pd amend --work N`.",
            )
        genesis = self._store.ledger.run.genesis
        pinned = (genesis.schema_hash, genesis.layout_hash, genesis.base.fingerprint)
        for name, ours in zip(("schema_hash", "layout_hash", "base_fingerprint"), pinned, strict=True):
            if (theirs := getattr(request, name)) != ours:
                raise UsageError(
                    name,
                    f"The model's {name.replace('_', ' ')} is {short(theirs)}, not the run's {short(ours)}.",
                    "Build the model exactly as the owner did.",
                )


def require_room(tip: Head, peer_id: str) -> None:
    """Past this many trainers a head could not take everyone's work, and some would be lost each round."""
    recent = (each for each in tip.counted.authors if each.round >= tip.round - _RECENT_ROUNDS)
    trainers = {each.author for each in recent if not (each.left or each.is_done)}
    if len(trainers) >= MAX_TRAINERS and peer_id not in trainers:
        raise P2pdError(
            "swarm_full",
            f"This run has {len(trainers):,} trainers, and takes no more than {MAX_TRAINERS:,}.",
            "Try again when one has left, or train on several GPUs behind one node.",
        )


def _for_release_1(settings: RunSettings) -> RunSettings:
    """Its learners pass over unknown settings, but not over unknown values. They use neither of these."""
    rounds, merge = settings.rounds, settings.merge
    if rounds.window == "auto":
        rounds = rounds.replace(window=UNMEASURED_WINDOW_S)
    if merge.codec == "int2":
        merge = merge.replace(codec="int4")
    return settings.replace(rounds=rounds, merge=merge)
