"""The comparisons, printed as the tables of docs/learning.md."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import mean

from benchmarks.learning.lab import Lab, rate
from benchmarks.learning.trial import Method, Result, Task, Trial

METHODS: dict[Method, str] = {"alone": "One node", "parallel": "Data-parallel", "swarm": "Swarm"}
TASKS: dict[Task, str] = {"scratch": "From scratch", "lora": "LoRA fine-tune"}
_FIRST_RUNG = 6  # where the search for a rate begins


@dataclass(frozen=True)
class Variation:
    change: Callable[[Trial], Trial]
    baselines: tuple[Method, ...] = ()  # those that it changes too
    tasks: tuple[Task, ...] = ("scratch", "lora")
    retuned: bool = False  # each method searches for its rate anew


_BOTH: tuple[Method, ...] = ("alone", "parallel")
VARIATIONS = {
    "10 steps a round": Variation(lambda t: t.replace(round_steps=10)),
    "100 steps a round": Variation(lambda t: t.replace(round_steps=100)),
    "2 nodes": Variation(lambda t: t.replace(paces=(1, 1)), ("parallel",)),
    "8 nodes": Variation(lambda t: t.replace(paces=(1,) * 8), ("parallel",)),
    "Two nodes at 1/4 speed": Variation(lambda t: t.replace(paces=(1, 1, 4, 4)), ("parallel",)),
    "Own text on each node": Variation(lambda t: t.replace(own_text=True), _BOTH),
    "`alternate`": Variation(lambda t: t.training(alternate=True), tasks=("lora",)),
    "`beta1 = 0.6`": Variation(lambda t: t.training(beta1=0.6), _BOTH),
    "fp32": Variation(lambda t: t.merging(codec="fp32")),
    "bf16": Variation(lambda t: t.merging(codec="bf16")),
    "int4": Variation(lambda t: t.merging(codec="int4")),
    "Muon": Variation(lambda t: t.training(optimizer="muon"), _BOTH),
    "No overlap": Variation(lambda t: t.replace(overlap=0.0)),
    "4 times the batch": Variation(lambda t: t.training(batch_size=4 * t.train.batch_size), _BOTH),
    "4 times the steps": Variation(lambda t: t.replace(steps=4 * t.steps), _BOTH, retuned=True),
    "`warmup_rounds = 0`": Variation(lambda t: t.training(warmup_rounds=0.0), _BOTH),
    '`decay = "late"`': Variation(lambda t: t.training(decay="late"), _BOTH),
    "`root_ema = 1`, `momentum = 0`": Variation(lambda t: t.merging(root_ema=1.0, momentum=0.0)),
    "`root_ema = 1`, `momentum = 0.7`": Variation(lambda t: t.merging(root_ema=1.0, momentum=0.7)),
}


def share(alone: float, parallel: float, swarm: float) -> float:
    return (alone - swarm) / (alone - parallel)


class Report:
    def __init__(self, lab: Lab, template: Trial, seeds: int) -> None:
        self._lab, self._template, self._seeds = lab, template, seeds

    def tuned(self, task: Task, method: Method) -> Trial:
        trial = self._template.replace(task=task, method=method)
        return trial.training(learning_rate=rate(self._rung(task, method)))

    def seeded(self, task: Task, method: Method) -> list[Result]:
        return [self._lab.result(self.tuned(task, method).replace(seed=seed)) for seed in range(self._seeds)]

    def curves(self, task: Task) -> dict[str, list[tuple[float, float]]]:
        return {
            name: [
                (points[0][0], mean(loss for _, loss in points))
                for points in zip(*(result.curve for result in self.seeded(task, method)), strict=True)
            ]
            for method, name in METHODS.items()
        }

    def headline(self) -> None:
        _header("Task", "Method", "Best rate", "Held-out loss", "Each seed", "MB received by a node")
        for task, title in TASKS.items():
            results = [self.seeded(task, method) for method in METHODS]
            losses = [[result.loss for result in seeds] for seeds in results]
            for (method, name), seeds, each in zip(METHODS.items(), results, losses, strict=True):
                best = f"{self.tuned(task, method).train.learning_rate:.2g}"
                size = f"{seeds[0].received_bytes / 1e6:.1f}"
                _row(title, name, best, f"{mean(each):.3f}", _listed(each, ".3f"), size)
            fewer = results[1][0].received_bytes / results[2][0].received_bytes
            shares = f"{share(*map(mean, losses)):.0%}", _listed(map(share, *losses), ".0%")
            _row(title, "Share of the gain", "", *shares, f"{fewer:.0f} times fewer")

    def variations(self) -> None:
        _header("Variation", "Task", *METHODS.values(), "Share", "Times fewer bytes")
        for name, variation in {"The defaults": Variation(lambda t: t), **VARIATIONS}.items():
            for task in variation.tasks:
                self.variation(name, variation, task)

    def variation(self, name: str, variation: Variation, task: Task) -> None:
        alone, parallel, swarm = results = [self._varied(variation, task, method) for method in METHODS]
        _row(
            name,
            TASKS[task],
            *(f"{result.loss:.3f}" for result in results),
            f"{share(alone.loss, parallel.loss, swarm.loss):.0%}",
            f"{parallel.received_bytes / swarm.received_bytes:.0f}",
        )

    def lora_errors(self) -> None:
        _header("LoRA's merge", "Median error", "Largest error", "Held-out loss")
        for name, result in (
            ("A and B together", self._lab.result(self.tuned("lora", "swarm"))),
            ("`alternate`", self._varied(VARIATIONS["`alternate`"], "lora", "swarm")),
        ):
            errors = sorted(result.lora_errors)
            _row(name, f"{errors[len(errors) // 2]:.2g}", f"{errors[-1]:.2g}", f"{result.loss:.3f}")

    def _rung(self, task: Task, method: Method) -> int:
        return self._lab.best_rung(self._template.replace(task=task, method=method), _FIRST_RUNG)

    def _varied(self, variation: Variation, task: Task, method: Method) -> Result:
        trial = self.tuned(task, method)
        if method == "swarm" or method in variation.baselines:
            trial = variation.change(trial)
        if variation.retuned:
            trial = trial.training(
                learning_rate=rate(self._lab.best_rung(trial, self._rung(task, method) - 1))
            )
        return self._lab.result(trial)


def side_by_side(virtual: Result, real: Result) -> None:
    """The heads that both measured, which are the virtual run's."""
    _header("Round", "Virtual steps", "Virtual loss", "Real steps", "Real loss")
    round_steps = virtual.curve[-1][0] / len(real.curve)
    for steps, loss in virtual.curve:
        real_steps, real_loss = real.curve[(round_ := round(steps / round_steps)) - 1]
        _row(str(round_), f"{steps:.0f}", f"{loss:.3f}", f"{real_steps:.0f}", f"{real_loss:.3f}")


def _listed(values: Iterable[float], form: str) -> str:
    return ", ".join(format(value, form) for value in values)


def _header(*cells: str) -> None:
    print()
    _row(*cells)
    print("|---" * len(cells) + "|")


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
