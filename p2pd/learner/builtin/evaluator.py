"""Measuring the adopted heads on the node's held-out rows."""

from collections.abc import Sequence

import numpy as np
import torch

from p2pd.core.canonical import digest
from p2pd.learner.builtin.time_share import TimeShare
from p2pd.learner.builtin.trainer import Trainer
from p2pd.learner.ranks import Ranks
from p2pd.learner.swarm import Swarm


class Evaluator:
    """Owns the held-out batches, which may be none, and the head that was last measured. Collective."""

    def __init__(
        self, batches: Sequence[np.ndarray], swarm: Swarm, trainer: Trainer, ranks: Ranks, *, sparing: bool
    ) -> None:
        """With `sparing`, heads are passed over so that measuring takes little of the learner's time."""
        self._batches = [torch.from_numpy(batch) for batch in batches]
        self._sample = digest("rows", b"".join(batch.tobytes() for batch in batches))
        self._swarm = swarm
        self._trainer = trainer
        self._time_share = TimeShare(ranks) if sparing else None
        self._measured: str | None = None

    def measure_if_due(self) -> None:
        if self._batches and self._time_share and self._swarm.progress != 1:
            self._time_share.run_if_due(self.measure)
        else:
            self.measure()

    def measure(self) -> None:
        if not self._batches or self._measured == self._swarm.head:
            return
        self._measured = self._swarm.head
        with self._swarm.at_head():
            loss, wins = self._trainer.held_out_figures(self._batches)
        self._swarm.record_eval_loss(loss, self._sample, wins=wins)
