"""What each batch of a step weighs, so that how they are cut and dealt to ranks changes nothing."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from p2pd.data.packing import holds_pairs, work_in
from p2pd.learner.ranks import RankSet


class Weighting:
    """Every predicted token weighs the same, and so does every pair. Pairs together weigh as their tokens do.

    Making it is collective over `ranks`, whose gradients are then averaged.
    """

    def __init__(self, batches: Sequence[Tensor], ranks: RankSet) -> None:
        pairs = [batch for batch in batches if holds_pairs(batch)]
        own = sum(map(predicted, batches)), sum(map(work_in, pairs)), sum(map(len, pairs)), 1
        self._tokens, self._of_pairs, self._pair_count, self._size = ranks.sum(*own)

    def of(self, batch: Tensor) -> float:
        """The factor for the mean loss of any part of those batches."""
        count = self._of_pairs * len(batch) / self._pair_count if holds_pairs(batch) else predicted(batch)
        return self._size * count / self._tokens


def predicted(batch: Tensor) -> int:
    """Nothing comes before the first token in a row of plain text."""
    return work_in(batch) - (len(batch) if batch.ndim == 2 else 0)


def joined(batches: Sequence[Tensor]) -> list[Tensor]:
    """The same rows, in one batch for each shape of row."""
    alike = defaultdict(list)
    for batch in batches:
        alike[batch.shape[1:]].append(batch)
    return [torch.cat(group) for group in alike.values()]


def split_up(batch: Tensor, most_tokens: int) -> tuple[Tensor, ...]:
    """Into passes of at most that many tokens, or of one row or pair."""
    tokens = batch.shape[-1] * (2 if holds_pairs(batch) else 1)
    return torch.split(batch, max(1, most_tokens // tokens))
