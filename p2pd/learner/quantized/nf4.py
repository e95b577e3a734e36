"""bitsandbytes' NF4, held so that it shards. Its own kernels do the arithmetic, on CUDA and on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from torch import Tensor

from p2pd.learner.quantized.linear import QuantizedLinear


class Nf4Linear(QuantizedLinear):
    """From packed values and their `QuantState`, as `bitsandbytes.functional.quantize_4bit` returns them."""

    def __init__(self, packed: Tensor, state: Any, bias: Tensor | None = None) -> None:
        components = {
            "packed": packed.detach().reshape(-1).view(torch.uint8),
            "code_bits": state.code.view(torch.int32),
        }
        if state.nested:
            components |= {
                "absmax_packed": state.absmax,
                "nested_absmax_bits": state.state2.absmax.view(torch.int32),
                "nested_code_bits": state.state2.code.view(torch.int32),
                "offset_bits": state.offset.float().reshape(1).view(torch.int32),
            }
        else:
            components["absmax_bits"] = state.absmax.view(torch.int32)
        super().__init__((state.shape[0], state.shape[1]), components, bias)
        self.uses_kernel = True
        self._block_size, self._dtype = state.blocksize, state.dtype
        self._nested_block_size = state.state2.blocksize if state.nested else None

    def dequantize(self, components: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._dtype
        packed, code, absmax, *nested = components
        inner = offset = None
        if nested:
            inner_absmax, inner_code, offset = (bits.view(torch.float32) for bits in nested)
            inner = QuantState(inner_absmax, None, inner_code, self._nested_block_size, dtype=torch.float32)
        # The AVX-512 kernel takes the wrong scales where a block spans two rows, so no block may.
        values = self.out_features * self.in_features
        row = values if values % self._block_size else self._block_size
        state = QuantState(
            absmax if nested else absmax.view(torch.float32),
            shape=torch.Size((values // row, row)),
            code=code.view(torch.float32),
            blocksize=self._block_size,
            quant_type="nf4",
            # Straight into 16 bits. Float32 gets the values that stock bitsandbytes gives it.
            dtype=self._dtype if dtype == torch.float32 else dtype,
            offset=offset,
            state2=inner,
        )
        unpack = dequantize_4bit if self.uses_kernel else _unpack_plainly
        weight: Tensor = unpack(packed.view(-1, 1), state)
        return weight.reshape(self.out_features, self.in_features).to(dtype)


def _unpack_plainly(packed: Tensor, state: Any) -> Tensor:
    """As `dequantize_4bit`, but flat. A byte holds two places in the code, the first in its high half."""
    scales = state.absmax
    if state.nested:
        inner = state.state2
        scales = _scaled(inner.code[scales.int()], inner.absmax, inner.blocksize) + state.offset
    places = torch.cat([packed >> 4, packed & 15], 1).flatten()[: state.shape.numel()]
    return _scaled(state.code[places.int()], scales, state.blocksize).to(state.dtype)


def _scaled(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """Each block of `values` by its own scale. The last block may be short."""
    return values * scales.repeat_interleave(block_size)[: len(values)]
