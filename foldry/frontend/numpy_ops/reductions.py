"""Reductions that fold one operation: `ufunc.reduce`, and the functions that are names for it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.elementary.floats import format_of
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.reducers import (
    AND,
    ARGMAX,
    ARGMIN,
    MAX,
    MIN,
    OR,
    PRODUCT,
    SUM,
    XOR,
    ArgExtreme,
    ComplexExtreme,
    LogSumExpRest,
    Plain,
)
from foldry.compiler.ir.scaled import FlushedProduct, ScaledProduct, multiply
from foldry.core.dtypes import BOOL, INT64, UINT8
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops import times
from foldry.frontend.numpy_ops.arithmetic import isfinite
from foldry.frontend.numpy_ops.folding import Fold, ask_numpy, cast_first
from foldry.frontend.numpy_ops.ufuncs import elementwise, fail_if_any
from foldry.frontend.tracing.aliasing import deliver
from foldry.frontend.tracing.operands import (
    UNSET,
    Times,
    cast,
    is_inexact,
    lift,
    mask_of,
    operand,
    promote,
    rounded,
    truth,
)
from foldry.frontend.tracing.tracer import Parts, Tracer, implements

_Folder: TypeAlias = Callable[[Fold, Parts], Parts]

_NAT = np.array(["NaT"], "m8[s]")
_SKIPS_NAT = not np.isnat(np.nansum(_NAT))  # before NumPy 2.6, only nanmax and nanmin do


def without_nat(x: Times, where: Any = True) -> Any:
    """The `where` that a nan-function of times amounts to."""
    if not _SKIPS_NAT:
        return where
    is_time, mask = x.ticks != _NAT.view(INT64)[0], mask_of(where, x.dims)
    return is_time if mask is None else Tracer(BOOL, (is_time.parts[0] & mask,))


def _bitwise(reducer: Plain) -> _Folder:
    return lambda fold, x: fold.states(reducer, x)


def _total(fold: Fold, x: Parts) -> Parts:
    return tuple(fold(OR if part.dtype == BOOL else SUM, part) for part in x)


def _product(fold: Fold, x: Parts, start: Parts | None = None) -> Parts:
    """Only floats take a `start`, which may bring their product back into range."""
    if x[0].dtype.kind != "f":
        return fold.states(AND if x[0].dtype == BOOL else PRODUCT, x)
    flushed, scaled = FlushedProduct(), ScaledProduct()
    quick, state = fold.states(flushed, x), fold.states(scaled, x)
    doubt = ~(truth(*quick) & isfinite(quick[0]) & isfinite(quick[-1]))
    if start is not None:
        doubt |= abs(quick[0]) + abs(quick[-1]) < 2 * format_of(x[0]).smallest_normal
        quick, state = multiply(start, quick), scaled.combine(scaled.lift(start, start[0]), state)
    return tuple(ir.fallback(doubt, *pair) for pair in zip(scaled.value(state), quick, strict=True))


def _extreme(reducer: Plain, fold: Fold, x: Parts) -> Parts:
    if x[0].dtype == BOOL:
        return fold.states(OR if reducer is MAX else AND, x)
    if len(x) == 1:
        return fold.states(reducer, x)
    return fold.states(ComplexExtreme(largest=reducer is MAX), (*_ranked(x), x[0]))


def _ranked(x: Parts) -> Parts:
    """Complex numbers are ordered by real part, then by imaginary part. NaN in either spreads."""
    return x if len(x) == 1 else (ir.select(ir.isnan(x[1]), np.nan, x[0]), x[1])


def _extreme_or_nan(reducer: Plain) -> _Folder:
    def extreme_or_nan(fold: Fold, x: Parts) -> Parts:
        extreme = _extreme(reducer, fold, x)
        if x[0].dtype.kind != "f":
            return extreme
        return tuple(ir.select(fold.count() > 0, part, np.nan) for part in extreme)

    return extreme_or_nan


def safe_shift(fold: Fold, x: Node) -> Node:
    """What to subtract before exponentiating: the maximum, or 0 where that is not finite."""
    top = fold(MAX, x)
    return ir.select(isfinite(top), top, 0)


def log_total(fold: Fold, x: Parts) -> Parts:
    """`log(sum(exp(x)))` of real numbers."""
    shift = safe_shift(fold, x[0])
    total = fold(SUM, ir.apply(Op.EXP, x[0] - shift))
    # Only in a small result do the digits show that a total near 1 has lost.
    doubt = (abs(shift) < 0.25) & (total < 1.25)
    return (ir.fallback(doubt, fold(LogSumExpRest(), x[0]), ir.apply(Op.LOG, total) + shift),)


_FOLDS: dict[np.ufunc, _Folder] = {
    np.add: _total,
    np.multiply: _product,
    np.maximum: lambda fold, x: _extreme(MAX, fold, x),
    np.minimum: lambda fold, x: _extreme(MIN, fold, x),
    np.fmax: _extreme_or_nan(MAX),
    np.fmin: _extreme_or_nan(MIN),
    np.logaddexp: log_total,
    **dict.fromkeys((np.logical_and, np.bitwise_and), _bitwise(AND)),
    **dict.fromkeys((np.logical_or, np.bitwise_or), _bitwise(OR)),
    **dict.fromkeys((np.logical_xor, np.bitwise_xor), _bitwise(XOR)),
}


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = UNSET,
    where: Any = True,
    *,
    skip_nans: bool = False,
) -> Tracer:
    if ufunc not in _FOLDS:
        raise unsupported(f"numpy.{ufunc.__name__}.reduce")
    x = lift(a)
    if isinstance(x, Times):
        where = without_nat(x, where) if skip_nans else where
        return deliver(times.reduce(reduce, ufunc, x, axis, dtype, keepdims, initial, where), out)
    result_type = ask_numpy(ufunc.reduce, x, axis=axis, dtype=dtype)
    fold = Fold(x, axis, keepdims, where)
    has_initial = initial is not UNSET and initial is not None
    needs_element = initial is None or (ufunc.identity is None and not has_initial)
    if needs_element and fold.mask is not None:
        raise ValueError(
            f"reduction operation '{ufunc.__name__}' does not have an identity, "
            "so to use a where mask one has to specify 'initial'"
        )
    if skip_nans or ufunc in (np.fmax, np.fmin):
        fold.skip_nans(x)
    start = cast(operand(initial), result_type) if has_initial else None
    if start is not None and start.dims:
        raise ValueError("initial must be a single number")
    values = cast_first(x, result_type).parts
    if start is not None and ufunc is np.multiply and is_inexact(result_type):
        return fold.result(result_type, _product(fold, values, start.parts), out)
    parts = _FOLDS[ufunc](fold, values)
    if needs_element:
        message = f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
        parts = tuple(fold.unless_empty(part, message) for part in parts)
    result = fold.result(result_type, parts)
    return deliver(result if start is None else elementwise(ufunc, start, result), out)


@implements(np.ufunc.reduce)
def _ufunc_reduce(ufunc: np.ufunc, a: Any, axis: Any = 0, out: Any = (None,), **rest: Any) -> Any:
    return reduce(ufunc, a, axis, out=out[0], **rest)


def _arg_extreme(
    reducer: ArgExtreme, a: Any, axis: Any, out: Any, keepdims: Any, *, skip_nans: bool = False
) -> Tracer:
    x, where, missing = rounded(lift(a)), True, "NaN"
    if isinstance(x, Times):
        where, missing = without_nat(x) if skip_nans else True, "NaT"
        x = times.ranked(x, nat_is_largest=reducer.largest)
    ask_numpy(np.nanargmax if skip_nans else np.argmax, x, axis=axis)
    fold = Fold(x, axis, keepdims, where)
    if skip_nans:
        fold.skip_nans(x)
    keys = (ir.cast(x.parts[0], UINT8),) if x.dtype == BOOL else _ranked(x.parts)
    (index,) = fold.states(reducer, keys)
    name = "argmax" if reducer.largest else "argmin"
    index = fold.unless_empty(index, f"attempt to get {name} of an empty sequence")
    if fold.mask is not None:
        all_nan = ir.equal(fold.count(), 0)
        index = fail_if_any(
            index, all_nan, Failure("ValueError", f"All-{missing} slice encountered")
        )
    return fold.result(INT64, (index,), out)


@implements(np.sum)
def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Sum of the elements over the given axes."""
    return reduce(np.add, a, axis, dtype, out, keepdims, initial, where)


