"""Turning a cut into a candidate: from the hand-over folder to the store, and then to the machine."""

from pathlib import Path

import trio

from p2pd.control.learner_messages import Cut
from p2pd.core.extras import MAX_NAME_CHARS, Extras
from p2pd.core.holds import Hold
from p2pd.core.records import Candidate, SignedCandidate
from p2pd.core.telemetry import Telemetry, extras_text
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.learner.swarm_data import SwarmData
from p2pd.daemon.signer import Signer
from p2pd.rounds.events import CutAnswered
from p2pd.rounds.view import View
from p2pd.store.store import Store
from p2pd.tensors.exchange import describe, encode_delta


class Publisher:
    """Owns the codec's residual: the rounding error that one learner's cut carries into its next."""

    def __init__(self, store: Store, driver: Driver, signer: Signer, attach_id: str, residual: Path) -> None:
        self._store = store
        self._driver = driver
        self._signer = signer
        self.attach_id = attach_id
        self._residual = residual
        self._residual_of: tuple[int, int] | None = None
        self._data = SwarmData()

    async def publish(self, cut: Cut, source: Path, order: int) -> None:
        """The candidate is in the ledger, and announced, when this returns."""
        view = self._driver.view()
        assert view
        # A residual completes the cuts before it, so it is void after a rollback, lost work or a failure.
        history = cut.start.epoch, view.lost_cuts
        carries, self._residual_of = self._residual_of == history, None
        telemetry = self._signer.telemetry()
        with Hold(self._store.artifacts.holds) as hold:
            signed = await trio.to_thread.run_sync(self._commit, cut, source, hold, carries, view, telemetry)
            self._residual_of = history
            await self._driver.events.send(CutAnswered(order, signed))

    def _commit(
        self, cut: Cut, source: Path, hold: Hold, carries: bool, view: View, telemetry: Telemetry | None
    ) -> SignedCandidate:
        manifest, genesis = self._store.ledger.run
        with self._store.artifacts.draft() as draft:
            norm = encode_delta(
                source,
                draft,
                genesis.exchanged,
                manifest.settings.merge.codec,
                residual_in=self._residual if carries else None,
                residual_out=self._residual,
            )
            descriptor = describe(draft, kind="delta", schema_hash=genesis.schema_hash)
            hold.add(descriptor.ref)
            self._store.artifacts.add(draft, descriptor)
        candidate = Candidate(
            version=manifest.version,
            run=genesis.run,
            author=self._signer.peer_id,
            attach_id=self.attach_id,
            sequence=cut.sequence,
            start=cut.start,
            work=cut.work,
            loss=cut.loss if telemetry else None,
            norm=norm,
            schema_hash=genesis.schema_hash,
            layout_hash=genesis.layout_hash,
            delta=descriptor.ref,
            last=True if view.paused else None,
            coverage=cut.coverage,
            offset=self._store.ledger.next_offset() if view.rules.protocol.tallies else None,
        )
        if view.rules.protocol.measures:
            name = self._signer.name()
            extras = Extras(
                name=name and name[:MAX_NAME_CHARS],
                timing=view.timing,
                data=cut.data,
                bandwidth=view.bandwidth,
            )
            candidate = candidate.replace(
                clock_s=view.clock_s,
                pass_work=self._data.pass_work(view, candidate.author, cut.data) if cut.data else None,
                extras=extras_text(extras, telemetry),
            )
        signed = self._signer.candidate(candidate)
        self._store.ledger.add_candidate(signed)
        return signed
