"""The softmax family, with SciPy's results at infinities, and the norms of neural networks."""

from typing import Any

import numpy as np

from foldry.core import dtypes
from foldry.frontend.numpy_ops import moments, reductions
from foldry.frontend.numpy_ops.conveniences import where
from foldry.frontend.numpy_ops.folding import Fold, ask_numpy
from foldry.frontend.numpy_ops.ufuncs import elementwise, loop_types
from foldry.frontend.numpy_ops.views import expand_dims
from foldry.frontend.tracing.operands import (
    as_inexact,
    common_type,
    convert,
    lift,
    operand,
    promote,
    type_of,
    widened,
    working,
)
from foldry.frontend.tracing.tracer import Tracer


def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False
) -> Any:
    """`log(sum(b * exp(a)))` without overflow; `return_sign` splits off the sign of the sum."""
    x = operand(a)
    if b is not None:
        b = operand(b)
        x = where(b == 0, -np.inf, as_inexact(promote(x, common_type(x, b))))
    x = as_inexact(lift(x))
    x = x if x.dims else expand_dims(x, 0)
    ask_numpy(np.sum, x, axis=axis)
    fold = Fold(x, axis, keepdims)
    if b is None and not return_sign and x.dtype.kind != "c":
        return fold.result(x.dtype, reductions.log_total(fold, x.parts))
    results = _weighted_log_total(fold, widened(x), b, return_sign)
    types = dtypes.component(x.dtype) if return_sign else x.dtype, x.dtype
    logarithm, sign = (fold.result(t, y.parts) for t, y in zip(types, results, strict=True))
    return (logarithm, sign) if return_sign else logarithm


def _weighted_log_total(fold: Fold, x: Tracer, weights: Any, signed: bool) -> tuple[Tracer, Tracer]:
    """The logarithm, of the total's magnitude if `signed`, and the total's sign."""
    shift = Tracer(x.real.dtype, (reductions.safe_shift(fold, x.parts[0]),))
    terms = elementwise(np.exp, x - shift)
    if x.dtype.kind == "c":  # a term of no magnitude is 0, even if its phase is not finite
        terms = where(x.real == -np.inf, 0, terms)
    if weights is not None:  # a complex infinity times 1 would be NaN
        terms = promote(weights * terms, x.dtype)
    # The terms at the maximum are added apart, or they would absorb the smallest.
    is_top = x.real == shift
    top, rest = (
        reductions.sum(terms, fold.axes, keepdims=True, where=m) for m in (is_top, ~is_top)
    )
    total, ratio = top + rest, rest / top
    growth = ratio.real * (2 + ratio.real) + ratio.imag * ratio.imag  # of the squared magnitude
    near_top = elementwise(np.log, abs(top)) + elementwise(np.log1p, growth) / 2
    logarithm = elementwise(np.log, abs(total) if signed else total)
    is_near = (abs(ratio) < 0.5) & elementwise(np.isfinite, logarithm)
    real = where(is_near, near_top, logarithm.real) + shift
    return Tracer(logarithm.dtype, (*real.parts, *logarithm.parts[1:])), elementwise(np.sign, total)


def _logits(x: Any) -> Tracer:
    logits = lift(x)
    return promote(logits, loop_types(np.exp, (logits.dtype,))[0])


def softmax(x: Any, axis: Any = None) -> Tracer:
    """`exp(x) / sum(exp(x))` over the given axes, without overflow."""
    logits = _logits(x)
    terms = elementwise(np.exp, logits - reductions.max(logits.real, axis, keepdims=True))
    return terms / reductions.sum(terms, axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Tracer:
    """The logarithm of `softmax`, accurate even where one element has nearly all the weight."""
    logits = _logits(x)
    return promote(_log_softmax(widened(logits), axis), logits.dtype)


def _log_softmax(logits: Tracer, axis: Any) -> Tracer:
    top = reductions.max(logits.real, axis, keepdims=True)
    shifted = logits - where(elementwise(np.isfinite, top), top, 0)
    terms = elementwise(np.exp, shifted)
    if logits.dtype.kind == "c":
        return shifted - elementwise(np.log, reductions.sum(terms, axis, keepdims=True))
    # The largest terms are exactly 1. They are counted apart, or they would absorb the smallest.
    is_top = shifted == 0
    ties = reductions.sum(promote(is_top, logits.dtype), axis, keepdims=True)
    rest = reductions.sum(where(is_top, 0, terms), axis, keepdims=True)
    return shifted - elementwise(np.log1p, rest + (ties - 1))


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: Any = -1, eps: Any = 1e-5
) -> Tracer:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with the moments taken over `axis`."""
    x = as_inexact(lift(x))
    scaled = rms_norm(x - moments.mean(x, axis, keepdims=True), weight, axis=axis, eps=eps)
    return scaled if bias is None else _keeping_type(np.add, scaled, bias)


def rms_norm(x: Any, weight: Any = None, *, axis: Any = -1, eps: Any = 1e-6) -> Tracer:
    """`x / sqrt(mean(abs(x) ** 2) + eps) * weight`, with the mean taken over `axis`."""
    values = as_inexact(lift(x))
    ask_numpy(np.mean, values, axis=axis)
    fold, dtype = Fold(values, axis, keepdims=True), working(values.dtype)
    (floor,) = convert(operand(eps), dtype)
    if floor.shape:
        raise ValueError("eps must be a single number")
    root = moments.root_mean_square(fold, values.parts, fold.count(dtype), floor)
    scaled = Tracer(values.dtype, tuple(part / root for part in values.parts))
    return scaled if weight is None else _keeping_type(np.multiply, scaled, weight)


def _keeping_type(ufunc: np.ufunc, x: Tracer, other: Any) -> Tracer:
    """Before ml_dtypes 0.7, a Python float would turn bfloat16 into float32."""
    return elementwise(
        ufunc, x, promote(other, x.dtype) if type_of(operand(other)) is float else other
    )
