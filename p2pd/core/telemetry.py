"""What a trainer tells people about itself, in its candidates' extras. No rule of the rounds reads it."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field, StringConstraints, ValidationError

from p2pd.core.canonical import Count, Record
from p2pd.core.extras import MAX_EXTRAS_CHARS, Extras
from p2pd.core.keys import PeerId

MAX_DEVICE_GROUPS = 4
MAX_GROUP_DEVICES = 16
MAX_DEVICE_CHARS = 48
MAX_FIGURE = 1e15

Figure = Annotated[float, Field(ge=0, le=MAX_FIGURE)]
DeviceText = Annotated[str, StringConstraints(max_length=MAX_DEVICE_CHARS)]
# Kinds and not sentences, since those quote a node's paths and data.
WarningKinds = Annotated[
    tuple[Annotated[str, StringConstraints(pattern=r"^[a-z0-9_]{1,20}$")], ...], Field(max_length=16)
]


class DeviceGroup(Record):
    """Devices of one make."""

    name: DeviceText
    ids: Annotated[tuple[DeviceText, ...], Field(min_length=1, max_length=MAX_GROUP_DEVICES)]
    memory_bytes: Count | None = None  # of each


class Wait(Record):
    """The peer whose candidates a node has lately waited for, when it had everybody else's."""

    peer_id: PeerId
    share: Annotated[float, Field(gt=0, le=1)]  # of the time


class Telemetry(Record):
    version: Literal[1] = 1
    work_per_s: Figure | None = None
    learning_rate: Figure | None = None
    devices: Annotated[tuple[DeviceGroup, ...], Field(max_length=MAX_DEVICE_GROUPS)] | None = None
    warnings: WarningKinds | None = None
    wait: Wait | None = None


class _Carrier(Record):
    """Read apart from `Extras`, so that a fault in it cannot void the timing, which sets the window."""

    telemetry: Telemetry | None = None


def extras_text(extras: Extras, telemetry: Telemetry | None) -> str:
    """With as much of the telemetry as there is room for."""
    if telemetry is None:
        return extras.text()
    fields = extras.model_dump(exclude_none=True)
    for left_out in (None, {"devices"}, {"devices", "warnings", "wait"}):
        fields["telemetry"] = telemetry.model_dump(exclude_none=True, exclude=left_out)
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
        if len(text) <= MAX_EXTRAS_CHARS:
            return text
    return extras.text()


@lru_cache(maxsize=1024)
def read_telemetry(text: str | None) -> Telemetry | None:
    """None if it is withheld, or passes a limit."""
    with suppress(ValidationError):
        return _Carrier.model_validate_json(text or "{}", extra="ignore").telemetry
    return None
