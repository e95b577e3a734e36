"""The three methods on a virtual clock, where a tick is one step of the fastest node.

A swarm's tensors take the product's own way: `Replica` cuts and adopts, and `encode_delta` and `outer_step`
work on files as in a daemon. No node fails or is late, so each weighs as much as its work.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from benchmarks.learning.model import Model, backpropagate, held_out_loss
from benchmarks.learning.text import LENGTH, Corpus
from benchmarks.learning.trial import Learner, Result, Trial, batches
from p2pd.learner.model_state import describe
from p2pd.learner.ranks import Ranks
from p2pd.learner.replica import Replica
from p2pd.tensors.exchange import Term, encode_delta, outer_step, write_weights

Weights = dict[str, Tensor]
_CURVE_POINTS = 6


@dataclass
class _Clock:
    count: int
    round: int = 0


def run(trial: Trial, corpus: Corpus, base: Weights | None) -> Result:
    if trial.method != "swarm":
        return _in_step(trial, corpus, Model(trial.seed, base))
    with tempfile.TemporaryDirectory(prefix="p2pd-learning-") as folder:
        return _in_rounds(trial, corpus, base, Path(folder))


def pretrain(corpus: Corpus, steps: int) -> Weights:
    """The base of the fine-tune, from text that no trial trains on."""
    trial = Trial(task="scratch", method="parallel", seed=100, steps=steps, round_steps=10)
    model = Model(trial.seed)
    trial = trial.training(learning_rate=8e-3, warmup_rounds=0.0, decay="linear")
    _in_step(trial, replace(corpus, train=corpus.base), model)
    return model.state_dict()


def _is_measured(clock: _Clock) -> bool:
    return (clock.count - clock.round) % math.ceil(clock.count / _CURVE_POINTS) == 0


def _in_step(trial: Trial, corpus: Corpus, model: Model) -> Result:
    """One model and optimizer. A slow node adds a smaller batch to each step, so that nobody waits."""
    paces = trial.paces if trial.method == "parallel" else trial.paces[:1]
    streams = [_split(batches(trial, corpus.train, node), pace) for node, pace in enumerate(paces)]
    learner, clock, curve = Learner(model, trial.train), _Clock(trial.count), []
    while clock.round < clock.count:
        for _ in range(trial.round_steps):
            backpropagate([model], torch.cat([next(stream) for stream in streams])[None])
            learner.update(clock.round, clock.count)
        clock.round += 1
        if _is_measured(clock):
            curve.append((float(learner.steps), held_out_loss(model, corpus.held_out)))
    size_bytes = sum(tensor.nbytes for tensor in model.trainable)
    ring_bytes = 2 * (len(paces) - 1) / len(paces) * size_bytes
    return Result(curve=tuple(curve), received_bytes=learner.steps * ring_bytes)


def _split(stream: Iterator[Tensor], parts: int) -> Iterator[Tensor]:
    return (part for batch in stream for part in batch.chunk(parts))


class _Node:
    def __init__(self, trial: Trial, corpus: Corpus, base: Weights | None, index: int, folder: Path) -> None:
        self.model = Model(trial.seed, base)
        self.specs = [spec for spec in describe(self.model) if spec.role != "frozen"]
        self.learner = Learner(self.model, trial.train)
        self.replica = Replica(self.model, self.specs, Ranks())
        self.replica.mark()
        self.batches = batches(trial, corpus.train, index)
        self.pace = trial.paces[index]
        self.work = self.cuts = 0
        self._codec = trial.merge.codec
        self._stem = folder / f"node{index}"

    def cut(self) -> tuple[Term, Weights]:
        file = self._stem.with_suffix
        self.replica.write_delta(file(".cut"))
        self.replica.mark()
        file(".delta").unlink(missing_ok=True)
        encode_delta(
            file(".cut"),
            file(".delta"),
            self.specs,
            self._codec,
            residual_in=file(".residual") if self.cuts else None,
            residual_out=file(".residual"),
        )
        term = Term((file(".delta"),), self.work)
        self.work, self.cuts = 0, self.cuts + 1
        return term, load(file(".cut").read_bytes())


def _in_rounds(trial: Trial, corpus: Corpus, base: Weights | None, folder: Path) -> Result:
    nodes = [_Node(trial, corpus, base, index, folder) for index in range(len(trial.paces))]
    first, clock = nodes[0], _Clock(trial.count)
    head = {spec.path: first.model.tensors[spec.path].detach().clone() for spec in first.specs}
    save_file(head, folder / "genesis")
    write_weights(folder / "genesis", folder / "head0", first.specs)
    cut_at = trial.round_steps - round(trial.overlap * trial.round_steps)
    curve, errors, delta_bytes = [], [], 0
    while clock.round < clock.count:
        began = clock.round * trial.round_steps
        _train(nodes, range(began, began + cut_at), clock)
        terms, deltas = zip(*(node.cut() for node in nodes), strict=True)
        delta_bytes += sum(term.paths[0].stat().st_size for term in terms[1:])
        if base:
            errors.append(lora_error(head, deltas, [term.weight for term in terms]))
        _train(nodes, range(began + cut_at, began + trial.round_steps), clock)
        outer_step(
            folder / f"head{clock.round}",
            folder / f"momentum{clock.round}" if clock.round else None,
            terms,
            first.specs,
            trial.merge,
            weights_out=folder / f"head{clock.round + 1}",
            momentum_out=folder / f"momentum{clock.round + 1}",
            threads=1,
        )
        clock.round += 1
        head = load((folder / f"head{clock.round}").read_bytes())
        for node in nodes:
            node.replica.adopt(head)
        if _is_measured(clock):
            with first.replica.visiting(head):
                curve.append((float(first.learner.steps), held_out_loss(first.model, corpus.held_out)))
    return Result(curve=tuple(curve), received_bytes=float(delta_bytes), lora_errors=tuple(errors))


def _train(nodes: Sequence[_Node], ticks: range, clock: _Clock) -> None:
    for tick in ticks:
        due = [node for node in nodes if (tick + 1) % node.pace == 0]
        rows = torch.stack([next(node.batches) for node in due])
        backpropagate([node.model for node in due], rows)
        for node in due:
            node.learner.update(clock.round, clock.count, node.cuts)
            node.work += rows.shape[1] * LENGTH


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
