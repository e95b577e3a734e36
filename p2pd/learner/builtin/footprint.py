"""Predicting the memory that a plan takes on each device, from the shapes of a model's tensors alone.

A node knows those from the genesis, before it has the base. `benchmarks/gpu` holds the factors here
against a count of every tensor in a step.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Self

from torch import nn

from p2pd.core.config import NodeSettings
from p2pd.core.errors import UsageError
from p2pd.core.genesis import TensorSpec
from p2pd.core.learning import TrainSettings
from p2pd.learner.builtin.plan import SHARDS_A_BASE, UPGRADE_TO_SHARD, Hardware, Plan, Wishes
from p2pd.learner.fast.output_head import CHUNK_VALUES
from p2pd.learner.model_state import describe, frozen_weights

# Of the parts of a 4-bit layer: the weights that one value stands for, and its bytes.
_PACKED_WEIGHTS = {"packed": 2, "qweight": 8}
_ONE_BYTE = ("packed", "absmax_packed", "scale_bits")
_LAYER = re.compile(r"(.*?)\.(\d+)\.")
_ACTIVE_EXPERTS = 1 / 8  # about the share of them that a token passes through
_LOGIT_BYTES = 14  # in 16 and 32 bits, and their gradients


@dataclass(frozen=True)
class ModelSize:
    frozen_bytes: int  # as stored
    widening_bytes: int  # what float32 adds to that
    trained_values: int
    vocabulary: int
    hidden: int
    layers: int
    layer_values: int  # of one layer's base
    active_values: int  # those of them that one token meets
    trains_layers: bool
    trains_head: bool

    @classmethod
    def of(cls, specs: Iterable[TensorSpec], frozen_bytes: int) -> Self:
        stored = [spec for spec in specs if spec.tied_to is None]
        frozen = [spec for spec in stored if spec.role == "frozen"]
        floats = sum(prod(spec.shape) for spec in frozen if spec.kind == "float")
        packed_bytes = sum(
            prod(spec.shape) * (1 if _leaf(spec) in _ONE_BYTE else 4) for spec in frozen if spec.kind == "int"
        )
        outer = [spec for spec in stored if len(spec.shape) == 2 and not _LAYER.match(spec.path)]
        vocabulary, hidden = max((spec.shape for spec in outer), key=prod, default=(1, 1))
        stack = _largest_stack(stored)
        layers = max(1, len({match[2] for spec in stack if (match := _LAYER.match(spec.path))}))
        active = sum(_values(spec) * (_ACTIVE_EXPERTS if len(spec.shape) == 3 else 1) for spec in stack)
        return cls(
            frozen_bytes=frozen_bytes,
            widening_bytes=max(0, 4 * floats + packed_bytes - frozen_bytes),
            trained_values=sum(prod(spec.shape) for spec in stored if spec.role == "trainable"),
            vocabulary=vocabulary,
            hidden=max(1, hidden),
            layers=layers,
            layer_values=sum(map(_values, stack)) // layers,
            active_values=int(active) // layers,
            trains_layers=any(spec.role == "trainable" and len(spec.shape) > 1 for spec in stack),
            trains_head=any(
                spec.role == "trainable" and spec.shape == (vocabulary, hidden) for spec in outer
            ),
        )


@dataclass(frozen=True)
class Footprint:
    """Of one model, under one node's wishes and on its hardware."""

    size: ModelSize
    wishes: Wishes
    hardware: Hardware
    optimizer: str

    @classmethod
    def of(cls, size: ModelSize, run: TrainSettings, node: NodeSettings, hardware: Hardware) -> Self:
        wishes = Wishes.of(run, node, hardware)
        if size.frozen_bytes and not SHARDS_A_BASE:
            if wishes.sharded:
                message = "`shard` is set, and this PyTorch cannot shard this model."
                raise UsageError("bad_setting", message, f"Remove it from node.toml, or {UPGRADE_TO_SHARD}.")
            wishes = replace(wishes, sharded=False)
        return cls(size, wishes, hardware, run.optimizer)

    def peak_bytes(self, plan: Plan) -> int:
        size, width = self.size, _width(plan)
        shares = self.hardware.count if plan.sharded else 1
        moments = 2 * size.trained_values
        if self.optimizer == "muon":  # it keeps one for each value of a hidden matrix
            moments -= size.layers * size.layer_values if size.trains_layers else size.trained_values
        frozen = size.frozen_bytes + (size.widening_bytes if plan.precision == "fp32" else 0)
        resident = (frozen + 4 * (size.trained_values + moments)) // shares
        gradients = 4 * size.trained_values // (1 if self.reduces_once(plan) else shares)
        head = size.vocabulary * size.hidden
        if plan.sharded:  # the embeddings, the head, the layer at work and the next one are whole
            resident += width * (2 * head + 2 * size.layer_values) * (2 if size.trains_layers else 1)

        tokens = plan.rows * self.wishes.length
        one_layer = self._layer_bytes(plan, tokens)
        kept = size.layers * one_layer
        if plan.checkpointing:
            kept = size.layers * tokens * size.hidden * (4 if size.trains_layers else width)
        earlier_gradients = gradients if plan.rows < self.wishes.step_rows else 0
        logits = min(tokens * size.vocabulary, CHUNK_VALUES[self.hardware.kind]) * _LOGIT_BYTES
        logits += tokens * size.hidden * 16 + size.trains_head * head * 8
        # Going back through a layer takes its activations, their gradients, and one weight unpacked.
        backward = one_layer * (1.5 if plan.checkpointing else 0.5) + width * size.layer_values / 3
        in_the_pass = earlier_gradients + kept + max(logits, backward + size.trains_head * head * 4)
        at_its_end = gradients + size.trains_head * head * (12 if earlier_gradients else 8)
        return int(resident + max(in_the_pass, at_its_end))

    def reduces_once(self, plan: Plan) -> bool:
        """Whether a rank has room for whole gradients, which it must keep until a step's last pass."""
        return not plan.sharded or 4 * self.size.trained_values < self.hardware.free_bytes / 10

    def _layer_bytes(self, plan: Plan, tokens: int) -> int:
        """What one layer keeps for the backward pass, taking it for attention and a gated MLP."""
        size, width = self.size, _width(plan)
        inner = max(0.0, size.active_values / size.hidden - 2.5 * size.hidden) / 3
        per_token = (8 + 6 * width) * size.hidden + 4 * width * inner
        if not size.trains_layers:
            return int(tokens * per_token)
        narrowed_weights = 0 if plan.precision == "fp32" else width * size.layer_values
        return int(tokens * (per_token + 14 * size.hidden) + narrowed_weights)


def size_of(model: nn.Module) -> ModelSize:
    return ModelSize.of(describe(model), sum(each.nbytes for each in frozen_weights(model).values()))


def _width(plan: Plan) -> int:
    return 4 if plan.precision == "fp32" else 2


def _leaf(spec: TensorSpec) -> str:
    return spec.path.rpartition(".")[2]


def _values(spec: TensorSpec) -> int:
    return prod(spec.shape) * (1 if spec.kind == "float" else _PACKED_WEIGHTS.get(_leaf(spec), 0))


def _largest_stack(specs: list[TensorSpec]) -> list[TensorSpec]:
    """The base's tensors in the language model's layers. A vision tower has a smaller list of its own."""
    stacks = [(match[1], spec) for spec in specs if (match := _LAYER.match(spec.path))]
    sizes = Counter[str]()
    for name, spec in stacks:
        sizes[name] += _values(spec)
    largest = max(sizes, key=sizes.__getitem__, default=None)
    return [spec for name, spec in stacks if name == largest and ".lora_" not in spec.path]
