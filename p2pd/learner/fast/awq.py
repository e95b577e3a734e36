"""Unpacking AWQ in one kernel, which `torch.compile` makes from the plain operations."""

import torch
from torch import nn

from p2pd.learner.fast.self_check import SelfCheck, difference
from p2pd.learner.quantized.awq import AwqLinear, Unpack, unpack

NAME = "The compiled AWQ kernel"
_MOST_KERNELS = 256  # one for each shape of layer. Past its own limit of 8, torch would stop compiling.


def compile_awq(model: nn.Module, check: SelfCheck) -> None:
    """Each shape is compiled and compared now, so that none can fail in a step."""
    layers = [module for module in model.modules() if isinstance(module, AwqLinear)]
    if not layers:
        return
    kernel = torch.compile(unpack, dynamic=False, fullgraph=True, options={"compile_threads": 1})
    torch._dynamo.config.cache_size_limit = _MOST_KERNELS  # noqa: SLF001
    samples = {tuple(each.shape for each in layer.components()): layer for layer in layers}

    def compare() -> float:
        errors = [_compare(layer, kernel, check) for layer in samples.values()]
        return float(torch.tensor(errors).max())

    # The plain way rounds each weight to the type of its scale, and the compiler leaves that out.
    dtypes = {check.dtype, *(layer.scale_dtype for layer in layers)}
    if check.passes(NAME, compare, max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)):
        for layer in layers:
            layer.unpack = kernel


def _compare(layer: AwqLinear, kernel: Unpack, check: SelfCheck) -> float:
    components = [each.to(check.device) for each in layer.components()]
    fast, plain = (layer.unpacked_by(each, components, check.dtype) for each in (kernel, unpack))
    return difference([fast], [plain])
