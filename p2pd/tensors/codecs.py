"""How a delta's values are stored. Decoding to float64 never rounds, so every CPU decodes alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from p2pd.core.manifest import Codec as CodecName
from p2pd.tensors import native
from p2pd.tensors.dtypes import Array, ceil_div, dtype_name, not_finite, numpy_dtype, require_finite, spans
from p2pd.tensors.state import Entry

ALIGNMENT = 256  # a block starts at a multiple of this, and so of every group size


class Codec(ABC):
    """Works on one block of one flat tensor. Components are keyed by their ids."""

    composite: bool
    pooled = False  # a file joins the components of all its tensors, and so has no header entry for each

    @abstractmethod
    def components(self, path: str, shape: tuple[int, ...]) -> dict[str, Entry]:
        """The tensors in the file that hold this one."""

    def index(self, component: str, start: int) -> int:
        """Where the block at value `start` begins in a component: after all that earlier values take."""
        return self.components("", (start,))[component].size

    @abstractmethod
    def encode(self, values: Array) -> dict[str, Array]:
        """Encode finite float32 values."""

    @abstractmethod
    def decode(self, components: Mapping[str, Array], start: int, out: Array) -> None:
        """Fill the float64 block `out` with the values from `start` on."""

    @abstractmethod
    def block(self, components: Mapping[str, Array], start: int, stop: int) -> native.Block:
        """The values from `start` to `stop`, still encoded, for the C kernel."""


class Floats(Codec):
    """The values themselves, rounded to one dtype."""

    composite = False

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def components(self, path: str, shape: tuple[int, ...]) -> dict[str, Entry]:
        return {"values": Entry(path, self._dtype, shape)}

    def encode(self, values: Array) -> dict[str, Array]:
        return {"values": values.astype(numpy_dtype(self._dtype), copy=False)}

    def decode(self, components: Mapping[str, Array], start: int, out: Array) -> None:
        out[...] = components["values"][start : start + out.size]

    def block(self, components: Mapping[str, Array], start: int, stop: int) -> native.Block:
        return native.floats(components["values"][start:stop])


class Integers(Codec):
    """Signed steps of `bits` bits, with one float32 scale for each `group` values."""

    composite = True

    def __init__(self, bits: int, group: int) -> None:
        self._format = f"int{bits}"
        self._group = group
        self._per_byte = 8 // bits
        self._largest = 2 ** (bits - 1) - 1

    def components(self, path: str, shape: tuple[int, ...]) -> dict[str, Entry]:
        size, dtype = math.prod(shape), "I8" if self._per_byte == 1 else "U8"
        return {
            "scales": Entry(f"{path}:scales", "F32", (ceil_div(size, self._group),)),
            "values": Entry(f"{path}:values", dtype, (ceil_div(size, self._per_byte),)),
        }

    def encode(self, values: Array) -> dict[str, Array]:
        spare = ceil_div(values.size, self._group) * self._group - values.size
        padded = np.concatenate([values, np.zeros(spare, np.float32)]) if spare else values
        groups = padded.reshape(-1, self._group)
        # The bits of floats without a sign order as the floats do, and integers compare faster.
        peaks = np.abs(groups).view(np.int32).max(axis=1).view(np.float32)
        scales = peaks / np.float32(self._largest)
        ratios = groups / np.where(scales == 0, np.float32(1), scales)[:, None]
        np.rint(ratios, out=ratios)
        steps = ratios.clip(-self._largest, self._largest, out=ratios).astype(np.int8).reshape(-1)
        if self._per_byte == 1:
            return {"scales": scales, "values": steps[: values.size]}
        pairs = (steps + np.int8(8)).view("<u2")[: (values.size + 1) // 2]
        return {"scales": scales, "values": (pairs | (pairs >> 4)).astype(np.uint8)}

    def decode(self, components: Mapping[str, Array], start: int, out: Array) -> None:
        _, steps, scales = self.block(components, start, start + out.size)
        if self._per_byte == 2:
            pairs = steps.astype("<u2")
            steps = ((pairs | (pairs << 4)) & 0x0F0F).view(np.int8)[: out.size] - np.int8(8)
        out[...] = steps
        scales = scales.astype(np.float64)
        whole = out.size // self._group
        groups = out[: whole * self._group].reshape(whole, self._group)
        groups *= scales[:whole, None]
        if whole < scales.size:
            out[whole * self._group :] *= scales[whole]

    def block(self, components: Mapping[str, Array], start: int, stop: int) -> tuple[str, Array, Array]:
        steps = components["values"][start // self._per_byte : ceil_div(stop, self._per_byte)]
        scales = components["scales"][start // self._group : ceil_div(stop, self._group)]
        return self._format, steps, scales


class TwoBits(Codec):
    """A sign, and a choice of the small or the large magnitude of the value's group.

    Two magnitudes, and not one scale for fixed levels, so that a group with a few large values among zeros
    arrives at once. A magnitude is the upper half of a float32: `BF16` would have to import ml_dtypes.
    """

    composite = pooled = True

    _GROUP = 128
    _UNITS = 1 << 15  # in a group's peak. Sums of whole units are exact, so their order cannot matter.
    _PASSES = 3  # of Lloyd's algorithm
    _SHIFTS = np.array([0, 2, 4, 6], np.uint8)

    def components(self, path: str, shape: tuple[int, ...]) -> dict[str, Entry]:
        size = math.prod(shape)
        return {
            "magnitudes": Entry(f"{path}:magnitudes", "U16", (2 * ceil_div(size, self._GROUP),)),
            "values": Entry(f"{path}:values", "U8", (ceil_div(size, 4),)),
        }

    def encode(self, values: Array) -> dict[str, Array]:
        whole = values.size // self._GROUP * self._GROUP
        magnitudes, codes = self._encode_groups(values[:whole].reshape(-1, self._GROUP))
        if whole < values.size:
            last_magnitudes, last_codes = self._encode_groups(values[None, whole:])
            magnitudes = np.concatenate([magnitudes, last_magnitudes])
            codes = np.concatenate([codes, last_codes, np.zeros(-values.size % 4, np.uint8)])
        fours = codes.view("<u4")
        packed = fours | fours >> 6 | fours >> 12 | fours >> 18
        return {"magnitudes": magnitudes, "values": packed.astype(np.uint8)}

    def _encode_groups(self, groups: Array) -> tuple[Array, Array]:
        """Each row's two magnitudes, and each value's code in a byte of its own. Both are flat."""
        length, units = groups.shape[1], np.float32(self._UNITS)
        peaks = np.abs(groups).max(axis=1, keepdims=True)
        sizes = (np.abs(groups) / np.where(peaks == 0, np.float32(1), peaks) * units).astype(np.int32)
        totals = sizes.sum(axis=1, keepdims=True, dtype=np.int32)
        borders = totals // length
        for _ in range(self._PASSES):
            is_large = sizes >= borders  # the peak always is
            large_counts = is_large.sum(axis=1, keepdims=True, dtype=np.int32)
            large_totals = (sizes * is_large).sum(axis=1, keepdims=True, dtype=np.int32)
            small = (totals - large_totals) // np.maximum(1, length - large_counts)
            large = large_totals // large_counts
            borders = (small + large) // 2
        magnitudes = np.hstack([small, large]).astype(np.float32) / units * peaks
        codes = is_large.view(np.uint8) | (groups < 0).view(np.uint8) << 1
        return (magnitudes.view(np.uint32) >> 16).astype(np.uint16).reshape(-1), codes.reshape(-1)

    def decode(self, components: Mapping[str, Array], start: int, out: Array) -> None:
        _, packed, halves = self.block(components, start, start + out.size)
        magnitudes = (halves.astype(np.uint32) << 16).view(np.float32).reshape(-1, 2)
        levels = np.hstack([magnitudes, -magnitudes]).reshape(-1)
        codes = (packed[:, None] >> self._SHIFTS & 3).reshape(-1)[: out.size]
        out[...] = levels[np.arange(out.size) // self._GROUP * 4 + codes]

    def block(self, components: Mapping[str, Array], start: int, stop: int) -> tuple[str, Array, Array]:
        first, last = start // self._GROUP, ceil_div(stop, self._GROUP)
        packed = components["values"][start // 4 : ceil_div(stop, 4)]
        return "int2", packed, components["magnitudes"][2 * first : 2 * last]


CODECS: dict[CodecName, Codec] = {
    "fp32": Floats("F32"),
    "bf16": Floats("BF16"),
    "int8": Integers(bits=8, group=256),
    "int4": Integers(bits=4, group=64),
    "int2": TwoBits(),
}


@dataclass(frozen=True)
class Source:
    """One flat tensor as it is stored."""

    codec: Codec
    components: Mapping[str, Array]

    def block(self, start: int, stop: int) -> native.Block:
        return self.codec.block(self.components, start, stop)

    def fill(self, start: int, out: Array) -> None:
        """Fill the contiguous float64 block `out` with the values from `start` on."""
        if native.kernel:
            native.kernel.decode(out.size, self.block(start, start + out.size), ("F64", out, None))
        else:
            self.codec.decode(self.components, start, out)

    def squares(self, start: int, stop: int) -> float:
        """The sum of the squared values, added up in lanes so that C and numpy round alike."""
        if native.kernel:
            lanes = np.empty(native.LANES)
            native.kernel.squares(stop - start, self.block(start, stop), ("F64", lanes, None))
        else:
            rows = np.zeros((ceil_div(stop - start, native.LANES), native.LANES))
            self.fill(start, rows.reshape(-1)[: stop - start])
            lanes = np.square(rows, out=rows).sum(axis=0)  # row by row: only the last axis is summed in pairs
        return float(lanes.sum())


def source_of(values: Array) -> Source:
    return Source(Floats(dtype_name(values)), {"values": values.reshape(-1)})


def encode_lossy(
    codec: Codec, path: str, cut: Array, carried: Array | None
) -> tuple[dict[str, Array], Array]:
    """Encode the sum of two float32 blocks. Gives the components, and what the codec rounded away."""
    entries = codec.components(path, cut.shape)
    components = {id_: np.empty(entry.shape, numpy_dtype(entry.dtype)) for id_, entry in entries.items()}
    rest = np.empty(cut.size, np.float32)
    if native.kernel:
        inputs = native.floats(cut), None if carried is None else native.floats(carried)
        outputs = codec.block(components, 0, cut.size), native.floats(rest)
        if not native.kernel.encode(cut.size, *inputs, *outputs):
            raise not_finite(path)
        return components, rest
    # Larger temporaries leave the cache, and malloc hands them back to the system after every block.
    for start, stop in spans(cut.size):
        values = cut[start:stop] if carried is None else cut[start:stop] + carried[start:stop]
        require_finite(values, path)
        for id_, encoded in codec.encode(values).items():
            components[id_][codec.index(id_, start) :][: encoded.size] = encoded
        decoded = np.empty(stop - start)
        codec.decode(components, start, decoded)
        rest[start:stop] = np.subtract(values, decoded, out=decoded)
    return components, rest
