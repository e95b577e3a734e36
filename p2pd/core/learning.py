"""The settings of a run that the built-in learner reads."""

from typing import Annotated, Literal

from pydantic import Field

from p2pd.core.canonical import Name, Record, added
from p2pd.core.errors import UsageError

DPO_BETA = 0.1
TemplateArgument = bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | float | str


class ModelSettings(Record):
    quantization: Literal["none", "nf4"] = "none"


class AdapterSettings(Record):
    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    alpha: Annotated[float, Field(gt=0)] = 16.0
    targets: Name | tuple[Name, ...] = "all-linear"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    rslora: bool = False
    dora: bool = False
    bias: Literal["none", "lora_only", "all"] = "none"
    modules_to_save: tuple[Name, ...] = ()


class TrainSettings(Record):
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Annotated[float, Field(gt=0)] = 2e-4
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] = 4
    sequence_length: Annotated[int, Field(ge=2, le=1 << 24)] = 512
    warmup_steps: Annotated[int, Field(ge=0, le=1 << 30)] = 10
    warmup_rounds: Annotated[float, Field(ge=0, le=1 << 40)] | None = None  # None is a tenth of them
    decay: Literal["linear", "cosine", "late", "none"] = "linear"
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9  # AdamW's
    alternate: bool = False
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    gradient_accumulation: Annotated[int, Field(ge=1, le=1 << 20)] = 1
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0  # 0 turns clipping off
    gradient_checkpointing: bool = False
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    eval_batches: Annotated[int, Field(ge=1, le=1 << 12)] = 4
    dpo_beta: Annotated[float, Field(gt=0)] | None = added()  # None is DPO_BETA
    template_arguments: Annotated[dict[Name, TemplateArgument], Field(max_length=64)] | None = added()

    @property
    def betas(self) -> tuple[float, float]:
        return self.beta1, 0.999


def require_reference(adapter: AdapterSettings | None, place: str) -> None:
    """DPO's reference is the base, so the run must leave that as it is."""
    if adapter is None or adapter.bias != "none":
        change = "an [adapter] table" if adapter is None else '`adapter.bias = "none"`'
        raise UsageError(
            "no_reference",
            f"{place} holds `chosen` and `rejected` answers. DPO compares them with the frozen base,"
            " and this run changes the base's weights.",
            f"Found a run with {change}, or learn only the chosen answers by naming them with `--field`.",
        )
