"""AWQ's GEMM layout: eight 4-bit values in each int32, a scale and zero point per group of inputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from p2pd.learner.quantized.linear import QuantizedLinear

# Where a word keeps each of its eight columns, in bits.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)

Unpack = Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype], Tensor]


def unpack(qweight: Tensor, qzeros: Tensor, scales: Tensor, shifts: Tensor, dtype: torch.dtype) -> Tensor:
    """The `[in, out]` weight. It is all one expression over single values, so a compiler makes one kernel."""

    def nibbles(words: Tensor) -> Tensor:
        return (words[..., None] >> shifts).bitwise_and_(15).to(torch.int8)

    groups, words = qzeros.shape
    values = nibbles(qweight.view(groups, -1, words)) - nibbles(qzeros)[:, None]
    weight = values.to(scales.dtype) * scales.view(groups, 1, words, 8)
    return weight.to(dtype).view(len(qweight), -1)


class AwqLinear(QuantizedLinear):
    """`qweight` is `[in, out / 8]`, `qzeros` is `[groups, out / 8]` and `scales` is `[groups, out]`."""

    def __init__(self, qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        bits = scales.view(torch.uint8)  # neither gloo nor NCCL carries int16
        components = {"qweight": qweight, "qzeros": qzeros, "scale_bits": bits}
        super().__init__((scales.shape[1], qweight.shape[0]), components, bias)
        self.unpack: Unpack = unpack
        self.scale_dtype = scales.dtype
        shifts = torch.tensor(_SHIFTS, dtype=torch.int32, device=qweight.device)
        self.register_buffer("shifts", shifts, persistent=False)

    def dequantize(self, components: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        return self.unpacked_by(self.unpack, components, dtype)

    def unpacked_by(self, kernel: Unpack, components: Sequence[Tensor], dtype: torch.dtype | None) -> Tensor:
        qweight, qzeros, scale_bits = (each.detach() for each in components)
        scales, shifts = scale_bits.view(self.scale_dtype), self.get_buffer("shifts").to(qweight.device)
        # A compiled kernel would be compiled again for each state of autocast and autograd.
        with (
            torch.no_grad(),
            torch.autocast(qweight.device.type, torch.float16, enabled=False, cache_enabled=False),
        ):
            return kernel(qweight, qzeros, scales, shifts, dtype or scales.dtype).T
