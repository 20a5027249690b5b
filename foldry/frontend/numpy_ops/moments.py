"""Means and variances."""

from typing import Any

import numpy as np

from foldry import dtypes
from foldry.compiler import ir
from foldry.compiler.ir import Node
from foldry.compiler.reducers import SUM
from foldry.dtypes import BOOL, FLOAT64, INT64, UINT64
from foldry.errors import unsupported
from foldry.frontend.numpy_ops import reductions
from foldry.frontend.numpy_ops.folding import Fold, ask_numpy, cast_first
from foldry.frontend.numpy_ops.ufuncs import fail_if_any
from foldry.frontend.numpy_ops.views import broadcast_to, permuted
from foldry.frontend.tracing.aliasing import deliver
from foldry.frontend.tracing.operands import (
    UNSET,
    check_broadcasts,
    common_type,
    convert,
    is_inexact,
    lift,
    operand,
    promote,
)
from foldry.frontend.tracing.tracer import Parts, Tracer, implements
from foldry.runtime.program import Failure


def _mean(
    original: Any, a: Any, axis: Any, dtype: Any, out: Any, keepdims: Any, where: Any
) -> Tracer:
    x = lift(a)
    result_type = ask_numpy(original, x, axis=axis, dtype=dtype)
    fold = Fold(x, axis, keepdims, where)
    if original is np.nanmean:
        fold.skip_nans(x)
    if is_inexact(result_type) and (is_inexact(x.dtype) or x.itemsize > 4):
        return fold.result(result_type, _centre(fold, cast_first(x, result_type).parts), out)
    if is_inexact(result_type):
        total = fold.exact_sum(x.parts[0])
    else:  # an integer dtype= wraps the sum, and truncates the quotient
        total = ir.cast(fold.exact_sum(convert(x, result_type)[0]), result_type)
    quotient = fold.result(FLOAT64, (ir.cast(total, FLOAT64) / fold.count(FLOAT64),))
    return deliver(promote(quotient, result_type), out)


def _centre(fold: Fold, x: Parts) -> Parts:
    return tuple(fold(SUM, part) / fold.count(part.dtype) for part in x)


def _integer_squares(fold: Fold, x: Node) -> Node:
    """The sum of squared deviations of 8- or 16-bit integers, from one pass of exact sums."""
    total = squares = ir.cast(fold.exact_sum(x), INT64)
    if x.dtype != BOOL:
        wide = ir.cast(x, dtypes.integer(x.dtype.kind, 2 * x.dtype.itemsize))
        squares = ir.cast(fold.exact_sum(wide * wide), INT64)
    # Centre on the integer nearest to the mean, exactly. What is left to take off in floating
    # point is then at most half of the sum, and so nothing cancels.
    count = fold.count(FLOAT64)
    pivot = ir.cast(ir.apply("rint", ir.cast(total, FLOAT64) / ir.maximum(count, 1)), INT64)
    rest = total - pivot * fold.count()
    about_pivot = ir.cast(ir.cast(squares - pivot * (total + rest), UINT64), FLOAT64)
    excess = ir.cast(rest, FLOAT64)
    return about_pivot - excess * excess / count


def _float_squares(fold: Fold, x: Parts, centre: Parts) -> Node:
    """The sum of squared deviations, in the form that the compiler turns into one pass."""
    deviations = [part - middle for part, middle in zip(x, centre, strict=True)]
    real, *imag = (fold(SUM, deviation * deviation) for deviation in deviations)
    return real + imag[0] if imag else real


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
        fold.skip_nans(x)

    has_mean = mean is not UNSET and mean is not None
    if not is_inexact(x.dtype) and x.itemsize <= 2 and not has_mean:
        squares = _integer_squares(fold, x.parts[0])
    else:
        is_complex = x.dtype.kind == "c"
        x = cast_first(x, np.promote_types(result_type, "F") if is_complex else result_type)
        centre = convert(operand(mean), x.dtype) if has_mean else _centre(fold, x.parts)
        check_broadcasts(centre[0].shape, x.dims)
        squares = _float_squares(fold, x.parts, centre)

    freedom = fold.count(squares.dtype)
    if type(ddof) is not int or ddof != 0:
        exact = ir.maximum(fold.count(FLOAT64) - convert(operand(ddof), FLOAT64)[0], 0)
        freedom = ir.cast(exact, squares.dtype)
        if skip_nans:
            freedom = ir.select(freedom > 0, freedom, np.nan)
    spread = squares / freedom
    if original in (np.std, np.nanstd):
        spread = ir.apply("sqrt", spread)
    return fold.result(result_type, convert(Tracer(spread.dtype, (spread,)), result_type), out)


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = UNSET
) -> Any:
    """Weighted mean over the given axes; with `returned`, also the sum of the weights."""
    x = lift(a)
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
