"""LoRA rounds that train B and A in turn.

The mean of the products `B_i @ A_i` is not the product of the means, unless all nodes share one factor.
"""

import re

from torch import nn

from p2pd.learner.adapters.names import is_leaf

# PEFT starts one factor at zero, which leaves the other without a gradient. So that one goes first.
_FIRST = re.compile(r"(?:^|\.)lora_(?:B|embedding_A)\.")


class Alternation:
    """A model's two sets of LoRA factors, and whose turn it is."""

    def __init__(self, model: nn.Module) -> None:
        factors = {path: parameter for path, parameter in model.named_parameters() if is_leaf(path)}
        self._first = [parameter for path, parameter in factors.items() if _FIRST.search(path)]
        self._second = [parameter for path, parameter in factors.items() if not _FIRST.search(path)]
        self._round: int | None = None
        self._cuts_at_adoption = 0

    def hold(self, round_: int, cuts: int) -> None:
        """Drop the resting factor's gradients, so that the optimizer leaves it and its moments alone.

        `round_` is that of the adopted head, and `cuts` how many candidates this learner has cut.
        """
        if round_ != self._round:
            self._round, self._cuts_at_adoption = round_, cuts
        # Steps after a cut land in the next round's candidate, so the turn changes there, not on adopting.
        turn = round_ + 1 if cuts > self._cuts_at_adoption else round_
        for parameter in self._second if turn % 2 == 0 else self._first:
            parameter.grad = None
