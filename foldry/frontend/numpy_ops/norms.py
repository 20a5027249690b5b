"""Norms that neither overflow nor underflow on the way to a result that fits."""

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.reducers import MAX, MIN, SUM
from foldry.core import dtypes
from foldry.core.dtypes import FLOAT16, FLOAT64
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops import reductions
from foldry.frontend.numpy_ops.arithmetic import constant_power
from foldry.frontend.numpy_ops.folding import Fold, ask_numpy, cast_first
from foldry.frontend.numpy_ops.views import squeeze
from foldry.frontend.tracing.operands import UNSET, as_inexact, lift, rounded, truth, working
from foldry.frontend.tracing.tracer import Tracer, implements

# Scaled by this, the squares of the largest float64 values, or of the smallest, are all normal.
_SCALE = 2.0**600
_LARGE = 2.0**400  # the squares of smaller values do not count beside a sum that overflows
_TINY_SUM = 2.0**-900  # squares that underflowed do not count in a larger sum


def sum_of_squares(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = UNSET,
    *,
    where: Any = UNSET,
) -> Tracer:
    """Sum of the squared magnitudes, with integers widened as in `sum` before they are squared."""
    x = lift(a)
    real_type = dtypes.component(ask_numpy(np.sum, x, axis=axis, dtype=dtype))
    components = (cast_first(Tracer(dtypes.component(x.dtype), (p,)), real_type) for p in x.parts)
    squares = functools.reduce(operator.add, (part * part for part in components))
    return reductions.sum(squares, axis, real_type, out, keepdims, where=where)


def _euclidean(fold: Fold, x: Tracer) -> Node:
    def root_of_squares(parts: list[Node]) -> Node:
        return ir.apply(Op.SQRT, functools.reduce(operator.add, (fold(SUM, p * p) for p in parts)))

    if x.dtype == FLOAT16:
        return root_of_squares(list(x.parts))
    plain = root_of_squares([ir.cast(part, FLOAT64) for part in x.parts])
    if working(x.dtype) != FLOAT64:
        return plain
    # Three sibling sums, so one pass. Ordinary values stay out of the one that is scaled down,
    # where their squares would underflow, which is slow.
    large = root_of_squares([ir.select(abs(p) > _LARGE, p, 0) * (1 / _SCALE) for p in x.parts])
    small = root_of_squares([part * _SCALE for part in x.parts])
    unless_overflowed = ir.select(plain < _TINY_SUM**0.5, small * (1 / _SCALE), plain)
    return ir.select(ir.equal(plain, np.inf), large * _SCALE, unless_overflowed)


def _power(x: Node, exponent: float) -> Node:
    return constant_power(x, exponent) or ir.apply(Op.POW, x, graph.literal(exponent, x.dtype))


def _p_norm(fold: Fold, x: Tracer, order: float) -> Node:
    if order == 2:
        return _euclidean(fold, x)
    if order == 0:
        return fold.exact_sum(truth(*rounded(x).parts))
    (magnitude,) = abs(x).parts
    if order == 1:
        return fold(SUM, magnitude)
    dominant = ir.maximum(fold(MAX, magnitude), 0) if order > 0 else fold(MIN, magnitude)
    if order == np.inf:
        return dominant
    if order == -np.inf:
        message = "zero-size array to reduction operation minimum which has no identity"
        return fold.unless_empty(dominant, message)
    # Relative to the dominant element, no term is above 1.
    unit = ir.select((dominant > 0) & (dominant < np.inf), dominant, 1)
    total = ir.cast(fold(SUM, _power(magnitude / unit, order)), FLOAT64)
    return _power(total, 1 / order) * ir.cast(unit, FLOAT64)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Tracer:
    """The p-norm of the elements over the given axes."""
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    x = as_inexact(lift(x))
    fold = Fold(x, None if axis is None else normalize_axis_tuple(axis, x.ndim), keepdims)
    dtype = dtypes.component(x.dtype)
    length = _p_norm(fold, x, 2 if ord is None else float(ord))
    return fold.result(dtype, (ir.cast(length, working(dtype)),))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Tracer:
    """Vector norm over one axis, or matrix norm over two: Frobenius, 1 or infinity."""
    x = lift(x)
    if axis is None and ord is None:
        return vector_norm(x, keepdims=keepdims)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or (isinstance(ord, str) and ord in ("fro", "f")):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    order = ord if isinstance(ord, str) else float(ord)
    if order in ("nuc", 2, -2):
        raise unsupported(f"the matrix norm of order {order}", "it needs singular values")
    if order not in (1, -1, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    summed, compared = axes if order in (1, -1) else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=compared, keepdims=True, ord=float(order) * np.inf)
    return result if keepdims else squeeze(result, axes)
