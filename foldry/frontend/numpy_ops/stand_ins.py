"""What to call in place of a function that no protocol hands to a tracer.

`numpy.zeros` gives an array that no tracer can be written into, `numpy.mean` does not look for
tracers in a list, `float` and `max` ask for a value, and SciPy's softmax family converts first.
"""

import builtins
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foldry.abi.program import Failure
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BOOL, FLOAT64, INT64, UINT64
from foldry.core.errors import package_of
from foldry.frontend.numpy_ops import converting, normalisers
from foldry.frontend.numpy_ops.conveniences import full, where
from foldry.frontend.numpy_ops.diagonals import height_above_diagonal
from foldry.frontend.numpy_ops.library import EAGER
from foldry.frontend.numpy_ops.selection import Selection
from foldry.frontend.numpy_ops.ufuncs import elementwise, fail_if_any
from foldry.frontend.numpy_ops.views import reshape
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.aliasing import as_array
from foldry.frontend.tracing.layouts import memory_order
from foldry.frontend.tracing.operands import (
    PYTHON_NUMBERS,
    cast,
    holds_tracer,
    is_inexact,
    lift,
    supported,
    type_of,
)
from foldry.frontend.tracing.scalars import Number, depends_on_data
from foldry.frontend.tracing.tracer import BRANCH, IMPLEMENTATIONS, TO_NUMBER, Tracer, implements

_NOT_AN_INTEGER = Failure("ValueError", "cannot make an int of NaN, infinity or 2**63 and more")
_NO_ROWS = Failure("ValueError", "Python's sum of an empty selection is an int: use its sum method")


def _filled_with(value: int) -> Callable[..., Tracer]:
    return lambda shape, dtype=None, order="C", device=None: full(shape, value, np.dtype(dtype))


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C") -> Tracer:
    zeros = full((N, N if M is None else M), 0, np.dtype(dtype))
    return where(height_above_diagonal(zeros.dims) == k, cast(1, zeros.dtype), zeros)


