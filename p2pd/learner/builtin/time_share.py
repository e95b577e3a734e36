"""Keeping a chore to a small share of the learner's time, however short the rounds are."""

import time
from collections.abc import Callable

from p2pd.learner.ranks import Ranks

_TRAINING_PER_CHORE = 20


class TimeShare:
    """Owns when one chore is next due. Collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._due = 0.0

    def run_if_due(self, chore: Callable[[], object]) -> None:
        if self._ranks.decide(lambda: time.monotonic() >= self._due):
            began = time.monotonic()
            chore()
            self._due = time.monotonic() + _TRAINING_PER_CHORE * (time.monotonic() - began)
