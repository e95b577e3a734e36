"""AWQ's GEMM layout: eight 4-bit values in each int32, a scale and zero point per group of inputs."""

import torch
from torch import Tensor

from p2pd.learner.quantized.linear import QuantizedLinear

# Where a word keeps each of its eight columns, in bits.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


class AwqLinear(QuantizedLinear):
    """`qweight` is `[in, out / 8]`, `qzeros` is `[groups, out / 8]` and `scales` is `[groups, out]`."""

    def __init__(self, qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        bits = scales.view(torch.uint8)  # neither gloo nor NCCL carries int16
        components = {"qweight": qweight, "qzeros": qzeros, "scale_bits": bits}
        super().__init__((scales.shape[1], qweight.shape[0]), components, bias)
        self._scale_dtype = scales.dtype
        shifts = torch.tensor(_SHIFTS, dtype=torch.int32, device=qweight.device)
        self.register_buffer("shifts", shifts, persistent=False)

    def dequantize(self, *components: Tensor) -> Tensor:
        qweight, qzeros, scale_bits = components
        scales = scale_bits.view(self._scale_dtype)
        groups = self._unpack(qweight).view(len(scales), -1, self.out_features)
        values = groups - self._unpack(qzeros)[:, None]
        return (values.to(scales.dtype) * scales[:, None]).flatten(0, 1).T

    def _unpack(self, words: Tensor) -> Tensor:
        return (words[..., None] >> self.get_buffer("shifts")).bitwise_and_(15).to(torch.int8).flatten(-2)
