"""The arithmetic of every merge, in float64, one cache-sized block at a time.

Each value of the result depends only on the same tile of 256 positions of the inputs, through single IEEE
operations in a fixed order. So no block size, thread count or instruction set can change a byte. Keep it
so: `sum`, `dot` and anything that fuses a multiply with an add would break it. The numpy code here is the
reference for `_native.c`, and the two change together.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import numpy as np

from p2pd.core.errors import Refusal, UsageError
from p2pd.tensors import native
from p2pd.tensors.codecs import ALIGNMENT, Source
from p2pd.tensors.dtypes import BLOCK, WIDE_BLOCK, Array, Progress, ceil_div, spans

Sink = Callable[[Array, int], None]  # takes a finished block and its first index

MAX_GAIN = 8.0  # part of the protocol; 64 equal authors reach it, and no more have been measured

_BLOCKS_PER_BATCH = 32
_MAX_THREADS = 8  # beyond that, memory bandwidth and the GIL set the pace
_TRIM_VALUES = 1 << 20  # bounds what a thread sorts at once, however many parts there are
_LINE_VALUES = 8  # float64 values in a cache line of 64 bytes
# Rows a power of two apart would compete for the same sets of the cache, so 17 lines go between them.
_ROW_GAP = 17 * _LINE_VALUES

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Part:
    """One contribution to one tensor."""

    sources: Sequence[Source]  # added up, in this order
    weight: float
    scale: float = 1.0


@dataclass(frozen=True)
class TensorMerge:
    """One tensor's merge. `holds` says what the sources are: changes to the parent, or whole values."""

    path: str
    holds: Literal["deltas", "weights", "buffers"]
    parent: Array  # flat; the result has its dtype
    parts: Sequence[Part]
    sink: Sink
    velocity: Array | None = None
    velocity_sink: Sink | None = None


@dataclass(frozen=True)
class Rule:
    """How the mean is taken, and how far the parent moves towards it."""

    root_ema: float = 1.0
    momentum: float = 0.0
    trim: float = 0.0
    gain: float = 1.0  # the most that the mean of deltas is multiplied by


def gain_of(weights: Sequence[float], trim: float) -> float:
    """How many times shorter the mean of independent deltas is than each of them, up to `MAX_GAIN`."""
    if dropped := math.floor(trim * len(weights)):
        # A trimmed mean takes no weights, and is about as steady as a plain one of this many.
        return min(math.sqrt(len(weights) - dropped), MAX_GAIN)
    total = math.fsum(weights)
    shares = [weight / total for weight in weights]  # the squares of the weights themselves could underflow
    return min(1 / math.sqrt(math.fsum(share * share for share in shares)), MAX_GAIN)


def _batches(sized: Iterable[tuple[T, int]], block: int) -> Iterator[list[tuple[T, int, int]]]:
    batch, values = [], 0
    for item, size in sized:
        for start, stop in spans(size, block):
            batch.append((item, start, stop))
            values += stop - start
            if values >= min(block, BLOCK) * _BLOCKS_PER_BATCH:
                yield batch
                batch, values = [], 0
    if batch:
        yield batch


