"""Each method on a virtual clock, where a tick is one step of the fastest node.

A swarm's tensors take the product's own way: `Replica` cuts and adopts, and `encode_delta` and `outer_step`
work on files as in a daemon. No node fails or is late, so each weighs as much as its work.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from benchmarks.learning.tasks import Task
from benchmarks.learning.trial import Learner, Result, Trial, batches
from p2pd.learner.model_state import describe, named_tensors
from p2pd.learner.ranks import Ranks
from p2pd.learner.replica import Replica
from p2pd.tensors.exchange import Term, encode_delta, outer_step, write_weights

Weights = dict[str, Tensor]


def run(trial: Trial, task: Task, points: int = 1) -> Result:
    """The held-out loss is measured at `points` places, the last of which is the end."""
    measured = range(trial.count, 0, -math.ceil(trial.count / points))
    if trial.method != "swarm":
        return in_step(trial, task, task.build(trial.seed), measured)
    with tempfile.TemporaryDirectory(prefix="p2pd-learning-") as folder:
        return _in_rounds(trial, task, measured, Path(folder))


def in_step(trial: Trial, task: Task, model: nn.Module, measured: Sequence[int] = ()) -> Result:
    """One model and optimizer. A slow node adds a smaller batch to each step, so that nobody waits."""
    paces = trial.paces[:1] if trial.method == "alone" else trial.paces
    streams = [_split(batches(trial, task.train, node), pace) for node, pace in enumerate(paces)]
    learner, curve = Learner(model, trial), []
    for round_ in range(trial.count):
        for _ in range(trial.round_steps):
            task.backpropagate([model], torch.cat([next(stream) for stream in streams])[None])
            learner.update(round_, trial.count)
        if round_ + 1 in measured:
            curve.append((float(learner.steps), task.held_out_loss(model)))
    size_bytes = sum(tensor.nbytes for tensor in learner.trainable)
    ring_bytes = 2 * (len(paces) - 1) / len(paces) * size_bytes
    return Result(curve=tuple(curve), received_bytes=learner.steps * ring_bytes)


def _split(stream: Iterator[Tensor], parts: int) -> Iterator[Tensor]:
    return (part for batch in stream for part in batch.chunk(parts))


class Node:
    """One node's learner, and the files that its daemon would keep."""

    def __init__(self, trial: Trial, task: Task, index: int, folder: Path) -> None:
        self.model = task.build(trial.seed)
        self.specs = [s for s in describe(self.model) if s.role != "frozen" and s.tied_to is None]
        self.learner = Learner(self.model, trial)
        self.replica = Replica(self.model, self.specs, Ranks(), trial.merge.whitens)
        self.replica.mark()
        self.batches = batches(trial, task.train, index)
        self.pace = trial.paces[index]
        self.work = self.cuts = 0
        self.file = (folder / f"node{index}").with_suffix
        self._codec = trial.merge.codec

    def cut(self) -> None:
        self.replica.write_delta(self.file(".cut"))
        self.replica.mark()

    def encode(self) -> Term:
        self.file(".delta").unlink(missing_ok=True)
        encode_delta(
            self.file(".cut"),
            self.file(".delta"),
            self.specs,
            self._codec,
            residual_in=self.file(".residual") if self.cuts else None,
            residual_out=self.file(".residual"),
        )
        term = Term((self.file(".delta"),), self.work)
        self.work, self.cuts = 0, self.cuts + 1
        return term


def _in_rounds(trial: Trial, task: Task, measured: Sequence[int], folder: Path) -> Result:
    nodes = [Node(trial, task, index, folder) for index in range(len(trial.paces))]
    first, tensors = nodes[0], named_tensors(nodes[0].model)
    head = {spec.path: tensors[spec.path].detach().clone() for spec in first.specs}
    save_file(head, folder / "genesis")
    write_weights(folder / "genesis", folder / "head0", first.specs)
    curve, errors, delta_bytes = [], [], 0
    for round_ in range(trial.count):
        ticks = range(round_ * trial.round_steps, (round_ + 1) * trial.round_steps)
        window = trial.round_steps - trial.exchange_steps
        _train(trial, task, nodes, ticks[:window])
        for node in nodes:
            node.cut()
        terms = [node.encode() for node in nodes]
        delta_bytes += sum(term.paths[0].stat().st_size for term in terms[1:])
        if trial.lora_errors:
            deltas = [load(node.file(".cut").read_bytes()) for node in nodes]
            errors.append(lora_error(head, deltas, [term.weight for term in terms]))
        _train(trial, task, nodes, ticks[window:])
        old, new = round_ % 2, 1 - round_ % 2
        outer_step(
            folder / f"head{old}",
            folder / f"momentum{old}" if round_ else None,
            terms,
            first.specs,
            trial.merge,
            weights_out=folder / f"head{new}",
            momentum_out=folder / f"momentum{new}",
            threads=1,
        )
        head = load((folder / f"head{new}").read_bytes())
        for node in nodes:
            node.replica.adopt(head)
        if round_ + 1 in measured:
            with first.replica.visiting(head):
                curve.append((float(first.learner.steps), task.held_out_loss(first.model)))
    return Result(curve=tuple(curve), received_bytes=float(delta_bytes), lora_errors=tuple(errors))


def _train(trial: Trial, task: Task, nodes: Sequence[Node], ticks: range) -> None:
    for tick in ticks:
        due = [node for node in nodes if (tick + 1) % node.pace == 0]
        task.backpropagate([node.model for node in due], torch.stack([next(node.batches) for node in due]))
        for node in due:
            node.learner.update(tick // trial.round_steps, trial.count, node.cuts)
            node.work += 1


def lora_error(head: Mapping[str, Tensor], deltas: Sequence[Weights], weights: Sequence[float]) -> float:
    """How far the product of the mean factors is from the mean product, relative to the latter's change."""
    shares = torch.tensor(weights, dtype=torch.float64).view(-1, 1, 1) / sum(weights)
    wrong = right = 0.0
    for path in (path for path in head if ".lora_A." in path):
        pair = path, path.replace(".lora_A.", ".lora_B.")
        a, b = (head[name] + torch.stack([delta[name] for delta in deltas]).double() for name in pair)
        exact = (shares * (b @ a)).sum(0)
        wrong += float(((shares * b).sum(0) @ (shares * a).sum(0) - exact).square().sum())
        right += float((exact - head[pair[1]].double() @ head[pair[0]].double()).square().sum())
    return math.sqrt(wrong / right)
