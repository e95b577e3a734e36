"""One rank's model and optimizer, and a training step on them."""

import inspect
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from p2pd.core.errors import P2pdError
from p2pd.core.learning import DPO_BETA, TrainSettings
from p2pd.data.packing import holds_pairs
from p2pd.learner.alternation import Alternation
from p2pd.learner.builtin.isolation import Isolation
from p2pd.learner.builtin.placement import place, uses_bf16
from p2pd.learner.builtin.preference import (
    answer_log_probs,
    as_its_base,
    dpo_loss,
    margins,
    switch_off_dropout,
)
from p2pd.learner.builtin.weighting import weights_of
from p2pd.learner.ranks import is_sharded, ranks_of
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
        self._ranks = ranks_of(model)
        self.isolation = Isolation(model, self._logits, settings.sequence_length, device)
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._alternation = Alternation(model) if settings.alternate else None
        self.optimizer = self._new_optimizer()

    def step(self, batches: Sequence[Tensor]) -> float | None:
        """One update, as from a single batch of all ranks' `batches`.

        Returns this rank's loss, or None if the update was skipped.
        """
        batches, idle_passes = self.isolation.apart(batches)
        weights = weights_of(batches, self._ranks)
        total = torch.zeros((), device=self.device)
        for (loss, _), weight in zip(self._losses(batches), weights, strict=True):
            (loss * weight).backward()  # type: ignore[no-untyped-call]
            total += loss.detach() * weight / sum(weights)
        for _ in range(idle_passes):
            self.isolation.keep_pace()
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
        return self.held_out_figures(batches)[0]

    def held_out_figures(self, batches: Sequence[Tensor]) -> tuple[float, float | None]:
        """The loss, and in what share of any pairs the chosen answer wins."""
        batches, _ = self.isolation.apart(batches)  # every rank has the same
        self.model.eval()
        with torch.no_grad():
            losses, found = zip(*self._losses(batches), strict=True)
        self.model.train()
        weights = weights_of(batches)
        loss = sum(float(loss) * weight for loss, weight in zip(losses, weights, strict=True))
        pairs = [margin for margin in found if margin is not None]
        return loss, float((torch.cat(pairs) > 0).float().mean()) if pairs else None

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

    def _losses(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each batch's mean loss, and its margins if it holds pairs."""
        references = iter(self._references([batch for batch in batches if holds_pairs(batch)]))
        for batch in batches:
            if holds_pairs(batch):
                margin = margins(answer_log_probs(self._logits, batch.to(self.device)), next(references))
                yield dpo_loss(margin, self._settings.dpo_beta or DPO_BETA), margin
            else:
                yield self._loss(batch), None

    def _references(self, pairs: list[Tensor]) -> list[Tensor]:
        """The base's log-probabilities of the answers in each batch."""
        most = max(self._ranks.gather(len(pairs)))
        if not most:
            return []
        switch_off_dropout(self.model)
        with as_its_base(self.model):
            found = [answer_log_probs(self._logits, batch.to(self.device)) for batch in pairs]
            for _ in range(most - len(pairs)):  # sharded ranks must make equally many passes
                self._logits(torch.zeros((1, 2), dtype=torch.int64, device=self.device))
        return found

    def _logits(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            logits: Tensor = self.model(input_ids=tokens, use_cache=False, **self._packed(positions)).logits
        return logits

    def _loss(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.device)
        tokens, labels, positions = batch.unbind(1) if batch.ndim == 3 else (batch, batch, None)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            loss: Tensor = self.model(
                input_ids=tokens, labels=labels, use_cache=False, **self._packed(positions)
            ).loss
        return loss

    def _packed(self, positions: Tensor | None) -> dict[str, Tensor]:
        """From positions that start anew, attention keeps the examples in a row from seeing each other."""
        return {"position_ids": positions} if positions is not None and self._takes_positions else {}

    def _new_optimizer(self) -> Optimizer:
        rate, decay = self._settings.learning_rate, self._settings.weight_decay
        if self._settings.optimizer == "muon":
            from p2pd.learner.muon import ShardedMuon

            # What it updates is float32 in every precision, so those tensors are the master weights.
            return ShardedMuon(self.model, lr=rate, weight_decay=decay, betas=self._settings.betas)
        return torch.optim.AdamW(self._trainable, lr=rate, weight_decay=decay, betas=self._settings.betas)