def map_blocks(
    worker: Callable[[], Callable[[T, int, int], R]],
    sized: Iterable[tuple[T, int]],
    *,
    threads: int | None = None,
    block: int = BLOCK,
    progress: Progress | None = None,
) -> list[R]:
    """Call what `worker` makes on every block of every item. Results and failures come in block order."""
    if block <= 0 or block % ALIGNMENT or (threads is not None and threads < 1):
        raise UsageError(
            "bad_setting", f"A merge needs a thread or more, and blocks of a multiple of {ALIGNMENT}."
        )

    def run(batch: list[tuple[T, int, int]]) -> list[R]:
        work = worker()
        # What overflows is caught where it is stored, with the tensor's name.
        with np.errstate(all="ignore"):
            results = [work(*each) for each in batch]
        if progress:
            progress(sum(stop - start for _, start, stop in batch))
        return results

    batches = list(_batches(sized, block))
    if len(batches) < 2:  # not worth starting a thread
        return [result for batch in batches for result in run(batch)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(threads or min(cores, _MAX_THREADS), "p2pd-tensors") as pool:
        try:
            return [result for batch in pool.map(run, batches) for result in batch]
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise


def _scratch(rows: int, block: int) -> Array:
    """Rows that start on a cache line, which numpy does not promise, and apart in the cache's sets."""
    stride = block + _ROW_GAP
    spare = np.empty(rows * stride + _LINE_VALUES)
    past_a_line = (spare.ctypes.data // spare.itemsize) % _LINE_VALUES
    first = _LINE_VALUES - past_a_line
    return spare[first : first + rows * stride].reshape(rows, stride)


class _Merger:
    """One thread's scratch space."""

    def __init__(self, rule: Rule, block: int) -> None:
        self._rule = rule
        self._scratch = _scratch(5, block)

    def __call__(self, job: TensorMerge, start: int, stop: int) -> None:
        parent, mean, power, term, spare = self._scratch[:, : stop - start]
        parent[...] = job.parent[start:stop]
        amplifies = self._rule.gain != 1 and job.holds == "deltas"
        if dropped := math.floor(self._rule.trim * len(job.parts)):
            rows = np.empty((stop - start, len(job.parts)))
            for column, part in enumerate(job.parts):
                _load(job, part, start, parent, term, spare)
                # Sorting cannot tell -0 from +0, and each instruction set would order them its own way.
                np.add(term, 0.0, out=rows[:, column])
            _trimmed_mean(rows, dropped, mean)
            if amplifies:
                _trimmed_mean(np.square(rows, out=rows), dropped, power)
        else:
            self._weighted_mean(job, start, stop, with_power=amplifies)
        if amplifies:
            _amplify(mean, power, self._rule.gain)
        if job.holds != "buffers":
            self._step(job, start, parent, mean, term)
        job.sink(_stored(mean, job), start)

    def _weighted_mean(self, job: TensorMerge, start: int, stop: int, *, with_power: bool) -> None:
        """Fill the scratch row `mean`, and `power` with the mean of the squares."""
        parent, mean, power, term, spare = self._scratch[:, : stop - start]
        total = math.fsum(part.weight for part in job.parts)
        power[...] = 0.0
        for index, part in enumerate(job.parts):
            target = term if index else mean
            _load(job, part, start, parent, target, spare)
            if with_power:
                np.square(target, out=spare)
                spare *= part.weight
                power += spare
            if part.weight != 1:
                target *= part.weight
            if index:
                mean += term
        mean /= total
        if with_power:
            power /= total

    def _step(self, job: TensorMerge, start: int, parent: Array, delta: Array, velocity: Array) -> None:
        """Turn the mean delta into the new values, in place."""
        if self._rule.momentum and job.velocity_sink:
            velocity[...] = 0.0 if job.velocity is None else job.velocity[start : start + delta.size]
            velocity *= self._rule.momentum
            velocity += delta
            job.velocity_sink(_stored(velocity, job), start)
            velocity *= self._rule.momentum
            delta += velocity
        if self._rule.root_ema == 0:
            delta[...] = parent  # adding zero would turn -0 into +0
            return
        if self._rule.root_ema != 1:
            delta *= self._rule.root_ema
        delta += parent


def _load(job: TensorMerge, part: Part, start: int, parent: Array, out: Array, spare: Array) -> None:
    part.sources[0].fill(start, out)
    for source in part.sources[1:]:
        source.fill(start, spare)
        out += spare
    pulled = job.holds == "buffers" and part.scale != 1
    if job.holds == "weights" or pulled:
        out -= parent
    if part.scale != 1:
        out *= part.scale
    if pulled:
        out += parent


def _trimmed_mean(rows: Array, dropped: int, out: Array) -> None:
    rows.sort(axis=1)
    kept = range(dropped, rows.shape[1] - dropped)
    out[...] = rows[:, kept[0]]
    for column in kept[1:]:
        out += rows[:, column]
    out /= len(kept)


def _amplify(mean: Array, power: Array, gain: float) -> None:
    """Multiply each tile of the mean by the gain, or by less if it would get longer than the deltas are.

    Deltas that agree have a mean that is no shorter than they are, and the whole gain would overshoot.
    """
    allowed, own = _tile_sums(power), _tile_sums(np.square(mean))
    limits = np.where(own > 0, np.sqrt(allowed / own), gain)
    mean *= np.where(limits < gain, limits, gain).repeat(ALIGNMENT)[: mean.size]


def _tile_sums(values: Array) -> Array:
    """Adds each tile's upper half to its lower one, until one value is left."""
    tiles: Array = np.zeros((ceil_div(values.size, ALIGNMENT), ALIGNMENT))
    tiles.reshape(-1)[: values.size] = values
    while half := tiles.shape[1] // 2:
        tiles = tiles[:, :half] + tiles[:, half:]
    return tiles[:, 0]


def _stored(values: Array, job: TensorMerge) -> Array:
    result = values.astype(job.parent.dtype)
    if not np.isfinite(result).all():
        raise _diverged(job)
    return result


def _diverged(job: TensorMerge) -> Refusal:
    return Refusal(
        "not_finite",
        f"The merge gives {job.path} a NaN or an infinite value.",
        "Leave out the candidate that diverged.",
    )


def _merge_natively(kernel: native.Kernel, rule: Rule, job: TensorMerge, start: int, stop: int) -> None:
    """What `_Merger` does when nothing is trimmed. C rounds to float32, and numpy to any other dtype."""
    single = job.parent.dtype == np.float32
    sinks = [job.sink]
    if rule.momentum and job.velocity_sink and job.holds != "buffers":
        sinks.append(job.velocity_sink)
    results = np.empty((len(sinks), stop - start), np.float32 if single else np.float64)
    finite = kernel.merge(
        stop - start,
        job.holds,
        tuple(source.block(start, stop) for part in job.parts for source in part.sources),
        tuple((len(part.sources), part.weight, part.scale) for part in job.parts),
        (math.fsum(part.weight for part in job.parts), rule.gain, rule.root_ema, rule.momentum),
        native.floats(job.parent[start:stop]),
        None if job.velocity is None else native.floats(job.velocity[start:stop]),
        native.floats(results[0]),
        native.floats(results[1]) if len(sinks) > 1 else None,
    )
    if not finite:
        raise _diverged(job)
    for sink, values in zip(sinks, results, strict=True):
        sink(values if single else _stored(values, job), start)


def run_merge(
    jobs: Sequence[TensorMerge],
    rule: Rule,
    *,
    threads: int | None = None,
    block: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Every job needs a part or more, with weights above zero."""
    most = max((len(job.parts) for job in jobs), default=0)
    trims = math.floor(rule.trim * most) > 0
    kernel = None if trims else native.kernel
    if block is None:
        block = WIDE_BLOCK if kernel else BLOCK
    if trims:
        aligned_runs = max(1, _TRIM_VALUES // (most * ALIGNMENT))
        block = min(block, aligned_runs * ALIGNMENT)

    def worker() -> Callable[[TensorMerge, int, int], None]:
        return partial(_merge_natively, kernel, rule) if kernel else _Merger(rule, block)

    sized = ((job, job.parent.size) for job in jobs)
    map_blocks(worker, sized, threads=threads, block=block, progress=progress)
