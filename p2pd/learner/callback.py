"""`p2pd.TrainerCallback`: one line that makes a `transformers.Trainer` a node's learner."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from p2pd.core.canonical import digest
from p2pd.core.errors import UsageError
from p2pd.learner.attach import PATIENCE_S, attach
from p2pd.learner.model_state import unwrap
from p2pd.learner.swarm import Swarm
from p2pd.learner.trainer_data import TrainerData

_REFUSED = {
    "deepspeed": "DeepSpeed keeps its own copy of the weights, which would undo every adopted head.",
    "fsdp": "The Trainer's FSDP is not supported. DDP is, and so is `fully_shard` in your own loop.",
    "load_best_model_at_end": "It would put one node's checkpoint in place of the run's head."
    " `p2pd export --head best` gives the best head.",
}


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Training ends with the run, or when the Trainer's steps do. The model is then exactly a head.

    In the second case it waits for the nodes that still train, or with `wait=False` for its own work only.
    With `schedule=True`, the Trainer's learning rate follows the run's progress in place of its own steps.
    The other arguments are those of `p2pd.attach`.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        base_id: str | None = None,
        patience_s: float = PATIENCE_S,
        wait: bool = True,
        schedule: bool = False,
    ) -> None:
        self._drives_schedule = schedule
        self._data: TrainerData | None = None
        self.swarm: Swarm | None = None
        self._home, self._base_id, self._patience_s, self._wait = home, base_id, patience_s, wait
        self._training, self._evaluating = ExitStack(), ExitStack()
        self._at_head = self._settled = False
        self._passes: list[tuple[int, Tensor | None, bool]] = []
        self._batches = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        _refuse_other_modes(args, state)
        self._leave()  # `auto_find_batch_size` begins again after a failure
        model = unwrap(parts["model"])
        swarm = attach(model, self._home, parts["optimizer"], self._base_id, self._patience_s)
        self.swarm, self._settled = self._training.enter_context(swarm), False
        hook = torch.compiler.disable(self._note_pass)  # type: ignore[no-untyped-call]
        self._training.enter_context(model.register_forward_hook(hook, with_kwargs=True))
        self._data = TrainerData.of(parts["train_dataloader"], args.world_size)
        _make_order_own(parts["train_dataloader"], swarm.peer_id, args.seed)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._leave_head()
        if self._drives_schedule and self.swarm and self.swarm.progress is not None:
            scale = self.swarm.learning_rate / args.learning_rate if self.swarm.learning_rate else 1.0
            _move_schedule(parts["lr_scheduler"], self.swarm.progress * state.max_steps, scale)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._batches += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self.swarm
        passes, batches = self._passes, self._batches + 1  # the last batch has no `on_substep_end`
        self._passes, self._batches = [], 0
        work = sum(size for size, _, _ in passes) or batches * args.train_batch_size
        # Given the step's count of labels, a model returns its share of the step's loss.
        ranks = args.world_size if args.average_tokens_across_devices else 1
        losses = []
        for _work, loss, is_share in passes:
            if loss is not None:
                losses.append(float(loss * (ranks if is_share else 1 / len(passes))))
        if self._data:
            self.swarm.record_dataset(self._data.name, self._data.pass_work(work, batches))
        self.swarm.step(work, sum(losses) if losses else None)
        if self.swarm.finished and not control.should_training_stop:
            control.should_training_stop = True
            control.should_save = args.save_strategy == "steps"
            control.should_evaluate = args.eval_strategy == "steps"
        if control.should_training_stop:
            self._settle()  # before the Trainer saves its last checkpoint
        self._visit_head(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._visit_head(control)

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Mapping[str, float], **_: Any
    ) -> None:
        if self.swarm and self._at_head and "eval_loss" in metrics:
            self.swarm.record_eval_loss(metrics["eval_loss"])

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._settle()
        self._leave()

    def _note_pass(self, model: nn.Module, args: Any, inputs: Mapping[str, Any], output: Any) -> None:
        if model.training and torch.is_grad_enabled():
            loss = output.get("loss") if isinstance(output, Mapping) else None
            loss = loss.detach().mean() if isinstance(loss, Tensor) else None
            self._passes.append((_size(args, inputs), loss, inputs.get("num_items_in_batch") is not None))

    def _visit_head(self, control: Any) -> None:
        """The Trainer's evaluation then measures the head, and not this node's steps beyond it."""
        if self.swarm and control.should_evaluate and not self._at_head:
            self._evaluating.enter_context(self.swarm.at_head())
            self._at_head = True

    def _leave_head(self) -> None:
        self._evaluating.close()
        self._at_head = False

    def _settle(self) -> None:
        self._leave_head()
        if self.swarm and not self._settled:
            self.swarm.settle(wait=self._wait)
            self._settled = True

    def _leave(self) -> None:
        self._leave_head()
        self._training.close()
        self._passes, self._batches = [], 0


def _refuse_other_modes(args: Any, state: Any) -> None:
    for name, why in _REFUSED.items():
        by_accelerate = os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true"
        if getattr(args, name, None) or by_accelerate:
            raise UsageError("unsupported_trainer", f"A Trainer with `{name}` cannot join a run.", why)
    if state.is_hyper_param_search:
        raise UsageError(
            "unsupported_trainer",
            "A Trainer cannot join a run during `hyperparameter_search`.",
            "Search without the callback.",
        )


def _move_schedule(scheduler: Any, step: float, scale: float) -> None:
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it
    if not isinstance(scheduler, LambdaLR):
        raise UsageError(
            "unsupported_trainer",
            f"A {type(scheduler).__name__} cannot follow the run's progress.",
            "Choose an `lr_scheduler_type` such as linear or cosine, or leave `schedule=True` out.",
        )
    groups = scheduler.optimizer.param_groups
    for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
        group["lr"] = scale * base * factor(step)  # type: ignore[arg-type, operator]
    scheduler._last_lr = [group["lr"] for group in groups]  # noqa: SLF001 - which the Trainer logs


def _size(args: Any, inputs: Mapping[str, Any]) -> int:
    """Tokens without padding for a text model, as the built-in learner counts. Else examples."""
    tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if not isinstance(tokens, Tensor):
        batched = [each for each in (*args, *inputs.values()) if isinstance(each, Tensor) and each.ndim]
        return len(batched[0]) if batched else 0
    if isinstance(mask, Tensor) and mask.shape == tokens.shape:
        return int(mask.count_nonzero())
    return tokens.numel()


def _make_order_own(loader: Any, peer_id: str, seed: int) -> None:
    """One script has one seed, so its nodes would all train on the same batches, and gain nothing."""
    own = int(digest("seed", [peer_id, seed])[:7], 16)
    parts = [loader]
    while parts:
        part = parts.pop()
        if hasattr(part, "initial_seed"):  # accelerate's sampler, on which a node's ranks must agree
            part.initial_seed = own
        inner = (getattr(part, "sampler", None), getattr(part, "batch_sampler", None))
        parts += [each for each in inner if each is not None]
    torch.manual_seed(own)
