"""How two sets of tensors differ, measured block by block."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from p2pd.tensors.dtypes import BLOCK, Array, Progress, spans
from p2pd.tensors.kernel import map_blocks
from p2pd.tensors.state import Tensors


@dataclass(frozen=True)
class Change:
    """How one tensor differs."""

    path: str
    changed: int  # how many values
    largest: float  # the greatest absolute difference
    norm: float  # of the difference
    relative: float  # that norm over the first tensor's


def byte_order(first: Array, second: Array) -> int:
    """Below, at or above zero, as arrays of one shape sort by dtype and bytes. Stops at a difference."""
    if first is second:
        return 0
    if first.dtype != second.dtype:
        return -1 if first.dtype.name < second.dtype.name else 1
    left, right = first.reshape(-1), second.reshape(-1)
    for start, stop in spans(left.size):
        if (a := left[start:stop].tobytes()) != (b := right[start:stop].tobytes()):
            return -1 if a < b else 1
    return 0


def comparable(first: Tensors, second: Tensors) -> list[str]:
    return [path for path in first if path in second and first[path].shape == second[path].shape]


def changes(first: Tensors, second: Tensors, progress: Progress | None = None) -> list[Change]:
    """The tensors of one name and shape whose values differ. A NaN equals a NaN."""

    def measure(scratch: Array, path: str, start: int, stop: int) -> tuple[str, int, float, float, float]:
        left, right = (side[path].reshape(-1)[start:stop] for side in (first, second))
        before, gap = scratch[:, : stop - start]
        before[...], gap[...] = left, right
        # Integers beyond 2^53 are told apart only in their own type.
        same = left == right if left.dtype == right.dtype else before == gap
        same |= np.isnan(before) & np.isnan(gap)
        gap -= before
        gap[same] = 0
        before[same & ~np.isfinite(before)] = 0
        changed, peak = same.size - int(np.count_nonzero(same)), float(np.abs(gap).max())
        gap_squares, squares = (float(np.einsum("i,i", values, values)) for values in (gap, before))
        return path, changed, peak, gap_squares, squares

    sized = [(path, first[path].size) for path in comparable(first, second)]
    blocks = map_blocks(lambda: partial(measure, np.empty((2, BLOCK))), sized, progress=progress)
    found = []
    for path, group in groupby(blocks, key=lambda block: block[0]):
        _, counts, peaks, gaps, sizes = zip(*group, strict=True)
        norm, size = math.sqrt(sum(gaps)), math.sqrt(sum(sizes))
        if sum(counts):
            relative = norm / size if size else math.inf
            found.append(Change(path, sum(counts), float(np.max(peaks)), norm, relative))
    return found
