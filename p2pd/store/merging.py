"""Computing a head's artifacts from what the store holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.core.genesis import Genesis
from p2pd.core.manifest import MergeSettings
from p2pd.core.recipe import Recipe
from p2pd.store.artifacts import Artifacts
from p2pd.tensors.exchange import Term, describe, outer_step


class Merger:
    def __init__(self, artifacts: Artifacts, genesis: Genesis, settings: MergeSettings) -> None:
        self._artifacts = artifacts
        self._genesis = genesis
        self._settings = settings

    def compute(self, recipe: Recipe) -> tuple[ArtifactRef, ...]:
        """The weights, then the momentum if the run has one. Nothing is stored."""
        with self._drafts(recipe, self._artifacts.scratch) as drafts:
            return tuple(descriptor.ref for _, descriptor in drafts)

    def store(self, recipe: Recipe, expected: Sequence[ArtifactRef] | None = None) -> tuple[ArtifactRef, ...]:
        """As `compute`, but store the result, unless it differs from what is `expected`."""
        with self._drafts(recipe, self._artifacts.draft) as drafts:
            refs = tuple(descriptor.ref for _, descriptor in drafts)
            if expected is None or refs == tuple(expected):
                for path, descriptor in drafts:
                    self._artifacts.add(path, descriptor)
            return refs

    def inputs_sound(self, recipe: Recipe) -> bool:
        """Re-hash every input, and set aside each that is damaged."""
        verdicts = [self._artifacts.check(ref.id) for ref in recipe.inputs]
        return all(verdicts)

    @contextmanager
    def _drafts(
        self, recipe: Recipe, place: Callable[[], AbstractContextManager[Path]]
    ) -> Iterator[list[tuple[Path, Descriptor]]]:
        path, genesis, parent = self._artifacts.path, self._genesis, recipe.parent
        deltas = {signed.candidate.id: path(signed.candidate.delta.id) for signed in recipe.candidates}
        terms = [
            Term(tuple(deltas[id_] for id_ in part.candidates), part.weight, part.scale)
            for part in recipe.contributions
        ]
        with place() as weights, place() as momentum:
            outer_step(
                path(parent.weights.id),
                path(parent.momentum.id) if parent.momentum else None,
                terms,
                genesis.exchanged,
                self._settings,
                weights_out=weights,
                momentum_out=momentum,
            )
            drafts = [(weights, describe(weights, kind=genesis.head_kind, schema_hash=genesis.schema_hash))]
            if self._settings.momentum:
                drafts.append(
                    (momentum, describe(momentum, kind="momentum", schema_hash=genesis.schema_hash))
                )
            yield drafts
