"""The arithmetic of a striped round: cutting a delta into slices, reducing those, and the outer step.

Stripes part only between tiles, which hold whole groups of every codec. So cutting copies bytes, and a
reducer takes the very mean and gain that a merge of whole candidates does. Every function blocks, and
raises `Refusal` for bad content.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from p2pd.core.errors import Refusal
from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import Codec as CodecName
from p2pd.core.manifest import MergeSettings
from p2pd.tensors.buffers import BufferOffer, screen_buffer
from p2pd.tensors.chunking import ChunkHashes
from p2pd.tensors.codecs import ALIGNMENT, CODECS, Source
from p2pd.tensors.container import mapped
from p2pd.tensors.delta import StoredRange, codec_for
from p2pd.tensors.dtypes import WIDE_BLOCK, Array, ceil_div, not_finite, numpy_dtype, spans
from p2pd.tensors.exchange import Term
from p2pd.tensors.kernel import Part, Rule, TensorMerge, gain_of, run_merge
from p2pd.tensors.run_files import layout_of, open_delta, open_float32
from p2pd.tensors.safetensors_file import FilePlan, Writer
from p2pd.tensors.state import Entry

# A reducer carries no rounding error into the next round, so it rounds more finely than an author does.
REDUCED_CODEC: dict[CodecName, CodecName] = {
    "int2": "int4",
    "int4": "int8",
    "int8": "int8",
    "bf16": "bf16",
    "fp32": "fp32",
}
_BUFFERS = "p2pd:buffers"


class StripePiece(NamedTuple):
    """A range of one tensor's flat values."""

    spec: TensorSpec
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class StripeFormat:
    """The file that holds one stripe's values in one codec. Each component of all its pieces is joined."""

    def __init__(self, pieces: Sequence[StripePiece], codec: CodecName) -> None:
        self._pieces = pieces
        self._codec = codec
        dtypes = {f"p2pd:{id_}": entry.dtype for id_, entry in CODECS[codec].components("", (0,)).items()}
        dtypes[_BUFFERS] = "F32"
        ends = dict.fromkeys(dtypes, 0)
        self._stored: dict[str, dict[str, StoredRange]] = {}
        for piece in pieces:
            ranges = self._stored[piece.spec.path] = {}
            for id_, entry in codec_for(piece.spec, codec).components("", (piece.size,)).items():
                pool = f"p2pd:{id_}" if piece.spec.role == "trainable" else _BUFFERS
                ranges[id_] = StoredRange(pool, ends[pool], ends[pool] + entry.size)
                ends[pool] += entry.size
        entries = [Entry(pool, dtype, (ends[pool],)) for pool, dtype in dtypes.items()]
        self.plan = FilePlan(entries, metadata={"p2pd.codec": codec})

    def open(self, path: Path) -> dict[str, Source]:
        """By tensor, its piece. Nodes compare these files by their ids, so only one header will do."""
        data, header = mapped(path), self.plan.header
        if len(data) != self.plan.length or data[: len(header)] != header:
            raise Refusal("bad_layout", f"It is not laid out as this stripe is in {self._codec}.")
        pools = {
            pool: np.frombuffer(data, numpy_dtype(entry.dtype), entry.size, offset)
            for pool, (entry, offset) in self.plan.places.items()
        }
        sources = {}
        for spec, _, _ in self._pieces:
            ranges = self._stored[spec.path].items()
            components = {id_: pools[pool][start:stop] for id_, (pool, start, stop) in ranges}
            sources[spec.path] = Source(codec_for(spec, self._codec), components)
        return sources

    def squares(self, path: Path) -> float:
        """Screen a file, and return the sum of its squared trainable values."""
        sources, totals = self.open(path), []
        for piece in self._pieces:
            for start, stop in spans(piece.size, WIDE_BLOCK):
                with np.errstate(all="ignore"):
                    total = sources[piece.spec.path].squares(start, stop)
                if not math.isfinite(total):
                    raise not_finite(piece.spec.path)
                if piece.spec.role == "trainable":
                    totals.append(total)
        return math.fsum(totals)

    def copy(self, delta: Mapping[str, Source], out: Path) -> None:
        """From a whole delta in the same codec."""
        with Writer(out, self.plan) as writer:
            for spec, start, stop in self._pieces:
                source = delta[spec.path]
                for id_, place in self._stored[spec.path].items():
                    first, last = source.codec.index(id_, start), source.codec.index(id_, stop)
                    writer.put(place.path, source.components[id_][first:last], place.start)

    def encode(self, writer: Writer, spec: TensorSpec, values: Array, start: int) -> None:
        """One float32 block, from `start` within its piece."""
        codec = codec_for(spec, self._codec)
        for id_, encoded in codec.encode(values).items():
            place = self._stored[spec.path][id_]
            writer.put(place.path, encoded, place.start + codec.index(id_, start))


