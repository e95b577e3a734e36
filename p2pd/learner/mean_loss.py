"""The loss that a learner reports."""

import math


class MeanLoss:
    """The loss since the last `take`, weighted by work."""

    def __init__(self) -> None:
        self._sum = self._weight = 0.0

    def add(self, weighted_loss: float, weight: float) -> None:
        self._sum += weighted_loss
        self._weight += weight

    def take(self) -> float | None:
        mean = self._sum / self._weight if self._weight else math.nan
        self._sum = self._weight = 0.0
        return mean if math.isfinite(mean) else None
