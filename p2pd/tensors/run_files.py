"""Opening a run's weights, momentum and deltas.

Every file of one kind has the same header, so that is worked out once, and not parsed again each round.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import Codec as CodecName
from p2pd.tensors import safetensors_file
from p2pd.tensors.codecs import Source
from p2pd.tensors.container import header_key, mapped
from p2pd.tensors.delta import codec_for, delta_plan, places, require_codec, require_storage
from p2pd.tensors.dtypes import Array, numpy_dtype
from p2pd.tensors.safetensors_file import FilePlan
from p2pd.tensors.state import Entry
from p2pd.tensors.storage import Role

_KEPT = 8  # layouts, and other writers' headers for each


def float32_entries(specs: Sequence[TensorSpec]) -> list[Entry]:
    return [Entry(spec.path, "F32", spec.shape) for spec in specs]


def column_of(component: str) -> int:
    """In a table of offsets."""
    return 0 if component == "values" else 1


class FileLayout:
    """One kind of file: a delta in some codec, or without one, float32 tensors.

    A table of offsets has a row for each tensor: where its values begin, and where its groups' scales do.
    """

    def __init__(self, specs: tuple[TensorSpec, ...], codec: CodecName | None) -> None:
        entries, metadata = delta_plan(specs, codec) if codec else (float32_entries(specs), {})
        self.specs, self.codec = specs, codec
        self.plan = FilePlan(entries, metadata=metadata)
        self.rows = {spec.path: row for row, spec in enumerate(specs)}
        self.stored = places(specs, codec or "fp32")
        self.offsets = self._table({path: offset for path, (_, offset) in self.plan.places.items()})
        self._own_key = header_key(memoryview(self.plan.header))[0], self.plan.length
        self._others: dict[tuple[bytes, int], Array] = {}

    def open(self, path: Path, role: Role) -> "RunFileView":
        data = mapped(path)
        if (key := header_key(data)) == self._own_key:
            return RunFileView(self, data, self.offsets)
        if (offsets := self._others.get(key)) is None:
            offsets = self._checked(data, role)
            self._others = (self._others if len(self._others) < _KEPT else {}) | {key: offsets}
        return RunFileView(self, data, offsets)

    def _checked(self, data: memoryview, role: Role) -> Array:
        header = safetensors_file.read_header(data, role)
        if self.codec:
            require_codec(header, self.codec)
        require_storage(header, self.specs, self.codec or "fp32", role)
        return self._table(
            {path: header.data_start + each.offset for path, each in header.components.items()}
        )

    def _table(self, starts: Mapping[str, int]) -> Array:
        rows = [[0, 0] for _ in self.specs]
        for row, spec in zip(rows, self.specs, strict=True):
            for component, (path, start, _) in self.stored[spec.path].items():
                value_bytes = numpy_dtype(self.plan.places[path][0].dtype).itemsize
                row[column_of(component)] = starts.get(path, 0) + start * value_bytes  # an empty one has none
        return np.array(rows, np.int64).reshape(-1, 2)


class RunFileView(Mapping[str, Source]):
    """A mapped file whose layout has been checked. It gives a decoder for each tensor."""

    def __init__(self, layout: FileLayout, data: memoryview, offsets: Array) -> None:
        self.layout = layout
        self.data = np.frombuffer(data, np.uint8)
        self.offsets = offsets
        self._sources: dict[str, Source] = {}

    def __getitem__(self, path: str) -> Source:
        if path not in self._sources:
            self._sources[path] = self._source(path)
        return self._sources[path]

    def _source(self, path: str) -> Source:
        layout, components = self.layout, {}
        row = layout.rows[path]
        for component, (stored, start, stop) in layout.stored[path].items():
            dtype = numpy_dtype(layout.plan.places[stored][0].dtype)
            offset = self.offsets[row, column_of(component)]
            components[component] = np.frombuffer(self.data, dtype, stop - start, offset)
        return Source(codec_for(layout.specs[row], layout.codec or "fp32"), components)

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.rows)

    def __len__(self) -> int:
        return len(self.layout.rows)


class Float32View(Mapping[str, Array]):
    """The flat tensors of a file without a codec."""

    def __init__(self, file: RunFileView) -> None:
        self.file = file

    def __getitem__(self, path: str) -> Array:
        return self.file[path].components["values"]

    def __iter__(self) -> Iterator[str]:
        return iter(self.file)

    def __len__(self) -> int:
        return len(self.file)


_layouts: list[FileLayout] = []
_layouts_lock = threading.Lock()


def layout_of(specs: Sequence[TensorSpec], codec: CodecName | None = None) -> FileLayout:
    """Not `lru_cache`: hashing the specs takes long, and comparing the very same ones does not."""
    wanted = tuple(specs)
    with _layouts_lock:
        for layout in _layouts:
            if layout.codec == codec and layout.specs == wanted:
                layout.specs = wanted  # they may only have been equal
                return layout
        _layouts[:] = [FileLayout(wanted, codec), *_layouts[: _KEPT - 1]]
        return _layouts[0]


def open_float32(path: Path, specs: Sequence[TensorSpec]) -> Float32View:
    return Float32View(layout_of(specs).open(path, "parent"))


def open_delta(path: Path, specs: Sequence[TensorSpec], codec: CodecName) -> RunFileView:
    return layout_of(specs, codec).open(path, "candidate")
