"""What the 4-bit layers share: frozen components, and a product that keeps no dense weight."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class QuantizedLinear(nn.Linear, ABC):
    """It is an `nn.Linear` so that PEFT wraps it like any other.

    Every component is a frozen parameter, because FSDP2 shards parameters only. Float components are
    held as integers of the same bits, which neither `.half()` nor a mixed precision policy touches.
    """

    def __init__(self, shape: tuple[int, int], components: dict[str, Tensor], bias: Tensor | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = shape
        self._component_names = tuple(components)
        for name, value in components.items():
            self.register_parameter(name, nn.Parameter(value, requires_grad=False))
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The packed values. PEFT finds the layer's device through this."""
        return self.components()[0]

    def dense(self) -> Tensor:
        """The `[out, in]` weight, in the dtype that it was quantised from."""
        return self.dequantize(self.components())

    @abstractmethod
    def dequantize(self, components: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """The `[out, in]` weight in `dtype`, or else in the one that it was quantised from."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        output: Tensor = _Product.apply(input, self, *self.components())  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def components(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._component_names]


class _Product(torch.autograd.Function):
    """Dequantises again in the backward pass, where autograd would have kept the dense weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: QuantizedLinear, *components: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(*components)
        return nn.functional.linear(input, layer.dequantize(components, input.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        components = ctx.saved_tensors
        weight = ctx.layer.dequantize(components, gradient.dtype)
        return gradient @ weight, None, *(None for _ in components)
