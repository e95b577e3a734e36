"""Turns one learner's cuts into signed candidates, and carries the codec's rounding error between them."""

from pathlib import Path

import trio

from p2pd.control.learner_messages import Cut
from p2pd.core.records import Candidate, SignedCandidate
from p2pd.daemon.node import Node, Run
from p2pd.tensors.exchange import describe, encode_delta


class Publisher:
    def __init__(self, node: Node, run: Run, attach_id: str, residual: Path) -> None:
        self._node = node
        self._run = run
        self._attach_id = attach_id
        self._residual = residual
        self._carries = False
        self._forgotten = False

    def forget_residual(self) -> None:
        self._forgotten = True

    async def publish(self, cut: Cut, source: Path) -> SignedCandidate:
        """The candidate is in the ledger when this returns. A failure costs the residual."""
        carries = self._carries and not self._forgotten
        self._carries = self._forgotten = False
        signed = await trio.to_thread.run_sync(self._publish, cut, source, carries)
        self._carries = True
        return signed

    def _publish(self, cut: Cut, source: Path, carries: bool) -> SignedCandidate:
        node, genesis = self._node, self._run.genesis
        with node.store.artifacts.draft() as draft:
            norm = encode_delta(
                source,
                draft,
                genesis.exchanged,
                self._run.manifest.settings.merge.codec,
                residual_in=self._residual if carries else None,
                residual_out=self._residual,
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
            last=self._run.machine.paused or None,
            coverage=cut.coverage,
        )
        signed = SignedCandidate.sign(candidate, node.key, node.identity.credential)
        node.store.ledger.add_candidate(signed)
        return signed
