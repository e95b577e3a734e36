"""Whitening: a delta's matrices get about equal singular values, at the scale that best fits them.

It happens before the delta is signed, so no other node has to reproduce its rounding.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from p2pd.learner.hidden_matrices import Stack
from p2pd.learner.muon.updates import COEFFICIENTS, ITERATIONS
from p2pd.tensors.dtypes import ceil_div

# The cost of a value grows with the rows that are whitened together, so a larger matrix goes in strips.
STRIP_ROWS = 256
_BATCH_VALUES = 1 << 22


def batches(stacks: Mapping[str, Stack], tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Paths that can be whitened in one call. Ranks that hold one model get the same lists."""
    alike = defaultdict(list)
    for path, stack in stacks.items():
        alike[stack, tensors[path].device].append(path)
    found = []
    for (stack, _), paths in alike.items():
        size = max(1, _BATCH_VALUES // prod(stack))
        found += [paths[first : first + size] for first in range(0, len(paths), size)]
    return found


def whiten(matrices: Tensor) -> Tensor:
    """Whiten each of a stack of finite float32 matrices."""
    count, rows, columns = matrices.shape
    if rows > columns:
        return whiten(matrices.mT).mT
    strips = ceil_div(rows, STRIP_ROWS)
    height = ceil_div(rows, strips)
    if spare := strips * height - rows:
        matrices = functional.pad(matrices, (0, 0, 0, spare))  # rows of zeros stay so, and change no other
    with torch.autocast(matrices.device.type, enabled=False):
        whitened = _whiten_wide(matrices.reshape(count * strips, height, columns))
    return whitened.reshape(count, strips * height, columns)[:, :rows]


def _whiten_wide(matrices: Tensor) -> Tensor:
    limits = torch.finfo(matrices.dtype)
    # Squares of the values themselves could overflow or vanish.
    peaks = matrices.abs().amax((1, 2), keepdim=True).clamp_(min=limits.tiny)
    scaled = matrices / peaks
    norms = torch.linalg.vector_norm(scaled, dim=(1, 2), keepdim=True).clamp_(min=limits.tiny)
    even = _newton_schulz((scaled / norms).to(_fast_dtype(matrices.device))).to(matrices.dtype)
    fits = _inner(even, scaled) / _inner(even, even).clamp_(min=limits.tiny)
    return even.mul_(fits).mul_(peaks).clamp_(limits.min, limits.max)


def _inner(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)


def _newton_schulz(wide: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide


@cache
def _fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is precise enough, but slow wherever it is emulated."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = device.type == "cpu" and _cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def _cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())  # in older releases of PyTorch
