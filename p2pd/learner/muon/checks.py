"""What must hold before a step. Nothing here changes state or talks to another rank."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from p2pd.core.errors import UsageError
from p2pd.learner.muon.manifest import MuonManifest
from p2pd.learner.muon.shards import placement
from p2pd.learner.muon.updates import Settings
from p2pd.learner.muon.weights import Weight, dtype_name
from p2pd.learner.ranks import local

MASTER_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def read_settings(group: Mapping[str, Any]) -> Settings:
    """Schedulers write to a parameter group at any time, so it is read again for each step."""
    betas = group.get("betas")
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise UsageError(
            "bad_setting", f"betas is {betas!r}.", "Set it to two numbers, such as (0.9, 0.999)."
        )
    settings = Settings(
        lr=_number("lr", group.get("lr"), math.inf),
        weight_decay=_number("weight_decay", group.get("weight_decay"), math.inf),
        momentum=_number("momentum", group.get("momentum"), 1),
        beta1=_number("betas[0]", betas[0], 1),
        beta2=_number("betas[1]", betas[1], 1),
        eps=_number("eps", group.get("eps"), math.inf),
    )
    if settings.eps == 0:
        raise UsageError("bad_setting", "eps is 0, so a zero gradient would give NaN.", "Set it above 0.")
    return settings


def _number(name: str, value: object, limit: float) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, int | float) or not 0 <= value < limit:
        raise UsageError("bad_setting", f"{name} is {value!r}.", f"Set it to a number in [0, {limit}).")
    return float(value)


def check_dtype(weight: Weight, master_weights: bool) -> None:
    allowed = MASTER_DTYPES if master_weights else (*MASTER_DTYPES, torch.float64)
    if weight.parameter.dtype not in allowed:
        raise UsageError(
            "parameter_dtype",
            f"{weight.id} is {dtype_name(weight.parameter.dtype)}, "
            f"which cannot be trained with master_weights={master_weights}.",
            f"Cast it to one of {', '.join(map(dtype_name, allowed))}.",
        )


def check_unchanged(manifest: MuonManifest, before: list[Weight], now: list[Weight]) -> None:
    selected = {entry.id for entry in manifest.parameters if entry.selected}
    change = manifest.difference(MuonManifest.of(now, selected)) or _replacement(before, now)
    if change:
        raise UsageError(
            "model_changed",
            f"The model changed after its optimizer was made: {change}.",
            "Make the optimizer after casting, freezing, moving and sharding the model.",
        )


def _replacement(before: list[Weight], now: list[Weight]) -> str | None:
    for old, new in zip(before, now, strict=True):
        if not new.parameter.requires_grad:
            continue
        if list(map(id, old.leaves)) != list(map(id, new.leaves)):
            return f"{old.id} is another Parameter object"
        if (old.device, old.split) != (new.device, new.split):
            return f"{old.id} was moved or sharded"
    return None


def check_gradient(weight: Weight, gradient: Tensor, master_weights: bool) -> None:
    parameter = weight.parameter
    if not parameter.requires_grad:
        raise UsageError(
            "gradient_orphaned",
            f"{weight.id} is frozen, but has a gradient.",
            "Call model.zero_grad() after freezing it.",
        )
    if gradient.layout != torch.strided:
        raise UsageError(
            "gradient_sparse", f"The gradient of {weight.id} is sparse.", "Build its layer with sparse=False."
        )
    if gradient.dtype != parameter.dtype and not (master_weights and gradient.dtype in MASTER_DTYPES):
        raise UsageError(
            "gradient_dtype",
            f"The gradient of {weight.id} is {dtype_name(gradient.dtype)}, "
            f"and the parameter is {dtype_name(parameter.dtype)}.",
            "Make them equal, or mix float32, float16 and bfloat16 with master_weights=True.",
        )
    for reason, aspect, actual, expected in (
        ("gradient_shape", "shape", tuple(gradient.shape), tuple(parameter.shape)),
        ("gradient_layout", "placement", placement(gradient), placement(parameter)),
        ("gradient_shape", "shard shape", tuple(local(gradient).shape), tuple(local(parameter).shape)),
        ("gradient_device", "device", local(gradient).device, local(parameter).device),
    ):
        if actual != expected:
            raise UsageError(
                reason,
                f"The gradient of {weight.id} has {aspect} {actual} in place of {expected}.",
                "Check the code that sets its .grad.",
            )
