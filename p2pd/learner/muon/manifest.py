"""The description of a model that optimizer state belongs to."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import model_validator

from p2pd.core.canonical import Addressed, Count, Record
from p2pd.learner.muon.weights import Weight, dtype_name

VERSION = 1


class ManifestEntry(Record):
    """One parameter, under the first of its names."""

    id: str
    shape: tuple[Count, ...]
    dtype: str
    selected: bool
    trainable: bool
    tied: tuple[str, ...]


class MuonManifest(Addressed):
    """Every parameter once, sorted by id. Shapes are whole, so it is the same on any number of ranks."""

    domain = "muon-manifest"

    version: Literal[1]
    parameters: tuple[ManifestEntry, ...]

    @model_validator(mode="after")
    def _sorted_once(self) -> Self:
        ids = [entry.id for entry in self.parameters]
        if ids != sorted(set(ids)):
            raise ValueError("parameters must be listed once each, sorted by id")
        return self

    @classmethod
    def of(cls, weights: list[Weight], selected: Collection[str]) -> Self:
        entries = tuple(
            ManifestEntry(
                id=weight.id,
                shape=tuple(weight.parameter.shape),
                dtype=dtype_name(weight.parameter.dtype),
                selected=weight.id in selected,
                trainable=weight.parameter.requires_grad,
                tied=weight.roles[1:],
            )
            for weight in weights
        )
        return cls(version=1, parameters=entries)

    def difference(self, actual: "MuonManifest") -> str | None:
        """The first way in which `actual` departs from this manifest, in words."""
        found = {entry.id: entry for entry in actual.parameters}
        for entry in self.parameters:
            other = found.pop(entry.id, None)
            if other is None:
                return f"{entry.id} is missing"
            if vars(other) != vars(entry):
                field = next(field for field, value in entry if getattr(other, field) != value)
                return f"{entry.id} has {field} {getattr(other, field)} in place of {getattr(entry, field)}"
        return f"{min(found)} is new" if found else None
