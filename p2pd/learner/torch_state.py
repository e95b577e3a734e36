"""Torch modules and state dicts as the tensor layer's arrays, and back, without copying where possible."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from p2pd.core.errors import P2pdError, UsageError
from p2pd.learner import model_state
from p2pd.tensors.dtypes import COMMON_NAMES, Array, cast, dtype_name, numpy_dtype
from p2pd.tensors.inventory import Inventory
from p2pd.tensors.state import Tensors

_TORCH: dict[str, torch.dtype] = {name: getattr(torch, common) for name, common in COMMON_NAMES.items()}
_NAMES = {dtype: name for name, dtype in _TORCH.items()}


def _dtype(path: str, tensor: Tensor) -> str:
    if tensor.is_meta or hasattr(tensor, "device_mesh"):
        raise UsageError(
            "unsupported_model",
            f"{path} {'has no values' if tensor.is_meta else 'is sharded across ranks'}.",
            "Pass a full state dict.",
        )
    if tensor.dtype not in _NAMES or tensor.layout != torch.strided:
        raise P2pdError(
            "unsupported_dtype",
            f"{path} is a {tensor.dtype} tensor of layout {tensor.layout}.",
            "Convert it to a dense float, integer or boolean tensor.",
        )
    return _NAMES[tensor.dtype]


def to_array(path: str, tensor: Tensor) -> Array:
    """A view of a contiguous CPU tensor, and a copy of any other."""
    dtype = numpy_dtype(_dtype(path, tensor))
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    flat = tensor.detach().cpu().resolve_neg().contiguous()
    # Through bytes, because torch hands numpy no bfloat16. A lone value may have any stride.
    data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return data.view(dtype).reshape(tuple(tensor.shape))


def to_tensor(array: Array) -> Tensor:
    """A view, even of a read-only array: torch cannot mark one, so the caller must not write to it."""
    dtype = _TORCH[dtype_name(array)]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    data = (array if array.flags.aligned else array.copy()).reshape(-1).view(np.uint8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(data).view(dtype).reshape(array.shape)


def _named(model: Any) -> Mapping[str, Any]:
    if isinstance(model, nn.Module):
        return model_state.named_tensors(model_state.unwrap(model))
    if not isinstance(model, Mapping):
        raise UsageError(
            "not_a_model", f"A {type(model).__name__} is no model.", "Pass a module, a state dict or a path."
        )
    for path, value in model.items():
        if not isinstance(value, Tensor | np.ndarray | np.generic):
            raise UsageError(
                "not_a_model",
                f"{path} is a {type(value).__name__}, not a tensor.",
                "Pass the state dict alone.",
            )
    return model


def to_tensors(model: Any, metadata: Mapping[str, str] | None = None) -> Tensors:
    arrays: dict[str, Array] = {}
    # Each tensor is converted once, so that tied ones stay tied when converting copies.
    converted: dict[object, Array] = {}
    for path, value in _named(model).items():
        if not isinstance(value, Tensor):
            arrays[path] = value
            continue
        _dtype(path, value)  # first, because a sparse tensor has no address
        place = model_state.memory_of(value)
        if place not in converted:
            converted[place] = to_array(path, value)
        arrays[path] = converted[place]
    return Tensors.of(arrays, metadata)


def to_state_dict(tensors: Tensors) -> dict[str, Tensor]:
    stored = {path: to_tensor(array) for path, array in tensors.stored.items()}
    return {path: stored[tensors.ties.get(path, path)] for path in tensors}


def inventory(model: Any) -> Inventory:
    """Of a module, the very inventory that a run would pin."""
    if isinstance(model, nn.Module):
        return Inventory(model_state.describe(model_state.unwrap(model)))
    return Inventory.of(to_tensors(model))


def assign(model: Any, arrays: Mapping[str, Array]) -> None:
    """Copy values into the model's own tensors, all or none. Device, dtype and `requires_grad` stay."""
    named = _named(model)
    targets = {
        path: named[path] if isinstance(named[path], Tensor) else to_tensor(named[path]) for path in arrays
    }
    rounded = {path: cast(array, _dtype(path, targets[path]), path) for path, array in arrays.items()}
    with torch.no_grad():
        for path, array in rounded.items():
            targets[path].copy_(to_tensor(array))
