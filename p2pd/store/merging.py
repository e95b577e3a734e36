"""Computing a head's artifacts from what the store holds."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import pairwise
from pathlib import Path

from p2pd.core.descriptor import ArtifactKind, ArtifactRef, Descriptor
from p2pd.core.errors import BranchRefusal, Refusal
from p2pd.core.holds import Hold
from p2pd.core.recipe import Recipe, join_of, join_reach
from p2pd.core.records import Head, Join, SignedHead
from p2pd.core.text import short
from p2pd.store.artifacts import Artifacts
from p2pd.store.ledger import Ledger
from p2pd.store.slices import Slicer
from p2pd.tensors.exchange import Term, describe, outer_step
from p2pd.tensors.joining import distance, weighted_mean
from p2pd.tensors.stripes import striped_step

JOIN_CAP = 5.0  # how far a join may move the head, in multiples of what its own work would have

Refs = tuple[ArtifactRef, ...]  # the weights, then the momentum if the run has one


class Merger:
    """Runs the outer step on the store's files. Its methods block."""

    def __init__(self, artifacts: Artifacts, ledger: Ledger) -> None:
        self._artifacts = artifacts
        self._ledger = ledger
        self._slicer = Slicer(artifacts, ledger)
        self.merge_s = 0.0  # that the last one took

    def compute(self, recipe: Recipe) -> Refs:
        """Nothing is stored."""
        with self._scratch() as weights, self._scratch() as momentum:
            return tuple(descriptor.ref for descriptor in self._merge(recipe, weights, momentum).values())

    def store(self, recipe: Recipe, hold: Hold, expected: Refs | None) -> Refs:
        """Store the result under `hold`, unless it differs from what is `expected`."""
        with self._scratch() as weights, self._scratch() as momentum:
            drafts = self._merge(recipe, weights, momentum)
            refs = tuple(descriptor.ref for descriptor in drafts.values())
            if expected is None or refs == expected:
                hold.add(*refs)
                for path, descriptor in drafts.items():
                    self._artifacts.add(path, descriptor)
            return refs

    def replay(self, line: Sequence[SignedHead]) -> Iterator[tuple[SignedHead, dict[Path, Descriptor]]]:
        """Each head after the first, with drafts of its artifacts. They last until the next has been made.

        The caller may add a draft to the store. Raises `Refusal` if a head names other bytes.
        """
        made: dict[str, Path] = {}
        with ExitStack() as stack:
            pairs = [[stack.enter_context(self._scratch()) for _ in range(2)] for _ in range(2)]
            for index, (parent, signed) in enumerate(pairwise(line)):
                weights, momentum = pairs[index % 2]
                drafts = self._merge(Recipe.of(signed, parent.head), weights, momentum, made)
                if tuple(descriptor.ref for descriptor in drafts.values()) != signed.head.artifacts:
                    found = short(drafts[weights].id)
                    raise Refusal("wrong_merge", f"Round {signed.head.round} merges to artifact {found}.")
                yield signed, drafts
                made = {descriptor.id: path for path, descriptor in drafts.items() if path.exists()}

    def inputs_sound(self, recipe: Recipe, *, only_on_disk: bool = False) -> bool:
        """Re-hash the inputs, and set aside each that is damaged."""
        doubted = (r for r in recipe.inputs if not (only_on_disk and self._artifacts.is_in_memory(r.id)))
        verdicts = [self._artifacts.check(ref.id) for ref in doubted]
        return all(verdicts)

    def screen_branch(self, branch: Head, tip: Head) -> None:
        """Raises what joining it to a child of `tip` would, without waiting for a round to find that out."""
        if (join := join_of(branch, tip.counted, tip.work)) and tip.travel:
            reach = join_reach(join, tip.travel, tip.work + join.work, tip.round)
            self._screen_join(self._artifacts.path(tip.weights.id), branch, join, reach)

    def _scratch(self) -> AbstractContextManager[Path]:
        return self._artifacts.scratch(self._ledger.run.genesis.weights.length)

    def _screen_join(self, weights: Path, branch: Head, join: Join, reach: float) -> None:
        manifest, genesis = self._ledger.run
        apart = distance(weights, self._artifacts.path(branch.weights.id), genesis.exchanged)
        move = apart * join.work / (join.work + join.own_work)
        if move > (allowed := JOIN_CAP * reach / (1 - manifest.settings.merge.momentum)) > 0:
            raise BranchRefusal(
                "harmful_branch",
                f"Branch {short(branch.id)} would move the head by {move:.3g}; the limit is {allowed:.3g}.",
                branch.id,
            )

    def _join(self, recipe: Recipe, weights: Path, momentum: Path) -> None:
        """In place, after the outer step."""
        specs = self._ledger.run.genesis.exchanged
        trainable = [spec for spec in specs if spec.role == "trainable"]
        for branch, join in zip(recipe.branches, recipe.joins, strict=True):
            self._screen_join(weights, branch.head, join, recipe.reach(join))
            files = zip((weights, momentum), branch.head.artifacts, (specs, trainable), strict=False)
            for own, theirs, held in files:
                with self._scratch() as joined:
                    sides = [(own, join.own_work), (self._artifacts.path(theirs.id), join.work)]
                    weighted_mean(sides, joined, held)
                    shutil.move(joined, own)

    def _merge(
        self, recipe: Recipe, weights: Path, momentum: Path, elsewhere: Mapping[str, Path] | None = None
    ) -> dict[Path, Descriptor]:
        manifest, genesis = self._ledger.run
        parent, began = recipe.parent, time.monotonic()

        def path(artifact_id: str) -> Path:
            return (elsewhere or {}).get(artifact_id) or self._artifacts.path(artifact_id)

        before = path(parent.weights.id), path(parent.momentum.id) if parent.momentum else None
        run = genesis.exchanged, manifest.settings.merge
        if recipe.stripes:
            files = (path(stripe.artifact.id) for stripe in recipe.stripes)
            reduced = list(zip(self._slicer.layouts(len(recipe.stripes)), files, strict=True))
            hashes = striped_step(*before, reduced, *run, weights_out=weights, momentum_out=momentum)
        else:
            deltas = {signed.candidate.id: path(signed.candidate.delta.id) for signed in recipe.candidates}
            terms = [
                Term(tuple(deltas[id_] for id_ in part.candidates), part.weight, part.scale, part.author)
                for part in recipe.contributions
            ]
            hashes = outer_step(*before, terms, *run, weights_out=weights, momentum_out=momentum)
        if recipe.branches:
            self._join(recipe, weights, momentum)
            hashes = {}
        kinds: dict[Path, ArtifactKind] = {weights: genesis.head_kind}
        if manifest.settings.merge.momentum:
            kinds[momentum] = "momentum"
        drafts = {
            file: describe(file, kind=kind, schema_hash=genesis.schema_hash, known=hashes.get(file))
            for file, kind in kinds.items()
        }
        self.merge_s = time.monotonic() - began
        return drafts
