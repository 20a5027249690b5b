"""Means and variances."""

import functools
from typing import Any

import numpy as np

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.elementary.floats import binade, format_of
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.reducers import SUM, CarefulExtreme, Reducer
from foldry.compiler.ir.scaled import ScaledMoments, ScaledSquares
from foldry.core import dtypes
from foldry.core.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops import reductions, times
from foldry.frontend.numpy_ops.folding import Fold, ask_numpy, cast_first
from foldry.frontend.numpy_ops.ufuncs import fail_if_any
from foldry.frontend.numpy_ops.views import broadcast_to, permuted
from foldry.frontend.tracing.aliasing import deliver
from foldry.frontend.tracing.operands import (
    UNSET,
    Times,
    check_broadcasts,
    common_type,
    convert,
    dims_of,
    is_inexact,
    lift,
    operand,
    promote,
    supported,
    working,
)
from foldry.frontend.tracing.tracer import Parts, Tracer, implements

_NEARLY_EQUAL = 2.0**-12  # rounding takes no mean of equal values further than this from them
# A mean's rounding, typically an ulp, adds its square to the variance. That shows in the variance's
# last digits if the deviation is under so many ulps of the mean.
_NARROW_ULPS = 2.0**9


def _mean(
    original: Any, a: Any, axis: Any, dtype: Any, out: Any, keepdims: Any, where: Any
) -> Tracer:
    x = lift(a)
    if isinstance(x, Times):
        where = reductions.without_nat(x, where) if original is np.nanmean else where
        return deliver(times.mean(reductions.reduce, x, axis, dtype, keepdims, where), out)
    result_type = ask_numpy(original, x, axis=axis, dtype=dtype)
    fold = Fold(x, axis, keepdims, where)
    if original is np.nanmean:
        _skip_nans(fold, x, out)
    if is_inexact(result_type) and (is_inexact(x.dtype) or x.itemsize > 4):
        means = tuple(_float_mean(fold, part) for part in cast_first(x, result_type).parts)
        return fold.result(result_type, means, out)
    if is_inexact(result_type):
        total = fold.exact_sum(x.parts[0])
    else:  # an integer dtype= wraps the sum, and truncates the quotient
        total = ir.cast(fold.exact_sum(convert(x, result_type)[0]), result_type)
    quotient = fold.result(FLOAT64, (ir.cast(total, FLOAT64) / fold.count(FLOAT64),))
    return deliver(promote(quotient, result_type), out)


def _skip_nans(fold: Fold, x: Tracer, out: Any) -> None:
    if isinstance(out, Tracer) and is_inexact(x.dtype) and not is_inexact(out.dtype):
        raise TypeError("If a is inexact, then out must be inexact")
    fold.skip_nans(x)


def _rounded_mean(fold: Fold, x: Node) -> Node:
    return fold(SUM, x) / fold.count(x.dtype)


def _float_mean(fold: Fold, x: Node) -> Node:
    """Exact for equal values. One element is nearly always enough to show that they are not."""
    quick = _rounded_mean(fold, x)
    low, high = (fold(CarefulExtreme(op), x) for op in (Op.MIN, Op.MAX))
    gap = abs(low - quick)
    may_be_rounded = ir.equal(low, high) & (gap > 0) & (gap <= abs(quick) * _NEARLY_EQUAL)
    doubt = may_be_rounded | ((low > high) & (abs(quick) > 0))  # or only masked elements so far
    return ir.fallback(doubt, ir.select(ir.equal(low, high), low + 0, quick), quick)


def _integer_squares(fold: Fold, x: Node) -> Node:
    """The sum of squared deviations of 8- or 16-bit integers, from one pass of exact sums."""
    total = squares = ir.cast(fold.exact_sum(x), INT64)
    if x.dtype != BOOL:
        wide = ir.cast(x, dtypes.integer(x.dtype.kind, 2 * x.dtype.itemsize))
        squares = ir.cast(fold.exact_sum(wide * wide), INT64)
    # Centre on the integer nearest to the mean, exactly. What is left to take off in floating
    # point is then at most half of the sum, and so nothing cancels.
    count = fold.count(FLOAT64)
    pivot = ir.cast(ir.apply(Op.RINT, ir.cast(total, FLOAT64) / ir.maximum(count, 1)), INT64)
    rest = total - pivot * fold.count()
    about_pivot = ir.cast(ir.cast(squares - pivot * (total + rest), UINT64), FLOAT64)
    excess = ir.cast(rest, FLOAT64)
    return about_pivot - excess * excess / count


