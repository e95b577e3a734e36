"""A model's tensors by name: what every format is read into and written from."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from p2pd.core.descriptor import Precision
from p2pd.core.errors import Refusal
from p2pd.tensors.dtypes import Array, Progress, cast, dtype_name, kind_of, numpy_dtype, raw, spans

MAX_PATH = 1024
COPY_BLOCK = 1 << 18  # values that are converted or checked at once
# An NF4 weight's contract fixes these as float32, at any precision.
NF4_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_NF4_FLOATS = tuple(f".{part}" for part in NF4_PARTS)


class Entry(NamedTuple):
    """A tensor without its values. `dtype` is a safetensors name, such as "F32"."""

    path: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize


def require_path(path: object) -> None:
    if not isinstance(path, str) or not 0 < len(path) <= MAX_PATH:
        raise Refusal("malformed", f"A tensor's name must be text of 1 to {MAX_PATH} characters.")
    try:
        path.encode()
    except UnicodeEncodeError:
        raise Refusal("malformed", f"The tensor name {path!a} is not valid Unicode.") from None


def _plain(value: Array) -> Array:
    array = np.asarray(value, order="C")
    return array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array


class Tensors(Mapping[str, Array]):
    """Contiguous arrays in path order. A name in `ties` gives the same array as the name it is tied to."""

    def __init__(
        self,
        stored: Mapping[str, Array],
        ties: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        for path in (*stored, *(ties or ())):
            require_path(path)
        self.stored = {path: _plain(stored[path]) for path in sorted(stored)}
        self.ties = dict(sorted((ties or {}).items()))
        self.metadata = dict(sorted((metadata or {}).items()))
        self.entries = tuple(Entry(path, dtype_name(a, path), a.shape) for path, a in self.stored.items())
        for alias, path in self.ties.items():
            if alias in self.stored or path not in self.stored:
                raise Refusal("bad_layout", f"{alias} is tied to {path}, so only the latter must be stored.")

    @classmethod
    def of(cls, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> Self:
        """Tie the names whose arrays are the very same memory."""
        if isinstance(arrays, cls) and metadata is None:
            return arrays
        arrays = {path: np.asarray(array) for path, array in arrays.items()}
        groups: dict[object, list[str]] = defaultdict(list)
        for path, array in arrays.items():
            require_path(path)
            place = (array.ctypes.data, array.dtype, array.shape, array.strides) if array.size else id(array)
            groups[place].append(path)
        stored, ties = {}, dict[str, str]()
        for paths in groups.values():
            # transformers expects the embedding in the file, and ties the output head to it.
            kept, *aliases = sorted(paths, key=lambda path: (path.endswith("lm_head.weight"), path))
            stored[kept] = arrays[kept]
            ties |= dict.fromkeys(aliases, kept)
        return cls(stored, ties, metadata)

    def __getitem__(self, path: str) -> Array:
        return self.stored[self.ties.get(path, path)]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted([*self.stored, *self.ties]))

    def __len__(self) -> int:
        return len(self.stored) + len(self.ties)

    def __repr__(self) -> str:
        return f"<Tensors: {len(self)} names, {self.size:,} stored values>"

    @property
    def size(self) -> int:
        return sum(array.size for array in self.stored.values())

    @property
    def precision(self) -> Precision:
        has_floats = any(kind_of(entry.dtype) == "float" for entry in self.entries)
        return "half" if has_floats and self.entries_at("half") == list(self.entries) else "full"

    def copy(self) -> Self:
        return type(self)({path: a.copy() for path, a in self.stored.items()}, self.ties, self.metadata)

    def entries_at(self, precision: Precision) -> list[Entry]:
        """Half narrows float32 and float64 to float16. Full changes nothing."""
        narrowed = ("F32", "F64") if precision == "half" else ()
        return [
            e._replace(dtype="F16") if e.dtype in narrowed and not e.path.endswith(_NF4_FLOATS) else e
            for e in self.entries
        ]

    def blocks(self, entry: Entry, progress: Progress | None = None) -> Iterator[memoryview]:
        """A tensor's bytes as `entry.dtype`, a block at a time."""
        flat = self[entry.path].reshape(-1)
        for start, stop in spans(flat.size, COPY_BLOCK):
            yield raw(cast(flat[start:stop], entry.dtype, entry.path))
            if progress:
                progress(stop - start)
