"""One rank's model and optimizer, and a training step on them."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from p2pd.core.config import NodeSettings
from p2pd.core.errors import P2pdError
from p2pd.core.learning import DPO_BETA, TrainSettings
from p2pd.data.packing import holds_pairs
from p2pd.learner.alternation import Alternation
from p2pd.learner.builtin.fitting import Fit
from p2pd.learner.builtin.footprint import Footprint, size_of
from p2pd.learner.builtin.forward import Forward
from p2pd.learner.builtin.hardware import hardware_of
from p2pd.learner.builtin.isolation import Isolation
from p2pd.learner.builtin.placement import DTYPES, Reduction, enable_checkpointing, place
from p2pd.learner.builtin.preference import as_its_base, dpo_loss, margins, switch_off_dropout
from p2pd.learner.builtin.process import is_out_of_memory
from p2pd.learner.builtin.update import LossScale, Outcome, average_gradients
from p2pd.learner.builtin.weighting import Weighting, joined, split_up
from p2pd.learner.fast.awq import compile_awq
from p2pd.learner.fast.late_reading import can_read_late, skip_unless_finite
from p2pd.learner.fast.muon_stacks import can_stack
from p2pd.learner.fast.nf4 import check_nf4
from p2pd.learner.fast.self_check import SelfCheck
from p2pd.learner.muon import ShardedMuon, updates
from p2pd.learner.ranks import Ranks, RankSet, is_sharded, local
from p2pd.learner.schedule import Schedule
from p2pd.learner.swarm import Swarm

_MAX_SKIPPED_STEPS = 20
_LATE_DEVICES = ("cuda",)  # where the host runs ahead of the arithmetic

T = TypeVar("T")

log = logging.getLogger("p2pd")


class Trainer:
    """Owns a rank's model, optimizer and schedule. Making it and every method are collective."""

    def __init__(
        self,
        model: Any,
        settings: TrainSettings,
        device: torch.device,
        node: NodeSettings | None = None,
        plan_file: Path | None = None,
    ) -> None:
        self.model, self.device = model, device
        self.warm_steps = 0  # since the optimizer's state was empty
        self.skipped = 0  # steps in a row whose gradient was not finite
        self.swarm: Swarm | None = None  # whose progress the rate and the alternation follow
        self._settings, self._ranks = settings, Ranks()
        self._schedule = Schedule(settings)
        node = node or NodeSettings()
        hardware = hardware_of(device, self._ranks, node.memory_limit)
        self.fit = Fit(Footprint.of(size_of(model), settings, node, hardware), plan_file)
        plan = self.fit.plan
        if self._ranks.leads and not self.fit.fits:
            log.warning("The model may not fit: it needs %s. %s", self.fit.prediction, self.fit.remedy)
        # Sharded ranks make every pass together. Replicas meet only at the end of a step.
        self._lockstep = self._ranks if plan.sharded else RankSet([], torch.device("cpu"))
        self.check = SelfCheck(device, DTYPES[plan.precision])
        if hasattr(model, "peft_config"):
            from p2pd.learner.fast.lora import fuse_lora  # PEFT is slow to import

            fuse_lora(model, self.check)
        check_nf4(model, self.check)
        if device.type == "cuda":  # on a CPU, compiling takes longer than a short run
            compile_awq(model, self.check)
        self.forward = Forward(model, self.check)
        self._checkpoints = self._has_measured = False
        self._follow_plan()
        with self._outside_a_pass("while loading the model"):
            place(model, device, self.check.dtype, sharded=plan.sharded)
        self._reduction = Reduction(model)
        model.train()
        self.isolation = Isolation(model, self.forward, settings.sequence_length, self.check, self._lockstep)
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._alternation = Alternation(model) if settings.alternate else None
        self._scale = LossScale(self.check.dtype)
        self.optimizer = self._new_optimizer()
        could_read_late = device.type in _LATE_DEVICES and settings.optimizer == "adamw" and not plan.sharded
        # Ranks that saw a bad step at different times would go on to different collectives.
        self.reads_late = could_read_late and self._ranks.all(can_read_late(self.check))
        self._latest: Outcome | None = None

    @property
    def warnings(self) -> list[str]:
        """What makes this rank slower than it should be."""
        return self.fit.warnings + self.check.warnings

    def step(self, batches: Sequence[Tensor]) -> float | None:
        """One update, as from a single batch of all ranks' `batches`.

        Returns this rank's loss, or None if the update was skipped. If it `reads_late`, that is of the step
        before, since this one is still running.
        """
        weighting = Weighting(batches, self._ranks)
        loss = self._within_memory(lambda: self._accumulate(batches, weighting))
        with self._outside_a_pass("while updating the weights"):  # the first update makes the moments
            norm = self._finish_gradients()
            outcome = Outcome(loss, norm, self._scale.value)
            if self.reads_late:
                skip_unless_finite(self.optimizer, norm)
                self._update()
                outcome, self._latest = self._latest or outcome, outcome
            elif outcome.loss() is not None:
                self._update()
        self.optimizer.zero_grad()
        self._note(outcome)
        return outcome.loss()

    def mean_loss(self, batches: Sequence[Tensor]) -> float:
        return self.held_out_figures(batches)[0]

    def held_out_figures(self, batches: Sequence[Tensor]) -> tuple[float, float | None]:
        """The loss, and in what share of any pairs the chosen answer wins. The ranks share out the rows."""
        rank, size = self._ranks.rank, self._ranks.size
        own = [row for batch in batches for row in torch.split(batch, 1)][rank::size]
        weighting = Weighting(own, self._ranks)
        loss, wins, pairs = self._ranks.sum(*self._within_memory(lambda: self._evaluate(own, weighting)))
        return loss / size, wins / pairs if pairs else None

    def _within_memory(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only out here has the error let go of the pass's tensors.
            self.fit.step_down()
            self.optimizer.zero_grad()
            gc.collect()  # a pass that broke off may leave its tensors in cycles
            torch.cuda.empty_cache()
            self._follow_plan()

    @contextmanager
    def _outside_a_pass(self, when: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise self.fit.failure_outside_a_pass(when) from None
            raise

    def _follow_plan(self) -> None:
        if self.fit.plan.checkpointing and not self._checkpoints:
            enable_checkpointing(self.model)
            self._checkpoints = True

    def _passes(self, batches: Sequence[Tensor]) -> tuple[list[Tensor], int]:
        """The batches as the plan and the model want them, and how many more passes another rank has."""
        most_tokens = self.fit.plan.rows * self._settings.sequence_length
        passes = self.isolation.apart([part for batch in batches for part in split_up(batch, most_tokens)])
        if not self._has_measured:
            self.forward.measure_head(self._lockstep)
            self._has_measured = True
        return passes, max(self._lockstep.gather(len(passes))) - len(passes)

    def _accumulate(self, batches: Sequence[Tensor], weighting: Weighting) -> Tensor:
        """Leave this rank's gradients, scaled, and return its mean loss."""
        has_room = self.fit.plan.rows > self.fit.footprint.wishes.batch_rows
        passes, idle_passes = self._passes(joined(batches) if has_room else batches)
        factors = [weighting.of(batch) * self._scale.value for batch in passes]
        total = torch.zeros((), device=self.device)
        losses = self._losses(passes, factors)
        for left in reversed(range(len(passes) + idle_passes)):
            self._reduction.set(reduces=left == 0 or not self.fit.footprint.reduces_once(self.fit.plan))
            if left < idle_passes:
                self.isolation.keep_pace()
                continue
            loss, _ = next(losses)
            torch.autograd.backward(loss)
            total += loss.detach()
        return total / sum(factors)

    def _evaluate(self, rows: Sequence[Tensor], weighting: Weighting) -> tuple[float, int, int]:
        """This rank's part of the loss, the pairs that the chosen answer wins, and all pairs."""
        passes, idle_passes = self._passes(joined(rows))
        self.model.eval()
        try:
            with torch.no_grad():
                found = list(self._losses(passes, [weighting.of(batch) for batch in passes]))
                for _ in range(idle_passes):
                    self.isolation.keep_pace()
        finally:
            self.model.train()
        pairs = [margin for _, margin in found if margin is not None]
        wins = sum(int((margin > 0).sum()) for margin in pairs)
        return sum(float(loss) for loss, _ in found), wins, sum(map(len, pairs))

    def _losses(
        self, passes: Sequence[Tensor], factors: Sequence[float]
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each pass's mean loss times its factor, and its margins if it holds pairs."""
        references = iter(self._references([batch for batch in passes if holds_pairs(batch)]))
        for batch, factor in zip(passes, factors, strict=True):
            if holds_pairs(batch):
                margin = margins(self.forward.answer_log_probs(batch), next(references))
                yield factor * dpo_loss(margin, self._settings.dpo_beta or DPO_BETA), margin
            else:
                yield self.forward.loss(batch, factor), None

    def _references(self, pairs: list[Tensor]) -> list[Tensor]:
        """The base's log-probabilities of the answers in each batch."""
        most = max(self._lockstep.gather(len(pairs)))
        if not most:
            return []
        switch_off_dropout(self.model)
        with as_its_base(self.model):
            found = [self.forward.answer_log_probs(batch) for batch in pairs]
            for _ in range(most - len(pairs)):
                self.isolation.keep_pace()
        return found

    def _finish_gradients(self) -> Tensor:
        """Average, unscale and clip them. Returns their norm, which is the same on all ranks."""
        if self._ranks.size > 1 and not self.fit.plan.sharded:
            average_gradients(self._trainable, self._ranks)
        if self._alternation and self.swarm:
            self._alternation.hold(self.swarm.round, self.swarm.cuts)
        if self._scale.value != 1:
            gradients = [local(each.grad) for each in self._trainable if each.grad is not None]
            torch._foreach_div_(gradients, self._scale.value)
        norm = torch.nn.utils.clip_grad_norm_(self._trainable, self._settings.max_grad_norm or math.inf)
        return norm.full_tensor() if is_sharded(norm) else norm

    def _update(self) -> None:
        if not self.optimizer.state:
            self.warm_steps = 0
        self.warm_steps += 1
        if swarm := self.swarm:
            rate = self._schedule.next_rate(swarm.round, swarm.count, self.warm_steps, swarm.progress)
            if swarm.learning_rate:
                rate *= swarm.learning_rate / self._settings.learning_rate
        else:
            rate = self._schedule.own_rate(self.warm_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()

    def _note(self, outcome: Outcome) -> None:
        if outcome.is_noted:
            return
        outcome.is_noted, finite = True, outcome.loss() is not None
        self._scale.note(outcome.scale, finite=finite)
        if finite:
            self.skipped = 0
            return
        if self.reads_late:  # it was counted when it began
            self.warm_steps = max(0, self.warm_steps - 1)
        self.skipped += outcome.scale == 1  # under a higher scale, that is to blame
        if self.skipped >= _MAX_SKIPPED_STEPS:
            remedy = "If it happens again from the tip, the run's learning rate is too high."
            if self.fit.plan.precision == "fp16":
                remedy += ' Or this model overflows float16: set `precision = "fp32"` in node.toml.'
            raise P2pdError(
                "not_finite", f"{self.skipped} steps in a row had a gradient with inf or NaN.", remedy
            )

    def _new_optimizer(self) -> Optimizer:
        rate, decay, betas = self._settings.learning_rate, self._settings.weight_decay, self._settings.betas
        if self._settings.optimizer == "muon":
            # What it updates is float32 in every precision, so those tensors are the master weights.
            muon = ShardedMuon(self.model, lr=rate, weight_decay=decay, betas=betas)
            if self.device.type in updates.STACKING_DEVICES:
                muon._stacks = self._ranks.all(can_stack(self.check))  # noqa: SLF001 - no public setting
            return muon
        # Unfused, it would make a copy of all its second moments at each step.
        return torch.optim.AdamW(self._trainable, lr=rate, weight_decay=decay, betas=betas, fused=True)
