"""Computing a head's artifacts from what the store holds."""

import shutil
from pathlib import Path

from p2pd.core.descriptor import ArtifactRef, Descriptor
from p2pd.core.errors import BranchRefusal
from p2pd.core.holds import Hold
from p2pd.core.recipe import Recipe, join_of, join_reach
from p2pd.core.records import Head, Join
from p2pd.core.text import short
from p2pd.store.artifacts import Artifacts
from p2pd.store.ledger import Ledger
from p2pd.tensors.exchange import Term, describe, outer_step
from p2pd.tensors.joining import distance, weighted_mean

JOIN_CAP = 5.0  # how far a join may move the head, in multiples of what its own work would have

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

    def screen_branch(self, branch: Head, tip: Head) -> None:
        """Raises what joining it to a child of `tip` would, without waiting for a round to find that out."""
        if (join := join_of(branch, tip.counted, tip.work)) and tip.travel:
            reach = join_reach(join, tip.travel, tip.work + join.work, tip.round)
            self._screen_join(self._artifacts.path(tip.weights.id), branch, join, reach)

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
                with self._artifacts.scratch() as joined:
                    sides = [(own, join.own_work), (self._artifacts.path(theirs.id), join.work)]
                    weighted_mean(sides, joined, held)
                    shutil.move(joined, own)

    def _merge(self, recipe: Recipe, weights: Path, momentum: Path) -> dict[Path, Descriptor]:
        manifest, genesis = self._ledger.run
        path, parent = self._artifacts.path, recipe.parent
        deltas = {signed.candidate.id: path(signed.candidate.delta.id) for signed in recipe.candidates}
        terms = [
            Term(tuple(deltas[id_] for id_ in part.candidates), part.weight, part.scale, part.author)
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
        self._join(recipe, weights, momentum)
        drafts = {weights: describe(weights, kind=genesis.head_kind, schema_hash=genesis.schema_hash)}
        if manifest.settings.merge.momentum:
            drafts[momentum] = describe(momentum, kind="momentum", schema_hash=genesis.schema_hash)
        return drafts
