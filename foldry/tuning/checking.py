"""Whether two ways to compute a result agree."""

from typing import Any

import ml_dtypes
import numpy as np

from foldry.core import trees
from foldry.core.dtypes import HALVES
from foldry.runtime import arrays

# How far apart, in roundings of the largest value, two orders of summing may leave a result.
_ROUNDINGS = 512
_HALF_ROUNDINGS = 2  # 16-bit floats are summed in float32 and rounded once


def flat_results(results: Any) -> list[Any]:
    return [arrays.to_host(x) for x in trees.flatten(results, arrays.is_array)[0]]


def agree(actual: Any, expected: Any) -> bool:
    """Integers, infinities and NaNs must be the same, and other floats close."""
    if np.array_equal(actual, expected):
        return True
    if expected.dtype.kind in "biu":
        return False
    roundings = _HALF_ROUNDINGS if expected.dtype in HALVES else _ROUNDINGS
    relative = roundings * float(ml_dtypes.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    if expected.dtype in HALVES:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    largest = float(np.abs(expected).max(where=np.isfinite(expected), initial=0))
    with np.errstate(all="ignore"):
        return np.allclose(actual, expected, rtol=0, atol=relative * largest, equal_nan=True)