def _float_spread(fold: Fold, x: Parts, freedom: Node, root: bool) -> Node:
    """The variance, or its root."""
    form, count = format_of(x[0]), fold.count(x[0].dtype)
    means = [_rounded_mean(fold, part) for part in x]
    # The compiler turns squares of this form into one pass.
    squares = _squares(fold, tuple(part - mean for part, mean in zip(x, means, strict=True)))
    ulp = 2.0**-form.fraction_bits
    narrow = functools.reduce(ir.maximum, map(abs, means)) * (_NARROW_ULPS * ulp)
    doubt = ~(squares < np.inf) | ((squares < count * narrow * narrow) & ~ir.equal(squares, 0))
    if root:  # squares may have underflowed, unless the mean is too large for such deviations
        tiny = form.smallest_normal
        is_near_0 = functools.reduce(ir.minimum, map(abs, means)) < tiny**0.5 * 2.0**form.precision
        doubt |= (squares < count * tiny) & is_near_0
    unit, scaled = _scaled_squares(fold, x, ScaledMoments())
    doubt &= ~ir.isnan(scaled)  # the first NaN ends the second look
    if root:
        return ir.fallback(doubt, _root(scaled / freedom) * unit, _root(squares / freedom))
    return ir.fallback(doubt, scaled / freedom * unit * unit, squares / freedom)


def root_mean_square(fold: Fold, x: Parts, divisor: Node, eps: Node) -> Node:
    """`sqrt(sum(abs(x) ** 2) / divisor + eps)`, with no overflow or underflow on the way."""
    quick = _squares(fold, x) / divisor + eps
    own, scaled = _scaled_squares(fold, x, ScaledSquares())
    unit = ir.maximum(own, binade(_root(abs(eps))))
    careful = _root(scaled / divisor * (own / unit) * (own / unit) + eps / unit / unit) * unit
    doubt = (quick < format_of(quick).smallest_normal) | ir.equal(quick, np.inf)
    return ir.fallback(doubt, careful, _root(quick))


def _mean_square(fold: Fold, x: Parts, divisor: Node) -> Node:
    quick = _squares(fold, x) / divisor
    unit, scaled = _scaled_squares(fold, x, ScaledSquares())
    return ir.fallback(ir.equal(quick, np.inf), scaled / divisor * unit * unit, quick)


def _squares(fold: Fold, x: Parts) -> Node:
    return functools.reduce(Node.__add__, (fold(SUM, part * part) for part in x))


def _scaled_squares(fold: Fold, x: Parts, reducer: Reducer) -> tuple[Node, Node]:
    """A unit that a complex number's parts share, and their squares in terms of it."""
    sums = [fold.states(reducer, (part,)) for part in x]
    unit = functools.reduce(ir.maximum, (own for own, _ in sums))
    terms = (term if own is unit else term * (own / unit) * (own / unit) for own, term in sums)
    return unit, functools.reduce(Node.__add__, terms)


def _root(x: Node) -> Node:
    return ir.apply(Op.SQRT, x)


def _freedom(fold: Fold, ddof: Any, dtype: DType, skip_nans: bool) -> Node:
    if type(ddof) is int and ddof == 0:
        return fold.count(dtype)
    exact = ir.maximum(fold.count(FLOAT64) - convert(operand(ddof), FLOAT64)[0], 0)
    freedom = ir.cast(exact, dtype)
    return ir.select(freedom > 0, freedom, np.nan) if skip_nans else freedom


