"""What a trial learns: rows of data, a model for each seed, and its loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_HELD_OUT_VALUES = 2048  # in one pass


@dataclass(frozen=True)
class Task:
    train: Tensor
    held_out: Tensor
    build: Callable[[int], nn.Module]
    # Each model's mean loss on its own rows, which are `[model, row, value]`.
    losses: Callable[[Sequence[Any], Tensor], Tensor]

    def backpropagate(self, models: Sequence[nn.Module], rows: Tensor) -> None:
        torch.autograd.backward(self.losses(models, rows).sum())

    def held_out_loss(self, model: nn.Module) -> float:
        parts = torch.split(self.held_out, max(16, _HELD_OUT_VALUES // self.held_out.shape[1]))
        model.eval()
        with torch.no_grad():
            total = sum(float(self.losses([model], part[None])) * len(part) for part in parts)
        model.train()
        return total / len(self.held_out)
