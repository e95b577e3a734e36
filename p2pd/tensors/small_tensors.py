"""Encoding, screening and merging many small tensors in one call to the C kernel.

A call for each would cost far more than its values do. The bytes are the same either way. Where a batch meets
a value that is not finite, it gives up, and the caller's way of one tensor at a time names the culprit.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from p2pd.core.genesis import TensorSpec
from p2pd.tensors import native
from p2pd.tensors.dtypes import WIDE_BLOCK, Array, numpy_dtype
from p2pd.tensors.kernel import Rule, map_blocks
from p2pd.tensors.run_files import FileLayout, RunFileView, column_of
from p2pd.tensors.safetensors_file import Writer

_MAX_TENSORS = 512  # in a batch, whose lanes then fit the cache
_FORMATS = {None: "F32", "fp32": "F32", "bf16": "BF16"}

R = TypeVar("R")


@dataclass(frozen=True)
class _Scratch:
    """How a batch lies in a buffer of its own, and where the parts of that go in a file."""

    offsets: Array
    length: int
    runs: list[tuple[int, int, int]]  # from and up to in the buffer, and the offset in the file
    counts: Counter[str]  # of values, by stored tensor


class Batch:
    """Some small trainable tensors."""

    def __init__(self, specs: list[TensorSpec]) -> None:
        self.specs = specs
        self.counts = np.array([math.prod(spec.shape) for spec in specs], np.int64)
        self._places: dict[FileLayout, tuple[Array, _Scratch]] = {}

    def squares(self, delta: RunFileView) -> list[float] | None:
        """Of each tensor."""
        return self._squares(self._in(delta))

    def encode(
        self, cut: RunFileView, carried: RunFileView | None, outputs: Sequence[tuple[FileLayout, Writer]]
    ) -> list[float] | None:
        """Into a delta in a lossy codec, and the next residual. Returns each tensor's squares."""
        assert native.kernel
        out, rest = (self._empty(layout) for layout, _ in outputs)
        if not native.kernel.encode(
            self.counts, self._in(cut), self._in(carried) if carried else None, out, rest
        ):
            return None
        if (squares := self._squares(out)) is not None:
            self._write((out, rest), outputs)
        return squares

    def merge(
        self,
        terms: Sequence[tuple[Sequence[RunFileView], float, float]],
        rule: Rule,
        parent: RunFileView,
        velocity: RunFileView | None,
        outputs: Sequence[tuple[FileLayout, Writer]],
    ) -> bool | None:
        """Terms are files with their weight and scale. The outputs are the weights, and any momentum."""
        assert native.kernel
        blocks = [self._empty(layout) for layout, _ in outputs]
        is_finite = native.kernel.merge(
            self.counts,
            "deltas",
            tuple(self._in(file) for files, _, _ in terms for file in files),
            tuple((len(files), weight, scale) for files, weight, scale in terms),
            (math.fsum(weight for _, weight, _ in terms), rule.gain, rule.root_ema, rule.momentum),
            self._in(parent),
            self._in(velocity) if velocity else None,
            blocks[0],
            blocks[1] if len(blocks) > 1 else None,
        )
        if not is_finite:
            return None
        self._write(blocks, outputs)
        return True

    def _squares(self, block: native.Block) -> list[float] | None:
        assert native.kernel
        lanes = np.empty((len(self.specs), native.LANES))
        native.kernel.squares(self.counts, block, ("F64", lanes, None))
        totals = lanes.sum(axis=1)
        return totals.tolist() if np.isfinite(totals).all() else None

    def _in(self, file: RunFileView) -> native.Block:
        rows, _ = self._place(file.layout)
        return _format(file.layout), file.data, file.offsets[rows]

    def _empty(self, layout: FileLayout) -> native.Block:
        _, scratch = self._place(layout)
        return _format(layout), np.empty(scratch.length, np.uint8), scratch.offsets

    def _write(self, blocks: Sequence[native.Block], outputs: Sequence[tuple[FileLayout, Writer]]) -> None:
        for (_, data, _), (layout, writer) in zip(blocks, outputs, strict=True):
            _, scratch = self._place(layout)
            runs = ((data.data[start:stop], offset) for start, stop, offset in scratch.runs)
            writer.put_bytes(runs, scratch.counts)

    def _place(self, layout: FileLayout) -> tuple[Array, _Scratch]:
        if layout not in self._places:
            rows = np.array([layout.rows[spec.path] for spec in self.specs])
            self._places[layout] = rows, self._scratch(layout, layout.offsets[rows].tolist())
        return self._places[layout]

    def _scratch(self, layout: FileLayout, in_file: list[list[int]]) -> _Scratch:
        """In the file's own order, so that neighbours there take one write."""
        parts, counts = [], Counter[str]()
        for index, spec in enumerate(self.specs):
            for component, (path, start, stop) in layout.stored[spec.path].items():
                length = (stop - start) * numpy_dtype(layout.plan.places[path][0].dtype).itemsize
                parts.append((in_file[index][column_of(component)], length, index, column_of(component)))
                counts[path] += stop - start
        offsets, end = np.zeros((len(self.specs), 2), np.int64), 0
        runs: list[tuple[int, int, int]] = []
        for offset, length, index, column in sorted(parts):
            offsets[index, column] = end
            if runs and runs[-1][2] + end - runs[-1][0] == offset:
                runs[-1] = runs[-1][0], end + length, runs[-1][2]
            else:
                runs.append((end, end + length, offset))
            end += length
        return _Scratch(offsets, end, runs, counts)


def _format(layout: FileLayout) -> str:
    return _FORMATS.get(layout.codec) or str(layout.codec)


@lru_cache(maxsize=4)
def _batches(layout: FileLayout) -> tuple[list[Batch], list[TensorSpec]]:
    """And the tensors that are in none."""
    groups: list[list[TensorSpec]] = []
    others, values = [], 0
    for spec in layout.specs:
        if spec.role != "trainable" or not 0 < (size := math.prod(spec.shape)) < WIDE_BLOCK:
            others.append(spec)
            continue
        if not groups or len(groups[-1]) == _MAX_TENSORS or values + size > WIDE_BLOCK:
            groups.append([])
            values = 0
        groups[-1].append(spec)
        values += size
    return [Batch(group) for group in groups], others


def in_batches(
    layout: FileLayout, work: Callable[[Batch], R | None], threads: int | None = None
) -> tuple[list[R], Sequence[TensorSpec]]:
    """Call `work` on each batch. Returns its results, and the tensors that are left to the caller."""
    if native.kernel is None:
        return [], layout.specs
    batches, others = _batches(layout)
    sized = ((batch, int(batch.counts.sum())) for batch in batches)
    results = map_blocks(lambda: lambda batch, *_: work(batch), sized, threads=threads, block=WIDE_BLOCK)
    failed = [
        spec for batch, result in zip(batches, results, strict=True) if result is None for spec in batch.specs
    ]
    return [result for result in results if result is not None], failed + others
