"""LoRA with no pass over the activations outside its matrix products.

PEFT widens the input to float32, which autocast narrows again, and then scales and adds in passes of their
own. Here the product with B accumulates straight into the base's output.
"""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear
from torch import Tensor, nn

from p2pd.learner.fast.self_check import SelfCheck, difference

NAME = "The fused LoRA product"


class FusedLora(Linear):  # type: ignore[misc]
    """PEFT's layer, with its tensors and names, for one plain adapter."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or args or kwargs:
            plain: Tensor = super().forward(x, *args, **kwargs)
            return plain
        (name,) = self.active_adapters
        # From flat rows the base gives a tensor of its own. Adding to a view would cost a copy going back.
        rows = x.reshape(-1, x.shape[-1])
        if torch.is_autocast_enabled(x.device.type):
            rows = rows.to(torch.get_autocast_dtype(x.device.type))
        output: Tensor = self.base_layer(rows)
        narrow = self.lora_A[name](self.lora_dropout[name](rows))
        if output._is_view():  # noqa: SLF001 - as GPT-2's layers give
            output = output.clone()
        output.addmm_(narrow, self.lora_B[name].weight.to(output.dtype).T, alpha=self.scaling[name])
        return output.view(*x.shape[:-1], output.shape[-1])


def fuse_lora(model: nn.Module, check: SelfCheck) -> None:
    layers = [module for module in model.modules() if _is_plain_lora(module)]
    if layers and check.passes(NAME, lambda: _compare(check)):
        for layer in layers:
            layer.__class__ = FusedLora


def _is_plain_lora(module: Any) -> bool:
    if type(module) is not Linear or module.lora_variant or len(module.lora_B) != 1:
        return False
    return all(factor.bias is None for factor in module.lora_B.values())


def _compare(check: SelfCheck) -> float:
    """On a layer of its own, since a new adapter's B is zero and would hide any fault."""
    config = LoraConfig(r=8, lora_alpha=24, target_modules=["0"], init_lora_weights=False)
    layer = inject_adapter_in_model(config, nn.Sequential(nn.Linear(64, 96)))[0].to(check.device)
    inputs = torch.randn(2, 16, 64, device=check.device, requires_grad=True)
    leaves = [inputs, *(each for each in layer.parameters() if each.requires_grad)]
    results = []
    for kind in (FusedLora, Linear):
        layer.__class__ = kind
        with check.autocast():
            output = layer(inputs)
        results.append([output, *torch.autograd.grad(output.float().square().sum(), leaves)])
    return difference(*results)
