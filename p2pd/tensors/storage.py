"""Where a tensor's bytes lie, and the checks that they pass before anything reads them.

A logical weight may be several physical components: a quantised one is packed values, scales, and zero
points or a codebook. Each record validates when it is made or decoded, so an invalid one cannot exist.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from p2pd.core.canonical import Count, Name, Record, first_problem
from p2pd.core.errors import Refusal
from p2pd.core.genesis import TensorPath
from p2pd.core.text import printable
from p2pd.tensors.dtypes import COMMON_NAMES, numpy_dtype

Role = Literal["base", "parent", "candidate", "output"]


def _known(dtype: str) -> str:
    if dtype not in COMMON_NAMES:
        raise ValueError(f"{dtype[:40]!r} is no element type that p2pd knows")
    return dtype


Dtype = Annotated[str, AfterValidator(_known)]
Shape = Annotated[tuple[Count, ...], Field(max_length=32)]
U64 = Annotated[int, Field(ge=0, lt=1 << 64)]


class Resource(Record):
    """Something that holds bytes, such as the data section of a file."""

    name: Name
    length: U64


class Component(Record):
    """A run of values of one type in a resource."""

    id: Name | None = None
    resource: Resource
    offset: U64
    length: U64
    dtype: Dtype

    @property
    def end(self) -> int:
        return self.offset + self.length

    @model_validator(mode="after")
    def _lies_in_its_resource(self) -> Self:
        size = numpy_dtype(self.dtype).itemsize
        if self.length == 0:
            raise ValueError("a component cannot have zero length")
        if self.end >= 1 << 64:
            raise ValueError("the component ends past 2^64")
        if self.end > self.resource.length:
            raise ValueError(f"it ends at byte {self.end}, past the {self.resource.length} of its resource")
        for what, value in (("offset", self.offset), ("length", self.length)):
            if value % size:
                raise ValueError(f"misaligned: {what} {value} is no multiple of {self.dtype}'s {size} bytes")
        return self


def _place(component: Component) -> tuple[str, int]:
    return component.resource.name, component.offset


def _require_one_length_each(components: Iterable[Component]) -> None:
    lengths: dict[str, int] = {}
    for component in components:
        resource = component.resource
        if lengths.setdefault(resource.name, resource.length) != resource.length:
            raise ValueError(f"the resource {resource.name} has two lengths")


class Storage(Record):
    """Components, ordered by resource and offset."""

    components: Annotated[tuple[Component, ...], Field(min_length=1)]

    @field_validator("components")
    @classmethod
    def _distinct_and_ordered(cls, components: tuple[Component, ...]) -> tuple[Component, ...]:
        if len(components) == 1:
            return components
        ids = [component.id for component in components]
        if None in ids:
            raise ValueError("each of several components needs an id")
        if len(set(ids)) < len(ids):
            raise ValueError("component ids must be unique")
        _require_one_length_each(components)
        ordered = tuple(sorted(components, key=_place))
        for first, second in pairwise(ordered):
            if first.resource == second.resource and second.offset < first.end:
                raise ValueError(f"the components {first.id} and {second.id} overlap")
        return ordered

    @property
    def resources(self) -> tuple[Resource, ...]:
        return tuple(dict.fromkeys(component.resource for component in self.components))

    @property
    def total_bytes(self) -> int:
        return sum(component.length for component in self.components)


class ComponentSpec(Record):
    """What a contract demands of one component."""

    id: Name
    dtype: Dtype
    length: Annotated[U64, Field(gt=0)]

    @classmethod
    def of(cls, id_: str, dtype: str, count: int) -> Self:
        return cls(id=id_, dtype=dtype, length=count * numpy_dtype(dtype).itemsize)


class Contract(Record):
    """The logical tensor that a weight's components stand for."""

    shape: Shape
    dtype: Dtype
    pieces: Annotated[tuple[ComponentSpec, ...], Field(min_length=1)]

    @field_validator("pieces")
    @classmethod
    def _distinct_and_ordered(cls, pieces: tuple[ComponentSpec, ...]) -> tuple[ComponentSpec, ...]:
        if len({piece.id for piece in pieces}) < len(pieces):
            raise ValueError("component ids must be unique")
        if any(piece.length % numpy_dtype(piece.dtype).itemsize for piece in pieces):
            raise ValueError("a component's length is no multiple of its element size")
        return tuple(sorted(pieces, key=lambda piece: piece.id))


