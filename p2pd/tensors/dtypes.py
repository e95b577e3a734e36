"""Element types under their safetensors names, and conversions between them."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from p2pd.core.errors import P2pdError, Refusal

Array = NDArray[Any]
Kind = Literal["float", "int", "bool"]
Progress = Callable[[int], None]  # told how many more values are done, from any thread

BLOCK = 1 << 15  # values; three float64 blocks fit a core's own cache
WIDE_BLOCK = 4 * BLOCK  # for the C kernel, which needs no such scratch, and gains from fewer calls and writes

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (8, 4, 2, 1)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (8, 4, 2, 1)},
    "BOOL": np.dtype("?"),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(array: Array, path: str = "A tensor") -> str:
    if array.dtype not in _NAMES:
        raise P2pdError(
            "unsupported_dtype",
            f"{path} has the element type {array.dtype}.",
            "Convert it to a float, integer or boolean type.",
        )
    return _NAMES[array.dtype]


def kind_of(dtype: str) -> Kind:
    return "bool" if dtype == "BOOL" else "int" if dtype[0] in "IU" else "float"


def spans(count: int, size: int = BLOCK) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, count)) for start in range(0, count, size))


def raw(values: Array) -> memoryview:
    """The bytes of a contiguous array. The buffer protocol alone rejects bfloat16."""
    return values.reshape(-1).view(np.uint8).data


def not_finite(path: str) -> Refusal:
    return Refusal("non_finite", f"{path} holds a NaN or an infinite value.")


def require_finite(values: Array, path: str) -> None:
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values).all()
    if not finite:
        raise not_finite(path)


def cast(values: Array, dtype: str, path: str) -> Array:
    """Round to `dtype`, refusing a finite value that would not stay finite."""
    if values.dtype == DTYPES[dtype]:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(DTYPES[dtype])
        finite = np.isfinite(result)
        if not finite.all() and (lost := values[np.isfinite(values) & ~finite]).size:
            raise Refusal(
                "overflow",
                f"{path} holds {float(lost[0]):g}, which overflows {dtype}.",
                "Keep full precision.",
            )
    return result
