"""A run's manifest: its owner, and the settings that all peers share."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from p2pd.core.canonical import Addressed, Name, Record
from p2pd.core.keys import PeerId
from p2pd.core.learning import AdapterSettings, ModelSettings, TrainSettings
from p2pd.core.units import Seconds

Codec = Literal["fp32", "bf16", "int8", "int4"]
Window = Annotated[Seconds, Field(ge=0.05, le=7 * 86400)]
RoundCount = Annotated[int, Field(ge=1, lt=1 << 40)]
MinPeers = Annotated[int, Field(ge=1, le=256)]


class RoundSettings(Record):
    window: Window = 60.0
    count: RoundCount | None = None
    min_peers: MinPeers = 1


class MergeSettings(Record):
    root_ema: Annotated[float, Field(ge=0, le=1)] = 0.9
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.6
    codec: Codec = "int8"
    trim: Annotated[float, Field(ge=0, lt=0.5)] = 0.0


class RunSettings(Record):
    name: Name
    model: ModelSettings | None = None
    adapter: AdapterSettings | None = None
    train: TrainSettings = Field(default_factory=TrainSettings)
    rounds: RoundSettings = Field(default_factory=RoundSettings)
    merge: MergeSettings = Field(default_factory=MergeSettings)

    @model_validator(mode="after")
    def _alternates_only_an_adapter(self) -> Self:
        if self.train.alternate and self.adapter is None:
            raise ValueError("`train.alternate` takes turns between LoRA's A and B, so it needs an [adapter]")
        return self


class Manifest(Addressed):
    """Its id is the run id. Every run has a fresh owner key, so no two share one."""

    domain = "manifest"

    version: Literal[1] = 1
    owner: PeerId
    settings: RunSettings
