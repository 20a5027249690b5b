"""The softmax family, with SciPy's results at infinities, and the norms of neural networks."""

from typing import Any

import numpy as np

from foldry.frontend.numpy_ops import moments, reductions
from foldry.frontend.numpy_ops.conveniences import where
from foldry.frontend.numpy_ops.folding import Fold, ask_numpy
from foldry.frontend.numpy_ops.ufuncs import elementwise, loop_types
from foldry.frontend.numpy_ops.views import expand_dims
from foldry.frontend.tracing.operands import as_inexact, common_type, lift, operand, promote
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
    shift = Tracer(x.real.dtype, (reductions.safe_shift(fold, x.parts[0]),))
    terms = elementwise(np.exp, x - shift)
    total = reductions.sum(terms if b is None else b * terms, fold.axes, keepdims=True)
    if not return_sign:
        return fold.result(x.dtype, (elementwise(np.log, total) + shift).parts)
    results = elementwise(np.log, abs(total)) + shift, elementwise(np.sign, total)
    return tuple(fold.result(result.dtype, result.parts) for result in results)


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
    return scaled if bias is None else scaled + bias


def rms_norm(x: Any, weight: Any = None, *, axis: Any = -1, eps: Any = 1e-6) -> Tracer:
    """`x / sqrt(mean(abs(x) ** 2) + eps) * weight`, with the mean taken over `axis`."""
    values = as_inexact(lift(x))
    squares = (values * values.conj()).real
    scaled = values / elementwise(np.sqrt, moments.mean(squares, axis, keepdims=True) + eps)
    return scaled if weight is None else scaled * weight
