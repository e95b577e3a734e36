"""Publishing the cuts that a learner handed over and that no session saw through."""

from collections.abc import Callable
from dataclasses import dataclass

import structlog
import trio

from p2pd.control.learner_messages import CutNote
from p2pd.core.errors import P2pdError
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.handover import Handover
from p2pd.daemon.learner.publisher import Publisher
from p2pd.daemon.signer import Signer
from p2pd.store.store import Store

log = structlog.get_logger()

_NO_ORDER = 0  # a rescued cut answers none of this daemon's orders


@dataclass
class CutRescuer:
    """Owns the noted cuts in the hand-over folder while no learner is attached.

    It runs before each session. The first orders then acknowledge what it has published, so a script that
    outlived its daemon does not send the same cut again.
    """

    _store: Store
    _driver: Driver
    _signer: Signer
    _handover: Handover
    _on_error: Callable[[str], None]

    def __post_init__(self) -> None:
        self._turn = trio.Lock()

    async def publish_left_cuts(self) -> None:
        async with self._turn:
            for note in self._handover.noted_cuts():
                if not (self._is_committed(note) or self._is_of_an_earlier_run(note)):
                    await self._publish(note)
                self._handover.discard(note.cut.file)

    def _is_committed(self, note: CutNote) -> bool:
        """A note goes right after its commit, so only the last cut's can have outlived that."""
        last = self._store.ledger.last_cut()
        return last is not None and last.attach_id == note.attach_id and last.sequence >= note.cut.sequence

    def _is_of_an_earlier_run(self, note: CutNote) -> bool:
        return self._store.runs.number > 1 and self._store.ledger.head(note.cut.start.head) is None

    async def _publish(self, note: CutNote) -> None:
        cut = note.cut
        try:
            weights_bytes = self._store.ledger.run.genesis.weights.length
            with self._store.artifacts.working_draft(weights_bytes) as residual:
                publisher = Publisher(self._store, self._driver, self._signer, note.attach_id, residual)
                await publisher.publish(cut, self._handover.taken(cut.file), _NO_ORDER)
        except (P2pdError, OSError) as error:
            # No second try on a full disk: the cut's own file may be the room that the node needs.
            why = f"A cut of work {cut.work} that was left behind could not be published. {error}"
            self._on_error(why)
            log.warning("cut not rescued", why=why)
        else:
            log.info("cut", round=cut.start.round, work=cut.work, rescued=True)
