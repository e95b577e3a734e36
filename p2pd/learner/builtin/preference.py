"""Direct preference optimisation: the loss of pairs of a chosen and a rejected answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from p2pd.learner.ranks import reshard


def margins(policy: Tensor, reference: Tensor) -> Tensor:
    """How much more training has raised the chosen answer than the rejected one. Above 0, the chosen wins."""
    chosen, rejected = (policy - reference).unbind(1)
    return chosen - rejected


def dpo_loss(margin: Tensor, beta: float) -> Tensor:
    return -nn.functional.logsigmoid(beta * margin).mean()


@contextmanager
def as_its_base(model: Any) -> Iterator[None]:
    # PEFT freezes and thaws the parameters that it finds, which must be the shards both times.
    reshard(model)
    with torch.no_grad(), model.disable_adapter():
        yield
        reshard(model)


def switch_off_dropout(model: nn.Module) -> None:
    """It would make the model differ from its reference by noise."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        # Attention, and some whole families, keep only the rate and call the function.
        for name, rate in vars(module).items():
            if name.endswith("dropout") and type(rate) is float:
                setattr(module, name, 0.0)
