"""The settings of a run that the built-in learner reads."""

from typing import Annotated, Literal

from pydantic import Field

from p2pd.core.canonical import Name, Record


class ModelSettings(Record):
    quantization: Literal["none", "nf4"] = "none"


class AdapterSettings(Record):
    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    alpha: Annotated[float, Field(gt=0)] = 16.0
    targets: Name | tuple[Name, ...] = "all-linear"


class TrainSettings(Record):
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Annotated[float, Field(gt=0)] = 2e-4
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] = 4
    sequence_length: Annotated[int, Field(ge=2, le=1 << 24)] = 512
