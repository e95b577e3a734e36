"""The records of a striped round, in which each part of the tensors is merged by two nodes only.

A *stripe* is one such part, a *slice* is one candidate's values in it, and a *reducer* merges those.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from p2pd.core.canonical import Addressed, Id, Record, digest
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.keys import PeerId, Signature
from p2pd.core.manifest import Manifest
from p2pd.core.membership import Credential
from p2pd.core.run_record import RunRecord, check_author, check_record, check_signature

MAX_STRIPES = 128
MAX_TRAINERS = 1000  # a head takes 1,024 candidates, which leaves room for a few late ones
MAX_TERMS = 1024
UNCAPPED_BANDWIDTH = 125_000_000  # bytes a second, which a node without a cap is taken to have

StripeCount = Annotated[int, Field(ge=1, le=MAX_STRIPES)]
StripeIndex = Annotated[int, Field(ge=0, lt=MAX_STRIPES)]
_EachStripe = Field(min_length=1, max_length=MAX_STRIPES)


class Stripe(Record):
    """As a head names it."""

    artifact: ArtifactRef  # the merged values
    reducers: tuple[PeerId, PeerId]  # who both signed that


Stripes = Annotated[tuple[Stripe, ...], _EachStripe]


class _StripeRecord(RunRecord):
    since_2 = ()

    version: Literal[2] = 2


class Slicing(_StripeRecord):
    """An author's word on what its candidate is cut into. The number of stripes is the proposer's choice."""

    domain = "slicing"

    author: PeerId
    candidate: Id
    slices: Annotated[tuple[Id, ...], _EachStripe]  # artifacts, whose lengths follow from the genesis
    squares: Annotated[tuple[Annotated[float, Field(ge=0, le=1e200)], ...], _EachStripe]

    @model_validator(mode="after")
    def _each_slice_has_its_squares(self) -> Self:
        if len(self.slices) != len(self.squares):
            raise ValueError("it needs as many `squares` as `slices`")
        return self

    @property
    def count(self) -> int:
        return len(self.slices)


class SignedSlicing(Record):
    """It needs no credential, since the candidate has one."""

    slicing: Slicing
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        check_record(self.slicing, manifest)
        check_signature("slicing", self.slicing.author, self.slicing.id, self.signature)


class PlanTerm(Record):
    """A contribution, with what a reducer needs to know of its candidates."""

    author: PeerId
    candidates: Annotated[tuple[Id, ...], Field(min_length=1, max_length=MAX_TERMS)]
    norms: Annotated[tuple[float, ...], Field(max_length=MAX_TERMS)]
    weight: Annotated[float, Field(gt=0, lt=1e100)]
    scale: Annotated[float, Field(ge=0, le=1)]


class StripePlan(Addressed):
    """What is to be merged. It follows from a head's record, so nobody has to sign it."""

    domain = "plan"

    parent: Id
    count: StripeCount
    terms: Annotated[tuple[PlanTerm, ...], Field(min_length=1, max_length=MAX_TERMS)]

    @model_validator(mode="after")
    def _each_candidate_has_its_norm(self) -> Self:
        if any(len(term.candidates) != len(term.norms) for term in self.terms):
            raise ValueError("each term needs as many `norms` as `candidates`")
        if sum(len(term.candidates) for term in self.terms) > MAX_TERMS:
            raise ValueError(f"it has more than {MAX_TERMS} candidates")
        return self

    @cached_property
    def authors(self) -> dict[str, str]:
        """By candidate, in the order of the merge."""
        return {id_: term.author for term in self.terms for id_ in term.candidates}


def slicings_hash(slicings: Iterable[Slicing]) -> str:
    """Of one for each of a plan's candidates, in its order."""
    return digest("slicings", [slicing.id for slicing in slicings])


class StripeReduction(_StripeRecord):
    """A reducer's word on what one stripe of a plan merges to."""

    domain = "reduction"

    reducer: PeerId
    plan: Id
    stripe: StripeIndex
    slicings: Id  # the hash of those that it went by
    artifact: ArtifactRef


class SignedReduction(Record):
    reduction: StripeReduction
    credential: Credential
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        check_author(self.reduction, self.reduction.reducer, self.credential, self.signature, manifest)


class Intent(_StripeRecord):
    """A proposer's word that it is at work on a striped head, so that others need not take over."""

    domain = "intent"

    proposer: PeerId
    tip: Id  # its own
    stripes: Annotated[tuple[ArtifactRef, ...], _EachStripe] | None = None  # once they are agreed


class SignedIntent(Record):
    intent: Intent
    credential: Credential
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        check_author(self.intent, self.intent.proposer, self.credential, self.signature, manifest)