class StripeLayout:
    """One stripe: its pieces, and the formats of a slice of it and of its reduced values."""

    def __init__(self, pieces: Sequence[StripePiece], codec: CodecName) -> None:
        self.pieces = pieces
        self.has_buffers = any(piece.spec.role != "trainable" for piece in pieces)
        self._codec = codec

    @cached_property
    def slice(self) -> StripeFormat:
        return StripeFormat(self.pieces, self._codec)

    @cached_property
    def reduced(self) -> StripeFormat:
        return StripeFormat(self.pieces, REDUCED_CODEC[self._codec])


def stripe_layouts(specs: Sequence[TensorSpec], codec: CodecName, count: int) -> list[StripeLayout]:
    """The tiles of all tensors, in `count` even runs. A buffer is screened whole, so it stays whole."""
    sizes = [math.prod(spec.shape) for spec in specs]
    total = sum(ceil_div(size, ALIGNMENT) for size in sizes)
    stripes: list[list[StripePiece]] = [[] for _ in range(count)]
    index = tiles_before = 0
    for spec, size in zip(specs, sizes, strict=True):
        start = 0
        while start < size:
            end = ((index + 1) * total // count - tiles_before) * ALIGNMENT  # of the stripe, in this tensor
            if end <= start:
                index += 1
                continue
            stop = min(size, end) if spec.role == "trainable" else size
            stripes[index].append(StripePiece(spec, start, stop))
            start = stop
        tiles_before += ceil_div(size, ALIGNMENT)
    return [StripeLayout(pieces, codec) for pieces in stripes]


def cut_slice(
    delta: Path, out: Path, stripe: StripeLayout, specs: Sequence[TensorSpec], codec: CodecName
) -> None:
    stripe.slice.copy(open_delta(delta, specs, codec), out)


def reduce_slices(
    terms: Sequence[Term],
    out: Path,
    stripe: StripeLayout,
    parent: Path,
    specs: Sequence[TensorSpec],
    settings: MergeSettings,
) -> None:
    """The terms' files are slices. The `parent` weights are read only if the stripe has buffers."""
    opened = [[stripe.slice.open(path) for path in term.paths] for term in terms]
    offers = [
        BufferOffer(term.author or object(), term.weight, files[-1])
        for term, files in zip(terms, opened, strict=True)
    ]
    weights = open_float32(parent, specs) if stripe.has_buffers else {}
    with Writer(out, stripe.reduced.plan) as writer:
        jobs = []
        for piece in stripe.pieces:
            path, trained = piece.spec.path, piece.spec.role == "trainable"
            parts = [
                Part([file[path] for file in (files if trained else files[-1:])], term.weight, term.scale)
                for term, files in zip(terms, opened, strict=True)
            ]
            sink = partial(stripe.reduced.encode, writer, piece.spec)
            if trained:  # a whole step from zero is the mean itself
                jobs.append(TensorMerge(path, "deltas", np.zeros(piece.size, np.float32), parts, sink))
            else:
                kept = list(compress(parts, screen_buffer(path, weights, offers).kept))
                jobs.append(TensorMerge(path, "buffers", weights[path], kept, sink))
        gain = gain_of([term.weight for term in terms], settings.trim) if settings.whitens else 1.0
        run_merge(jobs, Rule(trim=settings.trim, gain=gain))


def _put_piece(writer: Writer, piece: StripePiece, values: Array, start: int) -> None:
    writer.put(piece.spec.path, values, piece.start + start)


def striped_step(
    parent: Path,
    momentum: Path | None,
    reduced: Sequence[tuple[StripeLayout, Path]],
    specs: Sequence[TensorSpec],
    settings: MergeSettings,
    *,
    weights_out: Path,
    momentum_out: Path,
) -> dict[Path, ChunkHashes]:
    """As `outer_step`, from every stripe's reduced values."""
    trainable = [spec for spec in specs if spec.role == "trainable"]
    weights = open_float32(parent, specs)
    velocities = open_float32(momentum, trainable) if momentum and settings.momentum else None
    plans = {weights_out: layout_of(specs).plan}
    if settings.momentum:
        plans[momentum_out] = layout_of(trainable).plan
    hashes = {path: ChunkHashes(plan) for path, plan in plans.items()}
    with ExitStack() as stack:
        writers = {
            path: stack.enter_context(Writer(path, plan, on_write=hashes[path].note))
            for path, plan in plans.items()
        }
        jobs = []
        for stripe, file in reduced:
            sources = stripe.reduced.open(file)
            for piece in stripe.pieces:
                path, span = piece.spec.path, slice(piece.start, piece.stop)
                before, parts = weights[path][span], [Part([sources[path]], 1.0)]
                sink = partial(_put_piece, writers[weights_out], piece)
                if piece.spec.role != "trainable":
                    jobs.append(TensorMerge(path, "buffers", before, parts, sink))
                    continue
                velocity = velocities[path][span] if velocities else None
                carry = partial(_put_piece, writers[momentum_out], piece) if settings.momentum else None
                jobs.append(TensorMerge(path, "deltas", before, parts, sink, velocity, carry))
        run_merge(jobs, Rule(settings.root_ema, settings.momentum))
    return hashes
