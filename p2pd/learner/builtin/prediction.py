"""Whether a run fits a node, for `p2pd doctor`. It reads the genesis, or else the source's `config.json`."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from p2pd.core.config import NodeSettings
from p2pd.core.genesis import Genesis, TensorSpec
from p2pd.core.learning import AdapterSettings
from p2pd.core.manifest import RunSettings
from p2pd.learner import host_memory
from p2pd.learner.builtin.fitting import Fit
from p2pd.learner.builtin.footprint import Footprint, ModelSize
from p2pd.learner.builtin.plan import Hardware
from p2pd.learner.gpus.choice import Choice

_QUANTISED_BYTES = 0.5 + 4 / 64  # for a weight in NF4. AWQ takes a little less.


def predict(
    run: RunSettings, node: NodeSettings, size: ModelSize, choice: Choice, held_bytes: Sequence[int]
) -> Fit:
    """`held_bytes` is what a running learner of this node has on each device, and would let go of."""
    count = len(choice.names)
    if cards := choice.cards:
        held = min(held_bytes, default=0)
        free_bytes = min(min(card.free_bytes + held, card.total_bytes) for card in cards)
    else:
        free_bytes = min(host_memory.available_bytes() + sum(held_bytes), host_memory.total_bytes()) // count
    has_bf16 = bool(cards) and all(card.capability >= (8, 0) for card in cards)
    kind = "cuda" if cards else "cpu"
    hardware = Hardware(kind, count, min(free_bytes, node.memory_limit or free_bytes), has_bf16)
    return Fit(Footprint.of(size, run.train, node, hardware))


def size_of_genesis(genesis: Genesis) -> ModelSize:
    return ModelSize.of(genesis.tensors, genesis.base.length)


def size_of_source(name: str, run: RunSettings) -> ModelSize:
    """As the genesis would have it. Of a model on the hub, only `config.json` is downloaded."""
    from p2pd.learner.builtin.source import ModelSource

    return size_of_config(ModelSource(name).settings(), run)


def size_of_config(config: dict[str, Any], run: RunSettings) -> ModelSize:
    from p2pd.learner.builtin.models import empty_model
    from p2pd.learner.quantized.checkpoint import linear_shapes, read_scheme

    model = empty_model(config)
    head = model.get_output_embeddings()
    linear = {
        path: shape for path, shape in linear_shapes(model).items() if model.get_submodule(path) is not head
    }
    is_quantised = bool(read_scheme(config)) or (run.model is not None and run.model.quantization != "none")
    is_wide = (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32"
    saved = run.adapter.modules_to_save if run.adapter else ()
    specs, frozen_bytes = [], 0.0
    for path, parameter in model.named_parameters():
        layer, shape = path.rpartition(".")[0], tuple(parameter.shape)
        if run.adapter is None or _is_named(layer, saved):
            specs.append(TensorSpec(path=path, kind="float", shape=shape, role="trainable"))
        elif is_quantised and layer in linear and path.endswith(".weight"):
            stored_bytes = prod(shape) * _QUANTISED_BYTES
            specs += [
                TensorSpec(path=f"{layer}.packed", kind="int", shape=(prod(shape) // 2,), role="frozen"),
                TensorSpec(
                    path=f"{layer}.absmax_bits", kind="int", shape=(prod(shape) // 64,), role="frozen"
                ),
            ]
            frozen_bytes += stored_bytes
        else:
            specs.append(TensorSpec(path=path, kind="float", shape=shape, role="frozen"))
            frozen_bytes += prod(shape) * (4 if is_wide else 2)
    if run.adapter:
        specs += _adapter_specs(run.adapter, linear)
    return ModelSize.of(specs, int(frozen_bytes))


def _adapter_specs(adapter: AdapterSettings, linear: dict[str, tuple[int, int]]) -> Iterator[TensorSpec]:
    targets = (adapter.targets,) if isinstance(adapter.targets, str) else adapter.targets
    for path, shape in linear.items():
        if adapter.targets == "all-linear" or _is_named(path, targets):
            yield TensorSpec(
                path=f"{path}.lora_AB", kind="float", shape=(adapter.rank, sum(shape)), role="trainable"
            )


def _is_named(path: str, names: Sequence[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)
