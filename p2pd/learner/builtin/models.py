"""Building the model from a base's files, as every node does.

The files come from a peer, so nothing in them may choose code to run or to download.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
)

from p2pd.core.errors import UsageError
from p2pd.core.genesis import Genesis
from p2pd.core.text import printable
from p2pd.learner.model_state import named_tensors, ties
from p2pd.learner.quantized.checkpoint import install_quantized, read_scheme

BaseFiles = Mapping[str, Path]

_CHOOSES_CODE = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")
# What [adapter] sets, and what PEFT derives from it for fused experts.
_ADAPTER_SETTINGS = (
    "r",
    "lora_alpha",
    "lora_dropout",
    "target_modules",
    "use_rslora",
    "use_dora",
    "bias",
    "modules_to_save",
    "target_parameters",
    "rank_pattern",
    "alpha_pattern",
)
CHANGE_SOURCE = "Name another `model_source` in node.toml."


def files_in(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in folder.iterdir()}


def run_model(genesis: Genesis, base: BaseFiles) -> Any:
    """The run's model, on the CPU. Its trainable tensors hold nothing useful until a head is loaded."""
    model = base_model(base, whole=genesis.adapter is not None)
    return with_adapter(model, json.loads(genesis.adapter.config)) if genesis.adapter else model


def base_model(base: BaseFiles, *, whole: bool = True) -> Any:
    """The model without adapters. Its weights are views of the file, so building it costs no memory."""
    settings = json.loads(base["config.json"].read_text("utf-8"))
    model = empty_model(settings)
    tensors = load_file(base["model.safetensors"]) if "model.safetensors" in base else {}
    if scheme := read_scheme(settings):
        install_quantized(model, base["model.safetensors"], tensors, scheme)
    assign(model, tensors, whole=whole)
    return model


def empty_model(settings: dict[str, Any]) -> Any:
    """The architecture in a `config.json`, with parameters that have no storage yet."""
    kind = settings.get("model_type")
    is_known = isinstance(kind, str) and kind in CONFIG_MAPPING
    if not is_known or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            "unknown_architecture",
            f"The model type `{printable(str(kind), 80)}` is no causal language model in transformers.",
            "Upgrade transformers, or train it from your own script: p2pd never runs a model's own code.",
        )
    try:
        config = CONFIG_MAPPING[kind].from_dict(_inert(settings))
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except (StrictDataclassError, ArithmeticError, ImportError, LookupError, TypeError, ValueError) as error:
        cause = printable(" ".join(str(error).split()), 300).rstrip(".")
        raise UsageError(
            "bad_model", f"transformers cannot build the model of this config.json: {cause}.", CHANGE_SOURCE
        ) from None
    model.tie_weights()
    return model


def _inert(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _inert(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not name.startswith("_") and name not in _CHOOSES_CODE
    }


def assign(model: nn.Module, tensors: Mapping[str, Tensor], *, whole: bool) -> None:
    """Give each empty parameter its tensor, in the dtype that it is stored in. Ties are kept."""
    live = named_tensors(model)
    names: dict[str, list[str]] = {}
    tied = ties(live)
    for path in live:
        names.setdefault(tied.get(path, path), []).append(path)
    for path, roles in names.items():
        target = live[path]
        value = next((tensors[role] for role in roles if role in tensors), None)
        if value is None:
            if not target.is_meta:
                continue
            if whole:
                raise UsageError("missing_tensor", f"The checkpoint has no `{path}`.", CHANGE_SOURCE)
            value = torch.empty(target.shape, dtype=target.dtype)
        if value.shape != target.shape or value.is_floating_point() != target.is_floating_point():
            raise UsageError(
                "wrong_shape",
                f"The checkpoint's `{path}` is {value.dtype} {list(value.shape)}, "
                f"but its configuration needs {target.dtype} {list(target.shape)}.",
                CHANGE_SOURCE,
            )
        if isinstance(target, nn.Parameter):
            value = nn.Parameter(value, requires_grad=target.requires_grad)
        for role in roles:
            owner, _, name = role.rpartition(".")
            setattr(model.get_submodule(owner), name, value)


def with_adapter(model: Any, settings: dict[str, Any]) -> Any:
    """Wrap `model` in a PEFT LoRA adapter, from those `adapter_config.json` settings that a run can set."""
    from peft import LoraConfig, get_peft_model

    chosen = {name: settings[name] for name in _ADAPTER_SETTINGS if name in settings}
    config = LoraConfig(task_type="CAUSAL_LM", **chosen)
    return get_peft_model(model, config)
