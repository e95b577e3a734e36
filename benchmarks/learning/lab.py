"""Runs each trial once, and finds its best learning rate and `beta1`."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.learning import glyphs, smollm2, virtual
from benchmarks.learning.tasks import Task
from benchmarks.learning.text import Corpus
from benchmarks.learning.transformer import Transformer, losses
from benchmarks.learning.trial import Result, TaskName, Trial
from p2pd.core.canonical import digest
from p2pd.core.files import replacing

RATES = tuple(1e-3 * 2 ** (rung / 2) for rung in range(-10, 17))
BETAS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95)
_WIDE = 96


class Lab:
    """Results in `folder` are reused. They are keyed by text and settings, not by code."""

    def __init__(self, corpus: Corpus, folder: Path, base_steps: int) -> None:
        self.corpus = corpus
        self._folder = folder / f"{corpus.id}-{base_steps}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._base_steps = base_steps
        self._tasks: dict[TaskName, Task] = {}

    def task(self, name: TaskName) -> Task:
        if name not in self._tasks:
            self._tasks[name] = self._new_task(name)
        return self._tasks[name]

    def _new_task(self, name: TaskName) -> Task:
        if name == "glyphs":
            return glyphs.task()
        if name == "smollm2":
            return smollm2.task(self.corpus)
        task = Task(self.corpus.train, self.corpus.held_out, Transformer, losses)
        if name == "lora":
            return replace(task, build=partial(Transformer, base=self._base()))
        return replace(task, build=partial(Transformer, width=_WIDE)) if name == "wide" else task

    def _base(self) -> dict[str, Tensor]:
        """The base of the fine-tune, from text that no trial trains on."""
        file = self._folder / "base.safetensors"
        if not file.exists():
            trial = Trial(task="scratch", method="parallel", seed=100, steps=self._base_steps)
            trial = trial.training(learning_rate=8e-3, beta1=0.9, warmup_rounds=0.0)
            model = Transformer(trial.seed)
            virtual.in_step(trial, replace(self.task("scratch"), train=self.corpus.base), model)
            with replacing(file) as draft:
                save_file(model.state_dict(), draft)
        return load_file(file)

    def result(self, trial: Trial, points: int = 1) -> Result:
        """With more than one of `points`, it has a curve."""
        file = self._folder / f"{digest('trial', trial.model_dump(exclude_none=True))[:24]}.json"
        if file.exists():
            kept = Result.model_validate_json(file.read_text())
            if points == 1 or len(kept.curve) > 1:
                return kept
        task, began = self.task(trial.task), time.process_time()
        result = virtual.run(trial, task, points)
        with replacing(file) as draft:
            draft.write_text(result.model_dump_json())
        settings = trial.model_dump_json(exclude_defaults=True)
        print(f"{result.loss:.4f} in {time.process_time() - began:.1f} s: {settings}", file=sys.stderr)
        return result

    def tuned(self, trial: Trial, rates: Sequence[float] = RATES, betas: Sequence[float] = BETAS) -> Trial:
        """Walk from the trial's settings until no neighbour is better. A swarm keeps its `beta1`."""
        while True:
            trial = self._walk(
                trial, rates, trial.train.learning_rate, lambda t, x: t.training(learning_rate=x)
            )
            if trial.method == "swarm":
                return trial
            moved = self._walk(trial, betas, trial.train.beta1, lambda t, x: t.training(beta1=x))
            if moved == trial:
                return trial
            trial = moved

    def _walk(
        self, trial: Trial, ladder: Sequence[float], start: float, change: Callable[[Trial, float], Trial]
    ) -> Trial:
        def loss(rung: int) -> float:
            return self.result(change(trial, ladder[rung])).loss if 0 <= rung < len(ladder) else math.inf

        best = min(range(len(ladder)), key=lambda rung: abs(ladder[rung] - start))
        for step in (1, -1):
            while loss(best + step) < loss(best):
                best += step
        return change(trial, ladder[best])
