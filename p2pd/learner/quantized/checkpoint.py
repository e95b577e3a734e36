"""Stock AWQ and bitsandbytes checkpoints: recognising them, checking each weight, and making NF4 ones."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save
from torch import Tensor, nn

from p2pd.core.errors import Refusal, UsageError
from p2pd.core.text import printable
from p2pd.learner.mapping import spilled
from p2pd.learner.model_state import is_conv1d
from p2pd.learner.quantized.awq import AwqLinear
from p2pd.learner.quantized.linear import QuantizedLinear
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
FETCH_AGAIN = "Fetch the checkpoint again, or name another `model_source` in node.toml."

log = logging.getLogger("p2pd")


@dataclass(frozen=True)
class Scheme:
    name: Literal["awq", "nf4"]
    group_size: int = -1  # AWQ's; -1 is one group of all inputs

    @property
    def ends(self) -> list[str]:
        """What follows a layer's path in the names of its quantised weight's tensors."""
        return [*_COMPONENTS[self.name], ".weight"]

    def layers_in(self, names: Iterable[str]) -> list[str]:
        ends = _COMPONENTS[self.name]
        return sorted({name.removesuffix(end) for name in names for end in ends if name.endswith(end)})


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """How the checkpoint with this `config.json` is quantised. Any other way is refused by name."""
    settings = config.get("quantization_config")
    if not settings and isinstance(text := config.get("text_config"), dict):
        settings = text.get("quantization_config")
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
    return UsageError("bad_component", message, FETCH_AGAIN)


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
    stored = _stored_shapes(mapped(file))
    layers = scheme.layers_in(tensors)
    if not layers:
        raise _damaged(f"The configuration says {scheme.name.upper()}, but no weight is stored that way.")
    shapes = linear_shapes(model)
    for path in layers:
        if path not in shapes:
            raise _damaged(
                f"The checkpoint quantises `{path}`, which is no linear layer of this architecture."
            )
        _require_marked(path, tensors, scheme)
        if stored[path] != shapes[path]:
            raise _damaged(
                f"`{path}` is stored as {list(stored[path])}, but the model needs {list(shapes[path])}."
            )
        bias = _bias(model, path, tensors, shapes[path][0])
        model.set_submodule(path, _layer(path, tensors, bias, scheme))


def dequantized(path: str, parts: Mapping[str, Tensor], scheme: Scheme) -> Tensor:
    """The dense weight of one layer, from its tensors under their `Scheme.ends`."""
    tensors = {path + end: value for end, value in parts.items()}
    _stored_shapes(memoryview(save(tensors)))
    _require_marked(path, tensors, scheme)
    return _layer(path, tensors, None, scheme).dense().contiguous()


def _stored_shapes(file: memoryview) -> dict[str, tuple[int, ...]]:
    """Check the size of every component, since the kernels trust them."""
    try:
        bindings = quantized_weights(read_header(file))
    except Refusal as refusal:
        raise _damaged(refusal.message) from None
    return {binding.names[0].removesuffix(".weight"): binding.shape for binding in bindings}


def _require_marked(path: str, tensors: Mapping[str, Tensor], scheme: Scheme) -> None:
    if (mark := path + _COMPONENTS[scheme.name][0]) not in tensors:
        raise _damaged(f"The checkpoint has no `{mark}`.")


def _layer(path: str, tensors: Mapping[str, Tensor], bias: Tensor | None, scheme: Scheme) -> QuantizedLinear:
    if scheme.name == "awq":
        return _awq_layer(path, tensors, bias, scheme.group_size)
    return _nf4_layer(path, tensors, bias)


def _bias(model: nn.Module, path: str, tensors: Mapping[str, Tensor], outputs: int) -> Tensor | None:
    bias = tensors.get(f"{path}.bias")
    if bias is None and getattr(model.get_submodule(path), "bias", None) is not None:
        raise _damaged(f"The checkpoint has no `{path}.bias`.")
    if bias is not None and (bias.shape != (outputs,) or not bias.is_floating_point()):
        raise _damaged(f"`{path}.bias` is {bias.dtype} {list(bias.shape)}, not {outputs} floats.")
    return bias


def _awq_layer(path: str, tensors: Mapping[str, Tensor], bias: Tensor | None, group_size: int) -> AwqLinear:
    qweight, qzeros, scales = (tensors[path + end] for end in _COMPONENTS["awq"])
    if scales.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise _damaged(f"`{path}.scales` is {scales.dtype}, not a 16-bit or 32-bit float.")
    inputs = len(qweight)
    if (actual := inputs // len(scales)) != (inputs if group_size == -1 else group_size):
        raise _damaged(f"`{path}` has groups of {actual} inputs, but the configuration says {group_size}.")
    return AwqLinear(qweight, qzeros, scales, bias)


def _nf4_layer(path: str, tensors: Mapping[str, Tensor], bias: Tensor | None) -> QuantizedLinear:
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


def quantize_nf4(
    model: Any, tensors: dict[str, Tensor], device: torch.device, is_called: Callable[[str], bool]
) -> dict[str, Any]:
    """Replace the linear weights of a transformers model in `tensors` with NF4, as bitsandbytes saves it.

    The output head, tied weights and layers that the model never calls stay dense. Returns the
    `quantization_config` that says so.
    """
    from bitsandbytes.functional import quantize_4bit

    try:
        quantize_4bit(torch.ones(64, device=device), blocksize=64, quant_type="nf4")
    except RuntimeError as error:
        cause = printable(" ".join(str(error).split()), 200)
        log.warning("The CPU quantises the model, slowly, since bitsandbytes fails on %s: %s", device, cause)
        device = torch.device("cpu")
    weights = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    sensitive = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    skipped = []
    for path in linear_shapes(model):
        layer = model.get_submodule(path)
        is_plain = type(layer) is nn.Linear or is_conv1d(layer)
        is_outer = layer is model.get_output_embeddings() or weights.count(id(layer.weight)) > 1
        if is_outer or not is_plain or not is_called(path) or sensitive.intersection(path.split(".")):
            skipped.append(path)
            continue
        weight = layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()
        packed, state = quantize_4bit(weight.contiguous().to(device), blocksize=64, quant_type="nf4")
        tensors[f"{path}.weight"] = spilled(packed)
        for name, value in state.as_dict(packed=True).items():
            tensors[f"{path}.weight.{name}"] = spilled(value)
    if len(skipped) == len(linear_shapes(model)):
        raise UsageError(
            "unsupported_quantization",
            f"{type(model).__name__} has no plain linear layer, and bitsandbytes quantises no other.",
            "Remove `quantization` from run.toml, and found the run again in a new home.",
        )
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": str(model.dtype).removeprefix("torch."),
        "llm_int8_skip_modules": skipped,
    }