class Binding(Record):
    """One stored tensor, under every name that is tied to it. An empty tensor has no storage."""

    names: Annotated[tuple[TensorPath, ...], Field(min_length=1)]
    role: Role
    access: Literal["read", "write", "read_write"]
    weight: bool
    shape: Shape
    dtype: Dtype
    storage: Storage | None = None
    contract: Contract | None = None

    @model_validator(mode="after")
    def _access_suits_the_role(self) -> Self:
        if self.role == "output" and self.access == "read":
            raise ValueError("an output must be writable")
        if self.role != "output" and self.access == "write":
            raise ValueError("an input must be readable")
        return self

    @model_validator(mode="after")
    def _storage_suits_the_tensor(self) -> Self:
        components = self.storage.components if self.storage else ()
        if not self.weight and (self.contract or len(components) > 1):
            raise ValueError("only a weight may be composite or carry a contract")
        if self.contract:
            self._keeps(self.contract, components)
            return self
        if len(components) > 1:
            raise ValueError("a composite weight needs a contract")
        if components and components[0].dtype != self.dtype:
            raise ValueError(f"a tensor of {self.dtype} is stored as {components[0].dtype}")
        span = math.prod(self.shape) * numpy_dtype(self.dtype).itemsize
        if span != (held := self.storage.total_bytes if self.storage else 0):
            raise ValueError(f"{self.dtype} {list(self.shape)} takes {span} bytes, but {held} are stored")
        return self

    def _keeps(self, contract: Contract, components: tuple[Component, ...]) -> None:
        if (self.dtype, self.shape) != (contract.dtype, contract.shape):
            raise ValueError(
                f"it is {self.dtype} {list(self.shape)}, "
                f"but its contract says {contract.dtype} {list(contract.shape)}"
            )
        held = {component.id or "": component for component in components}
        if sorted(held) != (ids := [piece.id for piece in contract.pieces]):
            raise ValueError(f"it has the components {sorted(held)}, but its contract says {ids}")
        for piece in contract.pieces:
            component = held[piece.id]
            if (component.dtype, component.length) != (piece.dtype, piece.length):
                raise ValueError(
                    f"{piece.id} is {component.length} bytes of {component.dtype}, "
                    f"but its contract says {piece.length} of {piece.dtype}"
                )


class Layout(Record):
    """All tensors of a file or an operation. No input shares bytes with another binding."""

    version: Literal[1] = 1
    bindings: tuple[Binding, ...]

    @model_validator(mode="after")
    def _inputs_share_nothing(self) -> Self:
        names = Counter((binding.role, name) for binding in self.bindings for name in binding.names)
        if repeated := [name for (_, name), count in names.items() if count > 1]:
            raise ValueError(f"{repeated[0]} is bound twice")
        owned = [(c, b) for b in self.bindings if b.storage for c in b.storage.components]
        _require_one_length_each(component for component, _ in owned)
        # For each resource, the input and the output that reach furthest so far.
        furthest: dict[tuple[str, bool], tuple[int, str]] = {}
        for component, binding in sorted(owned, key=lambda pair: _place(pair[0])):
            resource, is_input = component.resource.name, binding.role != "output"
            for other_is_input in (True, False) if is_input else (True,):
                end, other = furthest.get((resource, other_is_input), (0, ""))
                if component.offset < end:
                    raise ValueError(f"{other} and {binding.names[0]} overlap")
            key = resource, is_input
            furthest[key] = max(furthest.get(key, (0, "")), (component.end, binding.names[0]))
        return self


@contextmanager
def checking(path: str = "") -> Iterator[None]:
    """Turn a failed layout check into a refusal that names the tensor."""
    try:
        yield
    except ValidationError as error:
        where = f" of {printable(path, 200)}" if path else ""
        raise Refusal("bad_layout", f"The layout{where} is invalid: {first_problem(error)}.") from None
