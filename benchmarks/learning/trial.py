"""One training run's settings and result, and the learner that every method shares."""

import itertools
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from p2pd.core.canonical import Record
from p2pd.core.config import RunFile
from p2pd.core.learning import TrainSettings
from p2pd.core.manifest import MergeSettings
from p2pd.learner.alternation import Alternation
from p2pd.learner.muon import ShardedMuon
from p2pd.learner.schedule import Schedule
from p2pd.rounds.pace import steps_per_round

TaskName = Literal["scratch", "lora", "wide", "glyphs", "smollm2"]
Method = Literal["alone", "parallel", "parallel_muon", "swarm"]

_DEFAULTS = RunFile(name="benchmark").shared()


class Lateness(Record):
    """Half of the nodes get each head so many rounds late, so their work comes as late."""

    rounds: int
    weight: Literal["discounted", "full", "none"] = "discounted"


class Partition(Record):
    """The two halves of the nodes are apart, in shares of the run."""

    start: float
    end: float
    winner: Literal[0, 1] | None = None  # without one, the tips are joined


class Trial(Record):
    task: TaskName
    method: Method = "swarm"
    seed: int = 0
    steps: int = 1200  # of the fastest node
    round_steps: int = 10
    exchange_steps: int = 2  # of those, between the cut and the adoption
    later_round_steps: int | None = None  # after the first round, if those are shorter
    paces: tuple[int, ...] = (1, 1, 1, 1)  # ticks that each node needs for a step
    # What a node reads: a sample of all rows, one stretch of them, or the very batches that all others do.
    reads: Literal["sample", "stretch", "same"] = "sample"
    local_statistics: Literal[True] | None = None  # in data-parallel training, BatchNorm sees one node's rows
    late: Lateness | None = None
    partition: Partition | None = None
    striped: Literal[True] | None = None  # the mean is rounded again, as a reducer does
    train: TrainSettings = _DEFAULTS.train
    merge: MergeSettings = _DEFAULTS.merge
    lora_errors: bool = False  # whether to measure them

    @property
    def count(self) -> int:
        return self.steps // self.round_steps

    @property
    def rounds(self) -> list[range]:
        """The ticks of each."""
        starts = [0, *range(self.round_steps, self.steps, self.later_round_steps or self.round_steps)]
        return [range(*ends) for ends in itertools.pairwise([*starts, self.steps])]

    def with_auto_window(self) -> "Trial":
        steps = round(steps_per_round(self.steps))
        return self.replace(later_round_steps=steps if steps < self.round_steps else None)

    def training(self, **changes: object) -> "Trial":
        return self.replace(train=self.train.replace(**changes))

    def merging(self, **changes: object) -> "Trial":
        return self.replace(merge=self.merge.replace(**changes))

    def as_released(self) -> "Trial":
        """With release 0.1.0's recipe, in rounds so long that it sends about as many bytes."""
        longer = self.replace(round_steps=4 * self.round_steps, exchange_steps=4 * self.exchange_steps)
        return longer.replace(merge=MergeSettings()).training(beta1=TrainSettings().beta1)


class Result(Record):
    curve: tuple[tuple[float, float], ...]  # steps for each node, and held-out loss
    received_bytes: float = 0.0  # by one node
    lora_errors: tuple[float, ...] = ()  # for each round

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def batches(trial: Trial, rows: Tensor, node: int) -> Iterator[Tensor]:
    """A node's share of the rows, and then the next node's if it holds that. The same under every method."""
    random, stretch = torch.Generator().manual_seed(trial.seed), trial.reads == "stretch"
    order = torch.arange(len(rows)) if stretch else torch.randperm(len(rows), generator=random)
    shares, size = order.chunk(len(trial.paces)), trial.train.batch_size
    for turn in itertools.count(0 if trial.reads == "same" else node, 0 if stretch else 1):
        share = rows[shares[turn % len(shares)]]
        shuffled = share[torch.randperm(len(share), generator=random)]
        yield from torch.split(shuffled[: len(share) // size * size], size)


class Learner:
    """Updates a model as the built-in learner does."""

    def __init__(self, model: nn.Module, trial: Trial) -> None:
        self.model = model
        self.trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
        self.optimizer = self._optimizer(trial)
        self.steps = 0
        self._max_norm = trial.train.max_grad_norm
        self._schedule = Schedule(trial.train)
        self._alternation = Alternation(model) if trial.train.alternate else None

    def _optimizer(self, trial: Trial) -> Optimizer:
        betas, decay = trial.train.betas, trial.train.weight_decay
        if trial.method == "parallel_muon":  # a baseline, so its own momentum is searched for too
            return ShardedMuon(self.model, betas=betas, momentum=betas[0], weight_decay=decay)
        if trial.train.optimizer == "muon":
            return ShardedMuon(self.model, betas=betas, weight_decay=decay)
        return torch.optim.AdamW(self.trainable, betas=betas, weight_decay=decay, fused=True)

    def update(self, round_: int, count: int | None, cuts: int = 0) -> None:
        if self._alternation:
            self._alternation.hold(round_, cuts)
        self.step_at(self._schedule.next_rate(round_, count, self.steps + 1))

    def step_at(self, rate: float) -> None:
        gradients = [tensor.grad for tensor in self.trainable if tensor.grad is not None]
        # `clip_grad_norm_` would take a fifth of the step.
        if (norm := float(torch.cat([each.flatten() for each in gradients]).norm())) > self._max_norm:
            torch._foreach_mul_(gradients, self._max_norm / norm)
        self.steps += 1
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        for tensor in self.trainable:
            tensor.grad = None
