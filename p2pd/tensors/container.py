"""What safetensors and Burnpack share: a header that says where each tensor lies in a mapped file."""

import math
import mmap
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from p2pd.core.canonical import MAX_ITEMS
from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.text import printable
from p2pd.tensors.dtypes import COMMON_NAMES, Array, numpy_dtype
from p2pd.tensors.metadata import Notes
from p2pd.tensors.state import Entry, Tensors, require_path
from p2pd.tensors.storage import Binding, Component, Contract, Layout, Resource, Role, Storage, checking

MAX_HEADER_BYTES = 64 << 20
FETCH_AGAIN = "Copy or download the file again."


def mapped(path: Path, *, copy_on_write: bool = False) -> memoryview:
    """The file's bytes, unread. They outlive its name, and no write through them reaches it."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UsageError("not_a_file", f"{path} is not an ordinary file.", "Name a tensor file.")
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return memoryview(b"")
        access = mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_READ
        return memoryview(mmap.mmap(file.fileno(), 0, access=access))


@contextmanager
def about(path: Path | str) -> Iterator[None]:
    """Say which file a failure is about."""
    try:
        yield
    except P2pdError as error:
        if error.message.startswith(str(path)):
            raise
        raise type(error)(error.reason, f"{path}: {error.message}", error.remedy) from None


def malformed(message: str) -> Refusal:
    return Refusal("malformed", message, FETCH_AGAIN)


def truncated(needed: int, held: int) -> Refusal:
    return Refusal("truncated", f"The file is truncated: it has {held:,} bytes of {needed:,}.", FETCH_AGAIN)


def header_bytes(data: memoryview, start: int, length: int) -> bytes:
    if length > MAX_HEADER_BYTES:
        raise Refusal(
            "too_large",
            f"The header claims {length:,} bytes, past the limit of {MAX_HEADER_BYTES:,}.",
            FETCH_AGAIN,
        )
    if start + length > len(data):
        raise truncated(start + length, len(data))
    return bytes(data[start : start + length])


def header_key(data: memoryview) -> tuple[bytes, int]:
    """Safetensors files with equal keys differ only in their values, so one check serves them all."""
    length = min(int.from_bytes(data[:8], "little"), MAX_HEADER_BYTES)
    return blake3(data[: 8 + length]).digest(), len(data)


def _counts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(n) is int and 0 <= n < 1 << 64 for n in value)


def read_entry(path: Any, fields: Any) -> Entry:
    """The name, dtype and shape that a file claims for a tensor, if numpy can hold such a one."""
    require_path(path)
    shown = printable(path, 200)
    if not isinstance(fields, Mapping) or not _counts(fields.get("shape")):
        raise malformed(f"{shown} has no valid shape.")
    dtype, shape = fields.get("dtype"), tuple(fields["shape"])
    if not isinstance(dtype, str) or dtype not in COMMON_NAMES:
        name = f"`{printable(dtype, 40)}`" if isinstance(dtype, str) else "none"
        raise Refusal(
            "unsupported_dtype",
            f"{shown} has the element type {name}.",
            f"p2pd reads {', '.join(COMMON_NAMES)}.",
        )
    if len(shape) > 32 or math.prod(size or 1 for size in shape) >= 1 << 59:
        raise Refusal("too_large", f"{shown} claims an impossible shape.", FETCH_AGAIN)
    return Entry(path, dtype, shape)


@dataclass(frozen=True)
class Header:
    """A table of tensors that passed the layout checks. Only `read_table` makes one."""

    data: memoryview  # the whole file
    data_start: int
    entries: dict[str, Entry]
    components: dict[str, Component]  # an empty tensor has none
    notes: Notes

    @property
    def extents(self) -> list[tuple[int, int]]:
        """Where each tensor starts and ends in the file."""
        return sorted((self.data_start + c.offset, self.data_start + c.end) for c in self.components.values())

    def views(self) -> Tensors:
        return Tensors({path: self._view(path) for path in self.entries}, *self.notes)

    def _view(self, path: str) -> Array:
        entry = self.entries[path]
        offset = self.data_start + self.components[path].offset if entry.size else 0
        return np.frombuffer(self.data, numpy_dtype(entry.dtype), entry.size, offset).reshape(entry.shape)

    def bind(self, path: str, role: Role, contract: Contract, parts: Mapping[str, str]) -> Binding:
        """Hold the stored tensors in `parts`, keyed by component id, against a weight's contract."""
        with checking(path):
            held = [self.components[p].replace(id=id_) for id_, p in parts.items() if p in self.components]
            return Binding(
                names=(path,),
                role=role,
                access="read",
                weight=True,
                shape=contract.shape,
                dtype=contract.dtype,
                storage=Storage(components=tuple(held)) if held else None,
                contract=contract,
            )


def read_table(
    table: Mapping[Any, Any], notes: Notes, data: memoryview, data_start: int, role: Role
) -> Header:
    if len(table) > MAX_ITEMS:
        raise Refusal(
            "too_large", f"The header lists {len(table):,} tensors, past the limit of {MAX_ITEMS:,}."
        )
    entries, offsets = {}, {}
    for path, fields in table.items():
        entries[path] = read_entry(path, fields)
        span = fields.get("data_offsets")
        if not _counts(span) or len(span) != 2 or span[0] > span[1]:
            raise Refusal("bad_layout", f"{printable(path, 200)} has no valid offsets.", FETCH_AGAIN)
        offsets[path] = span
    if offsets and (end := data_start + max(end for _, end in offsets.values())) > len(data):
        raise truncated(end, len(data))

    names = {path: [path] for path in entries}
    for alias, path in notes.ties.items():
        if path not in names:
            raise Refusal("bad_layout", f"{alias} is tied to {path}, which is not stored.")
        names[path].append(alias)
    resource = Resource(name="data", length=max(0, len(data) - data_start))
    components, bindings = {}, []
    for path, (start, end) in offsets.items():
        _, dtype, shape = entries[path]
        with checking(path):
            if end > start:
                components[path] = Component(resource=resource, offset=start, length=end - start, dtype=dtype)
            binding = Binding(
                names=tuple(names[path]),
                role=role,
                access="read",
                weight=False,
                shape=shape,
                dtype=dtype,
                storage=Storage(components=(components[path],)) if end > start else None,
            )
        bindings.append(binding)
    with checking():
        Layout(bindings=tuple(bindings))
    return Header(data, data_start, entries, components, notes)