@implements(np.nansum)
def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Sum of the elements that are not NaN."""
    return reduce(np.add, a, axis, dtype, out, keepdims, initial, where, skip_nans=True)


@implements(np.prod)
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Product of the elements over the given axes."""
    return reduce(np.multiply, a, axis, dtype, out, keepdims, initial, where)


@implements(np.nanprod)
def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Product of the elements that are not NaN."""
    return reduce(np.multiply, a, axis, dtype, out, keepdims, initial, where, skip_nans=True)


@implements(np.max, np.amax)
def max(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Largest element over the given axes; NaN if there is one."""
    return reduce(np.maximum, a, axis, None, out, keepdims, initial, where)


@implements(np.nanmax)
def nanmax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Largest element that is not NaN; NaN if there is none."""
    return reduce(np.fmax, a, axis, None, out, keepdims, initial, where)


@implements(np.min, np.amin)
def min(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Smallest element over the given axes; NaN if there is one."""
    return reduce(np.minimum, a, axis, None, out, keepdims, initial, where)


@implements(np.nanmin)
def nanmin(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> Tracer:
    """Smallest element that is not NaN; NaN if there is none."""
    return reduce(np.fmin, a, axis, None, out, keepdims, initial, where)


@implements(np.argmax)
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = UNSET) -> Tracer:
    """Index of the first largest element, or of the first NaN."""
    return _arg_extreme(ARGMAX, a, axis, out, keepdims)


