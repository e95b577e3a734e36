"""The contracts of AWQ and NF4 weights, which a checkpoint's components must keep before they are used."""

import math
from typing import Any

from p2pd.core.errors import Refusal
from p2pd.tensors.container import Header
from p2pd.tensors.dtypes import ceil_div, kind_of, numpy_dtype, raw
from p2pd.tensors.metadata import json_object
from p2pd.tensors.state import NF4_PARTS, Tensors
from p2pd.tensors.storage import Binding, ComponentSpec, Contract, checking

AWQ_PARTS = ("qweight", "qzeros", "scales")
_BITSANDBYTES_STATE = ".quant_state.bitsandbytes__"
NF4_STATE = _BITSANDBYTES_STATE + "nf4"
_NF4_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_MAX_STATE_BYTES = 4096


def _invalid(path: str, problem: str) -> Refusal:
    return Refusal("bad_layout", f"The quantised weight {path} {problem}.", "Quantise the model again.")


def _awq(header: Header, layer: str) -> Binding:
    """The GEMM layout: eight 4-bit values to a word, along the output dimension."""
    path, parts = f"{layer}.weight", {id_: f"{layer}.{id_}" for id_ in AWQ_PARTS}
    for part in parts.values():
        if part not in header.entries or len(header.entries[part].shape) != 2:
            raise _invalid(path, f"lacks the matrix {part}")
    scales = header.entries[parts["scales"]]
    inputs, (groups, outputs) = header.entries[parts["qweight"]].shape[0], scales.shape
    if kind_of(scales.dtype) != "float" or not groups or inputs % groups or outputs % 8:
        raise _invalid(path, f"has scales of {scales.dtype} {list(scales.shape)} for {inputs} inputs")
    with checking(path):
        pieces = (
            ComponentSpec.of("qweight", "I32", inputs * outputs // 8),
            ComponentSpec.of("qzeros", "I32", groups * outputs // 8),
            ComponentSpec.of("scales", scales.dtype, groups * outputs),
        )
        contract = Contract(shape=(outputs, inputs), dtype=scales.dtype, pieces=pieces)
    binding = header.bind(path, "base", contract, parts)
    if header.entries[parts["qzeros"]].shape[0] != groups:
        raise _invalid(path, f"does not have zero points for its {groups} groups")
    return binding


def _positive(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 48


def _nf4(header: Header, tensors: Tensors, path: str) -> Binding:
    """bitsandbytes' layout: two values to a byte, and block scales that may be quantised in turn."""
    notes = tensors[path + NF4_STATE]
    if notes.nbytes > _MAX_STATE_BYTES or path not in header.entries:
        raise _invalid(path, "has no values, or an oversized state")
    state = json_object(bytes(raw(notes)), f"The state of {path}")
    shape, block, nested = state.get("shape"), state.get("blocksize"), state.get("nested_blocksize")
    sizes = [*shape, block, 1 if nested is None else nested] if isinstance(shape, list) else [0]
    if not all(map(_positive, sizes)) or str(state.get("dtype")) not in _NF4_DTYPES:
        raise _invalid(path, "has no valid shape, block size and dtype in its state")
    size, packed = math.prod(state["shape"]), header.entries[path].dtype
    blocks = ceil_div(size, state["blocksize"])
    with checking(path):
        pieces = [
            ComponentSpec.of("values", packed, ceil_div(size, 2 * numpy_dtype(packed).itemsize)),
            ComponentSpec.of("absmax", "U8" if nested else "F32", blocks),
            ComponentSpec.of("quant_map", "F32", 16),
        ]
        if nested:
            pieces += [
                ComponentSpec.of("nested_absmax", "F32", ceil_div(blocks, nested)),
                ComponentSpec.of("nested_quant_map", "F32", 256),
            ]
        contract = Contract(
            shape=tuple(state["shape"]), dtype=_NF4_DTYPES[state["dtype"]], pieces=tuple(pieces)
        )
    parts = {id_: f"{path}.{id_}" for id_ in NF4_PARTS}
    return header.bind(path, "base", contract, parts | {"values": path})


def quantized_weights(header: Header) -> list[Binding]:
    """Every AWQ and NF4 weight of a file, each checked against its contract."""
    tensors, found = header.views(), []
    for path in sorted(header.entries):
        if path.endswith(".qweight"):
            found.append(_awq(header, path.removesuffix(".qweight")))
        elif path.endswith(NF4_STATE):
            found.append(_nf4(header, tensors, path.removesuffix(NF4_STATE)))
    return found


def packed_paths(tensors: Tensors) -> list[str]:
    """The components of quantised weights, by name alone. GPTQ and FP4 share these names."""
    found = set()
    for path in tensors:
        if path.endswith(".qweight"):
            found |= {path.removesuffix("qweight") + id_ for id_ in AWQ_PARTS}
        elif _BITSANDBYTES_STATE in path:
            weight = path.partition(_BITSANDBYTES_STATE)[0]
            found |= {weight, path, *(f"{weight}.{id_}" for id_ in NF4_PARTS)}
    return sorted(found.intersection(tensors))
