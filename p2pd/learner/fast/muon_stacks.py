"""Muon on a stack of matrices at once, against one at a time."""

import torch

from p2pd.learner.fast.self_check import SelfCheck, difference
from p2pd.learner.muon.updates import inner_dtype, muon_updates

NAME = "Muon in stacks"


def can_stack(check: SelfCheck) -> bool:
    def compare() -> float:
        # Of unequal sizes, so that a norm over the whole stack would show.
        scales = torch.logspace(-3, 0, 4, device=check.device).view(-1, 1, 1)
        wide, tall = (torch.randn(4, *shape, device=check.device) for shape in ((16, 256), (256, 16)))
        matrices = [*wide * scales, *tall * scales]
        return difference(muon_updates(matrices), muon_updates(matrices, stacks=False))

    # Five iterations gather the rounding of fifteen products.
    return check.passes(NAME, compare, inner_dtype(torch.float32, check.device), roundings=4)
