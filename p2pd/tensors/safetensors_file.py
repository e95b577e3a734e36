"""Safetensors, read as views and written in one canonical form.

The safetensors library is not used here: it writes metadata in random order, needs every tensor in memory
to write, and cannot give numpy a bfloat16.
"""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from p2pd.core.descriptor import Precision
from p2pd.core.errors import P2pdError, Refusal
from p2pd.tensors.container import (
    FETCH_AGAIN,
    Header,
    about,
    header_bytes,
    malformed,
    mapped,
    read_table,
    truncated,
)
from p2pd.tensors.dtypes import Array, Progress, cast, ceil_div, numpy_dtype, raw, spans
from p2pd.tensors.metadata import (
    VERSION_KEY,
    Notes,
    compact_json,
    json_object,
    pack_notes,
    text_map,
    unpack_notes,
)
from p2pd.tensors.state import Entry, Tensors
from p2pd.tensors.storage import Role

INDEX_SUFFIX = ".index.json"
_METADATA = "__metadata__"
_FRAMEWORK = {"format": "pt"}  # loaders in the Hugging Face family ask for it


def read_header(data: memoryview, role: Role = "base") -> Header:
    if len(data) < 10:
        raise truncated(10, len(data))
    if data[8] != ord("{"):
        raise Refusal("wrong_format", "This is not a safetensors file.", "Check its name, or copy it again.")
    length = int.from_bytes(data[:8], "little")
    try:
        text = header_bytes(data, 8, length).decode()  # given bytes, `json` would take UTF-16 too
    except UnicodeDecodeError:
        raise malformed("The header is not UTF-8.") from None
    table = json_object(text, "The header")
    written = table.pop(_METADATA, None)
    ties, metadata = unpack_notes(written)
    metadata = {key: text for key, text in metadata.items() if (key, text) not in _FRAMEWORK.items()}
    if written and VERSION_KEY not in written:
        # safetensors' own `save_model` notes each name that it drops, with the one that it keeps.
        ties = {alias: path for alias, path in metadata.items() if path in table and alias not in table}
        metadata = {key: text for key, text in metadata.items() if key not in ties}
    header = read_table(table, Notes(ties, metadata), data, 8 + length, role)
    if spare := len(data) - header.data_start - sum(part.length for part in header.components.values()):
        raise Refusal("bad_layout", f"{spare:,} bytes of the file belong to no tensor.", FETCH_AGAIN)
    _require_standard(table, header)
    return header


def _require_standard(table: dict[str, Any], header: Header) -> None:
    """Other readers open a node's files too, so take nothing that the safetensors library would refuse."""
    seams = {0, *(part.end for part in header.components.values())}
    for path, fields in table.items():
        if unknown := sorted(fields.keys() - {"dtype", "shape", "data_offsets"}):
            raise malformed(f"{path} has the unknown field {unknown[0][:40]!a}.")
        if fields["data_offsets"][0] not in seams:
            raise Refusal("bad_layout", f"The empty tensor {path} lies inside another.", FETCH_AGAIN)


def read_file(path: Path) -> Tensors:
    with about(path):
        return read_header(mapped(path)).views()


def _weight_map(index: Path) -> dict[str, str]:
    data = mapped(index)
    document = json_object(header_bytes(data, 0, len(data)), "The index")
    return text_map(document.get("weight_map"), "weight_map")


def shard_paths(index: Path) -> list[Path]:
    names = sorted(set(_weight_map(index).values()))
    for name in names:
        if Path(name).name != name or "\0" in name or name.endswith(INDEX_SUFFIX):
            raise Refusal("bad_index", f"The shard {name} is not a tensor file beside the index.")
        if not (index.parent / name).is_file():
            raise P2pdError("missing_shard", f"The shard {name} is missing.", "Put it beside the index.")
    return [index.parent / name for name in names]


def join_shards(index: Path, shards: Mapping[Path, Tensors]) -> Tensors:
    stored: dict[str, Array] = {}
    ties: dict[str, str] = {}
    metadata: dict[str, str] = {}
    for shard in shards.values():
        if twice := sorted(path for path in shard if path in stored or path in ties):
            raise Refusal("bad_index", f"{twice[0]} is in two shards.", "Use the shards of one checkpoint.")
        stored |= shard.stored
        ties |= shard.ties
        metadata |= shard.metadata
    for path, name in _weight_map(index).items():
        if path not in shards[index.parent / name]:
            raise Refusal("bad_index", f"{path} is not in {name}.", "Use the shards of one checkpoint.")
    return Tensors(stored, ties, metadata)


