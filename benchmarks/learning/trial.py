"""One training run's settings and result, and the learner that every method shares."""

import itertools
from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer

from benchmarks.learning.model import Model
from p2pd.core.canonical import Record
from p2pd.core.learning import TrainSettings
from p2pd.core.manifest import MergeSettings
from p2pd.learner.alternation import Alternation
from p2pd.learner.muon import ShardedMuon
from p2pd.learner.schedule import Schedule

Task = Literal["scratch", "lora"]
Method = Literal["alone", "parallel", "swarm"]


class Trial(Record):
    task: Task
    method: Method = "swarm"
    seed: int = 0
    steps: int = 1200  # of the fastest node
    round_steps: int = 40
    overlap: float = 0.2  # the share of a round between the cut and the adoption
    paces: tuple[int, ...] = (1, 1, 1, 1)  # ticks that each node needs for a step
    own_text: bool = False  # each node holds one stretch of the text, not a sample of all of it
    train: TrainSettings = Field(default_factory=TrainSettings)
    merge: MergeSettings = Field(default_factory=MergeSettings)

    @property
    def count(self) -> int:
        return self.steps // self.round_steps

    def training(self, **changes: object) -> "Trial":
        return self.replace(train=self.train.replace(**changes))

    def merging(self, **changes: object) -> "Trial":
        return self.replace(merge=self.merge.replace(**changes))


class Result(Record):
    curve: tuple[tuple[float, float], ...]  # steps for each node, and held-out loss
    received_bytes: float = 0.0  # by one node
    lora_errors: tuple[float, ...] = ()  # for each round

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def batches(trial: Trial, rows: Tensor, node: int) -> Iterator[Tensor]:
    """A node's share of the rows, and then the next node's if it holds that. The same under every method."""
    random = torch.Generator().manual_seed(trial.seed)
    order = torch.arange(len(rows)) if trial.own_text else torch.randperm(len(rows), generator=random)
    shares, size = order.chunk(len(trial.paces)), trial.train.batch_size
    for turn in itertools.count(node, 0 if trial.own_text else 1):
        share = rows[shares[turn % len(shares)]]
        shuffled = share[torch.randperm(len(share), generator=random)]
        yield from torch.split(shuffled[: len(share) // size * size], size)


class Learner:
    """Updates a model as the built-in learner does."""

    def __init__(self, model: Model, settings: TrainSettings) -> None:
        self.model = model
        self.optimizer: Optimizer = (
            ShardedMuon(model, betas=settings.betas, weight_decay=settings.weight_decay)
            if settings.optimizer == "muon"
            else torch.optim.AdamW(
                model.trainable, betas=settings.betas, weight_decay=settings.weight_decay, fused=True
            )
        )
        self.steps = 0
        self._max_norm = settings.max_grad_norm
        self._schedule = Schedule(settings)
        self._alternation = Alternation(model) if settings.alternate else None

    def update(self, round_: int, count: int | None, cuts: int = 0) -> None:
        if self._alternation:
            self._alternation.hold(round_, cuts)
        gradients = [tensor.grad for tensor in self.model.trainable if tensor.grad is not None]
        # `clip_grad_norm_` would take a fifth of the step.
        if (norm := float(torch.cat([each.flatten() for each in gradients]).norm())) > self._max_norm:
            torch._foreach_mul_(gradients, self._max_norm / norm)
        self.steps += 1
        rate = self._schedule.next_rate(round_, count, self.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        for tensor in self.model.trainable:
            tensor.grad = None
