"""Which tensors a model has, and the two hashes that let peers compare models without their values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from p2pd.core.canonical import digest
from p2pd.core.errors import P2pdError
from p2pd.core.genesis import TensorSpec
from p2pd.tensors.dtypes import dtype_name, kind_of
from p2pd.tensors.state import Tensors


def _in_order(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    return sorted(specs, key=lambda spec: spec.path)


def exchanged(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in _in_order(specs) if spec.role != "frozen" and spec.tied_to is None]


def schema_hash(specs: Iterable[TensorSpec]) -> str:
    """Covers the path, kind, shape and count of every tensor, and no value or precision."""
    return digest("schema", [(s.path, s.kind, s.shape, math.prod(s.shape)) for s in _in_order(specs)])


def layout_hash(specs: Iterable[TensorSpec]) -> str:
    """Covers the path and shape of the float tensors that are exchanged."""
    return digest("layout", [(spec.path, spec.shape) for spec in exchanged(specs)])


def _difference(expected: TensorSpec | None, actual: TensorSpec | None, roles: bool) -> str | None:
    if actual is None:
        return "is missing"
    if expected is None:
        return "is not expected"
    if expected.shape != actual.shape:
        return f"has the shape {list(actual.shape)}, but {list(expected.shape)} is expected"
    if expected.kind != actual.kind:
        return f"is {actual.kind}, but {expected.kind} is expected"
    if roles and expected.tied_to != actual.tied_to:
        return f"is tied to {actual.tied_to or 'nothing'}, not to {expected.tied_to or 'nothing'}"
    if roles and expected.role != actual.role:
        return f"is {actual.role}, but {expected.role} is expected"
    return None


def differences(
    expected: Iterable[TensorSpec], actual: Iterable[TensorSpec], *, roles: bool = True
) -> dict[str, str]:
    """How each path differs, in words. `roles` also compares what is trained and what is tied."""
    left, right = ({spec.path: spec for spec in specs} for specs in (expected, actual))
    found = {path: _difference(left.get(path), right.get(path), roles) for path in sorted(left | right)}
    return {path: text for path, text in found.items() if text}


def summary(found: dict[str, str]) -> str:
    path, text = next(iter(found.items()))
    more = len(found) - 1
    verb = "differs" if more == 1 else "differ"
    return f"{path} {text}; {more} more {verb}." if more else f"{path} {text}."


def require_same(expected: Sequence[TensorSpec], actual: Sequence[TensorSpec], *, roles: bool = True) -> None:
    if found := differences(expected, actual, roles=roles):
        raise P2pdError(
            "tensor_mismatch", f"The tensor {summary(found)}", "Use the same model and adapter settings."
        )


@dataclass(frozen=True)
class Inventory:
    """Every name of a model, in path order."""

    specs: tuple[TensorSpec, ...]

    @classmethod
    def of(cls, tensors: Tensors) -> Self:
        """A file does not say what is trained, so every float tensor counts as exchanged."""
        specs = []
        for path, array in tensors.items():
            kind = kind_of(dtype_name(array))
            specs.append(
                TensorSpec(
                    path=path,
                    kind=kind,
                    shape=array.shape,
                    role="trainable" if kind == "float" else "frozen",
                    tied_to=tensors.ties.get(path),
                )
            )
        return cls(tuple(specs))

    @property
    def counts(self) -> dict[str, int]:
        return {spec.path: math.prod(spec.shape) for spec in self.specs}

    @property
    def tensor_count(self) -> int:
        return len(self.specs)

    @property
    def scalar_count(self) -> int:
        """Tied tensors count once."""
        return sum(math.prod(spec.shape) for spec in self.specs if spec.tied_to is None)

    @cached_property
    def schema_hash(self) -> str:
        return schema_hash(self.specs)

    @cached_property
    def layout_hash(self) -> str:
        return layout_hash(self.specs)
