"""NumPy's constructors and Python's built-ins, for code that cannot be traced with the real ones.

`numpy.zeros` gives an array that no tracer can be written into, and `float` and `max` ask for a
value. Only a function that has been refused for such a reason is traced again with these, since
a real array can do much that a tracer cannot.
"""

import builtins
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry import sizes
from foldry.dtypes import FLOAT64, INT64
from foldry.frontend.aliasing import as_array
from foldry.frontend.conveniences import where
from foldry.frontend.diagonals import height_above_diagonal
from foldry.frontend.operands import PYTHON_NUMBERS, cast, lift, operand, supported, type_of
from foldry.frontend.rearranging import NEGATIVE_SIZE
from foldry.frontend.scalars import Number, as_shape
from foldry.frontend.tracer import Tracer, implements
from foldry.frontend.ufuncs import elementwise, fail_if_any
from foldry.frontend.views import broadcast_to, required, reshape
from foldry.runtime.program import Failure

_NOT_AN_INTEGER = Failure("ValueError", "cannot round NaN, infinity or so large a float to an int")


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tracer:
    dtype = lift(fill_value).dtype if dtype is None else supported(dtype)
    value, dims = cast(operand(fill_value), dtype), as_shape(shape)
    for size in dims:
        value = required(value, size, NEGATIVE_SIZE)
    return as_array(broadcast_to(value, dims).copy())


def _filled_with(value: int) -> Callable[..., Tracer]:
    return lambda shape, dtype=None, order="C": _full(shape, value, np.dtype(dtype))


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C") -> Tracer:
    zeros = _full((N, N if M is None else M), 0, np.dtype(dtype))
    return where(height_above_diagonal(zeros.dims) == k, cast(1, zeros.dtype), zeros)


CONSTRUCTORS: dict[str, Callable[..., Tracer]] = {
    "zeros": _filled_with(0),
    "empty": _filled_with(0),
    "ones": _filled_with(1),
    "full": _full,
    "eye": _eye,
    "identity": lambda n, dtype=None: _eye(n, dtype=dtype),
}


def _float(x: Any = 0.0, /) -> Any:
    if isinstance(x, Tracer) and not x.dims and x.dtype.kind != "c":
        return Number(float, *cast(x, FLOAT64).parts)
    return float(x)


def _extreme(original: Callable[..., Any], beats: np.ufunc, *args: Any, **kwargs: Any) -> Any:
    """The first of equals, and NaN only if it comes first, as in Python."""
    if kwargs or not args:
        return original(*args, **kwargs)
    items = list(args[0]) if len(args) == 1 else args
    traced = [x for x in items if isinstance(x, Tracer)]
    if not any(x.dtype.kind == "f" or not isinstance(x, Number) for x in traced):
        return original(items)  # they may be sizes
    if any(np.ndim(x) for x in items):
        return original(items)
    best = lift(functools.reduce(lambda a, b: where(elementwise(beats, b, a), b, a), items))
    is_weak = all(any(type_of(x) is kind for kind in PYTHON_NUMBERS) for x in items)
    return _float(best) if is_weak else best.copy()


BUILTINS: dict[str, Callable[..., Any]] = {
    "float": _float,
    "max": functools.partial(_extreme, max, np.greater),
    "min": functools.partial(_extreme, min, np.less),
}


@implements(np.ndarray.item)
def _item(x: Tracer, *index: Any) -> Any:
    if index or x.dtype.kind != "f":
        x.demand_value("turning a traced array into Python numbers", "leave out item()")
    if sizes.product(x.dims) != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    return _float(reshape(x, ()))


@implements(builtins.round)
def _round(x: Tracer, ndigits: Any = None) -> Any:
    if not x.is_scalar or x.dtype.kind in "bc":
        raise TypeError(f"type numpy.{x.__class__.__name__} doesn't define __round__ method")
    if ndigits is not None:
        return x.round(ndigits)
    if x.dtype.kind == "u" and x.itemsize == INT64.itemsize:
        return x
    whole = x.round()
    (node,) = cast(whole, INT64).parts
    if x.dtype.kind not in "iu":
        node = fail_if_any(node, (~(abs(cast(whole, FLOAT64)) < 2.0**63)).parts[0], _NOT_AN_INTEGER)
    return Number(int, node)
