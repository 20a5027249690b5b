"""foldry's own functions in plain NumPy, for the arrays that have no kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np


def minmax(a: Any, axis: Any = None, out: Any = None, *args: Any, **kwargs: Any) -> Any:
    low, high = out or (None, None)
    return np.min(a, axis, low, *args, **kwargs), np.max(a, axis, high, *args, **kwargs)


def sum_of_squares(a: Any, *args: Any, **kwargs: Any) -> Any:
    return np.sum(np.square(np.abs(a)), *args, **kwargs)


def rms_norm(x: Any, weight: Any = None, *, axis: Any = -1, eps: Any = 1e-6) -> Any:
    scaled = x / np.sqrt(np.mean(np.square(np.abs(x)), axis, keepdims=True) + eps)
    return scaled if weight is None else scaled * weight


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: Any = -1, eps: Any = 1e-5
) -> Any:
    scaled = rms_norm(x - np.mean(x, axis, keepdims=True), weight, axis=axis, eps=eps)
    return scaled if bias is None else scaled + bias


IN_NUMPY: dict[str, Callable[..., Any]] = {
    fn.__name__: fn for fn in (minmax, sum_of_squares, rms_norm, layer_norm)
}
