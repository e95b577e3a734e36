"""What a proposer, its reducers and the authors say to each other. They need not be neighbours."""

from typing import Annotated, Literal

from pydantic import Field

from p2pd.core.canonical import Count, Id, Record
from p2pd.core.manifest import Manifest
from p2pd.core.records import SignedCandidate
from p2pd.core.stripes import MAX_TERMS, SignedReduction, SignedSlicing, StripeCount, StripeIndex, StripePlan

MAX_SUSPECTS = 16
ASKS = 10  # how often a question is asked within the patience for its answer

_Wait = Annotated[float, Field(gt=0, le=1e8)]


class Task(Record):
    """Reduce this stripe. It is sent again and again until the last report comes, so a loss costs little."""

    number: Count  # tells one proposer's tries at one plan apart
    plan_id: Id
    stripe: StripeIndex
    patience_s: _Wait  # for an author that is silent
    slack_s: _Wait  # for one that is slower than most
    plan: StripePlan | None = None
    show: bool = False  # the slicings that the reduction went by


class Report(Record):
    number: Count
    plan_id: Id
    stripe: StripeIndex
    state: Literal["needs_plan", "working", "declined", "done"]
    reduction: SignedReduction | None = None
    lacks: Annotated[tuple[Id, ...], Field(max_length=MAX_TERMS)] = ()  # candidates, in place of a reduction
    bad: Annotated[tuple[SignedSlicing, ...], Field(max_length=MAX_SUSPECTS)] = ()  # failed screening
    slicings: Annotated[tuple[SignedSlicing, ...], Field(max_length=MAX_TERMS)] = ()

    @classmethod
    def on(cls, task: Task, state: str, **fields: object) -> "Report":
        place = {"number": task.number, "plan_id": task.plan_id, "stripe": task.stripe}
        return cls.model_validate({**place, "state": state, **fields})


class SlicingWant(Record):
    candidate: Id
    count: StripeCount


class SlicingAnswer(Record):
    """With neither a slicing nor `is_coming`, the author does not have that candidate."""

    want: SlicingWant
    slicing: SignedSlicing | None = None
    is_coming: bool = False


class StripeMessage(Record):
    task: Task | None = None
    report: Report | None = None
    want: SlicingWant | None = None
    answer: SlicingAnswer | None = None

    def verify(self, manifest: Manifest) -> None:
        if self.report:
            for slicing in (*self.report.bad, *self.report.slicings):
                slicing.verify(manifest)
            if self.report.reduction:
                self.report.reduction.verify(manifest)
        if self.answer and self.answer.slicing:
            self.answer.slicing.verify(manifest)


class Suspect(Record):
    """What any node needs to find a candidate at fault: a slicing whose slice fails, or two that differ."""

    candidate: SignedCandidate
    slicings: Annotated[tuple[SignedSlicing, ...], Field(min_length=1, max_length=2)]
    stripe: StripeIndex

    @property
    def is_coherent(self) -> bool:
        candidate, count = self.candidate.candidate, self.slicings[0].slicing.count
        found = {(s.slicing.candidate, s.slicing.author, s.slicing.count) for s in self.slicings}
        return found == {(candidate.id, candidate.author, count)} and self.stripe < count

    def verify(self, manifest: Manifest) -> None:
        self.candidate.verify(manifest)
        for signed in self.slicings:
            signed.verify(manifest)
