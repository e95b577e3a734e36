"""Settings that people write with a unit."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def scaled(text: str, units: dict[str, Any], example: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z/]*)\s*", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"write a number and a unit, such as {example}")
    return float(float(match[1]) * units[match[2]])


def seconds(text: str) -> float:
    return scaled(text, _SECONDS, '"500ms", "60s", "5m" or "2h"')


def _duration(value: Any) -> Any:
    return seconds(value) if isinstance(value, str) else value


def _size(value: Any) -> Any:
    return int(scaled(value, _BYTES, '"500MB" or "20GiB"')) if isinstance(value, str) else value


Seconds = Annotated[float, Field(gt=0), BeforeValidator(_duration)]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(_size)]
