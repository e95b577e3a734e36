"""A `transformers.Trainer`'s dataset, as a budget in `epochs` needs to know it."""

from contextlib import suppress
from typing import Any, Self

import torch


class TrainerData:
    """Owns the estimate of one pass's work: the loader's batches, at the mean work of those seen."""

    def __init__(self, name: str, batches: int) -> None:
        self.name = name
        self._batches = batches
        self._seen_batches = self._seen_work = 0

    @classmethod
    def of(cls, loader: Any, ranks: int) -> Self | None:
        """None for a stream. Datasets of one length that begin and end alike are taken for the same."""
        try:
            batches, size = len(loader), len(loader.dataset)
        except (TypeError, AttributeError):
            return None
        ends: list[Any] = []
        # Seeded, so that random augmentation does not make one dataset look like several.
        with suppress(LookupError, TypeError, NotImplementedError), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            ends = [loader.dataset[0], loader.dataset[size - 1]]
        return cls(ascii((size, ends)), batches * ranks)

    def pass_work(self, work: int, batches: int) -> int:
        """Count one step's, and return the estimate."""
        self._seen_work += work
        self._seen_batches += batches
        return max(1, self._batches * self._seen_work // self._seen_batches)
