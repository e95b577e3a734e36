"""What a cut costs SmolLM2-135M's learner and its daemon, against the training of a round."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.learning import smollm2
from benchmarks.learning.tables import header, row
from benchmarks.learning.text import Corpus
from benchmarks.learning.trial import Trial
from benchmarks.learning.virtual import Node


def report(corpus: Corpus) -> None:
    header("SmolLM2-135M", "A step", "The cut, with whitening", "Encoding", "Share of a round")
    trial = Trial(task="smollm2")
    for name, lora in (("LoRA", True), ("Every weight", False)):
        with tempfile.TemporaryDirectory(prefix="p2pd-learning-") as folder:
            step_s, cut_s, encode_s = _measure(trial, corpus, lora, Path(folder))
        share = (cut_s + encode_s) / (trial.round_steps * step_s + cut_s + encode_s)
        row(name, *(f"{each:.2f} s" for each in (step_s, cut_s, encode_s)), f"{share:.2%}")


def _measure(trial: Trial, corpus: Corpus, lora: bool, folder: Path) -> list[float]:
    task = smollm2.task(corpus, trial.train.sequence_length, lora=lora)
    node = Node(trial, task, 0, folder)

    def step(rows: int) -> None:
        task.backpropagate([node.model], next(node.batches)[None, :rows])
        node.learner.step_at(trial.train.learning_rate)

    # The first of each is not typical: it makes the optimizer's state, and has no residual to add.
    step(1)
    node.cut()
    node.encode()
    return [_cpu_s(work) for work in (lambda: step(trial.train.batch_size), node.cut, node.encode)]


def _cpu_s(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began
