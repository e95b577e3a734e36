"""A model's A and B matrices: visiting them, and changing their precision."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from p2pd.core.errors import UsageError
from p2pd.learner.adapters.names import is_leaf
from p2pd.learner.model_state import named_tensors, ties, untied, unwrap
from p2pd.learner.ranks import is_sharded

_PRECISIONS = (torch.float16, torch.bfloat16, torch.float32)


def visit_adapters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every A and B under its path. A tied one comes once for each of its roles."""
    return ((path, tensor) for path, tensor in named_tensors(unwrap(model)).items() if is_leaf(path))


def stored_adapters(model: nn.Module) -> dict[str, Tensor]:
    """Every A and B once, under its first path."""
    return untied(dict(visit_adapters(model)))


def cast_adapters(model: nn.Module, dtype: torch.dtype, optimizer: Optimizer | None = None) -> None:
    """Store every A and B as `dtype`, with its gradient and its state in `optimizer`. All or nothing.

    The parameters stay the same objects, so ties, `requires_grad` and the optimizer's groups hold.
    """
    if dtype not in _PRECISIONS:
        raise UsageError(
            "bad_dtype", f"Adapters cannot be stored as {dtype}.", "Use float16, bfloat16 or float32."
        )
    if hasattr(optimizer, "manifest"):
        raise UsageError(
            "optimizer_pinned",
            f"{type(optimizer).__name__} has pinned each parameter's dtype in its manifest.",
            "Cast first, and then make the optimizer.",
        )
    leaves = dict(visit_adapters(model))
    tied = ties(leaves)
    values: dict[str, Tensor] = {}
    for path, leaf in leaves.items():
        if is_sharded(leaf):
            raise UsageError(
                "already_sharded",
                f"`{path}` is sharded, and FSDP2 has fixed its dtype.",
                "Cast before sharding.",
            )
        values[path] = values[tied[path]] if path in tied else leaf.detach().to(dtype)
        if (values[path].isinf() & leaf.isfinite()).any():
            raise UsageError(
                "overflow", f"`{path}` holds values too large for {dtype}.", "Use bfloat16 or float32."
            )
    for path, leaf in leaves.items():
        gradient, leaf.grad = leaf.grad, None
        leaf.data = values[path]
        leaf.grad = None if gradient is None else gradient.to(dtype)
        state = optimizer.state.get(leaf, {}) if optimizer else {}
        for name, value in state.items():
            if isinstance(value, Tensor) and value.is_floating_point() and value.ndim:
                state[name] = value.to(dtype)
