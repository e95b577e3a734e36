"""How a node takes a step: what is its own business, since it changes memory and speed but not the step."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch

from p2pd.core.canonical import Record
from p2pd.core.config import NodeSettings
from p2pd.core.learning import TrainSettings

Precision = Literal["fp32", "bf16", "fp16"]

# A smaller pass leaves a GPU idle for longer than computing the activations twice takes.
_BUSY_TOKENS = 1024
# Before that, FSDP2 takes no packed weights, and in its first releases no frozen ones beside float32.
SHARDS_A_BASE = torch.__version__ >= "2.12"  # it compares as a version
UPGRADE_TO_SHARD = "install PyTorch 2.12 or newer, which can shard a frozen base"


class Plan(Record):
    rows: int  # in one pass
    checkpointing: bool
    precision: Precision
    sharded: bool

    def __str__(self) -> str:
        parts = [f"{self.rows} row{'s' if self.rows > 1 else ''} a pass", self.precision]
        parts += ["checkpointing"] * self.checkpointing + ["sharded"] * self.sharded
        return ", ".join(parts)

    def as_reported(self) -> dict[str, Any]:
        """Under the names that `status` has."""
        return {
            "rows_per_pass": self.rows,
            "gradient_checkpointing": self.checkpointing,
            "precision": self.precision,
            "sharded": self.sharded,
        }


@dataclass(frozen=True)
class Hardware:
    """The devices of a node, each taken to be like its weakest."""

    kind: str  # "cpu" or "cuda"
    count: int
    free_bytes: int
    has_bf16: bool


@dataclass(frozen=True)
class Wishes:
    """What the run and the node have set. None leaves the choice open."""

    length: int
    batch_rows: int
    batches: int  # in a step
    pins_rows: bool
    checkpointing: bool | None
    precision: Precision
    sharded: bool | None

    @classmethod
    def of(cls, run: TrainSettings, node: NodeSettings, hardware: Hardware) -> Self:
        checkpointing = node.gradient_checkpointing
        if checkpointing is None and run.gradient_checkpointing:
            checkpointing = True  # a run's `false` is also its default, and so says nothing
        return cls(
            length=run.sequence_length,
            batch_rows=node.batch_size or run.batch_size,
            batches=node.gradient_accumulation or run.gradient_accumulation,
            pins_rows=node.batch_size is not None,
            checkpointing=checkpointing,
            precision=_precision(run, node, hardware),
            sharded=node.shard if hardware.count > 1 else False,
        )

    @property
    def step_rows(self) -> int:
        return self.batch_rows * self.batches

    def plans(self, hardware: Hardware) -> list[Plan]:
        """All that these wishes allow, the fastest first."""
        # A GPU with room takes a step's batches in one pass. A CPU would gain nothing by it.
        joins_batches = hardware.kind == "cuda" and not self.pins_rows
        rows = [self.step_rows if joins_batches else self.batch_rows]
        while rows[-1] > 1:
            rows.append((rows[-1] + 1) // 2)
        busy = [each for each in rows if each == rows[0] or each * self.length >= _BUSY_TOKENS]
        if self.checkpointing is None:
            ways = [(each, False) for each in busy] + [(each, True) for each in rows]
        else:
            ways = [(each, self.checkpointing) for each in rows]
        return [
            Plan(rows=each, checkpointing=checkpointing, precision=self.precision, sharded=sharded)
            for sharded in ((False, True) if self.sharded is None else (self.sharded,))
            for each, checkpointing in ways
        ]


def _precision(run: TrainSettings, node: NodeSettings, hardware: Hardware) -> Precision:
    if node.precision and node.precision != "auto":
        return node.precision
    wanted = node.precision or run.precision
    if hardware.kind == "cuda" and wanted != "fp32":
        return "bf16" if hardware.has_bf16 else "fp16"
    return "fp32" if wanted == "auto" else wanted
