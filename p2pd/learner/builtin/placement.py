"""Putting a model on its device, or sharding it over the ranks, in the precision that it trains in."""

import logging
from collections import Counter
from typing import Any

import torch
from torch import nn

from p2pd.learner.ranks import topology

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

log = logging.getLogger("p2pd")


def place(
    model: nn.Module, device: torch.device, dtype: torch.dtype = torch.float32, *, sharded: bool = True
) -> None:
    """Trainable tensors become float32, and frozen ones of 16 bits become `dtype`.

    It goes one tensor at a time, so the host never holds a copy of the model. Sharding goes one block at
    a time, so a device never holds more than its shards and one whole block. It is collective then.
    """
    size = topology()[1]
    if size == 1 or not sharded:
        _convert(model, device, dtype)
        model.to(device)
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (size,))
    narrow = None if dtype == torch.float32 else dtype
    policy = MixedPrecisionPolicy(narrow, torch.float32, cast_forward_inputs=False)
    for unit in [*_blocks(model), model]:
        _convert(unit, device, dtype)
        fully_shard(unit, mesh=mesh, mp_policy=policy)


class Reduction:
    """Owns whether a sharded model's backward pass reduces its gradients, or keeps them for a later one."""

    def __init__(self, model: nn.Module) -> None:
        # FSDP2 fails if it is to keep those of a block that never ran, as in a vision tower.
        self._used: set[Any] = set()
        for module in model.modules():
            if hasattr(module, "set_requires_gradient_sync"):
                module.register_forward_pre_hook(lambda unit, _inputs: self._used.add(unit))

    def set(self, *, reduces: bool) -> None:
        for unit in self._used:
            unit.set_requires_gradient_sync(reduces, recurse=False)


def enable_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        log.warning("This architecture has no `gradient_checkpointing`, so it trains without.")
    elif hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable({"use_reentrant": False})
    else:  # its name in older releases of transformers
        model.gradient_checkpointing_enable({"use_reentrant": False})


def _convert(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for parameter in module.parameters():
        # Where the two 16-bit types meet, the result is float32, and the whole pass would go on in that.
        wanted = torch.float32 if parameter.requires_grad else dtype
        if parameter.dtype in (torch.float16, torch.bfloat16) and parameter.dtype != wanted:
            parameter.data = parameter.data.to(device).to(wanted)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost layer lists, but for those tied to something outside themselves."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_closed(block: nn.Module) -> bool:
        inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    def below(module: nn.Module) -> list[nn.Module]:
        if not isinstance(module, nn.ModuleList):
            return [block for child in module.children() for block in below(child)]
        return [block for block in module if not isinstance(block, nn.ModuleList) and is_closed(block)]

    return below(model)
