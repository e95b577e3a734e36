"""From a run's [adapter] table to a new PEFT adapter, on the layers where one can learn."""

import logging
from collections.abc import Callable, Collection, Iterable
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

from p2pd.core.errors import UsageError
from p2pd.core.learning import AdapterSettings
from p2pd.learner.builtin.configuration import one_line
from p2pd.learner.quantized.checkpoint import linear_shapes

FOUND_AGAIN = "Change run.toml, and found the run again in a new home."

log = logging.getLogger("p2pd")

PathTest = Callable[[str], bool]


def with_new_adapter(model: Any, adapter: AdapterSettings, is_wanted: PathTest) -> Any:
    """Of the modules that `adapter` targets, only those whose path `is_wanted` get one."""
    for name in adapter.modules_to_save:
        _require_dense(model, name)
    named = [adapter.targets] if isinstance(adapter.targets, str) else list(adapter.targets)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.rank,
        lora_alpha=int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules="all-linear" if adapter.targets == "all-linear" else named,
        use_rslora=adapter.rslora,
        use_dora=adapter.dora,
        bias=adapter.bias,
        modules_to_save=list(adapter.modules_to_save) or None,
    )
    try:
        # This turns the names of experts that transformers has fused into `target_parameters`.
        convert_peft_config_for_transformers(config, model, None)
        if adapter.targets == "all-linear":
            _narrow_all_linear(config, model, is_wanted)
        else:
            _narrow_named(config, model, is_wanted)
        _require_experts_adaptable(config)
        return get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(
            "unsupported_adapter", f"PEFT refuses the [adapter] table: {one_line(error)}.", FOUND_AGAIN
        ) from None


def _narrow_all_linear(config: Any, model: Any, is_wanted: PathTest) -> None:
    head = model.get_output_embeddings()
    linear = [path for path in linear_shapes(model) if model.get_submodule(path) is not head]
    chosen = [path for path in linear if is_wanted(path) and _peft_allows(config, model, path)]
    if len(chosen) < len(linear):
        config.target_modules = _shortest_names(model, chosen)


def _narrow_named(config: Any, model: Any, is_wanted: PathTest) -> None:
    targets: set[str] = set()
    idle = []
    for name in sorted(config.target_modules):
        matches = _matches(model, "targets", name)
        chosen = [path for path in matches if is_wanted(path)]
        targets |= {name} if chosen == matches else _shortest_names(model, chosen)
        if not chosen:
            idle.append(f"`{name}`")
    if idle:
        problem = f"`adapter.targets` names {', '.join(idle)}, where text cannot train an adapter"
        if not targets and not config.target_parameters:
            raise UsageError("unknown_target", f"{problem}, so nothing would be learnt.", FOUND_AGAIN)
        log.warning("%s, so none is put there.", problem)
    config.target_modules = targets


def _peft_allows(config: Any, model: Any, path: str) -> bool:
    """Mamba's fused kernels read some weights directly, which a pass on the CPU does not show."""
    try:
        _check_lora_target_modules_mamba(config, model, path.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _shortest_names(model: Any, paths: Collection[str]) -> set[str]:
    """Names that match these modules and no others. Short ones also fit a language model loaded alone."""
    others = {path for path, _ in model.named_modules()}.difference(paths)
    taken = {ending for path in others for ending in _endings(path)}
    return {next((name for name in _endings(path) if name not in taken), path) for path in paths}


def _endings(path: str) -> Iterable[str]:
    parts = path.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))))


def _matches(model: Any, setting: str, name: str) -> list[str]:
    """PEFT would ignore a mistyped name as long as another one matches."""
    modules = dict(model.named_modules())
    if matches := [path for path in modules if f".{path}".endswith(f".{name}")]:
        return matches
    leaves = {path.rpartition(".")[2] for path, module in modules.items() if hasattr(module, "weight")}
    raise UsageError(
        "unknown_target",
        f"`adapter.{setting}` names `{name}`, but the layers are: {', '.join(sorted(leaves))}.",
        FOUND_AGAIN,
    )


def _require_dense(model: Any, name: str) -> None:
    for path in _matches(model, "modules_to_save", name):
        if not all(tensor.is_floating_point() for tensor in model.get_submodule(path).parameters()):
            raise UsageError(
                "quantized_base",
                f"`adapter.modules_to_save` names `{name}`, which is quantised.",
                FOUND_AGAIN,
            )


def _require_experts_adaptable(config: Any) -> None:
    if config.target_parameters and (config.lora_dropout or config.use_dora):
        setting = "dora" if config.use_dora else "dropout"
        raise UsageError(
            "unsupported_adapter",
            f"`adapter.targets` takes in this model's fused experts, where PEFT has no `{setting}`.",
            f"Remove `{setting}`, or name only attention layers in `targets`. Then found the run again.",
        )
