"""p2pd's own msgpack and JSON formats: one document that holds every tensor by name."""

import math
from collections.abc import Callable
from typing import IO, Any

import msgpack
import numpy as np

from p2pd.core.descriptor import Precision
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.text import printable
from p2pd.tensors.container import malformed, read_entry
from p2pd.tensors.dtypes import Array, Progress, cast, kind_of, numpy_dtype
from p2pd.tensors.metadata import compact_json, json_object, pack_notes, unpack_notes
from p2pd.tensors.state import Entry, Tensors

MSGPACK_NAME = "p2pd-msgpack"
JSON_NAME = "p2pd-json"
_NOT_NUMBERS = ("nan", "inf", "-inf")  # JSON has no such numbers, so they are strings


def _preamble(name: str, tensors: Tensors) -> dict[str, Any]:
    return {"format": name, "metadata": pack_notes(tensors.ties, tensors.metadata)}


def _read(document: Any, name: str, values: Callable[[Entry, Any], Array]) -> Tensors:
    if not isinstance(document, dict) or document.get("format") != name:
        raise Refusal(
            "wrong_format",
            f"This is not a {name} file.",
            "Other programs' records are not readable: save the tensors as safetensors or Burnpack.",
        )
    notes = unpack_notes(document.get("metadata"))
    if not isinstance(document.get("tensors"), dict):
        raise malformed("The file lists no tensors.")
    stored = {}
    for path, fields in document["tensors"].items():
        entry = read_entry(path, fields)
        stored[path] = values(entry, fields.get("data")).reshape(entry.shape)
    return Tensors(stored, *notes)


def _from_bytes(entry: Entry, data: Any) -> Array:
    if not isinstance(data, bytes) or len(data) != entry.size_bytes:
        raise Refusal(
            "bad_layout", f"{entry.path} does not hold the {entry.size_bytes:,} bytes of its shape."
        )
    return np.frombuffer(data, numpy_dtype(entry.dtype))


def read_msgpack(data: memoryview) -> Tensors:
    try:
        document = msgpack.unpackb(data, max_array_len=1 << 20, max_map_len=1 << 20, max_ext_len=0)
    except (ValueError, msgpack.UnpackException) as error:
        cause = printable(str(error) or type(error).__name__, 200)
        raise malformed(f"The file is truncated, or is not msgpack: {cause}.") from None
    return _read(document, MSGPACK_NAME, _from_bytes)


def write_msgpack(file: IO[bytes], tensors: Tensors, precision: Precision, progress: Progress | None) -> None:
    packer, entries = msgpack.Packer(), tensors.entries_at(precision)

    def open_map(fields: dict[str, Any], last_key: str) -> None:
        file.write(packer.pack_map_header(len(fields) + 1))
        file.writelines(packer.pack(item) for pair in fields.items() for item in pair)
        file.write(packer.pack(last_key))

    open_map(_preamble(MSGPACK_NAME, tensors), "tensors")
    file.write(packer.pack_map_header(len(entries)))
    for entry in entries:
        if entry.size_bytes >= 1 << 32:
            raise P2pdError(
                "too_large", f"{entry.path} is past msgpack's limit of 4 GiB.", "Use safetensors."
            )
        file.write(packer.pack(entry.path))
        open_map({"dtype": entry.dtype, "shape": entry.shape}, "data")
        file.write(b"\xc6" + entry.size_bytes.to_bytes(4, "big"))  # bin 32; Packer cannot stream one
        file.writelines(tensors.blocks(entry, progress))


def _from_list(entry: Entry, data: Any) -> Array:
    if not isinstance(data, list) or len(data) != entry.size:
        raise Refusal("bad_layout", f"{entry.path} does not hold a flat list of {entry.size:,} values.")
    kind = kind_of(entry.dtype)
    allowed = {"float": (float, int), "int": (int,), "bool": (bool,)}[kind]
    for value in data:
        if type(value) not in allowed and not (kind == "float" and value in _NOT_NUMBERS):
            raise Refusal(
                "malformed", f"{entry.path} is {entry.dtype}, but holds {printable(repr(value), 40)}."
            )
    try:
        if kind == "float":
            return cast(np.array(data, np.float64), entry.dtype, entry.path)
        return np.array(data, numpy_dtype(entry.dtype))
    except OverflowError:
        raise Refusal("overflow", f"{entry.path} holds a value that overflows {entry.dtype}.") from None


def read_json(data: memoryview) -> Tensors:
    return _read(json_object(bytes(data), "The file"), JSON_NAME, _from_list)


def _listed(block: memoryview, dtype: str) -> str:
    values = np.frombuffer(block, numpy_dtype(dtype))
    if kind_of(dtype) != "float":
        return compact_json(values.tolist())[1:-1]
    with np.errstate(invalid="ignore"):
        numbers = values.astype(np.float64).tolist()
    return ",".join(repr(number) if math.isfinite(number) else f'"{number}"' for number in numbers)


def write_json(file: IO[bytes], tensors: Tensors, precision: Precision, progress: Progress | None) -> None:
    file.write((compact_json(_preamble(JSON_NAME, tensors))[:-1] + ',"tensors":{').encode())
    for index, entry in enumerate(tensors.entries_at(precision)):
        fields = compact_json({"dtype": entry.dtype, "shape": entry.shape})[:-1]
        file.write(b",\n" if index else b"\n")
        file.write(f'{compact_json(entry.path)}:{fields},"data":['.encode())
        for number, block in enumerate(tensors.blocks(entry, progress)):
            separator = "," if number else ""
            file.write((separator + _listed(block, entry.dtype)).encode())
        file.write(b"]}")
    file.write(b"\n}}\n")
