"""The comparisons, printed as the tables of docs/measurements.md."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import mean, median
from unittest import mock

from benchmarks.learning import virtual
from benchmarks.learning.lab import RATES, Lab
from benchmarks.learning.tables import header, listed, row
from benchmarks.learning.trial import Lateness, Method, Partition, Result, TaskName, Trial
from p2pd.tensors import kernel

Change = Callable[[Trial], Trial]

TASKS: dict[TaskName, str] = {"scratch": "From scratch", "lora": "LoRA fine-tune"}
UNTUNED: dict[TaskName, str] = {
    "wide": "A transformer of width 96",
    "glyphs": "A convolutional net with BatchNorm",
    "smollm2": "LoRA on SmolLM2-135M",
}
_COMPARED: tuple[Method, ...] = ("alone", "parallel", "swarm")
# The rate and `beta1` that the part `nodes` finds, which takes too long to repeat for larger swarms.
_FOR_16_NODES = {"alone": (RATES[16], 0.3), "parallel": (RATES[19], 0.6), "swarm": (RATES[16], 0.6)}
_CURVE_POINTS = 6
_LONGEST_ALONE = 16  # times the steps


@dataclass(frozen=True)
class Scenario:
    """Other nodes or data, for which every method that they change searches for its settings anew."""

    change: Change
    methods: tuple[Method, ...] = ("parallel", "swarm")


SCENARIOS = {
    "2 nodes": Scenario(lambda t: t.replace(paces=(1,) * 2)),
    "8 nodes": Scenario(lambda t: t.replace(paces=(1,) * 8)),
    "16 nodes": Scenario(lambda t: t.replace(paces=(1,) * 16)),
    "Two of four nodes at 1/4 speed": Scenario(lambda t: t.replace(paces=(1, 1, 4, 4))),
    "Different text on each node": Scenario(lambda t: t.replace(reads="stretch"), _COMPARED),
}
VARIATIONS: dict[str, Change] = {
    '`rule = "mean"`: no whitening and no gain': lambda t: t.merging(rule="mean", root_ema=0.9),
    '`codec = "int8"`': lambda t: t.merging(codec="int8"),
    "`beta1 = 0.9`": lambda t: t.training(beta1=0.9),
    '`optimizer = "muon"`': lambda t: t.training(optimizer="muon"),
    "`trim = 0.25`": lambda t: t.merging(trim=0.25),
    "`warmup_rounds = 0`": lambda t: t.training(warmup_rounds=0.0),
}
# Steps before the cut, and between it and the adoption.
ROUNDS = ((4, 1), (8, 2), (2, 8), (32, 8), (10, 40), (20, 40), (40, 40))


def share(alone: float, parallel: float, swarm: float) -> float:
    return (alone - swarm) / (alone - parallel)


def worth(alone: Mapping[int, float], loss: float) -> float:
    """By interpolation, from the losses of one node at 1, 2, 4 and more times the steps."""
    slower = max((times for times in alone if alone[times] > loss and 2 * times in alone), default=1)
    return slower * math.pow(2, (alone[slower] - loss) / (alone[slower] - alone[2 * slower]))


class Report:
    def __init__(self, lab: Lab, template: Trial, seeds: int) -> None:
        self._lab, self._template, self._seeds = lab, template, seeds

    def tuned(self, task: TaskName, method: Method) -> Trial:
        trial = self._template.replace(task=task, method=method).training(learning_rate=8e-3)
        if task in ("wide", "glyphs"):
            trial = trial.replace(steps=trial.steps // 2)
        if task != "smollm2":
            return self._lab.tuned(trial)
        # A trial takes minutes, so the run is short and the ladders are coarse.
        trial = trial.replace(steps=trial.steps // 15).training(batch_size=1, learning_rate=2e-3)
        if method == "swarm":  # the dearest, so it just takes the baseline's rate
            rate = self.tuned(task, "parallel").train.learning_rate
            return trial.with_auto_window().training(learning_rate=rate)
        return self._lab.tuned(trial, RATES[::2], (0.6, 0.9))

    def seeded(self, trial: Trial, points: int = 1) -> list[Result]:
        seeds = 1 if trial.task == "smollm2" else self._seeds
        return [self._lab.result(trial.replace(seed=seed), points) for seed in range(seeds)]

    def losses(self, trial: Trial) -> list[float]:
        return [result.loss for result in self.seeded(trial)]

    def _methods(self, task: TaskName) -> dict[str, Trial]:
        return {
            "One node": self.tuned(task, "alone"),
            "Data-parallel, AdamW": self.tuned(task, "parallel"),
            "Data-parallel, Muon": self.tuned(task, "parallel_muon"),
            "Swarm, protocol 1": self._lab.tuned(self.tuned(task, "swarm").as_released()),
            "Swarm": self.tuned(task, "swarm"),
        }

    def curves(self, task: TaskName) -> dict[str, list[tuple[float, float]]]:
        return {
            name: [
                (points[0][0], mean(loss for _, loss in points))
                for points in zip(*(each.curve for each in self.seeded(trial, _CURVE_POINTS)), strict=True)
            ]
            for name, trial in self._methods(task).items()
        }

    def headline(self, task: TaskName) -> None:
        header(TASKS[task], "Rate, `beta1`", "Held-out loss", "Each seed", "Share", "Worth", "MB received")
        results = {name: (t, self.seeded(t, _CURVE_POINTS)) for name, t in self._methods(task).items()}
        alone, parallel, swarm = (mean(self.losses(self.tuned(task, method))) for method in _COMPARED)
        longer = self._longer_alone(task, min(parallel, swarm))
        for name, (trial, seeds) in results.items():
            losses = [result.loss for result in seeds]
            loss, size = mean(losses), f"{seeds[0].received_bytes / 1e6:.2f}"
            times = f"{worth(longer, loss):.1f}" if loss >= min(longer.values()) else f"over {max(longer)}"
            gained = f"{share(alone, parallel, loss):.0%}"
            row(name, _settings(trial), f"{loss:.3f}", listed(losses, ".3f"), gained, times, size)

    def _longer_alone(self, task: TaskName, goal: float) -> dict[int, float]:
        """One node's loss at twice the steps, and twice again until it reaches the goal."""
        trial, times = self.tuned(task, "alone"), 1
        losses = {1: mean(self.losses(trial))}
        while times == 1 or (losses[times] > goal and times < _LONGEST_ALONE):
            times *= 2
            trial = self._lab.tuned(trial.replace(steps=2 * trial.steps), betas=(trial.train.beta1,))
            losses[times] = mean(self.losses(trial))
        return losses

    def untuned(self, tasks: list[TaskName]) -> None:
        _comparison_header("Model")
        for task in tasks:
            alone, parallel, swarm = (self.tuned(task, method) for method in _COMPARED)
            self._comparison(UNTUNED[task], [alone, parallel, swarm])
            if task == "glyphs":
                parallel = self._lab.tuned(parallel.replace(local_statistics=True))
                self._comparison("The same, against BatchNorm for each node", [alone, parallel, swarm])

    def scenarios(self, task: TaskName) -> None:
        _comparison_header(TASKS[task])
        for name, scenario in SCENARIOS.items():
            trials = [self.tuned(task, method) for method in _COMPARED]
            retuned = [
                self._lab.tuned(scenario.change(t)) if t.method in scenario.methods else t for t in trials
            ]
            self._comparison(name, retuned)

    def _comparison(self, name: str, trials: list[Trial]) -> None:
        losses = [self.losses(trial) for trial in trials]
        cells = (f"{mean(each):.3f} ({_settings(t)})" for t, each in zip(trials, losses, strict=True))
        row(name, *cells, f"{share(*map(mean, losses)):.0%}", listed(map(share, *losses), ".0%"))

    def nothing_to_share(self) -> None:
        """Swarms that see no more than one node does."""
        header("Task", "One node without p2pd", "A swarm of one", "Four nodes on the same batches")
        for task, title in TASKS.items():
            swarm = self.tuned(task, "swarm")
            one = self._lab.tuned(swarm.replace(paces=(1,)))
            trials = self.tuned(task, "alone"), one, one.replace(paces=swarm.paces, reads="same")
            row(title, *(f"{mean(self.losses(t)):.4f} ({_settings(t)})" for t in trials))

    def variations(self) -> None:
        header("Change", *TASKS.values())
        for name, change in {"None": lambda trial: trial, **VARIATIONS}.items():
            row(name, *(self._on_one_seed(change(self.tuned(task, "swarm"))) for task in TASKS))

    def rounds(self) -> None:
        header("Steps before the cut", "Steps of the exchange", *TASKS.values())
        for window, exchange in ROUNDS:
            changes = {"round_steps": window + exchange, "exchange_steps": exchange}
            cells = (self._on_one_seed(self.tuned(task, "swarm").replace(**changes)) for task in TASKS)
            row(str(window), str(exchange), *cells)

    def late_work(self) -> None:
        """Two of four nodes are late, and each node has its own text."""
        header("Task", "Rounds late", "Left out", "At `1 / (1 + rounds late)`", "At full weight")
        for task, title in TASKS.items():
            trial = self.tuned(task, "swarm").replace(reads="stretch")
            for rounds in (2, 8):
                lates = (Lateness(rounds=rounds, weight=each) for each in ("none", "discounted", "full"))
                losses = (mean(self.losses(trial.replace(late=late))) for late in lates)
                row(title, str(rounds), *(f"{loss:.3f}" for loss in losses))

    def partitions(self) -> None:
        """Two nodes and two are apart from half-way until nine tenths, and each node has its own text."""
        header("Task", "One side wins", "The other wins", "Joined", "Never apart")
        for task, title in TASKS.items():
            trial = self.tuned(task, "swarm").replace(reads="stretch")
            partitions = [Partition(start=0.5, end=0.9, winner=winner) for winner in (0, 1, None)]
            losses = (mean(self.losses(trial.replace(partition=each))) for each in (*partitions, None))
            row(title, *(f"{loss:.3f}" for loss in losses))

    def _on_one_seed(self, trial: Trial) -> str:
        alone, parallel = (self._lab.result(self.tuned(trial.task, method)).loss for method in _COMPARED[:2])
        loss = self._lab.result(trial).loss
        return f"{loss:.3f}, {share(alone, parallel, loss):.0%}"

    def gain_caps(self) -> None:
        caps = (2, 4, 8)  # 64 nodes reach no more
        header("Nodes, with stripes", *(f"Gain capped at {cap:g}" for cap in caps))
        for nodes in (32, 64):
            trial = self._crowd(nodes, "swarm").replace(steps=self._template.steps // 2, striped=True)
            losses = []
            for cap in caps:
                # The cap is no setting, so the lab could not tell these trials apart.
                with mock.patch.object(kernel, "MAX_GAIN", cap):
                    losses.append(virtual.run(trial, self._lab.task(trial.task)).loss)
            row(str(nodes), *(f"{loss:.3f}" for loss in losses))

    def _crowd(self, nodes: int, method: Method) -> Trial:
        rate, beta1 = _FOR_16_NODES[method]
        trial = self._template.replace(task="scratch", method=method, paces=(1,) * nodes)
        return trial.training(learning_rate=rate, beta1=beta1)

    def stripes(self) -> None:
        _comparison_header("16 nodes")
        alone, parallel, swarm = (self._crowd(16, method) for method in _COMPARED)
        self._comparison("Whole candidates", [alone, parallel, swarm])
        self._comparison("Stripes", [alone, parallel, swarm.replace(striped=True)])

    def lora_errors(self) -> None:
        header("LoRA's merge", "Median error", "Largest error", "Held-out loss")
        trial = self.tuned("lora", "swarm").replace(lora_errors=True)
        for name, each in (("A and B together", trial), ("`alternate`", trial.training(alternate=True))):
            result = self._lab.result(each)
            errors = result.lora_errors
            row(name, f"{median(errors):.2g}", f"{max(errors):.2g}", f"{result.loss:.3f}")


def _settings(trial: Trial) -> str:
    return f"{trial.train.learning_rate:.2g}, {trial.train.beta1:g}"


def _comparison_header(title: str) -> None:
    header(title, "One node", "Data-parallel", "Swarm", "Share", "Each seed")
