"""Turning the work in hand into a cut, at once or in a thread."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from p2pd.core.errors import P2pdError
from p2pd.learner.background_job import BackgroundJob
from p2pd.learner.link import DaemonLink
from p2pd.learner.mean_loss import MeanLoss
from p2pd.learner.replica import Replica

# Tells the daemon of a cut's file, work and loss. Returns whether a daemon has heard it.
Announce = Callable[[str, int, float | None], bool]

log = logging.getLogger("p2pd")


class Cutter:
    """Owns the work in hand and its loss. They leave the hand only once a daemon has heard of their cut."""

    def __init__(self, link: DaemonLink, replica: Replica, job: BackgroundJob, announce: Announce) -> None:
        self.work = 0
        self.cuts = 0  # that a daemon has heard of
        self._link, self._replica, self._job, self._announce = link, replica, job, announce
        self._loss = MeanLoss()

    def add(self, work: int, weighted_loss: float, weight: float) -> None:
        self.work += work
        self._loss.add(weighted_loss, weight)

    def drop(self) -> None:
        self.work = 0
        self._loss.take()

    def cut(self) -> None:
        """Collective."""
        self._publish(self._hand_over(self._replica.write_delta), self.work, self._loss, self._replica.mark)

    def start_cut(self) -> None:
        """Of this moment's model. Steps may go on until the job is finished. Collective."""
        write, work = self._replica.snapshot(), self.work
        loss, self._loss = self._loss, MeanLoss()

        def beside_training() -> Callable[[], str | None]:
            try:
                file = self._hand_over(write)
            except torch.OutOfMemoryError:  # a pass has filled the device, and between two steps is room
                return lambda: self._hand_over(write)
            return lambda: file

        self._job.start(
            beside_training, lambda written: self._publish(written(), work, loss, self._replica.mark_snapshot)
        )

    def _hand_over(self, write: Callable[[Path], None]) -> str | None:
        try:
            return self._link.hand_over(write)
        except P2pdError as error:
            log.warning("%s The work stays in hand until the next cut.", error.message)
            return None

    def _publish(self, written: str | None, work: int, loss: MeanLoss, mark: Callable[[], None]) -> None:
        file = self._link.ranks.decide(lambda: written)
        if file is not None and self._announce(file, work, loss.take()):
            mark()
            self.cuts += 1
            self.work -= work
