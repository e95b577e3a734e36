"""What a head is merged from."""

from dataclasses import dataclass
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

    def head(self, amendments: int, weights: ArtifactRef, momentum: ArtifactRef | None = None) -> Head:
        """The head that names what merging gave."""
        return self.parent.replace(
            round=self.parent.round + 1,
            parent=self.parent.id,
            amendments=amendments,
            contributions=self.contributions,
            work=self.parent.work + sum(part.work for part in self.contributions),
            weights=weights,
            momentum=momentum,
        )
