"""The adapter configuration that a genesis pins. It reads a PEFT model without importing PEFT."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from p2pd.core.errors import UsageError
from p2pd.core.genesis import Adapter, TensorSpec
from p2pd.learner.adapters.names import is_leaf
from p2pd.learner.model_state import is_conv1d

# These do not change what given adapter weights compute, or they show in the tensors' paths anyway.
_FREE_SETTINGS = frozenset(
    {
        "auto_mapping",
        "base_model_name_or_path",
        "eva_config",
        "exclude_modules",
        "inference_mode",
        "init_lora_weights",
        "layers_pattern",
        "layers_to_transform",
        "lora_dropout",
        "peft_version",
        "revision",
        "runtime_config",
        "target_modules",
        "task_type",
    }
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")


def adapter_config(model: nn.Module) -> dict[str, Any] | None:
    """The model's `adapter_config.json`, or None if it has no PEFT adapter."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return None
    if len(configs) > 1:
        raise _unsupported(f"{len(configs)} adapters ({', '.join(configs)})", "Keep one adapter.")
    (config,) = configs.values()
    settings: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=_plain))
    if settings["peft_type"] != "LORA":
        raise _unsupported(f"an adapter of type {settings['peft_type']}", "Use a LoraConfig.")
    if (init := settings["init_lora_weights"]) not in _INITS_THAT_KEEP_THE_BASE:
        raise _unsupported(
            f"`init_lora_weights = {init!r}`, which rewrites the frozen weights",
            "Save the rewritten base and a plain LoRA adapter, and start from those.",
        )
    return settings


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _unsupported(what: str, remedy: str) -> UsageError:
    return UsageError("unsupported_adapter", f"A run cannot train a model with {what}.", remedy)


def pin(model: nn.Module, specs: Sequence[TensorSpec], base_id: str | None) -> Adapter | None:
    config = adapter_config(model)
    if config is None:
        return None
    config["inference_mode"] = True  # as PEFT saves it
    config["base_model_name_or_path"] = base_id or config.get("base_model_name_or_path")
    return Adapter(
        config=json.dumps(config, indent=2, sort_keys=True),
        layers=dict(count_projections(model)),
        only_adapters=all(is_leaf(spec.path) for spec in specs if spec.role != "frozen"),
    )


def count_projections(model: nn.Module) -> Counter[Any]:
    """How many linear layers there are of each kind: dense, lora, awq, awq+lora, nf4 and nf4+lora."""
    counts: Counter[str] = Counter()
    pending = [model]
    while pending:
        module = pending.pop()
        children = dict(module.named_children())
        if hasattr(module, "lora_A") and "base_layer" in children:
            kind = _storage_kind(children["base_layer"])
            counts["lora" if kind in ("dense", None) else f"{kind}+lora"] += 1
        elif kind := _storage_kind(module):
            counts[kind] += 1
        else:
            pending += [child for name, child in children.items() if name != "original_module"]
    return counts


def _storage_kind(module: nn.Module) -> str | None:
    # By class name, so that the layers of bitsandbytes and of AWQ libraries count too.
    name = type(module).__name__.lower()
    if "linear" in name and ("nf4" in name or "4bit" in name):
        return "nf4"
    if "linear" in name and ("awq" in name or "wqlinear" in name):
        return "awq"
    return "dense" if isinstance(module, nn.Linear) or is_conv1d(module) else None


def require_same_adapter(pinned: Adapter | None, model: nn.Module) -> None:
    config = adapter_config(model)
    if pinned is None and config is None:
        return
    if pinned is None or config is None:
        run, own = ("a LoRA adapter", "none") if pinned else ("every weight, with no adapter", "one")
        raise UsageError(
            "wrong_adapter",
            f"The run trains {run}, but this model has {own}.",
            "Build it as the founder did.",
        )
    if difference := first_difference(json.loads(pinned.config), config):
        name, expected, actual = difference
        raise UsageError(
            "wrong_adapter",
            f"The run's adapter has `{name}` = {expected}, but this model's has {actual}.",
            "Give its LoraConfig the run's value.",
        )


def first_difference(expected: dict[str, Any], actual: dict[str, Any]) -> tuple[str, str, str] | None:
    """A setting that matters and differs, with both values. Releases of PEFT know different settings."""
    for name in sorted((expected.keys() & actual.keys()) - _FREE_SETTINGS):
        if _comparable(expected[name]) != _comparable(actual[name]):
            return name, json.dumps(expected[name]), json.dumps(actual[name])
    return None


def _comparable(value: Any) -> Any:
    if not value:
        return None
    return sorted(value, key=repr) if isinstance(value, list) else value
