"""The loss from the last hidden states, a few tokens at a time, so that the logits never exist whole.

With 150,000 tokens in the vocabulary, the logits of 8,192 tokens and their gradients would take 15 GB.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

NAME = "The loss in chunks"
# Logits at a time. A GPU needs some hundred rows to be busy, and a CPU's memory is better saved.
CHUNK_VALUES = {"cuda": 1 << 26, "cpu": 1 << 24}

_SMALL, _HUGE = 2.0**-10, 2.0**30

Weights = dict[str, Tensor]


class Bypass:
    """Until it is closed, it collects what a model gives its head, which computes one token's logits only."""

    def __init__(self, layer: nn.Module) -> None:
        self.states: list[Tensor] = []
        self._hooks = [
            layer.register_forward_pre_hook(self._keep),
            layer.register_forward_hook(lambda _layer, _inputs, output: output.detach()),
        ]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _keep(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        self.states.append(inputs[0])
        return inputs[0][:, -1:].detach()


@dataclass(frozen=True)
class OutputHead:
    """A model's last layer, and what the model does to its result: Cohere scales it, and Gemma caps it."""

    layer: nn.Module
    vocabulary: int
    scale: float = 1.0
    cap: float | None = None

    def summed_loss(self, hidden: Tensor, targets: Tensor, factor: float) -> Tensor:
        """`factor` times the sum of the tokens' losses. It costs no more products than whole logits do."""
        if not torch.is_grad_enabled():
            return self.token_losses(hidden, targets).sum() * factor
        trainable = [each for each in self.layer.parameters() if each.requires_grad]
        loss: Tensor = _SummedLoss.apply(self, targets, factor, hidden, *trainable)  # type: ignore[no-untyped-call]
        return loss

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each token's own. Their weights are not known yet, so going back computes the logits again."""
        weights = self.weights(hidden.device)
        chunks = zip(self.chunks(hidden), self.chunks(targets), strict=True)
        if not torch.is_grad_enabled():
            return torch.cat([self.losses(weights, *chunk) for chunk in chunks])
        return torch.cat([checkpoint(self.losses, weights, *chunk, use_reentrant=False) for chunk in chunks])

    def losses(self, weights: Weights, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.finish(functional_call(self.layer, weights, (hidden,)))
        return cross_entropy(logits.float(), targets, reduction="none")

    def finish(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def chunks(self, tokens: Tensor) -> tuple[Tensor, ...]:
        rows = max(1, CHUNK_VALUES[tokens.device.type] // self.vocabulary)
        return torch.split(tokens, rows if rows < 64 else rows - rows % 64)

    def weights(self, device: torch.device) -> Weights:
        """Narrowed once, which autocast would do for every chunk."""
        weights: Weights = dict(self.layer.named_parameters())
        if not torch.is_autocast_enabled(device.type):
            return weights
        dtype = torch.get_autocast_dtype(device.type)
        return {name: each.to(dtype) if each.is_floating_point() else each for name, each in weights.items()}


def measure(layer: nn.Module | None, logits_of_8_tokens: Callable[[], Tensor]) -> OutputHead:
    """See what the model makes of known values from its head. Raises `ValueError` if that is unheard of."""
    given: list[Tensor] = []

    def substitute(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        ramp = torch.linspace(-100, 100, output.numel(), device=output.device).view(output.shape)
        ramp[0, 0], ramp[0, 1] = _SMALL, _HUGE
        given.append(ramp)
        return ramp.clone()

    if layer is None:
        raise ValueError("the model names no output layer")
    with layer.register_forward_hook(substitute):
        logits = logits_of_8_tokens().float()
    if [each.shape for each in given] != [logits.shape]:
        raise ValueError("the logits are not those of one output layer")
    scale, top = float(f"{float(logits[0, 0, 0]) / _SMALL:.6g}"), float(logits[0, 1, 0])
    cap = None if math.isclose(top, scale * _HUGE, rel_tol=0.01) else top
    head = OutputHead(layer, logits.shape[-1], scale, cap)
    if not torch.allclose(head.finish(given[0]), logits, rtol=1e-4, atol=1e-4):
        raise ValueError("the model does more to its logits than scale and cap them")
    return head


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, and keeps only those."""

    @staticmethod
    def forward(
        ctx: Any, head: OutputHead, targets: Tensor, factor: float, hidden: Tensor, *trainable: Tensor
    ) -> Tensor:
        weights = {name: each.detach() for name, each in head.weights(hidden.device).items()}
        names = [name for name, each in head.layer.named_parameters() if each.requires_grad]
        leaves = [weights[name].requires_grad_() for name in names]
        total = torch.zeros((), device=hidden.device)
        of_hidden = torch.empty_like(hidden)
        of_weights = [torch.zeros_like(each, dtype=torch.float32) for each in trainable]
        for states, wanted, gradient in zip(*map(head.chunks, (hidden, targets, of_hidden)), strict=True):
            with torch.enable_grad():
                states = states.detach().requires_grad_()
                loss = head.losses(weights, states, wanted).sum() * factor
            of_states, *others = torch.autograd.grad(loss, [states, *leaves])
            total += loss
            gradient.copy_(of_states)
            for sum_ in of_weights:
                sum_ += others.pop(0)  # popped, since each is as large as the head
        ctx.gradients = [of_hidden, *of_weights]
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(gradient.mul_(upstream) for gradient in gradients)
