"""A candidate's file: encoded deltas of the trainable tensors, and plain values of the buffers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from p2pd.core.errors import Refusal
from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import Codec as CodecName
from p2pd.core.text import printable, short
from p2pd.tensors.codecs import CODECS, Codec
from p2pd.tensors.container import Header, read_entry
from p2pd.tensors.inventory import differences, layout_hash, summary
from p2pd.tensors.metadata import compact_json, json_object
from p2pd.tensors.state import Entry
from p2pd.tensors.storage import ComponentSpec, Contract, Role

_CODEC_KEY = "p2pd.codec"
_SHAPES_KEY = "p2pd.shapes"  # packed components are flat, so the logical shapes stand here
_LAYOUT_KEY = "p2pd.layout"  # a pooled file names no shapes, so their hash stands here


class StoredRange(NamedTuple):
    """A range of one stored tensor's flat values."""

    path: str
    start: int
    stop: int


def codec_for(spec: TensorSpec, codec: CodecName) -> Codec:
    return CODECS[codec if spec.role == "trainable" else "fp32"]


def is_packed(metadata: Mapping[str, str]) -> bool:
    """Whether a file is a delta whose tensors are a codec's components, and not a model's values."""
    return any(codec.composite and metadata.get(_CODEC_KEY) == name for name, codec in CODECS.items())


def _pool_path(component: str) -> str:
    return f"p2pd:{component}"


def places(specs: Sequence[TensorSpec], codec: CodecName) -> dict[str, dict[str, StoredRange]]:
    """Where each component of each tensor lies in a delta file."""
    found: dict[str, dict[str, StoredRange]] = {spec.path: {} for spec in specs}
    pooled = Counter[str]()
    for spec in sorted(specs, key=lambda spec: spec.path):
        own = codec_for(spec, codec)
        for id_, entry in own.components(spec.path, spec.shape).items():
            if own.pooled:
                found[spec.path][id_] = StoredRange(_pool_path(id_), pooled[id_], pooled[id_] + entry.size)
                pooled[id_] += entry.size
            else:
                found[spec.path][id_] = StoredRange(entry.path, 0, entry.size)
    return found


def delta_plan(specs: Sequence[TensorSpec], codec: CodecName) -> tuple[list[Entry], dict[str, str]]:
    """The tensors and the metadata of a delta file."""
    if CODECS[codec].pooled:
        return _pooled_entries(specs, CODECS[codec]), {_CODEC_KEY: codec, _LAYOUT_KEY: layout_hash(specs)}
    entries = [e for s in specs for e in codec_for(s, codec).components(s.path, s.shape).values()]
    shapes = {spec.path: spec.shape for spec in specs if codec_for(spec, codec).composite}
    return entries, {_CODEC_KEY: codec} | ({_SHAPES_KEY: compact_json(shapes)} if shapes else {})


def _pooled_entries(specs: Sequence[TensorSpec], codec: Codec) -> list[Entry]:
    entries = [Entry(spec.path, "F32", spec.shape) for spec in specs if spec.role != "trainable"]
    parts = [codec.components(spec.path, spec.shape) for spec in specs if spec.role == "trainable"]
    for id_, empty in codec.components("", (0,)).items():
        entries.append(Entry(_pool_path(id_), empty.dtype, (sum(part[id_].size for part in parts),)))
    return entries


def _logical_shapes(header: Header, codec: CodecName) -> dict[str, tuple[int, ...]]:
    shapes = {path: entry.shape for path, entry in header.entries.items()}
    if not CODECS[codec].composite:
        return shapes
    packed = {}
    for path, shape in json_object(header.notes.metadata.get(_SHAPES_KEY, "{}"), "The shape list").items():
        packed[path] = read_entry(path, {"dtype": "F32", "shape": shape}).shape
        for entry in CODECS[codec].components(path, packed[path]).values():
            if shapes.pop(entry.path, None) is None:
                raise Refusal("bad_layout", f"The component {entry.path} is missing.")
    if twice := sorted(shapes.keys() & packed.keys()):
        raise Refusal("bad_layout", f"{twice[0]} is stored both plain and packed.")
    return shapes | packed


def require_layout(shapes: dict[str, tuple[int, ...]], specs: Sequence[TensorSpec]) -> None:
    if shapes == {spec.path: spec.shape for spec in specs}:
        return
    actual = [TensorSpec(path=p, kind="float", shape=shape, role="trainable") for p, shape in shapes.items()]
    raise Refusal(
        "layout_hash",
        f"The layout hash is {short(layout_hash(actual))}, but the run's is {short(layout_hash(specs))}: "
        + summary(differences(specs, actual, roles=False)),
        "Use the same model and adapter settings.",
    )


def require_storage(header: Header, specs: Sequence[TensorSpec], codec: CodecName, role: Role) -> None:
    """The file holds exactly these tensors, each stored as the codec prescribes."""
    if header.notes.ties:
        raise Refusal("bad_layout", "A run's files hold no tied names.")
    if CODECS[codec].pooled:
        _require_pools(header, specs, CODECS[codec])
        return
    require_layout(_logical_shapes(header, codec), specs)
    for spec in specs:
        components = codec_for(spec, codec).components(spec.path, spec.shape)
        if codec_for(spec, codec).composite and 0 not in spec.shape:
            pieces = tuple(
                ComponentSpec.of(id_, entry.dtype, entry.size) for id_, entry in components.items()
            )
            contract = Contract(shape=spec.shape, dtype="F32", pieces=pieces)
            header.bind(spec.path, role, contract, {id_: entry.path for id_, entry in components.items()})
        for entry in components.values():
            _require_entry(header, entry)


def _require_pools(header: Header, specs: Sequence[TensorSpec], codec: Codec) -> None:
    if (claimed := header.notes.metadata.get(_LAYOUT_KEY, "missing")) != (expected := layout_hash(specs)):
        raise Refusal(
            "layout_hash",
            f"The layout hash is {short(printable(claimed, 64))}, but the run's is {short(expected)}.",
            "Use the same model and adapter settings.",
        )
    entries = _pooled_entries(specs, codec)
    for entry in entries:
        _require_entry(header, entry)
    if spare := sorted(header.entries.keys() - {entry.path for entry in entries}):
        raise Refusal("bad_layout", f"{printable(spare[0], 200)} is not expected.")


def _require_entry(header: Header, entry: Entry) -> None:
    if header.entries.get(entry.path) != entry:
        raise Refusal("bad_layout", f"{entry.path} is not stored as {entry.dtype} {list(entry.shape)}.")


def require_codec(header: Header, codec: CodecName) -> None:
    if (used := header.notes.metadata.get(_CODEC_KEY, "fp32")) != codec:
        raise Refusal("wrong_codec", f"The delta is {printable(used, 20)}, but the run's codec is {codec}.")
