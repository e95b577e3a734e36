"""What a learner tells its daemon about itself: its progress, its data and its devices."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer

from p2pd.control.learner_messages import Progress, Reading
from p2pd.learner.device_report import DeviceReport
from p2pd.learner.mean_loss import MeanLoss
from p2pd.learner.orders_channel import OrdersChannel

PROGRESS_S = 1.0
_EARLY_STEPS = 8  # each is reported, since round 1 is timed by them


class Reporter:
    """Owns the totals of steps, work and waiting since the learner attached, and when to report them."""

    def __init__(self, channel: OrdersChannel, devices: DeviceReport, optimizer: Optimizer | None) -> None:
        self.steps = 0
        self.reading: Reading | None = None
        self._channel = channel
        self._devices = devices
        self._optimizer = optimizer
        self._work = 0
        self._recent_loss = MeanLoss()
        self._waited_s = 0.0
        self._due_at = 0.0
        self._attached_at = self._counted_at = time.monotonic()

    def uncounted_s(self) -> float:
        """The time that is not yet counted as either training or waiting."""
        return time.monotonic() - self._counted_at

    def count_training(self, work: int, weighted_loss: float, weight: float) -> None:
        if work:
            self.steps += 1
            if self.steps <= _EARLY_STEPS:
                self._due_at = 0.0
        self._work += work
        self._recent_loss.add(weighted_loss, weight)
        self._counted_at = time.monotonic()

    def show_life(self, *, at_once: bool = False) -> None:
        """Count the time since the last call as waiting, and report if that is due."""
        now = time.monotonic()
        self._waited_s += now - self._counted_at
        self._counted_at = now
        if now < self._due_at and not at_once:
            return
        self._due_at = now + PROGRESS_S
        progress = Progress(
            steps=self.steps,
            work=self._work,
            loss=self._recent_loss.take(),
            elapsed_s=now - self._attached_at,
            waited_s=self._waited_s,
            learning_rate=self._learning_rate(),
        )
        self._channel.report(progress)
        if self.reading:
            self._channel.report(self.reading)

    def tell_plan(self, plan: dict[str, Any], warnings: Sequence[str]) -> None:
        """Have `status` show how this rank uses its device. Collective."""
        self._devices.plan = plan
        self._devices.warnings = warnings
        self.tell_devices()

    def tell_devices(self) -> None:
        """Collective."""
        if not self._daemon_is_old:
            self._channel.report(self._devices.gather())

    @property
    def _daemon_is_old(self) -> bool:
        """Release 0.1.0 would end the session over a report or a field that it does not know."""
        return self._channel.orders.committed is None

    def _learning_rate(self) -> float | None:
        """Of the optimizer's first group."""
        if self._optimizer is None or self._daemon_is_old:
            return None
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # Adafactor may have none
            rate = float(self._optimizer.param_groups[0]["lr"])
            return rate if math.isfinite(rate) else None
        return None
