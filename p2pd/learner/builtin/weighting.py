"""What each batch of a step weighs, so that how they are cut and dealt to ranks changes nothing."""

from collections.abc import Sequence

from torch import Tensor

from p2pd.data.packing import holds_pairs, work_in
from p2pd.learner.ranks import RankSet


def weights_of(batches: Sequence[Tensor], ranks: RankSet | None = None) -> list[float]:
    """Factors for the batches' mean losses. Collective with `ranks`, whose gradients are then averaged.

    Every predicted token weighs the same, and so does every pair. Pairs together weigh as their tokens do.
    """
    pairs = [batch for batch in batches if holds_pairs(batch)]
    own = sum(map(_predicted, batches)), sum(map(work_in, pairs)), sum(map(len, pairs)), 1
    tokens, of_pairs, pair_count, size = ranks.sum(*own) if ranks else own
    counts = [
        of_pairs * len(batch) / pair_count if holds_pairs(batch) else _predicted(batch) for batch in batches
    ]
    return [size * count / tokens for count in counts]


def _predicted(batch: Tensor) -> int:
    """Nothing comes before the first token in a row of plain text."""
    return work_in(batch) - (len(batch) if batch.ndim == 2 else 0)
