"""Reading a step's loss one step late, which leaves it to the device to skip a bad step."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from p2pd.learner.fast.self_check import SelfCheck, difference

NAME = "Reading the loss late"


def skip_unless_finite(optimizer: Optimizer, norm: Tensor) -> None:
    """For the next step of a fused AdamW, in the way that torch's GradScaler tells it."""
    optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]


def can_read_late(check: SelfCheck) -> bool:
    def compare() -> float:
        gradients = torch.randn(3, 8, 33, device=check.device)
        gradients[1, 0, 0] = torch.inf
        return difference([_trained(gradients, late=True)], [_trained(gradients, late=False)])

    return check.passes(NAME, compare, torch.float32)


def _trained(gradients: Tensor, *, late: bool) -> Tensor:
    weight = nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = torch.optim.AdamW([weight], fused=late)
    for gradient in gradients:
        weight.grad, norm = gradient.clone(), torch.linalg.vector_norm(gradient)
        if late:
            skip_unless_finite(optimizer, norm)
        if late or norm.isfinite():
            optimizer.step()
    return weight.detach()
