"""Stock AWQ and bitsandbytes checkpoints: recognising them, checking each weight, and making NF4 ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from p2pd.core.errors import Refusal, UsageError
from p2pd.core.text import printable
from p2pd.learner.model_state import is_conv1d
from p2pd.learner.quantized.awq import AwqLinear
from p2pd.tensors.container import mapped
from p2pd.tensors.quantized import AWQ_PARTS, NF4_STATE, quantized_weights
from p2pd.tensors.safetensors_file import read_header
from p2pd.tensors.state import NF4_PARTS

# What follows a layer's path in a checkpoint. The first one marks the layer as quantised.
_COMPONENTS = {
    "awq": [f".{part}" for part in AWQ_PARTS],
    "nf4": [f".weight{NF4_STATE}", *(f".weight.{part}" for part in NF4_PARTS)],
}
_NF4_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class Scheme:
    name: Literal["awq", "nf4"]
    group_size: int = -1  # AWQ's; -1 is one group of all inputs


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """How the checkpoint with this `config.json` is quantised. Any other way is refused by name."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise _unsupported("a `quantization_config` that is no table")
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)).lower()
    if method == "bitsandbytes":
        if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
            raise _unsupported("bitsandbytes' 8-bit format")
        if (kind := str(settings.get("bnb_4bit_quant_type", "fp4"))) != "nf4":
            raise _unsupported(f"bitsandbytes' {kind.upper()}")
        return Scheme("nf4")
    if method != "awq":
        raise _unsupported(method.upper())
    if (version := str(settings.get("version") or settings.get("format") or "gemm").upper()) != "GEMM":
        raise _unsupported(f"AWQ {version}")
    if (bits := settings.get("bits", 4)) != 4:
        raise _unsupported(f"{bits}-bit AWQ")
    if not settings.get("zero_point", True):
        raise _unsupported("AWQ without zero points")
    group_size = settings.get("group_size", 128)
    if not isinstance(group_size, int) or not (group_size > 0 or group_size == -1):
        raise _unsupported(f"AWQ in groups of {group_size}")
    return Scheme("awq", group_size)


def _unsupported(what: str) -> UsageError:
    return UsageError(
        "unsupported_quantization",
        f"The model is quantised with {printable(what, 80)}; p2pd reads NF4 and 4-bit AWQ GEMM.",
        "Name such a checkpoint, or the dense model, as `model_source` in node.toml.",
    )


def _damaged(message: str) -> UsageError:
    return UsageError(
        "bad_component", message, "Fetch the checkpoint again, or name another `model_source` in node.toml."
    )


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The `[out, in]` of each linear layer."""
    shapes = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear):
            shapes[path] = module.out_features, module.in_features
        elif is_conv1d(module):
            inputs, outputs = module.get_parameter("weight").shape
            shapes[path] = outputs, inputs
    return shapes


def install_quantized(model: nn.Module, file: Path, tensors: Mapping[str, Tensor], scheme: Scheme) -> None:
    """Replace each layer that `file` holds quantised. The others, `modules_to_not_convert`, stay dense."""
    try:
        bindings = quantized_weights(read_header(mapped(file)))
    except Refusal as refusal:
        raise _damaged(refusal.message) from None
    stored = {binding.names[0].removesuffix(".weight"): binding.shape for binding in bindings}
    main, *others = _COMPONENTS[scheme.name]
    layers = {path.removesuffix(end) for path in tensors for end in (main, *others) if path.endswith(end)}
    if not layers:
        raise _damaged(f"The configuration says {scheme.name.upper()}, but no weight is stored that way.")
    shapes = linear_shapes(model)
    for path in sorted(layers):
        if path not in shapes:
            raise _damaged(
                f"The checkpoint quantises `{path}`, which is no linear layer of this architecture."
            )
        if path + main not in tensors:
            raise _damaged(f"The checkpoint has no `{path}{main}`.")
        if stored[path] != shapes[path]:
            raise _damaged(
                f"`{path}` is stored as {list(stored[path])}, but the model needs {list(shapes[path])}."
            )
        bias = _bias(model, path, tensors, shapes[path][0])
        if scheme.name == "awq":
            model.set_submodule(path, _awq_layer(path, tensors, bias, scheme.group_size))
        else:
            model.set_submodule(path, _nf4_layer(path, tensors, bias))


def _bias(model: nn.Module, path: str, tensors: Mapping[str, Tensor], outputs: int) -> Tensor | None:
    bias = tensors.get(f"{path}.bias")
    if bias is None and getattr(model.get_submodule(path), "bias", None) is not None:
        raise _damaged(f"The checkpoint has no `{path}.bias`.")
    if bias is not None and (bias.shape != (outputs,) or not bias.is_floating_point()):
        raise _damaged(f"`{path}.bias` is {bias.dtype} {list(bias.shape)}, not {outputs} floats.")
    return bias


def _awq_layer(path: str, tensors: Mapping[str, Tensor], bias: Tensor | None, group_size: int) -> nn.Module:
    qweight, qzeros, scales = (tensors[path + end] for end in _COMPONENTS["awq"])
    if scales.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise _damaged(f"`{path}.scales` is {scales.dtype}, not a 16-bit or 32-bit float.")
    inputs = len(qweight)
    if (actual := inputs // len(scales)) != (inputs if group_size == -1 else group_size):
        raise _damaged(f"`{path}` has groups of {actual} inputs, but the configuration says {group_size}.")
    return AwqLinear(qweight, qzeros, scales, bias)


def _nf4_layer(path: str, tensors: Mapping[str, Tensor], bias: Tensor | None) -> nn.Module:
    from bitsandbytes.functional import QuantState

    from p2pd.learner.quantized.nf4 import Nf4Linear

    packed = tensors[f"{path}.weight"]
    parts = {end: tensors[path + end].reshape(-1) for end in _COMPONENTS["nf4"] if path + end in tensors}
    try:
        state = QuantState.from_dict(parts, packed.device)
        if state.quant_type == "nf4" and state.blocksize in _NF4_BLOCK_SIZES:
            return Nf4Linear(packed, state, bias)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError):
        pass
    raise _damaged(f"`{path}{_COMPONENTS['nf4'][0]}` is no NF4 state that bitsandbytes can use.")


def quantize_nf4(model: Any, tensors: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """Replace the linear weights of a transformers model in `tensors` with NF4, as bitsandbytes saves it.

    The output head and tied weights stay dense. Returns the `quantization_config` that says so.
    """
    from bitsandbytes.functional import quantize_4bit

    weights = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    sensitive = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    skipped = []
    for path in linear_shapes(model):
        layer = model.get_submodule(path)
        is_plain = type(layer) is nn.Linear or is_conv1d(layer)
        is_outer = layer is model.get_output_embeddings() or weights.count(id(layer.weight)) > 1
        if is_outer or not is_plain or sensitive.intersection(path.split(".")):
            skipped.append(path)
            continue
        weight = layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()
        packed, state = quantize_4bit(weight.contiguous().to(device), blocksize=64, quant_type="nf4")
        tensors[f"{path}.weight"] = packed.cpu()
        for name, value in state.as_dict(packed=True).items():
            tensors[f"{path}.weight.{name}"] = value.to("cpu", copy=True)
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": str(model.dtype).removeprefix("torch."),
        "llm_int8_skip_modules": skipped,
    }
