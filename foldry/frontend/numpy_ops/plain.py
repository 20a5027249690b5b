"""The eager functions without kernels: NumPy's, SciPy's, and foldry's own in plain NumPy."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry.core.dtypes import FLOAT32, FLOAT64, HALVES
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops.reductions import in_pairs
from foldry.frontend.tracing.operands import UNSET


def original(name: str) -> Callable[..., Any]:
    """The function that foldry's is named after. SciPy is imported only if it is called."""
    found = getattr(np, name, None) or getattr(np.linalg, name, None) or _OWN.get(name)
    return found or functools.partial(_in_scipy, name)


def _in_scipy(name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        special = importlib.import_module("scipy.special")
    except ImportError as error:
        advice = "no kernel takes them, so install scipy, or pass a plain array of floats"
        raise unsupported(f"{name} of these arguments without SciPy", advice) from error
    return getattr(special, name)(*args, **kwargs)


def minmax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Any:
    """NumPy has its own from 2.6."""
    (low_out, high_out), (low, high) = in_pairs(out, initial)
    # The minimum waits in an array of its own, since its `out` may overlap `a`.
    waiting = None if low_out is None else np.empty_like(low_out)
    smallest = np.min(a, axis, waiting, keepdims, low, where)
    largest = np.max(a, axis, high_out, keepdims, high, where)
    if low_out is None:
        return smallest, largest
    low_out[...] = smallest
    return low_out, largest


def _type_of(x: Any) -> np.dtype[Any]:
    dtype = getattr(x, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else np.asarray(x).dtype


def _as_type(x: Any, dtype: Any) -> Any:
    """A ufunc keeps the class and the mask of `x`, and needs no `astype` of it."""
    return x if _type_of(x) == dtype else np.positive(x, dtype=dtype, casting="unsafe")


def _squared(x: Any) -> Any:
    return np.square(np.abs(x))


def sum_of_squares(a: Any, axis: Any = None, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    # The magnitudes come first, or a real `dtype` would drop the imaginary parts.
    real = np.abs(a) if _type_of(a).kind == "c" else a
    wide = np.zeros(1, _type_of(real)).sum(dtype=dtype, keepdims=True).real.dtype
    return np.sum(_squared(_as_type(real, wide)), axis, None, *args, **kwargs)


def _normalised(x: Any, axis: Any, eps: Any, *, centred: bool) -> Any:
    """Integers give float64, and 16-bit floats are computed in float32, as in the kernels."""
    dtype = FLOAT64 if _type_of(x).kind in "biu" else _type_of(x)
    x = _as_type(x, FLOAT32 if dtype in HALVES else dtype)
    x = x - np.mean(x, axis, keepdims=True) if centred else x
    return _as_type(x / (np.mean(_squared(x), axis, keepdims=True) + eps) ** 0.5, dtype)


def rms_norm(x: Any, weight: Any = None, *, axis: Any = -1, eps: Any = 1e-6) -> Any:
    return _affine(_normalised(x, axis, eps, centred=False), weight, None)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: Any = -1, eps: Any = 1e-5
) -> Any:
    return _affine(_normalised(x, axis, eps, centred=True), weight, bias)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    scaled = x if weight is None else np.multiply(x, weight)
    return scaled if bias is None else scaled + bias


_OWN: dict[str, Callable[..., Any]] = {
    fn.__name__: fn for fn in (minmax, sum_of_squares, rms_norm, layer_norm)
}
