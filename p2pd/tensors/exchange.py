"""What the daemon does to tensor files in a round: encode, screen, merge.

`specs` is always `Genesis.exchanged`. Every function blocks, streams through memory maps with bounded
private memory, raises `Refusal` for bad content, and removes its outputs when it fails. Outputs are plain
writes: making them durable is the store's job.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from pathlib import Path

import numpy as np

from p2pd.core.errors import Refusal
from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import Codec, MergeSettings
from p2pd.tensors import safetensors_file
from p2pd.tensors.buffers import BufferOffer, Verdict, screen_buffer
from p2pd.tensors.chunking import ChunkHashes
from p2pd.tensors.chunking import describe as describe
from p2pd.tensors.codecs import Source, encode_lossy
from p2pd.tensors.container import mapped
from p2pd.tensors.delta import codec_for, require_layout
from p2pd.tensors.dtypes import WIDE_BLOCK, Array, dtype_name, kind_of, not_finite, require_finite, spans
from p2pd.tensors.kernel import Part, Rule, TensorMerge, gain_of, map_blocks, run_merge
from p2pd.tensors.quantized import quantized_weights
from p2pd.tensors.run_files import FileLayout, Float32View, layout_of, open_delta, open_float32
from p2pd.tensors.safetensors_file import Writer
from p2pd.tensors.small_tensors import in_batches
from p2pd.tensors.state import COPY_BLOCK

_HEADER_SLACK = 4096  # room for another implementation's metadata


@dataclass(frozen=True)
class Term:
    """One contribution: its candidates' delta files, in the author's sequence order."""

    paths: tuple[Path, ...]
    weight: float
    scale: float = 1.0
    author: str | None = None  # the terms of one author have one vote on buffers


def _trainable(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in specs if spec.role == "trainable"]


def _open_floats(path: Path, specs: Sequence[TensorSpec]) -> Mapping[str, Array]:
    """A learner's file, in any float dtypes, as flat views."""
    with suppress(Refusal):
        return open_float32(path, specs)
    tensors = safetensors_file.read_header(mapped(path)).views()
    wanted = {spec.path for spec in specs}
    arrays = {name: tensors[name] for name in (*tensors.stored, *(wanted & tensors.ties.keys()))}
    for alias in wanted & tensors.ties.keys():
        if tensors.ties[alias] not in wanted:  # the file chose the other name of a tied pair
            arrays.pop(tensors.ties[alias], None)
    require_layout({name: array.shape for name, array in arrays.items()}, specs)
    for name, array in arrays.items():
        if kind_of(dtype_name(array)) != "float":
            raise Refusal("bad_layout", f"{name} is {dtype_name(array)}, which is no float type.")
    return {name: array.reshape(-1) for name, array in arrays.items()}


def _require_size(path: Path, specs: Sequence[TensorSpec], codec: Codec) -> None:
    if (size := path.stat().st_size) > (limit := max_bytes(specs, codec)):
        raise Refusal("too_large", f"The file has {size:,} bytes, and this run's have {limit:,} at most.")


def _squares(source: Source, spec: TensorSpec, start: int, stop: int) -> float:
    """A block's share of the squared norm. In float64 it is finite exactly when every value is."""
    total = source.squares(start, stop)
    if not math.isfinite(total):
        raise not_finite(spec.path)
    return total if spec.role == "trainable" else 0.0


def _norm(
    batched: list[list[float]], squares: Callable[[TensorSpec, int, int], float], specs: Sequence[TensorSpec]
) -> float:
    """Sums round by their blocks, so the author and its peers take the same ones, with or without C."""
    sized = [(spec, math.prod(spec.shape)) for spec in specs]
    return math.sqrt(math.fsum(chain(*batched, map_blocks(lambda: squares, sized, block=WIDE_BLOCK))))


def max_bytes(specs: Sequence[TensorSpec], codec: Codec) -> int:
    """No valid delta is larger. With "fp32", neither are a head's weights or momentum."""
    return layout_of(specs, codec).plan.length + _HEADER_SLACK


def write_weights(source: Path, out: Path, specs: Sequence[TensorSpec]) -> None:
    """Make a head's weights from a safetensors file in any float dtypes."""
    arrays = _open_floats(source, specs)
    with Writer(out, layout_of(specs).plan) as writer, np.errstate(all="ignore"):
        for name, flat in arrays.items():
            for start, stop in spans(flat.size, COPY_BLOCK):
                values = flat[start:stop].astype(np.float32, copy=False)
                require_finite(values, name)
                writer.put(name, values, start)


def screen_weights(path: Path, specs: Sequence[TensorSpec]) -> None:
    _require_size(path, specs, "fp32")
    for name, flat in open_float32(path, specs).items():
        for start, stop in spans(flat.size, COPY_BLOCK):
            require_finite(flat[start:stop], name)


def screen_momentum(path: Path, specs: Sequence[TensorSpec]) -> None:
    """Buffers carry no momentum, so the file holds the trainable tensors alone."""
    screen_weights(path, _trainable(specs))


def screen_base(path: Path) -> None:
    """Check a base's safetensors file, and each AWQ and NF4 weight in it against its contract."""
    quantized_weights(safetensors_file.read_header(mapped(path)))


