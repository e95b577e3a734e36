"""Comparing a fast path with the plain one."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from p2pd.core.text import printable

# Rounding in another order stays far below these, and a wrong kernel far above.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

log = logging.getLogger("p2pd")


def difference(fast: Sequence[Tensor], plain: Sequence[Tensor]) -> float:
    """The largest relative error among these pairs. NaN if one is not finite."""
    errors = [
        (ours.float() - theirs.float()).norm() / theirs.float().norm()
        for ours, theirs in zip(fast, plain, strict=True)
    ]
    return float(torch.stack(errors).max().detach())


class SelfCheck:
    """Owns what became of each fast path on one device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.errors: dict[str, float] = {}  # of those that passed
        self.warnings: list[str] = []

    def passes(
        self, name: str, compare: Callable[[], float], dtype: torch.dtype | None = None, roundings: int = 1
    ) -> bool:
        """`compare` gives the `difference`. It may draw random numbers, and may fail in any way.

        `dtype` is the coarsest that the path rounds to, if that is not the learner's own.
        """
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                error = compare()
        except Exception as failure:  # noqa: BLE001 - compilers and kernels have no common error
            cause = printable(" ".join(str(failure).split()), 200).rstrip(".")
            self.give_way(name, f"it fails with {type(failure).__name__}: {cause}")
            return False
        if not error <= roundings * TOLERANCES[dtype or self.dtype]:
            self.give_way(name, f"its result differs from the plain one by {error:.2g}")
            return False
        self.errors[name] = error
        return True

    def give_way(self, name: str, cause: str) -> None:
        self.warnings.append(
            f"{name} is off on {self.device}, since {cause}. The plain way takes more time or memory."
        )
        log.warning("%s", self.warnings[-1])

    def autocast(self) -> torch.autocast:
        """Its cache would hold a 16-bit copy of every trainable weight for a whole pass."""
        is_narrow = self.dtype != torch.float32
        dtype = self.dtype if is_narrow else None
        return torch.autocast(self.device.type, dtype, enabled=is_narrow, cache_enabled=False)
