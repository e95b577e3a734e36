"""Computing a head's artifacts from what the store holds."""

from pathlib import Path

from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.core.holds import Hold
from p2pd.core.recipe import Recipe
from p2pd.store.artifacts import Artifacts
from p2pd.store.ledger import Ledger
from p2pd.tensors.exchange import Term, describe, outer_step

Refs = tuple[ArtifactRef, ...]  # the weights, then the momentum if the run has one


class Merger:
    """Runs the outer step on the store's files. Its methods block."""

    def __init__(self, artifacts: Artifacts, ledger: Ledger) -> None:
        self._artifacts = artifacts
        self._ledger = ledger

    def compute(self, recipe: Recipe) -> Refs:
        """Nothing is stored."""
        with self._artifacts.scratch() as weights, self._artifacts.scratch() as momentum:
            return tuple(descriptor.ref for descriptor in self._merge(recipe, weights, momentum).values())

    def store(self, recipe: Recipe, hold: Hold, expected: Refs | None) -> Refs:
        """Store the result under `hold`, unless it differs from what is `expected`."""
        with self._artifacts.draft() as weights, self._artifacts.draft() as momentum:
            drafts = self._merge(recipe, weights, momentum)
            refs = tuple(descriptor.ref for descriptor in drafts.values())
            if expected is None or refs == expected:
                hold.add(*refs)
                for path, descriptor in drafts.items():
                    self._artifacts.add(path, descriptor)
            return refs

    def inputs_sound(self, recipe: Recipe) -> bool:
        """Re-hash every input, and set aside each that is damaged."""
        verdicts = [self._artifacts.check(ref.id) for ref in recipe.inputs]
        return all(verdicts)

    def _merge(self, recipe: Recipe, weights: Path, momentum: Path) -> dict[Path, Descriptor]:
        manifest, genesis = self._ledger.run
        path, parent = self._artifacts.path, recipe.parent
        deltas = {signed.candidate.id: path(signed.candidate.delta.id) for signed in recipe.candidates}
        terms = [
            Term(tuple(deltas[id_] for id_ in part.candidates), part.weight, part.scale)
            for part in recipe.contributions
        ]
        outer_step(
            path(parent.weights.id),
            path(parent.momentum.id) if parent.momentum else None,
            terms,
            genesis.exchanged,
            manifest.settings.merge,
            weights_out=weights,
            momentum_out=momentum,
        )
        drafts = {weights: describe(weights, kind=genesis.head_kind, schema_hash=genesis.schema_hash)}
        if manifest.settings.merge.momentum:
            drafts[momentum] = describe(momentum, kind="momentum", schema_hash=genesis.schema_hash)
        return drafts
