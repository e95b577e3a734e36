"""Cutting a file into hashed chunks, which makes it an artifact."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from blake3 import blake3
from pydantic import ValidationError

from p2pd.core.canonical import first_problem
from p2pd.core.descriptor import (
    DEFAULT_CHUNK_BYTES,
    MAX_CHUNK_BYTES,
    MAX_CHUNKS,
    ArtifactKind,
    Chunk,
    Descriptor,
    Format,
    Precision,
)
from p2pd.core.errors import UsageError
from p2pd.tensors import burnpack, safetensors_file
from p2pd.tensors.container import Header, header_key, mapped
from p2pd.tensors.dtypes import Progress
from p2pd.tensors.inventory import Inventory
from p2pd.tensors.state import Tensors

_HEADERS: dict[Format, Callable[[memoryview], Header]] = {
    "safetensors": safetensors_file.read_header,
    "burnpack": burnpack.read_header,
}


_KEPT_OUTLINES = 8
_Outline = tuple[list[tuple[int, int]], Precision]
_outlines: dict[object, _Outline] = {}


def _outline(data: memoryview, format: Format, chunk_bytes: int) -> _Outline:
    """Where the large tensors lie, and the precision. A run's files have the same few headers each round."""
    if format not in _HEADERS:
        return [], "full"
    key = (header_key(data), chunk_bytes) if format == "safetensors" else None
    if (outline := _outlines.get(key)) is None:
        header = _HEADERS[format](data)
        large = [(start, end) for start, end in header.extents if end - start > chunk_bytes]
        outline = large, header.views().precision
        if len(_outlines) >= _KEPT_OUTLINES:
            _outlines.clear()
        if key:
            _outlines[key] = outline
    return outline


def _boundaries(length: int, extents: list[tuple[int, int]], chunk_bytes: int) -> list[int]:
    if not 0 < chunk_bytes <= MAX_CHUNK_BYTES:
        raise UsageError(
            "bad_chunk_size",
            f"A chunk cannot hold {chunk_bytes} bytes.",
            f"Choose from 1 to {MAX_CHUNK_BYTES}.",
        )
    # A large tensor shares no chunk, so it keeps its hashes whatever happens around it.
    cuts = {0, length}.union(*extents)
    runs = [range(start, end, chunk_bytes) for start, end in pairwise(sorted(cuts))]
    if (count := sum(map(len, runs))) > MAX_CHUNKS:
        raise UsageError(
            "too_many_chunks",
            f"That makes {count:,} chunks, past the limit of {MAX_CHUNKS:,}.",
            "Choose larger chunks.",
        )
    return [*(start for run in runs for start in run), length]


class ChunkHashes(dict[tuple[int, int], str]):
    """By start and end, the hashes of chunks that were written whole, taken while they were in the cache."""

    def __init__(self, plan: safetensors_file.FilePlan) -> None:
        self._chunks = _planned_chunks(plan)

    def note(self, data: memoryview, offset: int) -> None:
        if (span := (offset, offset + len(data))) in self._chunks:
            self[span] = blake3(data).hexdigest()


@lru_cache(maxsize=_KEPT_OUTLINES)
def _planned_chunks(plan: safetensors_file.FilePlan) -> set[tuple[int, int]]:
    extents = [(offset, offset + entry.size_bytes) for entry, offset in plan.places.values()]
    large = [(start, end) for start, end in extents if end - start > DEFAULT_CHUNK_BYTES]
    return set(pairwise(_boundaries(plan.length, large, DEFAULT_CHUNK_BYTES)))


def describe(
    path: Path | memoryview,
    *,
    kind: ArtifactKind,
    schema_hash: str | None = None,
    format: Format = "safetensors",
    precision: Precision | None = None,
    head: str | None = None,
    base_head: str | None = None,
    chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    progress: Progress | None = None,
    known: ChunkHashes | None = None,
) -> Descriptor:
    """Hash a file. Unless given, the precision is read from its header. `progress` counts bytes."""
    data = mapped(path) if isinstance(path, Path) else path
    extents, own_precision = _outline(data, format, chunk_bytes)
    chunks = []
    for start, end in pairwise(_boundaries(len(data), extents, chunk_bytes)):
        hash_ = (known and known.get((start, end))) or blake3(data[start:end]).hexdigest()
        chunks.append(Chunk(hash=hash_, length=end - start))
        if progress:
            progress(end - start)
    return Descriptor(
        kind=kind,
        format=format,
        precision=precision or own_precision,
        schema_hash=schema_hash,
        head=head,
        base_head=base_head,
        length=len(data),
        chunks=tuple(chunks),
    )


def describe_model(
    source: Path | memoryview, tensors: Tensors, format: Format, kind: ArtifactKind | None = None, **rest: Any
) -> Descriptor:
    """Describe a file from outside any run, by the tensors that were read from it. `describe` gets `rest`."""
    precision = tensors.precision
    kind = kind or ("serving_head" if precision == "half" else "full_head")
    try:
        schema = Inventory.of(tensors).schema_hash
        return describe(source, kind=kind, schema_hash=schema, format=format, precision=precision, **rest)
    except ValidationError as error:
        raise UsageError("bad_descriptor", f"Not a valid descriptor: {first_problem(error)}.") from None
