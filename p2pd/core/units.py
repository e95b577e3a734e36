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
_WORK = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def scaled(text: str, units: dict[str, Any], example: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,30}(?:\.\d+)?)\s*([a-z/]*)\s*", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"write a number and a unit, such as {example}")
    return float(float(match[1]) * units[match[2]])


def seconds(text: str) -> float:
    return scaled(text, _SECONDS, '"500ms", "60s", "5m" or "2h"')


def as_seconds(value: Any) -> Any:
    return seconds(value) if isinstance(value, str) else value


def as_work(value: Any) -> Any:
    if isinstance(value, str):
        value = round(scaled(value.replace("_", ""), _WORK, '"500k", "10M" or "2B"'), 0)
    # TOML reads 1e9 as a float.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _size(value: Any) -> Any:
    return int(scaled(value, _BYTES, '"500MB" or "20GiB"')) if isinstance(value, str) else value


Seconds = Annotated[float, Field(gt=0), BeforeValidator(as_seconds)]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(_size)]
