"""A trial from scratch on real daemons over loopback, each with this module attached as its training script.

    python -m benchmarks.learning.daemons HOME NODE JOB

Steps are paced, so that a round has about as many as the virtual one however fast the machine is.
"""

# The harness has no annotations.
# mypy: allow-untyped-calls

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file

import p2pd
from benchmarks.learning.model import Model, backpropagate, held_out_loss
from benchmarks.learning.text import LENGTH, Corpus
from benchmarks.learning.trial import Learner, Result, Trial, batches
from tests.harness import Cluster, finish, until


def run(trial: Trial, corpus: Corpus, round_s: float = 3.0) -> Result:
    with (
        tempfile.TemporaryDirectory(prefix="p2pd-learning-") as name,
        closing(Cluster(Path(name))) as cluster,
    ):
        job = Path(name) / "job.pt"
        step_s = round_s / trial.round_steps
        torch.save({"trial": trial.model_dump_json(), "rows": corpus.train, "step_s": step_s}, job)
        size = len(trial.paces)
        rounds = {"window": round_s * (1 - trial.overlap), "count": trial.count, "min_peers": size}
        founder = cluster.found(rounds=rounds, merge=trial.merge.model_dump()).start()
        nodes = [founder, *cluster.grow(size - 1)]
        for index, node in enumerate(nodes):
            node.spawn("-m", __name__, node.home, index, job)
        until(lambda: len(list(job.parent.glob("*.ready"))) == size, "the scripts to load")
        job.with_suffix(".go").touch()
        model, work = Model(trial.seed), 0
        curve: list[tuple[float, float]] = []
        while len(curve) < trial.count:
            founder.wait_round(len(curve) + 1)
            # Measured at once, since the store prunes old heads.
            for head in founder.heads()[len(curve) + 1 :]:
                model.load_state_dict(load_file(founder.artifact_file(head["artifact"])))
                work += sum(candidate["work"] for candidate in head["candidates"])
                curve.append(
                    (work / size / trial.train.batch_size / LENGTH, held_out_loss(model, corpus.held_out))
                )
        finish(nodes)
    return Result(curve=tuple(curve))


def _learn(home: str, node: int, job_file: Path) -> None:
    torch.set_num_threads(1)
    job = torch.load(job_file, weights_only=True)
    trial = Trial.model_validate_json(job["trial"])
    learner = Learner(Model(trial.seed), trial.train)
    rows = batches(trial, job["rows"], node)
    job_file.with_name(f"{node}.ready").touch()
    until(job_file.with_suffix(".go").exists, "the other scripts")
    with p2pd.attach(learner.model, home, learner.optimizer) as swarm:
        due = time.monotonic()
        while not swarm.finished:
            # No round gets more steps than the virtual one, so the real run has no advantage.
            allowed = learner.steps < (swarm.round + 1) * trial.round_steps
            if allowed:
                backpropagate([learner.model], next(rows)[None])
                learner.update(swarm.round, swarm.count)
            swarm.step(work=trial.train.batch_size * LENGTH if allowed else 0)
            due = max(due + job["step_s"], time.monotonic() - job["step_s"])
            time.sleep(max(0.0, due - time.monotonic()))


if __name__ == "__main__":
    _learn(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