@implements(np.nanargmax)
def nanargmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = UNSET) -> Tracer:
    """Index of the first largest element that is not NaN."""
    return _arg_extreme(ARGMAX, a, axis, out, keepdims, skip_nans=True)


@implements(np.argmin)
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = UNSET) -> Tracer:
    """Index of the first smallest element, or of the first NaN."""
    return _arg_extreme(ARGMIN, a, axis, out, keepdims)


@implements(np.nanargmin)
def nanargmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = UNSET) -> Tracer:
    """Index of the first smallest element that is not NaN."""
    return _arg_extreme(ARGMIN, a, axis, out, keepdims, skip_nans=True)


@implements(np.all)
def all(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = UNSET, *, where: Any = UNSET
) -> Tracer:
    """Whether every element over the given axes is true."""
    return reduce(np.logical_and, a, axis, BOOL, out, keepdims, where=where)


@implements(np.any)
def any(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = UNSET, *, where: Any = UNSET
) -> Tracer:
    """Whether some element over the given axes is true."""
    return reduce(np.logical_or, a, axis, BOOL, out, keepdims, where=where)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tracer:
    """Number of elements that are not zero."""
    return sum(promote(lift(a), BOOL), axis, keepdims=keepdims)


@implements(*[getattr(np, name) for name in ["minmax"] if hasattr(np, name)])  # from NumPy 2.6
def minmax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    initial: Any = UNSET,
    where: Any = UNSET,
) -> tuple[Tracer, Tracer]:
    """The smallest and the largest element, in one pass. `out` is a pair, and `initial` may be."""
    (low_out, high_out), (low, high) = in_pairs(out, initial)
    x = lift(a)
    # Both are found before either is written, since an `out` may overlap `a`.
    smallest = min(x, axis, None, keepdims, low, where)
    largest = max(x, axis, None, keepdims, high, where)
    return deliver(smallest, low_out), deliver(largest, high_out)


def in_pairs(out: Any, initial: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """These arguments of `minmax`, each for the minimum and then for the maximum."""
    if out is not None and not isinstance(out, tuple):
        raise TypeError("out must be a tuple of two arrays")
    outs = (None, None) if out is None else out
    return outs, initial if isinstance(initial, tuple) else (initial, initial)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = UNSET) -> Tracer:
    """The largest element less the smallest."""
    smallest, largest = minmax(a, axis, keepdims=keepdims)
    if isinstance(smallest, Times) and isinstance(largest, Times):
        return deliver(times.span(smallest, largest), out)
    return deliver(largest - smallest, out)
