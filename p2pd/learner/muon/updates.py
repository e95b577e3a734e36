"""The arithmetic of a step.

Each multiplication and addition is its own operation. Fused ones (`add(alpha=)`, `lerp`, `addcmul`) may
round differently in a vectorised loop and in its tail, and where the tail falls depends on the sharding.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Keller Jordan's quintic iteration, as in torch.optim.Muon.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
SMALLEST_NORM = 1e-7
# The usual root mean square of an AdamW update. Matching it lets both rules share a learning rate.
ADAMW_RMS = 0.2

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


def nesterov(state: State, gradient: Tensor, settings: Settings) -> Tensor:
    fresh = gradient * (1 - settings.momentum)
    average: Tensor = state["momentum_buffer"].mul_(settings.momentum).add_(fresh)
    return (average * settings.momentum).add_(fresh)


def muon_update(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values brought close to one another, at the size of an AdamW update."""
    # bfloat16 is precise enough, and fast on a GPU. Most CPUs would emulate it.
    dtype = torch.bfloat16 if matrix.is_cuda and matrix.dtype == torch.float32 else matrix.dtype
    return orthogonalize(matrix, dtype).mul_(ADAMW_RMS * math.sqrt(max(matrix.shape)))


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iteration in `dtype`, on the side with the smaller Gram matrix."""
    a, b, c = COEFFICIENTS
    tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if tall else matrix).contiguous()
    wide = (wide / torch.linalg.vector_norm(wide).clamp(min=SMALLEST_NORM)).to(dtype)
    with torch.autocast(matrix.device.type, enabled=False):
        for _ in range(ITERATIONS):
            gram = wide @ wide.T
            wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.T if tall else wide).to(matrix.dtype)


def adamw_update(state: State, gradient: Tensor, settings: Settings) -> Tensor:
    mean: Tensor = state["exp_avg"].mul_(settings.beta1).add_(gradient * (1 - settings.beta1))
    square = state["exp_avg_sq"].mul_(settings.beta2).add_((gradient * gradient).mul_(1 - settings.beta2))
    spread = (square / (1 - settings.beta2 ** state["step"])).sqrt_().add_(settings.eps)
    return mean.div(1 - settings.beta1 ** state["step"]).div_(spread)


def descend(values: Tensor, state: State, update: Tensor, settings: Settings) -> None:
    """Decay `values` and move them against `update`, which is used up."""
    if "master" in state:
        # The swarm overwrites parameters when it adopts a head. A master that no longer rounds to its
        # parameter is out of date, and stepping from it would undo the adoption.
        exact = state["master"]
        torch.where(exact.to(values.dtype) == values, exact, values, out=exact)
    else:
        exact = values.to(update.dtype)
    if settings.weight_decay:
        exact.mul_(1 - settings.lr * settings.weight_decay)
    exact.sub_(update.mul_(settings.lr))
    if exact is not values:
        values.copy_(exact)
