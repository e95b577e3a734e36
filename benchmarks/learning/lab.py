"""Runs each trial once, and finds its best learning rate."""

import sys
import time
from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.learning import virtual
from benchmarks.learning.text import Corpus
from benchmarks.learning.trial import Result, Trial
from p2pd.core.canonical import digest
from p2pd.core.files import replacing


def rate(rung: int) -> float:
    return 1e-3 * 2 ** (rung / 2)


class Lab:
    """Results in `folder` are reused. They are keyed by text and settings, not by code."""

    def __init__(self, corpus: Corpus, folder: Path, base_steps: int) -> None:
        self.corpus = corpus
        self._folder = folder / f"{corpus.id}-{base_steps}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._base_steps = base_steps

    @cached_property
    def base_file(self) -> Path:
        file = self._folder / "base.safetensors"
        if not file.exists():
            with replacing(file) as draft:
                save_file(virtual.pretrain(self.corpus, self._base_steps), draft)
        return file

    def result(self, trial: Trial) -> Result:
        file = self._folder / f"{digest('trial', trial.model_dump(exclude_defaults=True))[:24]}.json"
        if file.exists():
            return Result.model_validate_json(file.read_text())
        base = load_file(self.base_file) if trial.task == "lora" else None
        began = time.process_time()
        result = virtual.run(trial, self.corpus, base)
        with replacing(file) as draft:
            draft.write_text(result.model_dump_json())
        settings = trial.model_dump_json(exclude_defaults=True)
        print(f"{result.loss:.4f} in {time.process_time() - began:.1f} s: {settings}", file=sys.stderr)
        return result

    def best_rung(self, trial: Trial, start: int) -> int:
        """Walk the ladder of rates from `start`, until both neighbours are worse."""

        def loss(rung: int) -> float:
            return self.result(trial.training(learning_rate=rate(rung))).loss

        best = start
        for step in (1, -1):
            while loss(best + step) < loss(best):
                best += step
        return best