def encode_delta(
    source: Path,
    out: Path,
    specs: Sequence[TensorSpec],
    codec: Codec,
    *,
    residual_in: Path | None,
    residual_out: Path,
) -> float:
    """Encode a learner's cut, and return the norm of the trainable deltas as peers will decode them.

    A lossy codec adds `residual_in` first, and leaves its own rounding error in `residual_out`, which may
    be the same file. "fp32" touches neither.
    """
    arrays, lossy = _open_floats(source, specs), codec != "fp32"
    carried = open_float32(residual_in, _trainable(specs)) if lossy and residual_in else None
    layout, residual_layout = layout_of(specs, codec), layout_of(_trainable(specs))
    with ExitStack() as stack:
        writer = stack.enter_context(Writer(out, layout.plan))
        errors = stack.enter_context(Writer(residual_out, residual_layout.plan)) if lossy else None

        def encode(spec: TensorSpec, start: int, stop: int) -> float:
            own = codec_for(spec, codec)
            values = arrays[spec.path][start:stop].astype(np.float32, copy=False)
            if errors and spec.role == "trainable":
                earlier = carried[spec.path][start:stop] if carried else None
                components, rest = encode_lossy(own, spec.path, values, earlier)
                errors.put(spec.path, rest, start)
            else:
                components = own.encode(values)
            squares = _squares(Source(own, components), spec, 0, stop - start)
            for id_, encoded in components.items():
                place = layout.stored[spec.path][id_]
                writer.put(place.path, encoded, place.start + own.index(id_, start))
            return squares

        if not (errors and isinstance(arrays, Float32View)):
            return _norm([], encode, specs)
        inputs = arrays.file, carried.file if carried else None
        outputs = (layout, writer), (residual_layout, errors)
        batched, rest = in_batches(layout, lambda batch: batch.encode(*inputs, outputs))
        return _norm(batched, encode, rest)


def screen_delta(path: Path, specs: Sequence[TensorSpec], codec: Codec) -> float:
    """Check a peer's delta, and return the norm of its trainable tensors."""
    _require_size(path, specs, codec)
    sources = open_delta(path, specs, codec)
    batched, rest = in_batches(sources.layout, lambda batch: batch.squares(sources))
    return _norm(batched, lambda spec, start, stop: _squares(sources[spec.path], spec, start, stop), rest)


def _require_terms(terms: Sequence[Term]) -> None:
    if not terms or not all(term.paths for term in terms):
        raise Refusal("no_candidates", "A merge needs a candidate in each of one or more contributions.")
    for term in terms:
        if not (0 < term.weight < 1e100 and 0 <= term.scale <= 1):
            raise Refusal("bad_weight", f"A contribution has weight {term.weight} and scale {term.scale}.")


def _offer(term: Term, latest: Mapping[str, Source]) -> BufferOffer:
    return BufferOffer(term.author or object(), term.weight, latest)


def screen_buffers(
    parent: Path, terms: Sequence[Term], specs: Sequence[TensorSpec], codec: Codec
) -> dict[str, Verdict]:
    """What a merge in protocol 2 makes of each buffer."""
    weights = open_float32(parent, specs)
    offers = [_offer(term, open_delta(term.paths[-1], specs, codec)) for term in terms]
    return {spec.path: screen_buffer(spec.path, weights, offers) for spec in specs if spec.role == "buffer"}


def outer_step(
    parent: Path,
    momentum: Path | None,
    terms: Sequence[Term],
    specs: Sequence[TensorSpec],
    settings: MergeSettings,
    *,
    weights_out: Path,
    momentum_out: Path,
    threads: int | None = None,
    block: int | None = None,
) -> dict[Path, ChunkHashes]:
    """Make the next head from terms in canonical order. `momentum_out` is written if the run has momentum.

    Returns what `describe` need not hash again.
    """
    _require_terms(terms)
    weights = open_float32(parent, specs)
    velocities = open_float32(momentum, _trainable(specs)) if momentum and settings.momentum else None
    opened = [(term, [open_delta(path, specs, settings.codec) for path in term.paths]) for term in terms]
    offers = [_offer(term, files[-1]) for term, files in opened]
    with ExitStack() as stack:
        hashes = {}

        def writer(path: Path, layout: FileLayout) -> Writer:
            hashes[path] = ChunkHashes(layout.plan)
            return stack.enter_context(Writer(path, layout.plan, on_write=hashes[path].note))

        head, carry = writer(weights_out, weights.file.layout), None
        outputs = [(weights.file.layout, head)]
        if settings.momentum:
            layout = layout_of(_trainable(specs))
            carry = writer(momentum_out, layout)
            outputs.append((layout, carry))

        def merge_of(spec: TensorSpec) -> TensorMerge:
            path, trained = spec.path, spec.role == "trainable"
            parts = []
            for term, files in opened:
                counted = files if trained else files[-1:]  # a buffer holds values, so the latest stands
                parts.append(Part([file[path] for file in counted], term.weight, term.scale))
            sink = partial(head.put, path)
            if not trained:
                if settings.rule:  # protocol 1 has none, and merges every buffer
                    parts = list(compress(parts, screen_buffer(path, weights, offers).kept))
                return TensorMerge(path, "buffers", weights[path], parts, sink)
            carry_sink = partial(carry.put, path) if carry else None
            velocity = velocities[path] if velocities else None
            return TensorMerge(path, "deltas", weights[path], parts, sink, velocity, carry_sink)

        gain = gain_of([term.weight for term in terms], settings.trim) if settings.whitens else 1.0
        rule = Rule(settings.root_ema, settings.momentum, settings.trim, gain)
        rest = specs
        if not math.floor(settings.trim * len(terms)):
            weighted = [(files, term.weight, term.scale) for term, files in opened]
            inputs = weights.file, velocities.file if velocities else None
            delta_layout = layout_of(specs, settings.codec)
            _, rest = in_batches(
                delta_layout, lambda batch: batch.merge(weighted, rule, *inputs, outputs), threads
            )
        run_merge([merge_of(spec) for spec in rest], rule, threads=threads, block=block)
    return hashes
