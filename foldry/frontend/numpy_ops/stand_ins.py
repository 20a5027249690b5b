"""NumPy's functions and Python's built-ins, for code that cannot be traced with the real ones.

`numpy.zeros` gives an array that no tracer can be written into, `numpy.mean` does not look for
tracers in a list, and `float` and `max` ask for a value. Only a function that has been refused for
such a reason is traced again with these, since a real array can do much that a tracer cannot.
"""

import builtins
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry import dtypes, sizes
from foldry.dtypes import FLOAT64, INT64, UINT64
from foldry.frontend.numpy_ops.conveniences import full, where
from foldry.frontend.numpy_ops.diagonals import height_above_diagonal
from foldry.frontend.numpy_ops.library import EAGER
from foldry.frontend.numpy_ops.ufuncs import elementwise, fail_if_any
from foldry.frontend.numpy_ops.views import reshape
from foldry.frontend.tracing.operands import (
    PYTHON_NUMBERS,
    cast,
    holds_tracer,
    is_inexact,
    lift,
    type_of,
)
from foldry.frontend.tracing.scalars import Number, depends_on_data
from foldry.frontend.tracing.tracer import Tracer, implements
from foldry.runtime.program import Failure

_NOT_AN_INTEGER = Failure("ValueError", "cannot make an int of NaN, infinity or 2**63 and more")


def _filled_with(value: int) -> Callable[..., Tracer]:
    return lambda shape, dtype=None, order="C": full(shape, value, np.dtype(dtype))


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C") -> Tracer:
    zeros = full((N, N if M is None else M), 0, np.dtype(dtype))
    return where(height_above_diagonal(zeros.dims) == k, cast(1, zeros.dtype), zeros)


def _taking_lists(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and holds_tracer(args[0]):
            args = (lift(args[0]), *args[1:])
        return original(*args, **kwargs)

    return call


REDUCTIONS = {name: _taking_lists(getattr(np, name)) for name in EAGER if name in np.__all__}
CONSTRUCTORS: dict[str, Callable[..., Tracer]] = {
    "zeros": _filled_with(0),
    "empty": _filled_with(0),
    "ones": _filled_with(1),
    "full": full,
    "eye": _eye,
    "identity": lambda n, dtype=None: _eye(n, dtype=dtype),
}


def _float(x: Any = 0.0, /) -> Any:
    if isinstance(x, Tracer) and not x.dims and x.dtype.kind != "c":
        return Number(float, *cast(x, FLOAT64).parts)
    return float(x)


def _int(*args: Any, **kwargs: Any) -> Any:
    """Number arguments and sizes are left to `int`, which has their values traced in."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if isinstance(x, Tracer) and depends_on_data(x) and not x.dims and x.dtype.kind != "c":
        return _whole_number(x, np.trunc)
    return int(*args, **kwargs)


def _whole_number(x: Tracer, rounding: np.ufunc) -> Tracer:
    """A Python int, which a kernel holds as an int64."""
    whole = elementwise(rounding, x) if is_inexact(x.dtype) else x
    (node,) = cast(whole, INT64).parts
    if is_inexact(x.dtype) or x.dtype == UINT64:
        (too_large,) = (~(abs(cast(whole, FLOAT64)) < 2.0**63)).parts
        node = fail_if_any(node, too_large, _NOT_AN_INTEGER)
    return Number(int, node)


def _better(beats: np.ufunc, best: Any, other: Any) -> Any:
    for number, x in ((best, other), (other, best)):
        if type(number) is int and isinstance(x, np.integer):
            lowest, highest = dtypes.bounds(x.dtype)
            if not lowest <= number <= highest:  # so whatever x is, the same one wins
                return number if (number > highest) == (beats is np.greater) else x
    if not holds_tracer([best, other]):
        return other if beats(other, best) else best
    return where(elementwise(beats, other, best), other, best).copy()


def _is_unknown(x: Any) -> bool:
    """An integer argument or a size is not: the result may be a size, so its value is asked for."""
    if isinstance(x, Number):
        return x.dtype.kind == "f" or depends_on_data(x)
    return isinstance(x, Tracer)


def _extreme(original: Callable[..., Any], beats: np.ufunc, *args: Any, **kwargs: Any) -> Any:
    """The first of equals, and NaN only if it comes first, as in Python."""
    if kwargs or not args:
        return original(*args, **kwargs)
    items = list(args[0]) if len(args) == 1 else args
    if not any(map(_is_unknown, items)) or any(map(np.ndim, items)):
        return original(items)
    best = functools.reduce(functools.partial(_better, beats), items)
    if not isinstance(best, Tracer):
        return best
    if all(type_of(x) is int for x in items):
        return Number(int, *best.parts)
    is_weak = all(any(type_of(x) is kind for kind in PYTHON_NUMBERS) for x in items)
    return _float(best) if is_weak else best.copy()


BUILTINS: dict[str, Callable[..., Any]] = {
    "float": _float,
    "int": _int,
    "max": functools.partial(_extreme, max, np.greater),
    "min": functools.partial(_extreme, min, np.less),
}


@implements(np.ndarray.item)
def _item(x: Tracer, *index: Any) -> Any:
    if index or x.dtype.kind in "bc":
        x.demand_value("turning a traced array into Python numbers", "leave out item()")
    if sizes.product(x.dims) != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    return (_float if is_inexact(x.dtype) else _int)(reshape(x, ()))


@implements(builtins.round)
def _round(x: Tracer, ndigits: Any = None) -> Any:
    if not x.is_scalar or x.dtype.kind in "bc":
        raise TypeError(f"type numpy.{x.__class__.__name__} doesn't define __round__ method")
    if ndigits is not None:
        return x.round(ndigits)
    return x if x.dtype == UINT64 else _whole_number(x, np.rint)
