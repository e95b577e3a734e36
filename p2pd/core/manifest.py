"""A run's manifest: its owner, its protocol, and the settings that all peers share.

A manifest spells out every setting, so the defaults here are those of release 0.1.0 for good. What a
`run.toml` leaves out is filled in by `run_file.py`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from p2pd.core.budget import Budget
from p2pd.core.canonical import Addressed, Id, Name, Record, added
from p2pd.core.keys import PeerId
from p2pd.core.learning import AdapterSettings, ModelSettings, TrainSettings
from p2pd.core.units import Seconds, as_seconds

MIN_WINDOW_S = 0.05
MAX_RUNS = 1000  # of one membership
MAX_WEIGHT = 10_000.0  # room for a machine 1,000 times faster than the median, with a backlog


def _as_window(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return as_seconds(value)
    except ValueError as error:
        raise ValueError(f'{error}; or "auto"') from None


Version = Literal[1, 2]  # of the protocol, and of the records in a run that follows it
Codec = Literal["fp32", "bf16", "int8", "int4", "int2"]
Window = Annotated[
    Annotated[Seconds, Field(ge=MIN_WINDOW_S, le=7 * 86400)] | Literal["auto"], BeforeValidator(_as_window)
]
MinPeers = Annotated[int, Field(ge=1, le=256)]
MaxWeight = Annotated[float, Field(ge=1, le=1e9)]
Patience = Annotated[int, Field(ge=0, le=10_000)]  # held-out losses without a new low; 0 never stops
RunNumber = Annotated[int, Field(ge=1, le=MAX_RUNS)]


class RoundSettings(Budget):
    window: Window = 60.0
    min_peers: MinPeers = 1
    max_weight: MaxWeight | None = added()
    patience: Patience | None = added()


class MergeSettings(Record):
    rule: Literal["mean", "whitened"] | None = added()  # protocol 1 has none, and takes the mean
    root_ema: Annotated[float, Field(ge=0, le=1)] = 0.9
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.6
    codec: Codec = "int8"
    trim: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    # With more trainers than this, rounds are striped. A run without it never has such a round.
    stripe_above: Annotated[int, Field(ge=1, le=1000)] | None = added()

    @property
    def whitens(self) -> bool:
        return self.rule == "whitened"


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

    def beyond_protocol_1(self) -> list[str]:
        """The settings that release 0.1.0 could not read, as a user would write them."""
        found = [f"rounds.{name}" for name in rounds_beyond_protocol_1(self.rounds, self.rounds.window)]
        for name in ("max_weight", "patience"):
            if getattr(self.rounds, name) is not None:
                found.append(f"rounds.{name}")
        for name in ("dpo_beta", "template_arguments"):
            if getattr(self.train, name) is not None:
                found.append(f"train.{name}")
        if self.merge.whitens:
            found.append('merge.rule = "whitened"')
        if self.merge.stripe_above is not None:
            found.append("merge.stripe_above")
        if self.merge.codec == "int2":
            found.append('merge.codec = "int2"')
        return found


def rounds_beyond_protocol_1(budget: Budget, window: float | str | None) -> list[str]:
    found = ['window = "auto"'] if window == "auto" else []
    if budget.unit and budget.count is None:
        found.append(budget.unit)
    return found


class Sequel(Record):
    """What places a run after the one that its members joined."""

    first_run: Id
    number: Annotated[RunNumber, Field(ge=2)]


class Manifest(Addressed):
    """Its id is the run id. A first run has a fresh owner key and a later one a number, so none share one."""

    domain = "manifest"

    version: Version = 1  # the run's protocol, for life
    owner: PeerId
    settings: RunSettings
    sequel: Sequel | None = added()

    @model_validator(mode="after")
    def _fits_its_protocol(self) -> Self:
        settings = self.settings
        if self.version == 1 and (settings.beyond_protocol_1() or settings.merge.rule or self.sequel):
            raise ValueError("it has settings that protocol 1 lacks")
        return self

    @property
    def membership(self) -> str:
        """The run that its members' invites name."""
        return self.sequel.first_run if self.sequel else self.id

    @property
    def number(self) -> int:
        return self.sequel.number if self.sequel else 1
