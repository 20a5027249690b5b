"""The element types that arrays may have."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
COMPLEX64, COMPLEX128 = (np.dtype(f"complex{bits}") for bits in (64, 128))

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
SUPPORTED = (BOOL, *INTEGERS, *FLOATS, COMPLEX64, COMPLEX128)
BY_NAME = {dtype.name: dtype for dtype in SUPPORTED}


def is_time(dtype: DType) -> bool:
    """Whether it is datetime64 or timedelta64. These have too many units to list in SUPPORTED."""
    return dtype.kind in "Mm"


def named(name: str) -> DType:
    """Raises KeyError unless arrays may have the type."""
    return np.dtype(name) if name.startswith(("datetime64", "timedelta64")) else BY_NAME[name]


def component(dtype: DType) -> DType:
    """The type of a complex number's two parts, or of a time's ticks; otherwise the type itself."""
    if is_time(dtype):
        return INT64
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def integer(kind: str, itemsize: int) -> DType:
    """The signed ("i") or unsigned ("u") integer type of that many bytes."""
    return np.dtype(f"{kind}{itemsize}")


def bounds(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value, infinities included."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
