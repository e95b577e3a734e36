"""A candidate's file: encoded deltas of the trainable tensors, and plain values of the buffers."""

from collections.abc import Sequence
from pathlib import Path

from p2pd.core.errors import Refusal
from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import Codec as CodecName
from p2pd.core.text import printable, short
from p2pd.tensors import safetensors_file
from p2pd.tensors.codecs import CODECS, Codec, Source
from p2pd.tensors.container import Header, mapped, read_entry
from p2pd.tensors.inventory import differences, layout_hash, summary
from p2pd.tensors.metadata import compact_json, json_object
from p2pd.tensors.state import Entry
from p2pd.tensors.storage import ComponentSpec, Contract, Role

_CODEC_KEY = "p2pd.codec"
_SHAPES_KEY = "p2pd.shapes"  # packed components are flat, so the logical shapes stand here


def codec_for(spec: TensorSpec, codec: CodecName) -> Codec:
    return CODECS[codec if spec.role == "trainable" else "fp32"]


def delta_plan(specs: Sequence[TensorSpec], codec: CodecName) -> tuple[list[Entry], dict[str, str]]:
    """The tensors and the metadata of a delta file."""
    entries = [e for s in specs for e in codec_for(s, codec).components(s.path, s.shape).values()]
    shapes = {spec.path: spec.shape for spec in specs if codec_for(spec, codec).composite}
    return entries, {_CODEC_KEY: codec} | ({_SHAPES_KEY: compact_json(shapes)} if shapes else {})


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
            if header.entries.get(entry.path) != entry:
                raise Refusal(
                    "bad_layout", f"{entry.path} is not stored as {entry.dtype} {list(entry.shape)}."
                )


def open_delta(path: Path, specs: Sequence[TensorSpec], codec: CodecName) -> dict[str, Source]:
    """Check a delta file's layout, and give a decoder for each tensor."""
    header = safetensors_file.read_header(mapped(path), "candidate")
    if (used := header.notes.metadata.get(_CODEC_KEY, "fp32")) != codec:
        raise Refusal("wrong_codec", f"The delta is {printable(used, 20)}, but the run's codec is {codec}.")
    require_storage(header, specs, codec, "candidate")
    views, sources = header.views(), dict[str, Source]()
    for spec in specs:
        own = codec_for(spec, codec)
        components = own.components(spec.path, spec.shape).items()
        sources[spec.path] = Source(own, {id_: views[e.path].reshape(-1) for id_, e in components})
    return sources
