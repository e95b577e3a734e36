"""Between a head, which is float32, and a model of another dtype.

A mask often holds `finfo(dtype).min`, which is another number in each dtype, and float32's is infinite in
16 bits. So a buffer saturates on its way in, and what the model left alone goes back as the head had it.
"""

import torch
from torch import Tensor

from p2pd.core.errors import UsageError

_LIMITS = tuple(torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32))


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded to `dtype`, whose limits stand in for whatever lies beyond them."""
    limit = min(torch.finfo(dtype).max, torch.finfo(values.dtype).max)
    return values.clamp(-limit, limit).to(dtype)


def buffer_from_head(head: Tensor, own: Tensor) -> Tensor:
    """What the buffer `own` becomes. Where both are at some dtype's limit, it keeps its own."""
    size = head.abs()
    head_at_limit = (size == _LIMITS[0]) | (size == _LIMITS[1]) | (size == _LIMITS[2])
    same_limit = head_at_limit & (own == head.sign().to(own.dtype) * torch.finfo(own.dtype).max)
    return torch.where(same_limit, own, saturated(head, own.dtype))


def buffer_for_cut(own: Tensor, head: Tensor | None) -> Tensor:
    """In float32. Neither rounding nor saturating may pass for a change, and reach the other nodes."""
    values = saturated(own, torch.float32)
    if head is None:
        return values
    head = head.to(own.device)
    return torch.where(own == buffer_from_head(head, own), head, values)


def require_fit(path: str, head: Tensor, dtype: torch.dtype) -> None:
    if torch.finfo(dtype).max >= _LIMITS[-1] or not head.numel():
        return
    ends = torch.stack(torch.aminmax(head))
    if not ends.to(dtype).isfinite().all():
        raise UsageError(
            "overflow",
            f"The tip's `{path}` reaches {float(ends.abs().max()):g}, which overflows this model's {dtype}.",
            "Keep that tensor in float32. If the run has diverged, the owner can `p2pd rollback`.",
        )
