"""The arithmetic of a step.

Each multiplication and addition is its own operation. Fused ones (`add(alpha=)`, `lerp`, `addcmul`) may
round differently in a vectorised loop and in its tail, and where the tail falls depends on the sharding.
"""

# ruff: noqa: SLF001 - the `_foreach` functions are documented, in spite of their names

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Keller Jordan's quintic iteration, as in torch.optim.Muon.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
SMALLEST_NORM = 1e-7
# The usual root mean square of an AdamW update. Matching it lets both rules share a learning rate.
ADAMW_RMS = 0.2
# A GPU would spend longer launching kernels for single matrices than running them. On a CPU they stay
# single, so that no result depends on which others a rank happens to have.
STACKING_DEVICES = ("cuda",)

State = dict[str, Any]


class Settings(NamedTuple):
    """One parameter group's numbers, checked."""

    lr: float
    weight_decay: float
    momentum: float
    beta1: float
    beta2: float
    eps: float


def state_dtype(parameter: Tensor) -> torch.dtype:
    """Never half precision, in which squared gradients underflow."""
    return torch.promote_types(parameter.dtype, torch.float32)


def nesterov(states: Sequence[State], gradients: Sequence[Tensor], settings: Settings) -> list[Tensor]:
    fresh = torch._foreach_mul(list(gradients), 1 - settings.momentum)
    averages = [state["momentum_buffer"] for state in states]
    torch._foreach_mul_(averages, settings.momentum)
    torch._foreach_add_(averages, fresh)
    directions = list(torch._foreach_mul(averages, settings.momentum))
    torch._foreach_add_(directions, fresh)
    return directions


def muon_updates(matrices: Sequence[Tensor], *, stacks: bool = True) -> list[Tensor]:
    """Each matrix with its singular values brought close to one another, at the size of an AdamW update."""
    alike = defaultdict(list)
    for index, matrix in enumerate(matrices):
        alike[matrix.shape, matrix.dtype, matrix.device].append(index)
    results: dict[int, Tensor] = {}
    for (shape, dtype, device), indexes in alike.items():
        inner = inner_dtype(dtype, device)
        size = ADAMW_RMS * math.sqrt(max(shape))
        if stacks and device.type in STACKING_DEVICES:
            stack = orthogonalize(torch.stack([matrices[index] for index in indexes]), inner)
            results |= dict(zip(indexes, stack.contiguous().mul_(size).unbind(), strict=True))
        else:
            results |= {index: orthogonalize(matrices[index], inner).mul_(size) for index in indexes}
    return [results[index] for index in range(len(matrices))]


def inner_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """bfloat16 is precise enough, and fast on a GPU that has it. Most CPUs would emulate it."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bf16 and dtype == torch.float32 else dtype


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iteration in `dtype`, on the side with the smaller Gram matrix. It takes a stack too."""
    a, b, c = COEFFICIENTS
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    tall = matrix.shape[-2] > matrix.shape[-1]
    wide = (matrix.mT if tall else matrix).contiguous()
    norm = torch.linalg.vector_norm(wide, dim=(-2, -1), keepdim=True)
    wide = (wide / norm.clamp(min=SMALLEST_NORM)).to(dtype)
    with torch.autocast(matrix.device.type, enabled=False):
        for _ in range(ITERATIONS):
            gram = wide @ wide.mT
            wide = add_product(wide, add_product(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.mT if tall else wide).to(matrix.dtype)


def adamw_update(state: State, gradient: Tensor, settings: Settings) -> Tensor:
    mean: Tensor = state["exp_avg"].mul_(settings.beta1).add_(gradient * (1 - settings.beta1))
    square = state["exp_avg_sq"].mul_(settings.beta2).add_((gradient * gradient).mul_(1 - settings.beta2))
    spread = (square / (1 - settings.beta2 ** state["step"])).sqrt_().add_(settings.eps)
    return mean.div(1 - settings.beta1 ** state["step"]).div_(spread)


def descend(
    values: Sequence[Tensor], states: Sequence[State], updates: list[Tensor], settings: Settings
) -> None:
    """Decay `values` and move them against `updates`, which are used up."""
    exact = list(map(_exact, values, states, updates))
    if settings.weight_decay:
        torch._foreach_mul_(exact, 1 - settings.lr * settings.weight_decay)
    torch._foreach_mul_(updates, settings.lr)
    torch._foreach_sub_(exact, updates)
    for own, moved in zip(values, exact, strict=True):
        if moved is not own:
            own.copy_(moved)


def _exact(values: Tensor, state: State, update: Tensor) -> Tensor:
    if "master" not in state:
        return values.to(update.dtype)
    # The swarm overwrites parameters when it adopts a head. A master that no longer rounds to its
    # parameter is out of date, and stepping from it would undo the adoption.
    master = state["master"]
    return torch.where(master.to(values.dtype) == values, master, values, out=master)
