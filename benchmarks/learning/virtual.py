"""Each method on a virtual clock, where a tick is one step of the fastest node.

A swarm's tensors take the product's own way: `Replica` cuts and adopts, and `encode_delta`, `outer_step` and
`weighted_mean` work on files as in a daemon. No node is capped, so each weighs as much as its work.
"""

import math
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from benchmarks.learning.tasks import Task
from benchmarks.learning.trial import Lateness, Learner, Partition, Result, Trial, batches
from p2pd.core.genesis import TensorSpec
from p2pd.learner.model_state import describe, named_tensors
from p2pd.learner.ranks import Ranks
from p2pd.learner.replica import Replica
from p2pd.rounds.pace import MIN_WINDOW_STEPS
from p2pd.tensors.exchange import Term, encode_delta, outer_step, write_weights
from p2pd.tensors.joining import weighted_mean
from p2pd.tensors.stripes import StripeLayout, cut_slice, reduce_slices, stripe_layouts, striped_step

Weights = dict[str, Tensor]


def run(trial: Trial, task: Task, points: int = 1) -> Result:
    """The held-out loss is measured at `points` places, the last of which is the end."""
    count = len(trial.rounds)
    measured = range(count, 0, -math.ceil(count / points))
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
            rows = [next(stream) for stream in streams]
            if trial.local_statistics:
                torch.autograd.backward(task.losses([model] * len(rows), torch.stack(rows)).mean())
            else:
                task.backpropagate([model], torch.cat(rows)[None])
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


class Chain:
    """The weights and momentum of a tip."""

    def __init__(self, trial: Trial, specs: Sequence[TensorSpec], folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.files = [folder / "weights", folder / "momentum"]
        self._trial, self._specs, self._folder = trial, specs, folder

    def head(self) -> Weights:
        return load(self.files[0].read_bytes())

    def merge(self, terms: Sequence[Term]) -> None:
        weights, momentum = self.files
        drafts = {"weights_out": weights.with_suffix(".new"), "momentum_out": momentum.with_suffix(".new")}
        carried = momentum if momentum.exists() else None
        run = self._specs, self._trial.merge
        if self._trial.striped:
            striped_step(weights, carried, [self._reduced(terms)], *run, **drafts)
        else:
            outer_step(weights, carried, terms, *run, threads=1, block=None, **drafts)
        for draft in self._folder.glob("*.new"):
            draft.replace(draft.with_suffix(""))

    def _reduced(self, terms: Sequence[Term]) -> tuple[StripeLayout, Path]:
        """As one stripe, since their number changes no value."""
        merge, sliced = self._trial.merge, []
        (layout,) = stripe_layouts(self._specs, merge.codec, 1)
        for term in terms:
            sliced.append(replace(term, paths=(term.paths[0].with_suffix(".slice"),)))
            cut_slice(term.paths[0], sliced[-1].paths[0], layout, self._specs, merge.codec)
        reduce_slices(sliced, self._folder / "stripe", layout, self.files[0], self._specs, merge)
        return layout, self._folder / "stripe"

    def fork(self) -> "Chain":
        folder = self._folder.with_name("fork")
        shutil.copytree(self._folder, folder)
        return Chain(self._trial, self._specs, folder)

    def join(self, other: "Chain") -> "Chain":
        """Both sides have done equal work."""
        trainable = [spec for spec in self._specs if spec.role == "trainable"]
        for own, theirs, specs in zip(self.files, other.files, (self._specs, trainable), strict=True):
            weighted_mean([(own, 1), (theirs, 1)], self._folder / "joined", specs)
            (self._folder / "joined").replace(own)
        return self


def _in_rounds(trial: Trial, task: Task, measured: Sequence[int], folder: Path) -> Result:
    nodes = [Node(trial, task, index, folder) for index in range(len(trial.paces))]
    first, tensors, half = nodes[0], named_tensors(nodes[0].model), len(nodes) // 2
    head = {spec.path: tensors[spec.path].detach().clone() for spec in first.specs}
    chains = [Chain(trial, first.specs, folder / "chain")]
    save_file(head, folder / "genesis")
    write_weights(folder / "genesis", chains[0].files[0], first.specs)
    older = deque([head], trial.late.rounds + 1 if trial.late else 1)
    curve, errors, delta_bytes = [], [], 0
    for round_, ticks in enumerate(trial.rounds):
        window = max(len(ticks) - trial.exchange_steps, min(len(ticks), MIN_WINDOW_STEPS))
        _train(trial, task, nodes, ticks[:window])
        for node in nodes:
            node.cut()
        terms = [node.encode() for node in nodes]
        delta_bytes += sum(term.paths[0].stat().st_size for term in terms[1:])
        if trial.lora_errors:
            deltas = [load(node.file(".cut").read_bytes()) for node in nodes]
            errors.append(lora_error(head, deltas, [term.weight for term in terms]))
        _train(trial, task, nodes, ticks[window:])
        if trial.late:
            terms[half:] = _discounted(terms[half:], trial.late, len(older) - 1)
        chains = _merged(chains, terms, trial.partition, ticks.stop / trial.steps)
        head = chains[0].head()
        older.append(head)
        others_head = chains[1].head() if len(chains) > 1 else older[0]
        for index, node in enumerate(nodes):
            node.replica.adopt(head if index < half else others_head)
        if round_ + 1 in measured:
            with first.replica.visiting(head):
                curve.append((float(first.learner.steps), task.held_out_loss(first.model)))
    return Result(curve=tuple(curve), received_bytes=float(delta_bytes), lora_errors=tuple(errors))


def _discounted(terms: Sequence[Term], late: Lateness, rounds_late: int) -> list[Term]:
    if late.weight == "none":
        return []
    divisor = 1 + rounds_late if late.weight == "discounted" else 1
    return [replace(term, weight=term.weight / divisor) for term in terms]


def _merged(
    chains: list[Chain], terms: Sequence[Term], apart: Partition | None, progress: float
) -> list[Chain]:
    if apart is None or progress <= apart.start or (progress > apart.end and len(chains) == 1):
        chains[0].merge(terms)
        return chains
    one, other = chains if len(chains) > 1 else (chains[0], chains[0].fork())
    one.merge(terms[: len(terms) // 2])
    other.merge(terms[len(terms) // 2 :])
    if progress < apart.end:
        return [one, other]
    return [one.join(other) if apart.winner is None else (one, other)[apart.winner]]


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
