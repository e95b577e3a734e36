"""Putting a model on its device, or sharding it over the ranks, in the precision that it trains in."""

from collections import Counter

import torch
from torch import nn

from p2pd.learner.ranks import topology


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "bf16"


def place(model: nn.Module, device: torch.device, *, bf16: bool = False) -> None:
    """Trainable tensors become float32. So do frozen ones, unless `bf16` lets them stay as stored.

    With several ranks this goes one block at a time, so a device never holds more than its shards and
    one whole block. It is collective then.
    """
    size = topology()[1]
    if size == 1:
        _widen(model, bf16)
        model.to(device)
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (size,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32, cast_forward_inputs=False)
    for unit in [*_blocks(model), model]:
        _widen(unit, bf16)
        fully_shard(unit, mesh=mesh, mp_policy=policy)


def _widen(module: nn.Module, bf16: bool) -> None:
    for owner in module.modules():
        for parameter in owner.parameters(recurse=False):
            # On the CPU, a float16 layer norm takes no bfloat16 input.
            clashes = isinstance(owner, nn.LayerNorm) and parameter.dtype == torch.float16
            may_stay = bf16 and not parameter.requires_grad and not clashes
            if parameter.dtype in (torch.float16, torch.bfloat16) and not may_stay:
                parameter.data = parameter.data.float()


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