def plan(
    entries: Iterable[Entry], ties: Mapping[str, str], metadata: Mapping[str, str]
) -> tuple[bytes, dict[Entry, int]]:
    """The canonical header, and where each tensor starts in the file, in file order."""
    table: dict[str, object] = {_METADATA: pack_notes(ties, _FRAMEWORK | dict(metadata))}
    offsets, end = {}, 0
    # The widest elements come first, so that each tensor is aligned with no padding.
    for entry in sorted(entries, key=lambda entry: (-numpy_dtype(entry.dtype).itemsize, entry.path)):
        if entry.path in table:
            raise P2pdError("bad_name", f"The name {entry.path} is taken.", "Rename the tensor.")
        offsets[entry], end = end, end + entry.size_bytes
        table[entry.path] = {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "data_offsets": (offsets[entry], end),
        }
    text = compact_json(table).encode()
    text = text.ljust(ceil_div(len(text), 8) * 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {entry: len(header) + offset for entry, offset in offsets.items()}


def write(file: IO[bytes], tensors: Tensors, precision: Precision, progress: Progress | None) -> None:
    header, offsets = plan(tensors.entries_at(precision), tensors.ties, tensors.metadata)
    file.write(header)
    for entry in offsets:
        file.writelines(tensors.blocks(entry, progress))


class FilePlan:
    """A canonical file, before it is written."""

    def __init__(
        self,
        entries: Iterable[Entry],
        ties: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.header, offsets = plan(entries, ties or {}, metadata or {})
        self.places = {entry.path: (entry, offset) for entry, offset in offsets.items()}
        self.sizes = {entry.path: entry.size for entry in offsets}
        self.length = len(self.header) + sum(entry.size_bytes for entry in offsets)


class Writer:
    """Writes a canonical file whose tensors arrive in pieces, in any order and from any thread.

    A failure removes the file. To keep an existing one safe, give it a path from `files.replacing`.
    """

    def __init__(
        self,
        path: Path,
        entries: Iterable[Entry] | FilePlan,
        ties: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        *,
        on_write: Callable[[memoryview, int], None] | None = None,
    ) -> None:
        """An existing file is overwritten in place. `on_write` is shown each run of bytes, and its offset."""
        self._path = path
        self._on_write = on_write
        planned = entries if isinstance(entries, FilePlan) else FilePlan(entries, ties, metadata)
        self._header, self._places, self._missing = planned.header, planned.places, dict(planned.sizes)
        self._length = planned.length
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._file = self._path.open("r+b" if self._path.is_file() else "wb", buffering=0)
        return self

    def put(self, path: str, values: Array, start: int = 0) -> None:
        """Write values from the flat index `start` on, rounded to the entry's dtype."""
        entry, offset = self._places[path]
        flat = np.asarray(values, order="C").reshape(-1)
        if start + flat.size > entry.size:
            raise ValueError(f"{path} has {entry.size} values, not {start + flat.size}")
        for first, last in spans(flat.size, 1 << 20):
            block = cast(flat[first:last], entry.dtype, path)
            self._write(raw(block), offset + (start + first) * block.itemsize)
        with self._lock:
            self._missing[path] -= flat.size

    def put_bytes(self, runs: Iterable[tuple[memoryview, int]], counts: Mapping[str, int]) -> None:
        """Write each run of bytes at its offset. Together they hold so many values of each entry."""
        for data, offset in runs:
            self._write(data, offset)
        with self._lock:
            for path, count in counts.items():
                self._missing[path] -= count

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        whole = False
        try:
            with self._file:
                if error is not None:
                    return
                if unfinished := [path for path, count in self._missing.items() if count]:
                    raise ValueError(f"{unfinished[0]} was not written exactly once")
                self._write(memoryview(self._header), 0)
                if self._path.stat().st_size > self._length:
                    self._file.truncate(self._length)
            whole = True
        finally:
            if not whole and self._path.is_file():
                self._path.unlink()

    def _write(self, data: memoryview, offset: int) -> None:
        if self._on_write:
            self._on_write(data, offset)
        # Not a writable map: there a full disk is SIGBUS, and here it is an OSError.
        while data:
            written = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[written:], offset + written
