"""Burnpack version 1, the `.bpk` files of the Burn framework. Names and shapes are kept as they are."""

import struct
from typing import IO, Any

import cbor2

from p2pd.core.descriptor import Precision
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.text import printable
from p2pd.tensors.container import Header, header_bytes, malformed, read_table, truncated
from p2pd.tensors.dtypes import Progress, ceil_div
from p2pd.tensors.metadata import compact_json, json_object, pack_notes, unpack_notes
from p2pd.tensors.state import Entry, Tensors

MAGIC = b"NRUB"  # 0x4255524E, little-endian
_PREFIX = struct.Struct("<4sHI")
_ALIGNMENT = 256
# What only Burn knows travels as metadata, so that it survives a trip through another format.
_PARAM_IDS_KEY = "burn.param_ids"
_SCALARS_KEY = "burn.scalars"
# Burn 0.21 began to say how a boolean is stored.
_BOOLEANS = ({"Bool": "Native"}, {"Bool": "U8"}, "Bool")


def _aligned(offset: int) -> int:
    return ceil_div(offset, _ALIGNMENT) * _ALIGNMENT


def _decode(data: bytes) -> Any:
    try:
        return cbor2.loads(data, max_depth=16, allow_duplicate_keys=False)
    except (cbor2.CBORError, ValueError) as error:
        raise malformed(f"Not valid CBOR: {printable(str(error), 200)}.") from None


def _only_burns(document: dict[str, Any]) -> dict[str, str]:
    ids = {path: f["param_id"] for path, f in document["tensors"].items() if f.get("param_id") is not None}
    _require_ids(ids)
    extras = {_PARAM_IDS_KEY: compact_json(dict(sorted(ids.items())))} if ids else {}
    if document.get("scalars"):
        try:
            extras[_SCALARS_KEY] = cbor2.dumps(document["scalars"]).hex()
        except cbor2.CBORError:
            raise malformed("The header's scalars are not plain values.") from None
    return extras


def _require_ids(ids: dict[str, Any]) -> None:
    for path, id_ in ids.items():
        if type(id_) is not int or not 0 <= id_ < 1 << 64:
            raise malformed(f"The param_id of {path} is not a 64-bit number.")


def read_header(data: memoryview) -> Header:
    if len(data) < _PREFIX.size:
        raise truncated(_PREFIX.size, len(data))
    magic, version, length = _PREFIX.unpack_from(data)
    if magic != MAGIC:
        raise Refusal("wrong_format", "This is not a Burnpack file.", "Check its name, or copy it again.")
    if version != 1:
        raise Refusal("unknown_version", f"This is Burnpack version {version}; p2pd reads version 1.")
    document = _decode(header_bytes(data, _PREFIX.size, length))
    if not isinstance(document, dict) or not isinstance(document.get("tensors"), dict):
        raise malformed("The header lists no tensors.")
    table = document["tensors"]
    for fields in table.values():
        if isinstance(fields, dict) and fields.get("dtype") in _BOOLEANS:
            fields["dtype"] = "BOOL"
    notes = unpack_notes(document.get("metadata"))
    header = read_table(table, notes, data, _aligned(_PREFIX.size + length), "base")
    for path, component in header.components.items():
        if component.offset % _ALIGNMENT:
            raise Refusal(
                "bad_layout",
                f"{path} is misaligned: offset {component.offset} is no multiple of {_ALIGNMENT}.",
                "Save the file again with a current Burn.",
            )
    notes.metadata.update(_only_burns(document))
    return header


def _fields(entry: Entry, start: int) -> dict[str, Any]:
    if entry.dtype.startswith("F8"):
        raise P2pdError(
            "unsupported_dtype",
            f"{entry.path} is {entry.dtype}, which Burnpack lacks.",
            "Use another format.",
        )
    dtype = _BOOLEANS[0] if entry.dtype == "BOOL" else entry.dtype
    return {"dtype": dtype, "shape": entry.shape, "data_offsets": (start, start + entry.size_bytes)}


def _scalars(text: str) -> Any:
    try:
        return _decode(bytes.fromhex(text))
    except ValueError:
        raise Refusal("malformed", f"The metadata {_SCALARS_KEY} is not hexadecimal.") from None


def write(file: IO[bytes], tensors: Tensors, precision: Precision, progress: Progress | None) -> None:
    metadata = dict(tensors.metadata)
    ids = json_object(metadata.pop(_PARAM_IDS_KEY, "{}"), f"The metadata {_PARAM_IDS_KEY}")
    _require_ids(ids)
    scalars = {"scalars": _scalars(metadata.pop(_SCALARS_KEY))} if _SCALARS_KEY in metadata else {}
    entries, table, end = tensors.entries_at(precision), {}, 0
    for entry in entries:
        table[entry.path] = _fields(entry, _aligned(end))
        if entry.path in ids:
            table[entry.path]["param_id"] = ids[entry.path]
        end = _aligned(end) + entry.size_bytes
    header = cbor2.dumps({"tensors": table, "metadata": pack_notes(tensors.ties, metadata)} | scalars)
    header = _PREFIX.pack(MAGIC, 1, len(header)) + header
    file.write(header.ljust(_aligned(len(header)), b"\0"))
    padding = 0
    for entry in entries:
        file.write(bytes(padding))
        file.writelines(tensors.blocks(entry, progress))
        padding = _aligned(entry.size_bytes) - entry.size_bytes
