"""Making and checking the artifacts of a striped round: slices, and reduced stripes."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.records import Candidate
from p2pd.core.stripes import Slicing, StripePlan
from p2pd.store.artifacts import Artifacts
from p2pd.store.ledger import Ledger
from p2pd.store.screening import NORM_TOLERANCE, Screener
from p2pd.tensors.exchange import Term, describe
from p2pd.tensors.stripes import StripeLayout, cut_slice, reduce_slices, stripe_layouts


class Slicer:
    """Its methods block, and store their results under the caller's hold. They raise as `Screener`'s do."""

    def __init__(self, artifacts: Artifacts, ledger: Ledger) -> None:
        self._artifacts = artifacts
        self._ledger = ledger
        self._screener = Screener(artifacts, ledger)
        self.layouts = lru_cache(maxsize=2)(self._layouts)

    def slice_ref(self, slicing: Slicing, stripe: int) -> ArtifactRef:
        length = self.layouts(slicing.count)[stripe].slice.plan.length
        return ArtifactRef(id=slicing.slices[stripe], length=length)

    def parent_needed(self, plan: StripePlan, stripe: int) -> bool:
        return self.layouts(plan.count)[stripe].has_buffers

    def cut(self, candidate: Candidate, count: int, hold: Hold) -> Slicing:
        manifest, genesis = self._ledger.run
        if not self._artifacts.check(candidate.delta.id):  # or it would sign for the disk's damage
            raise FileNotFoundError(candidate.delta.id)
        delta, ids, squares = self._artifacts.path(candidate.delta.id), [], []
        for layout in self.layouts(count):
            with self._artifacts.draft() as draft:
                cut_slice(delta, draft, layout, genesis.exchanged, manifest.settings.merge.codec)
                squares.append(0.0)
                with suppress(Refusal):  # a NaN is for the reducers to name, so that every node learns of it
                    squares[-1] = layout.slice.squares(draft)
                ids.append(self._add(draft, hold).id)
        return Slicing(
            run=genesis.run,
            author=candidate.author,
            candidate=candidate.id,
            slices=tuple(ids),
            squares=tuple(squares),
        )

    def screen(self, slicing: Slicing, stripe: int, norm: float) -> None:
        """One slice. If every stripe's passes under the same slicing, the candidate has that `norm`."""
        with self._screener.file(self.slice_ref(slicing, stripe), "delta") as path:
            found = math.sqrt(self.layouts(slicing.count)[stripe].slice.squares(path))
            if not math.isclose(found, signed := math.sqrt(slicing.squares[stripe]), rel_tol=NORM_TOLERANCE):
                message = f"It signs a norm of {signed:.6g} for stripe {stripe}, and has {found:.6g}."
                raise Refusal("wrong_norm", message)
        if not math.isclose(total := math.sqrt(math.fsum(slicing.squares)), norm, rel_tol=NORM_TOLERANCE):
            raise Refusal("wrong_norm", f"It signs a norm of {norm:.6g}, and its slices have {total:.6g}.")

    def reduce(
        self, plan: StripePlan, stripe: int, slicings: Mapping[str, Slicing], hold: Hold
    ) -> ArtifactRef:
        """`slicings` are by candidate. Their slices of this stripe are stored and screened."""
        manifest, genesis = self._ledger.run
        path, parent = self._artifacts.path, self._ledger.head(plan.parent)
        terms = []
        for term in plan.terms:
            files = tuple(path(slicings[id_].slices[stripe]) for id_ in term.candidates)
            terms.append(Term(files, term.weight, term.scale, term.author))
        weights = path(parent.head.weights.id if parent else plan.parent)
        with self._artifacts.draft() as draft:
            layout = self.layouts(plan.count)[stripe]
            reduce_slices(terms, draft, layout, weights, genesis.exchanged, manifest.settings.merge)
            return self._add(draft, hold)

    def _layouts(self, count: int) -> list[StripeLayout]:
        manifest, genesis = self._ledger.run
        return stripe_layouts(genesis.exchanged, manifest.settings.merge.codec, count)

    def _add(self, draft: Path, hold: Hold) -> ArtifactRef:
        descriptor = describe(draft, kind="delta", schema_hash=self._ledger.run.genesis.schema_hash)
        hold.add(descriptor.ref)
        self._artifacts.add(draft, descriptor)
        return descriptor.ref
