"""Turns one learner's cuts into signed candidates, and carries the codec's rounding error between them."""

from pathlib import Path

import trio

from p2pd.control.learner_messages import Cut
from p2pd.core.records import Candidate, SignedCandidate
from p2pd.daemon.handover import Handover
from p2pd.daemon.node import Node, Run
from p2pd.tensors.exchange import describe, encode_delta


class Publisher:
    def __init__(self, node: Node, run: Run, handover: Handover, attach_id: str) -> None:
        self._node = node
        self._run = run
        self._handover = handover
        self._attach_id = attach_id
        self._residual: Path | None = None
        self._stale = False

    def forget_residual(self) -> None:
        self._stale = True

    async def publish(self, cut: Cut, source: Path) -> SignedCandidate:
        """The candidate is in the ledger when this returns."""
        stale, self._stale = self._stale, False  # set again meanwhile, it holds for the next cut
        try:
            return await trio.to_thread.run_sync(self._publish, cut, source, stale)
        except BaseException:
            self._stale |= stale
            raise

    def _publish(self, cut: Cut, source: Path, stale: bool) -> SignedCandidate:
        node, genesis, residual = self._node, self._run.genesis, self._handover.new_file()
        spent: Path | None = residual
        try:
            with node.store.artifacts.draft() as draft:
                norm = encode_delta(
                    source,
                    draft,
                    genesis.exchanged,
                    self._run.manifest.settings.merge.codec,
                    residual_in=None if stale else self._residual,
                    residual_out=residual,
                )
                descriptor = describe(draft, kind="delta", schema_hash=genesis.schema_hash)
                node.store.artifacts.add(draft, descriptor)
            candidate = Candidate(
                run=genesis.run,
                author=node.identity.peer_id,
                attach_id=self._attach_id,
                sequence=cut.sequence,
                start=cut.start,
                work=cut.work,
                loss=cut.loss,
                norm=norm,
                schema_hash=genesis.schema_hash,
                layout_hash=genesis.layout_hash,
                delta=descriptor.ref,
                last=self._run.machine.resting or None,
                coverage=cut.coverage,
            )
            signed = SignedCandidate.sign(candidate, node.key, node.identity.credential)
            node.store.ledger.add_candidate(signed)
            spent, self._residual = self._residual, residual
            return signed
        finally:
            if spent:
                spent.unlink(missing_ok=True)
