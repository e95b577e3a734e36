"""The three trackers behind one interface. Each is reached through its makers' own client."""

import os
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

# The clients would report to their makers, and MLflow's would retry in silence for minutes.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
}
_WANDB_PATIENCE_S = 30


class Point(NamedTuple):
    round: int
    at: float  # Unix time
    figures: Mapping[str, float]


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told when a run is opened."""

    where: str
    name: str
    settings: Mapping[str, str]
    folder: Path  # for the client's own files
    remote_id: str | None  # what the tracker called it last time


class Tracker(Protocol):
    remote_id: str | None

    def send(self, points: Sequence[Point]) -> None: ...

    def close(self) -> None: ...


class TensorBoardFiles:
    """Owns one event file. TensorBoard's `EventFileWriter` would hide a full disk in a thread."""

    remote_id: str | None = None

    def __init__(self, run: TrackedRun) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        # Its reader goes through the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        file = (run.folder / f"events.out.tfevents.{seconds}.p2pd.{nanoseconds:09}").open("xb")
        self._event, self._writer = Event, RecordWriter(file)
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            event = self._event(wall_time=point.at, step=point.round)
            for tag, value in point.figures.items():
                event.summary.value.add(tag=tag, simple_value=value)
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbRun:
    """Owns a run of Weights & Biases. Its client queues what it cannot deliver."""

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        entity, _, project = run.where.rpartition("/")
        self.remote_id: str | None = run.remote_id or secrets.token_hex(8)
        # Left alone, it would upload this process's code, output and machine, which are not the learner's.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            finish_timeout=_WANDB_PATIENCE_S,
            finish_timeout_raises=True,
            init_timeout=_WANDB_PATIENCE_S,
            save_code=False,
            silent=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=self.remote_id,
            resume="allow",
            name=run.name,
            config=dict(run.settings),
            dir=run.folder,
            settings=settings,
        )
        # Its own steps may only rise, and a held-out loss can come after later rounds.
        self._run.define_metric("*", step_metric="round")

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({"round": point.round, **point.figures})

    def close(self) -> None:
        self._run.finish()


class MlflowRun:
    """Owns a run of MLflow, in the experiment that $MLFLOW_EXPERIMENT_NAME names."""

    def __init__(self, run: TrackedRun) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(run.where)
        self.remote_id: str | None = run.remote_id
        if run.remote_id:
            client.update_run(run.remote_id, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "p2pd"
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        self.remote_id = client.create_run(experiment, run_name=run.name).info.run_id
        client.log_batch(self.remote_id, params=[Param(*each) for each in run.settings.items()])

    def send(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key, value, round(1000 * point.at), point.round)
            for point in points
            for key, value in point.figures.items()
        ]
        self._client.log_batch(self.remote_id, metrics, synchronous=True)

    def close(self) -> None:
        self._client.set_terminated(self.remote_id)


def open_tracker(kind: str, run: TrackedRun) -> Tracker:
    os.environ.update(_ENVIRONMENT | os.environ)
    if kind == "tensorboard":
        return TensorBoardFiles(run)
    return WandbRun(run) if kind == "wandb" else MlflowRun(run)
