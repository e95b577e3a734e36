"""What a head is merged from, and everything in its record that follows from that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high, median_low
from typing import Any, Self

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.presence import SignedPresence
from p2pd.core.records import Contribution, Head, Join, SignedBranch, SignedCandidate, SignedHead
from p2pd.core.stripes import PlanTerm, SignedReduction, Stripe, StripePlan
from p2pd.core.tally import AuthorTally, Tally


def join_of(branch: Head, tally: Tally, work: int) -> Join | None:
    """What a branch would add to a chain with this tally and total work. None if nothing."""
    theirs = sum(branch.counted.work_beyond(tally).values())
    ours = sum(tally.work_beyond(branch.counted).values())
    # A tally holds work as it was claimed. The totals hold it after the caps.
    gained = min(theirs, branch.work - (work - ours))
    if gained <= 0 or branch.work > work:
        return None
    return Join(head=branch.id, work=gained, own_work=min(ours, work))


def join_reach(join: Join, travel: float, work: int, round_: int) -> float:
    """How far a chain with these totals usually moves, in the work that the two sides did apart."""
    return travel * max((join.work + join.own_work) / work, 1 / round_)


def plan_of(
    parent_id: str, contributions: Sequence[Contribution], candidates: Sequence[SignedCandidate], count: int
) -> StripePlan:
    norms = {signed.candidate.id: signed.candidate.norm for signed in candidates}
    terms = (
        PlanTerm(
            author=part.author,
            candidates=part.candidates,
            norms=tuple(norms[id_] for id_ in part.candidates),
            weight=part.weight,
            scale=part.scale,
        )
        for part in contributions
    )
    return StripePlan(parent=parent_id, count=count, terms=tuple(terms))


def step_inputs(stripes: Sequence[Stripe] | None, candidates: Sequence[SignedCandidate]) -> list[ArtifactRef]:
    """What the outer step reads, besides the parent."""
    if stripes:
        return [stripe.artifact for stripe in stripes]
    return [signed.candidate.delta for signed in candidates]


@dataclass(frozen=True)
class Recipe:
    parent: Head
    contributions: tuple[Contribution, ...]
    candidates: tuple[SignedCandidate, ...]
    branches: tuple[SignedBranch, ...] = ()  # joined in this order, after the candidates are merged
    presences: tuple[SignedPresence, ...] = ()
    stripes: tuple[Stripe, ...] = ()  # if any, they stand in for the candidates' deltas
    reductions: tuple[SignedReduction, ...] = ()

    @classmethod
    def of(cls, signed: SignedHead, parent: Head) -> Self:
        more = signed.branches or (), signed.presences or ()
        striped = signed.head.stripes or (), signed.reductions or ()
        return cls(parent, signed.head.contributions, signed.candidates, *more, *striped)

    @property
    def inputs(self) -> tuple[ArtifactRef, ...]:
        joined = (ref for branch in self.branches for ref in branch.head.artifacts)
        return (*self.parent.artifacts, *step_inputs(self.stripes, self.candidates), *joined)

    @property
    def joins(self) -> tuple[Join, ...]:
        """Of those branches that add anything."""
        return self._counted[1] if self.branches else ()

    @property
    def tally(self) -> Tally:
        return self._counted[0]

    @property
    def work(self) -> int:
        """The whole chain's."""
        merged = sum(part.work for part in self.contributions)
        return self.parent.work + merged + sum(join.work for join in self.joins)

    @cached_property
    def travel(self) -> float:
        norms = {signed.candidate.id: signed.candidate.norm for signed in self.candidates}
        weighted = (
            part.weight * part.scale * norms[id_] for part in self.contributions for id_ in part.candidates
        )
        mean = math.fsum(weighted) / math.fsum(part.weight for part in self.contributions)
        return (self.parent.travel or 0.0) + mean

    def reach(self, join: Join) -> float:
        return join_reach(join, self.travel, self.work, self.parent.round + 1)

    def figures(self) -> dict[str, Any]:
        """The fields that protocol 2 adds to a head, as far as they follow from this recipe."""
        if self.parent.version == 1:
            return {}
        # These medians lean to the side on which one author cannot end the run.
        clock_s, passes = self.parent.clock_s, self.parent.passes
        if clocks := self._by_author("clock_s"):
            clock_s = max(clock_s or 0.0, median_low(clocks))
        if sizes := self._by_author("pass_work"):
            # Added up round by round, so that data which comes or goes never turns the progress back.
            passes = (passes or 0.0) + (self.work - self.parent.work) / median_high(sizes)
        return {
            "tally": self.tally,
            "joins": self.joins or None,
            "presences": tuple(signed.presence.id for signed in self.presences) or None,
            "travel": self.travel,
            "clock_s": clock_s,
            "passes": passes,
        }

    def head(self, weights: ArtifactRef, momentum: ArtifactRef | None = None, **said: Any) -> Head:
        """The head that names what merging gave. `said` has the fields that are the proposer's to choose."""
        return self.parent.replace(
            round=self.parent.round + 1,
            parent=self.parent.id,
            contributions=self.contributions,
            work=self.work,
            weights=weights,
            momentum=momentum,
            stripes=self.stripes or None,
            **{"passed_over": None} | self.figures() | said,
        )

    @cached_property
    def _counted(self) -> tuple[Tally, tuple[Join, ...]]:
        round_ = self.parent.round + 1
        more = [
            AuthorTally.of(credential, spans=(c.span,), work=c.work, left=c.last)
            for c, credential in ((signed.candidate, signed.credential) for signed in self.candidates)
        ]
        for signed in self.presences:
            if signed.presence.done_at is not None:
                more.append(AuthorTally.of(signed.credential, done_at=signed.presence.done_at))
        tally, joins = self.parent.counted.plus(more, round_), []
        work = self.parent.work + sum(part.work for part in self.contributions)
        for branch in self.branches:
            if join := join_of(branch.head, tally, work):
                tally, work = tally.plus(branch.head.counted.authors, round_), work + join.work
                joins.append(join)
        return tally, tuple(joins)

    def _by_author(self, field: str) -> list[float]:
        """Each author's greatest figure."""
        greatest: dict[str, float] = {}
        for candidate in (signed.candidate for signed in self.candidates):
            if (figure := getattr(candidate, field)) is not None:
                greatest[candidate.author] = max(figure, greatest.get(candidate.author, figure))
        return list(greatest.values())