def _taking_lists(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and holds_tracer(args[0]):
            args = (lift(args[0]), *args[1:])
        return original(*args, **kwargs)

    return call


CONSTRUCTORS: dict[Any, Callable[..., Tracer]] = {
    np.zeros: _filled_with(0),
    np.empty: _filled_with(0),
    np.ones: _filled_with(1),
    np.full: full,
    np.eye: _eye,
    np.identity: lambda n, dtype=None: _eye(n, dtype=dtype),
}


def _float(x: Any = 0.0, /) -> Any:
    if isinstance(x, Tracer) and x.weak_type is float:
        return x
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
        x.recording.hand_over(TO_NUMBER)  # Python's has no limit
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


def _extreme(original: Callable[..., Any], beats: np.ufunc, *args: Any, **kwargs: Any) -> Any:
    """The first of equals, and NaN only if it comes first, as in Python."""
    if kwargs or not args:
        return original(*args, **kwargs)
    if len(args) == 1 and isinstance(x := args[0], Tracer) and x.dims:
        if x.ndim > 1 or x.dtype.kind == "c":
            x.demand_value(BRANCH)
        return _extreme_element(x, np.fmax if beats is np.greater else np.fmin)
    items = list(args[0]) if len(args) == 1 else args
    if not any(map(depends_on_data, items)) or any(map(np.ndim, items)):
        return original(items)
    if len({x.__class__ for x in items}) > 1:  # so the result's type is the winner's
        recording.current().hand_over(f"{original.__name__} of numbers of several types")
    best = functools.reduce(functools.partial(_better, beats), items)
    if not isinstance(best, Tracer):
        return best
    if all(type_of(x) is int for x in items):
        return Number(int, *best.parts)
    is_weak = all(any(type_of(x) is kind for kind in PYTHON_NUMBERS) for x in items)
    return _float(best) if is_weak else best.copy()


def _extreme_element(x: Tracer, skipping_nan: np.ufunc) -> Tracer:
    best = skipping_nan.reduce(x)
    return where(x[0] != x[0], x[0], best).copy()


def _sum(items: Any, /, *start: Any, **named: Any) -> Any:
    """Python's loop over an array's rows is a reduction, but its sum of no rows is the int 0."""
    is_array = isinstance(items, Tracer | Selection) and items.ndim > 0
    if not is_array or start or named or (isinstance(items, Tracer) and items.dims[0] == 0):
        return sum(items, *start, **named)
    total = items.sum(0, dtype=INT64 if items.dtype == BOOL else items.dtype)
    if isinstance(items, Tracer):
        return total
    total.recording.hand_over(TO_NUMBER)
    (is_empty,) = (~items.mask.any()).parts
    return Tracer(total.dtype, tuple(fail_if_any(x, is_empty, _NO_ROWS) for x in total.parts))


def _giving_bool(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        return Number(bool, *result.parts) if isinstance(result, Tracer) else result

    return call


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **converting.FUNCTIONS,
    **{vars(np)[name]: _taking_lists(vars(np)[name]) for name in EAGER if name in np.__all__},
    **{original: _giving_bool(original) for original in (np.allclose, np.array_equal)},
    float: _float,
    int: _int,
    sum: _sum,
    max: functools.partial(_extreme, max, np.greater),
    min: functools.partial(_extreme, min, np.less),
    len: lambda x: x.length() if isinstance(x, Selection) else len(x),
}
LIKE = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
_SOFTMAXES = ("logsumexp", "softmax", "log_softmax")
_OPERATORS = {x for name, x in vars(operator).items() if name[:2] == "__" and callable(x)}
_OPERATORS.remove(operator.call)
_KNOWN = {id(x) for x in (*_STAND_INS, *IMPLEMENTATIONS, *_OPERATORS, abs, round, getattr)}


def _is_softmax(fn: Any) -> bool:
    is_named = type(fn) is types.FunctionType and fn.__name__ in _SOFTMAXES
    return is_named and package_of(fn) == "scipy"


def _is_array_method(fn: Any) -> bool:
    is_method = type(fn) is types.MethodDescriptorType
    return is_method and issubclass(fn.__objclass__, np.ndarray | np.generic)


def has_traced_form(fn: Any) -> bool:
    """Whether calling `traced_form` of it on tracers does nothing but trace, or raise."""
    if id(fn) in _KNOWN or type(fn) is np.ufunc or getattr(type(fn), "is_pure", None) is True:
        return True
    is_method = type(fn) is types.MethodDescriptorType and fn.__objclass__ is np.ufunc
    return is_method or _is_array_method(fn) or _is_softmax(fn)


def traced_form(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """What to call with these arguments."""
    name = getattr(fn, "__name__", "")
    _note_order(fn, args, kwargs)
    if (fn is operator.mul or fn is operator.imul) and {list, tuple, str} & set(map(type, args)):
        for x in args:
            if isinstance(x, Tracer) and x.is_scalar and x.dtype.kind in "biu":
                x.demand_value("repeating a sequence by this number")
    is_copy = any(fn is x for x in (Tracer.copy, Tracer.astype, np.ndarray.copy, np.ndarray.astype))
    if is_copy and type(args[0]) is Tracer and not args[0].dims and not args[0].is_scalar:
        method = getattr(Tracer, name) if _is_array_method(fn) else fn
        return lambda *args, **kwargs: as_array(method(*args, **kwargs))
    if _is_softmax(fn) and holds_tracer([*args, *kwargs.values()]):
        return getattr(normalisers, name)  # type: ignore[no-any-return]
    if (fn is operator.getitem or _is_array_method(fn)) and any(map(_holds_data, args)):
        method = "__getitem__" if fn is operator.getitem else name
        if isinstance(args[0], np.ndarray | np.generic):
            return lambda x, *args, **kwargs: getattr(_lifted(x), method)(*args, **kwargs)
    if type(fn) is type and issubclass(fn, np.number) and len(args) == 1 and _holds_data(args[0]):
        return lambda x: cast(lift(x), supported(fn))
    return _STAND_INS.get(fn, fn) if id(fn) in _KNOWN else fn


def _note_order(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Kernels take no notice of a layout that the code asks for, but its results must."""
    order = kwargs.get("order") if fn is not np.reshape and fn is not np.ravel else None
    if order is None and (fn is Tracer.copy or fn is np.ndarray.copy):
        order = args[1] if args[1:] else "C"
    if any(fn is like for like in LIKE) and args and type(x := args[0]) is Tracer:
        order = order if memory_order(x.parts[0], x.recording.orders) == () else "F"
    if type(order) is str and order.upper() in ("C", "F"):
        recording.current().asked_orders.add(order.upper())


def _lifted(x: Any) -> Any:
    return x if isinstance(x, Selection) else lift(x)


def _holds_data(x: Any) -> bool:
    if type(x) is tuple:
        return any(map(_holds_data, x))
    return isinstance(x, Selection) or (
        isinstance(x, Tracer) and (type(x) is Tracer or depends_on_data(x))
    )


@implements(np.ndarray.item)
def _item(x: Tracer, *index: Any) -> Any:
    if index or x.dtype.kind in "bc":
        x.demand_value(TO_NUMBER, "leave out item()")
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
