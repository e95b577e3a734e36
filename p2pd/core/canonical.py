"""Canonical msgpack, the ids made from it, and the base class of every record."""

import re
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import msgpack
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from p2pd.core.errors import Refusal
from p2pd.core.text import printable

MAX_RECORD_BYTES = 32 << 20
MAX_ITEMS = 1 << 20
_UNION_MEMBER = re.compile(r"^constrained-|\[")

Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=200)]


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [_sorted(item) for item in value]
    return value


def pack(value: Any) -> bytes:
    """One encoding per value: sorted keys, the shortest integers, 64-bit floats."""
    return bytes(msgpack.packb(_sorted(value)))


def unpack(data: bytes) -> Any:
    if len(data) > MAX_RECORD_BYTES:
        raise Refusal("too_large", f"A record of {len(data)} bytes is past the limit of {MAX_RECORD_BYTES}.")
    try:
        return msgpack.unpackb(
            data, use_list=False, max_array_len=min(MAX_ITEMS, len(data)), max_map_len=256, max_ext_len=0
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise Refusal("malformed", f"Not valid msgpack: {printable(repr(error), 200)}.") from None


def digest(domain: str, value: Any) -> str:
    """The id of `value`. The domain keeps one kind of record from passing as another."""
    return blake3(f"p2pd/1/{domain}\0".encode() + pack(value)).hexdigest()


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_input=False, include_url=False)[0]
    # pydantic also lists which member of a union it tried, as in "constrained-str".
    where = ".".join(str(part) for part in problem["loc"] if not _UNION_MEMBER.search(str(part)))
    text = problem["msg"].removeprefix("Value error, ")
    return printable(f"{where}: {text}" if where else text, 300)


def added() -> Any:
    """The default of a field that release 0.1.0 lacks. Without a value it is left out of JSON too."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Record(BaseModel):
    """An immutable value that is checked alike when constructed and when decoded.

    Fields that are None are left out of the encoding. So a field added in a later release must default
    to None, or the ids of stored records would change. Unknown fields are refused, so a new one goes only
    to peers that speak a newer version of the wire.
    """

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def encode(self) -> bytes:
        return pack(self.model_dump(exclude_none=True))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(unpack(data))
        except ValidationError as error:
            raise Refusal("malformed", f"Not a valid {cls.__name__}: {first_problem(error)}.") from None

    def replace(self, **changes: Any) -> Self:
        """A changed copy. Unlike `model_copy` it validates, and does not carry a cached id over."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)


class Addressed(Record):
    """A record that is named by its content."""

    domain: ClassVar[str]

    @cached_property
    def id(self) -> str:
        return digest(self.domain, self.model_dump(exclude_none=True))