def _spread(
    original: Any,
    a: Any,
    axis: Any,
    dtype: Any,
    out: Any,
    ddof: Any,
    keepdims: Any,
    where: Any,
    mean: Any,
    correction: Any,
) -> Tracer:
    x = lift(a)
    skip_nans = original in (np.nanvar, np.nanstd) and is_inexact(x.dtype)
    result_type = ask_numpy(original, x, axis=axis, dtype=dtype)
    if not is_inexact(result_type):
        raise unsupported(f"numpy.{original.__name__} with an integer dtype")
    if correction is not UNSET:
        if ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = correction
    fold = Fold(x, axis, keepdims, where)
    if skip_nans:
        _skip_nans(fold, x, out)

    has_mean, root = mean is not UNSET and mean is not None, original in (np.std, np.nanstd)
    if has_mean:  # a wider mean widens the subtraction, and the result unless NaNs are skipped
        check_broadcasts(dims_of(centre := operand(mean)), x.dims)
        x = (x if is_inexact(x.dtype) else promote(x, result_type)) - centre
        if dtype is None and not skip_nans:
            result_type = dtypes.component(x.dtype)
    if not is_inexact(x.dtype) and x.itemsize <= 2:
        spread = _integer_squares(fold, x.parts[0]) / _freedom(fold, ddof, FLOAT64, skip_nans)
        spread = _root(spread) if root else spread
    else:
        is_complex = x.dtype.kind == "c"
        x = cast_first(x, np.promote_types(result_type, "F") if is_complex else result_type)
        freedom = _freedom(fold, ddof, working(x.dtype), skip_nans)
        if not has_mean:
            spread = _float_spread(fold, x.parts, freedom, root)
        elif root:
            spread = root_mean_square(fold, x.parts, freedom, ir.const(0, freedom.dtype))
        else:
            spread = _mean_square(fold, x.parts, freedom)
    return fold.result(result_type, convert(Tracer(spread.dtype, (spread,)), result_type), out)


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = UNSET
) -> Any:
    """Weighted mean over the given axes; with `returned`, also the sum of the weights."""
    x = lift(a)
    supported(x.dtype)  # unlike numpy.mean, this takes no times
    fold = Fold(x, axis, keepdims)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        count = fold.result(INT64, (fold.count(),))
        return (result, promote(count, result.dtype)) if returned else result

    w = _aligned_weights(lift(weights), x, axis, fold)
    dtype = common_type(x, w)
    dtype = dtype if is_inexact(x.dtype) else np.promote_types(dtype, FLOAT64)
    x, w = promote(x, dtype), promote(w, dtype)
    scale = reductions.sum(w, fold.axes, keepdims=keepdims)
    failure = Failure("ZeroDivisionError", "Weights sum to zero, can't be normalized")
    quotient = reductions.sum(x * w, fold.axes, keepdims=keepdims) / scale
    is_zero = (scale == 0).parts[0]
    result = Tracer(dtype, tuple(fail_if_any(part, is_zero, failure) for part in quotient.parts))
    return (result, broadcast_to(scale, result.dims).copy()) if returned else result


def _aligned_weights(weights: Tracer, x: Tracer, axis: Any, fold: Fold) -> Tracer:
    if weights.dims == x.dims:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    if weights.dims != tuple(x.dims[axis] for axis in fold.axes):
        raise ValueError(
            "Shape of weights must be consistent with shape of a along specified axis."
        )
    places = {axis: place for place, axis in enumerate(fold.axes)}
    return permuted(weights, [places.get(axis) for axis in range(x.ndim)])


@implements(np.mean)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    *,
    where: Any = UNSET,
) -> Tracer:
    """Mean of the elements over the given axes."""
    return _mean(np.mean, a, axis, dtype, out, keepdims, where)


@implements(np.nanmean)
def nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    *,
    where: Any = UNSET,
) -> Tracer:
    """Mean of the elements that are not NaN."""
    return _mean(np.nanmean, a, axis, dtype, out, keepdims, where)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = UNSET,
    *,
    where: Any = UNSET,
    mean: Any = UNSET,
    correction: Any = UNSET,
) -> Tracer:
    """Variance of the elements over the given axes."""
    return _spread(np.var, a, axis, dtype, out, ddof, keepdims, where, mean, correction)


@implements(np.std)
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = UNSET,
    *,
    where: Any = UNSET,
    mean: Any = UNSET,
    correction: Any = UNSET,
) -> Tracer:
    """Standard deviation of the elements over the given axes."""
    return _spread(np.std, a, axis, dtype, out, ddof, keepdims, where, mean, correction)


@implements(np.nanvar)
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = UNSET,
    *,
    where: Any = UNSET,
    mean: Any = UNSET,
    correction: Any = UNSET,
) -> Tracer:
    """Variance of the elements that are not NaN."""
    return _spread(np.nanvar, a, axis, dtype, out, ddof, keepdims, where, mean, correction)


@implements(np.nanstd)
def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = UNSET,
    *,
    where: Any = UNSET,
    mean: Any = UNSET,
    correction: Any = UNSET,
) -> Tracer:
    """Standard deviation of the elements that are not NaN."""
    return _spread(np.nanstd, a, axis, dtype, out, ddof, keepdims, where, mean, correction)
