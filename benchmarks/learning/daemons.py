"""A trial from scratch on real daemons over loopback, each with this module attached as its training script.

    python -m benchmarks.learning.daemons HOME NODE JOB

The run's file holds only its budget. A script sleeps after each step, as if it waited for a GPU.
"""

# The harness has no annotations.
# mypy: allow-untyped-calls

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from safetensors.torch import load_file

import p2pd
from benchmarks.learning.report import Report, share
from benchmarks.learning.tables import header, row
from benchmarks.learning.tasks import Task
from benchmarks.learning.text import LENGTH
from benchmarks.learning.transformer import Transformer, losses
from benchmarks.learning.trial import Learner, Trial, batches
from p2pd.learner.schedule import Schedule
from tests.harness import Cluster, finish, until

_STEP_S = 0.1
_LAST_ROUNDS = 3


def compare(report: Report, task: Task) -> None:
    header("Seed", "Rounds", "Work past the budget", "Nodes in the last rounds", "Held-out loss", "Share")
    trial = report.tuned("scratch", "swarm")
    alone, parallel = (report.losses(report.tuned("scratch", method)) for method in ("alone", "parallel"))
    real = []
    for seed, baselines in enumerate(zip(alone, parallel, strict=True)):
        loss, heads = run(trial.replace(seed=seed), task)
        real.append(loss)
        last = heads[-1]
        past = (last["work"] - _budget(trial)) / (last["work"] / last["round"])
        authors = [len({each["peer_id"] for each in head["candidates"]}) for head in heads[-_LAST_ROUNDS:]]
        cells = f"{past:.2f} rounds", ", ".join(map(str, authors)), f"{loss:.3f}"
        row(str(seed), str(last["round"]), *cells, f"{share(*baselines, loss):.0%}")
    row("Mean", "", "", "", f"{mean(real):.3f}", f"{share(mean(alone), mean(parallel), mean(real)):.0%}")


def _budget(trial: Trial) -> int:
    return len(trial.paces) * trial.steps * trial.train.batch_size * LENGTH


def run(trial: Trial, task: Task) -> tuple[float, list[dict[str, Any]]]:
    """The last head's held-out loss, and all heads."""
    with (
        tempfile.TemporaryDirectory(prefix="p2pd-learning-") as name,
        closing(Cluster(Path(name))) as cluster,
    ):
        job, size = Path(name) / "job.pt", len(trial.paces)
        torch.save({"trial": trial.model_dump_json(), "rows": task.train}, job)
        founder = cluster.found(protocol=2, rounds={"work": _budget(trial)}).start()
        nodes = [founder, *cluster.grow(size - 1)]
        for index, node in enumerate(nodes):
            node.spawn("-m", __name__, node.home, index, job)
        until(lambda: len(list(job.parent.glob("*.ready"))) == size, "the scripts to load")
        job.with_suffix(".go").touch()
        founder.wait(lambda status: status["state"] == "finished", "the end", 10 * trial.steps * _STEP_S + 60)
        model = Transformer(trial.seed)
        model.load_state_dict(load_file(founder.artifact_file(finish(nodes)["artifact"])))
        return task.held_out_loss(model), founder.heads()


def _learn(home: str, node: int, job_file: Path) -> None:
    torch.set_num_threads(1)
    job = torch.load(job_file, weights_only=True)
    trial = Trial.model_validate_json(job["trial"])
    learner, schedule = Learner(Transformer(trial.seed), trial), Schedule(trial.train)
    rows = batches(trial, job["rows"], node)
    job_file.with_name(f"{node}.ready").touch()
    until(job_file.with_suffix(".go").exists, "the other scripts")
    with p2pd.attach(learner.model, home, learner.optimizer) as swarm:
        while not swarm.finished:
            torch.autograd.backward(losses([learner.model], next(rows)[None]))
            learner.step_at(schedule.next_rate(swarm.round, swarm.count, learner.steps + 1, swarm.progress))
            time.sleep(_STEP_S)
            swarm.step(work=trial.train.batch_size * LENGTH)


if __name__ == "__main__":
    _learn(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
