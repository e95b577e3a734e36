"""What a head is merged from."""

from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Self

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.records import Contribution, Head, SignedCandidate, SignedHead


@dataclass(frozen=True, slots=True)
class Recipe:
    parent: Head
    contributions: tuple[Contribution, ...]
    candidates: tuple[SignedCandidate, ...]

    @classmethod
    def of(cls, signed: SignedHead, parent: Head) -> Self:
        return cls(parent, signed.head.contributions, signed.candidates)

    @property
    def inputs(self) -> tuple[ArtifactRef, ...]:
        return (*self.parent.artifacts, *(signed.candidate.delta for signed in self.candidates))

    @property
    def work(self) -> int:
        return sum(part.work for part in self.contributions)

    @property
    def clock_s(self) -> float | None:
        """The medians here and in `passes` lean to the side on which one author cannot end the run."""
        clocks = self._by_author("clock_s")
        return max(self.parent.clock_s or 0.0, median_low(clocks)) if clocks else self.parent.clock_s

    @property
    def passes(self) -> float | None:
        """Added up round by round, so that data which comes or goes never turns a run's progress back."""
        sizes = self._by_author("pass_work")
        return (self.parent.passes or 0.0) + self.work / median_high(sizes) if sizes else self.parent.passes

    def head(self, amendments: int, weights: ArtifactRef, momentum: ArtifactRef | None = None) -> Head:
        """The head that names what merging gave."""
        return self.parent.replace(
            round=self.parent.round + 1,
            parent=self.parent.id,
            amendments=amendments,
            contributions=self.contributions,
            work=self.parent.work + self.work,
            weights=weights,
            momentum=momentum,
            passed_over=None,
            clock_s=self.clock_s,
            passes=self.passes,
        )

    def _by_author(self, field: str) -> list[float]:
        """Each author's greatest figure."""
        greatest: dict[str, float] = {}
        for candidate in (signed.candidate for signed in self.candidates):
            if (figure := getattr(candidate, field)) is not None:
                greatest[candidate.author] = max(figure, greatest.get(candidate.author, figure))
        return list(greatest.values())
