"""A learning rate that follows the run's progress, so that fast, slow and late nodes agree on it."""

import math

from p2pd.core.learning import TrainSettings

_WARMUP_SHARE = 0.1  # of the run, by default
_ENDLESS_WARMUP_ROUNDS = 10  # for a run without a budget
_LATE_SHARE = 0.3  # of the rounds after the warm-up, over which a "late" decay falls


class Schedule:
    """Keeps the place within a round. That is in steps, not seconds, so every rank gets the same rate."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        self._round: int | None = None
        self._steps = 0  # in this round
        self._saw_it_begin = False
        self._round_steps: int | None = None  # in the last round that this node saw whole

    def next_rate(
        self, round_: int, count: int | None, warm_steps: int, progress: float | None = None
    ) -> float:
        """The rate of the next step, which is number `warm_steps` since the optimizer's state was empty.

        `progress` is the share that is spent of a budget in any other unit than `count`.
        """
        place = self._advance(round_)
        if count is None and progress == 0 and self._settings.warmup_rounds is None:
            # Exactly zero: a round of one tiny step would set the norm by which the next ones are capped.
            return 0.0
        length: float | None = count
        if count is None and progress is not None:
            length = place / max(progress, 1e-9)  # in rounds, if the run goes on as it has
        return self.own_rate(warm_steps) * self._share(place, length)

    def own_rate(self, warm_steps: int) -> float:
        """With the optimizer's own warm-up alone."""
        return self._settings.learning_rate * min(1.0, warm_steps / (self._settings.warmup_steps or 1))

    def _advance(self, round_: int) -> float:
        """Count a step, and return the run's progress in rounds."""
        if round_ != self._round:
            follows = self._round is not None and round_ == self._round + 1
            if follows and self._saw_it_begin:
                self._round_steps = self._steps
            self._round, self._steps, self._saw_it_begin = round_, 0, follows
        self._steps += 1
        if self._round_steps is None:
            return round_ + 0.5
        # A round that drags on holds its last rate, which is never zero.
        return round_ + (min(self._steps, self._round_steps) - 0.5) / self._round_steps

    def _share(self, progress: float, count: float | None) -> float:
        warmup = self._settings.warmup_rounds
        if warmup is None:
            warmup = _ENDLESS_WARMUP_ROUNDS if count is None else _WARMUP_SHARE * count
        if progress < warmup:
            return progress / warmup
        if count is None or count <= warmup or self._settings.decay == "none":
            return 1.0
        left = max(0.0, (count - progress) / (count - warmup))
        if self._settings.decay == "cosine":
            return (1 - math.cos(math.pi * left)) / 2
        if self._settings.decay == "late":
            return min(1.0, left / _LATE_SHARE)
        return left
