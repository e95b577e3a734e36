"""Checking that an artifact from a peer holds what its record says."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from p2pd.core.descriptor import ArtifactKind, ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.records import Candidate, Head
from p2pd.core.text import short
from p2pd.store.artifacts import Artifacts
from p2pd.store.ledger import Ledger
from p2pd.tensors.exchange import screen_delta, screen_momentum, screen_weights

NORM_TOLERANCE = 1e-6  # relative: the norm is a reduction, so its last bits may differ between CPUs


class Screener:
    """Its methods block. They raise `Refusal` if the peer is at fault, and `OSError` if this disk is."""

    def __init__(self, artifacts: Artifacts, ledger: Ledger) -> None:
        self._artifacts = artifacts
        self._ledger = ledger

    def candidate(self, candidate: Candidate) -> None:
        manifest, genesis = self._ledger.run
        with self.file(candidate.delta, "delta") as path:
            norm = screen_delta(path, genesis.exchanged, manifest.settings.merge.codec)
            if not math.isclose(norm, candidate.norm, rel_tol=NORM_TOLERANCE):
                raise Refusal("wrong_norm", f"It signs a norm of {candidate.norm:.6g}, and has {norm:.6g}.")

    def head(self, head: Head) -> None:
        genesis = self._ledger.run.genesis
        with self.file(head.weights, genesis.head_kind) as path:
            screen_weights(path, genesis.exchanged)
        if head.momentum:
            with self.file(head.momentum, "momentum") as path:
                screen_momentum(path, genesis.exchanged)

    @contextmanager
    def file(self, ref: ArtifactRef, kind: ArtifactKind) -> Iterator[Path]:
        """Its path. A refusal inside stands only if the file is not damaged."""
        found = self._artifacts.descriptor(ref.id)
        expected = kind, "safetensors", self._ledger.run.genesis.schema_hash, ref.length
        if found and (found.kind, found.format, found.schema_hash, found.length) != expected:
            message = f"Artifact {short(ref.id)} is not described as this run's {kind}."
            raise Refusal("bad_descriptor", message)
        try:
            yield self._artifacts.path(ref.id)
        except Refusal:
            if self._artifacts.check(ref.id):
                raise
            raise FileNotFoundError(ref.id) from None
