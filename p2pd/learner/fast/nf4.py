"""bitsandbytes' kernel for NF4, against PyTorch's own operations.

Its library for CUDA is loaded apart from PyTorch's, so it can fail on a GPU that works.
"""

import torch
from torch import nn

from p2pd.learner.fast.self_check import SelfCheck, difference
from p2pd.learner.quantized.awq import AwqLinear
from p2pd.learner.quantized.linear import QuantizedLinear

NAME = "bitsandbytes' NF4 kernel"


def check_nf4(model: nn.Module, check: SelfCheck) -> None:
    quantized = (module for module in model.modules() if isinstance(module, QuantizedLinear))
    layers = [layer for layer in quantized if not isinstance(layer, AwqLinear)]
    if layers and not check.passes(NAME, lambda: _compare(check)):
        for layer in layers:
            layer.uses_kernel = False  # type: ignore[assignment]


def _compare(check: SelfCheck) -> float:
    """On layers of its own, whose scales are stored plainly and quantised in turn."""
    from bitsandbytes.functional import quantize_4bit  # slow to import, and a dense base does without

    from p2pd.learner.quantized.nf4 import Nf4Linear

    weight = torch.randn(96, 256) * torch.logspace(-2, 0, 96)[:, None]
    fast, plain = [], []
    for is_nested in (False, True):
        packed, state = quantize_4bit(weight, blocksize=64, compress_statistics=is_nested, quant_type="nf4")
        layer = Nf4Linear(packed, state).to(check.device)
        fast.append(layer.dequantize(layer.components(), check.dtype))
        layer.uses_kernel = False
        plain.append(layer.dequantize(layer.components(), check.dtype))
    return difference(fast, plain)
