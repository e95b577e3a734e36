"""Building the model from a base's files, as every node does.

The files come from a peer, so nothing in them may choose code to run or to download.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor, nn

from p2pd.core.errors import UsageError
from p2pd.core.genesis import Genesis
from p2pd.learner.builtin.configuration import CHANGE_SOURCE, auto_class, building, read_config
from p2pd.learner.mapping import mapped_tensors
from p2pd.learner.model_state import named_tensors, ties
from p2pd.learner.quantized.checkpoint import install_quantized, read_scheme

BaseFiles = Mapping[str, Path]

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


def files_in(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in folder.iterdir()}


def run_model(genesis: Genesis, base: BaseFiles) -> Any:
    """The run's model, on the CPU. Its trainable tensors hold nothing useful until a head is loaded."""
    model = base_model(base, whole=genesis.adapter is not None)
    if genesis.adapter:
        return with_adapter(model, json.loads(genesis.adapter.config))
    frozen = {spec.path for spec in genesis.tensors if spec.role == "frozen"}
    for path, parameter in model.named_parameters():
        if path in frozen:
            parameter.requires_grad_(False)
    return model


def base_model(base: BaseFiles, *, whole: bool = True) -> Any:
    """The model without adapters. Its weights are views of the file, so building it costs no memory."""
    settings = json.loads(base["config.json"].read_text("utf-8"))
    model = empty_model(settings)
    tensors = mapped_tensors(base["model.safetensors"]) if "model.safetensors" in base else {}
    if scheme := read_scheme(settings):
        install_quantized(model, base["model.safetensors"], tensors, scheme)
        mark_quantized(model)
    assign(model, tensors, whole=whole)
    return model


def empty_model(settings: dict[str, Any]) -> Any:
    """The architecture in a `config.json`, with parameters that have no storage yet."""
    config = read_config(settings)
    with building(), init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
    model.tie_weights()
    return model


def mark_quantized(model: Any) -> None:
    """As transformers does. Some layers then call a weight's module, where they would read the weight."""
    for config in (model.config, model.config.get_text_config()):
        config._is_quantized = True  # noqa: SLF001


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
