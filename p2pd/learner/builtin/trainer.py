"""One rank's model and optimizer, and a training step on them."""

import inspect
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from p2pd.core.errors import P2pdError
from p2pd.core.learning import TrainSettings
from p2pd.data.packing import work_in
from p2pd.learner.alternation import Alternation
from p2pd.learner.builtin.placement import place, uses_bf16
from p2pd.learner.ranks import is_sharded
from p2pd.learner.schedule import Schedule
from p2pd.learner.swarm import Swarm

_MAX_SKIPPED_STEPS = 20

log = logging.getLogger("p2pd")


class Trainer:
    """Owns a rank's model, optimizer and schedule. Making it and every method are collective."""

    def __init__(self, model: Any, settings: TrainSettings, device: torch.device) -> None:
        self.model = model
        self.warm_steps = 0  # since the optimizer's state was empty
        self.skipped = 0  # steps in a row whose gradient was not finite
        self.swarm: Swarm | None = None  # whose progress the rate and the alternation follow
        self._settings = settings
        self._schedule = Schedule(settings)
        self.device = device
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._takes_positions = "position_ids" in inspect.signature(inner.forward).parameters
        self._bf16 = uses_bf16(settings.precision, device)
        if settings.gradient_checkpointing and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        elif settings.gradient_checkpointing:
            log.warning("This architecture has no `gradient_checkpointing`, so it trains without.")
        place(model, device, bf16=self._bf16)
        model.train()
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._alternation = Alternation(model) if settings.alternate else None
        self.optimizer = self._new_optimizer()

    def step(self, batches: Sequence[Tensor]) -> float | None:
        """One update from the mean gradient of `batches`. Returns the loss, or None if it was skipped."""
        total = torch.zeros((), device=self.device)
        for batch in batches:
            loss = self._loss(batch) / len(batches)
            loss.backward()  # type: ignore[no-untyped-call]
            total += loss.detach()
        if self._alternation and self.swarm:
            self._alternation.hold(self.swarm.round, self.swarm.cuts)
        norm = torch.nn.utils.clip_grad_norm_(self._trainable, self._settings.max_grad_norm or math.inf)
        finite = math.isfinite(norm.full_tensor() if is_sharded(norm) else norm)
        if finite:
            self._update()
        self.optimizer.zero_grad()
        self.skipped = 0 if finite else self.skipped + 1
        if self.skipped >= _MAX_SKIPPED_STEPS:
            raise P2pdError(
                "not_finite",
                f"{self.skipped} steps in a row had a gradient with inf or NaN.",
                "If it happens again from the tip, the run's learning rate is too high.",
            )
        return float(total) if finite else None

    def mean_loss(self, batches: Sequence[Tensor]) -> float:
        self.model.eval()
        with torch.no_grad():
            total = sum(float(self._loss(batch)) * work_in(batch) for batch in batches)
        self.model.train()
        return total / sum(work_in(batch) for batch in batches)

    def _update(self) -> None:
        if not self.optimizer.state:
            self.warm_steps = 0
        self.warm_steps += 1
        if swarm := self.swarm:
            rate = self._schedule.next_rate(swarm.round, swarm.count, self.warm_steps, swarm.progress)
        else:
            rate = self._schedule.own_rate(self.warm_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()

    def _loss(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.device)
        tokens, labels, positions = batch.unbind(1) if batch.ndim == 3 else (batch, batch, None)
        # From positions that start anew, transformers keeps the examples in a row from seeing each other.
        packed = {"position_ids": positions} if positions is not None and self._takes_positions else {}
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            loss: Tensor = self.model(input_ids=tokens, labels=labels, use_cache=False, **packed).loss
        return loss

    def _new_optimizer(self) -> Optimizer:
        rate, decay = self._settings.learning_rate, self._settings.weight_decay
        if self._settings.optimizer == "muon":
            from p2pd.learner.muon import ShardedMuon

            # What it updates is float32 in every precision, so those tensors are the master weights.
            return ShardedMuon(self.model, lr=rate, weight_decay=decay, betas=self._settings.betas)
        return torch.optim.AdamW(self._trainable, lr=rate, weight_decay=decay, betas=self._settings.betas)
