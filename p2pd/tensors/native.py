"""The C kernel, if it was built. Without it `kernel` is None, and numpy computes the same bytes."""

from importlib import import_module
from typing import Protocol

import numpy as np

from p2pd.tensors.dtypes import Array, name_of

Block = tuple[str, Array, Array | None]  # a format, contiguous values, and four bytes for each group, if any

LANES = 256


class Kernel(Protocol):
    """Each call releases the GIL, and raises ValueError for a block of the wrong format or length.

    But for `decode`, `count` may be an int64 array, to work on many pieces in one call. Each block is then a
    format, a buffer of bytes, and for each piece the int64 offsets of its values and of its groups' bytes.
    """

    def decode(self, count: int, source: Block, out: Block, /) -> None:
        """Fill an F64 block."""

    def squares(self, count: int | Array, source: Block, lanes: Block, /) -> None:
        """Add the square of value `i` to lane `i % LANES` of an F64 block, from zero. A piece has its own."""

    def encode(
        self, count: int | Array, cut: Block, carried: Block | None, out: Block, rest: Block, /
    ) -> bool:
        """Encode the F32 sum of `cut` and `carried` in the lossy format of `out`. False if it is not finite.

        `rest` gets what the codec rounds away, as F32.
        """

    def merge(
        self,
        count: int | Array,
        holds: str,
        sources: tuple[Block, ...],
        parts: tuple[tuple[int, float, float], ...],  # how many sources each takes, its weight and its scale
        rule: tuple[float, float, float, float],  # the total weight, the gain, the root EMA and the momentum
        parent: Block,
        velocity: Block | None,
        out: Block,
        velocity_out: Block | None,
        /,
    ) -> bool:
        """The weighted merge, into F32 or F64. False if an F32 result is not finite; F64 is not checked."""


kernel: Kernel | None
try:
    kernel = import_module("p2pd.tensors._native")
except ImportError:
    kernel = None


def floats(values: Array) -> Block:
    """A view if C reads the dtype. The other floats are narrower than float32, and widen to it exactly."""
    if (name := name_of(values.dtype)) in ("F64", "F32", "BF16"):
        return name, np.ascontiguousarray(values), None
    return "F32", values.astype(np.float32), None
