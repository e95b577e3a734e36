"""Element types under their safetensors names, and conversions between them."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from p2pd.core.errors import P2pdError, Refusal

Array = NDArray[Any]
Kind = Literal["float", "int", "bool"]
Progress = Callable[[int], None]  # told how many more values are done, from any thread

BLOCK = 1 << 15  # values; three float64 blocks fit a core's own cache
WIDE_BLOCK = 8 * BLOCK  # for the C kernel. In float32 it is one chunk, which can be hashed as it is written.

# What numpy, ml_dtypes and torch all call them.
COMMON_NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (64, 32, 16)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"I{bits}": f"int{bits}" for bits in (64, 32, 16, 8)},
    **{f"U{bits}": f"uint{bits}" for bits in (64, 32, 16, 8)},
    "BOOL": "bool",
}
_SHORT_NAMES = {common: name for name, common in COMMON_NAMES.items()}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    # Importing ml_dtypes takes a third of a daemon's start, and most processes never meet its types.
    common = COMMON_NAMES[name]
    scalar: type[np.generic] = getattr(np if hasattr(np, common) else import_module("ml_dtypes"), common)
    return np.dtype(scalar)


@cache
def name_of(dtype: np.dtype[Any]) -> str | None:
    name = _SHORT_NAMES.get(dtype.name)
    return name if name and numpy_dtype(name) == dtype else None


def dtype_name(array: Array, path: str = "A tensor") -> str:
    if (name := name_of(array.dtype)) is None:
        raise P2pdError(
            "unsupported_dtype",
            f"{path} has the element type {array.dtype}.",
            "Convert it to a float, integer or boolean type.",
        )
    return name


def kind_of(dtype: str) -> Kind:
    if dtype == "BOOL":
        return "bool"
    return "int" if dtype[0] in "IU" else "float"


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def spans(count: int, size: int = BLOCK) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, count)) for start in range(0, count, size))


def raw(values: Array) -> memoryview:
    """The bytes of a contiguous array. The buffer protocol alone rejects bfloat16."""
    return values.reshape(-1).view(np.uint8).data


def not_finite(path: str) -> Refusal:
    return Refusal("not_finite", f"{path} holds a NaN or an infinite value.")


def require_finite(values: Array, path: str) -> None:
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values).all()
    if not finite:
        raise not_finite(path)


def cast(values: Array, dtype: str, path: str) -> Array:
    """Round to `dtype`, refusing a finite value that would not stay finite."""
    if values.dtype == numpy_dtype(dtype):
        return values
    with np.errstate(all="ignore"):
        result = values.astype(numpy_dtype(dtype))
        finite = np.isfinite(result)
        if not finite.all() and (lost := values[np.isfinite(values) & ~finite]).size:
            raise Refusal(
                "overflow",
                f"{path} holds {float(lost[0]):g}, which overflows {dtype}.",
                "Keep full precision.",
            )
    return result
