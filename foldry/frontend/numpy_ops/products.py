"""Dot and matrix products, as a multiplication and a sum, so that they fuse like the rest."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from foldry.core import sizes
from foldry.core.errors import unsupported
from foldry.core.sizes import Size
from foldry.frontend.numpy_ops import reductions
from foldry.frontend.numpy_ops.folding import cast_first
from foldry.frontend.numpy_ops.ufuncs import GENERALIZED, loop_types
from foldry.frontend.numpy_ops.views import expand_dims, permuted, ravel
from foldry.frontend.tracing.aliasing import alias, deliver
from foldry.frontend.tracing.operands import UNSET, common_type, lift
from foldry.frontend.tracing.tracer import Tracer, implements

Labels = Sequence[Hashable]

# BLAS is faster past this many multiplications for each element moved, unless they are few in all.
_MOST_REUSE, _SMALL_PRODUCT = 2, 2**14


def _contract(factors: Sequence[Tracer], labels: Sequence[Labels], kept: Labels) -> Tracer:
    """Multiply, matching up the axes of one label, and sum over the labels that are not kept."""
    summed = list(dict.fromkeys(x for own in labels for x in own if x not in kept))
    order = [*kept, *summed]
    dtype = common_type(*(x.copy() for x in factors))
    product, *rest = (
        cast_first(permuted(x, [own.index(y) if y in own else None for y in order]), dtype)
        for x, own in zip(factors, labels, strict=True)
    )
    for factor in rest:
        product = product * factor
    if not summed:
        return product
    if rest and dtype.char in "fdFD":
        moved = sum(
            sizes.product(x) for x in (product.dims[: len(kept)], *(x.dims for x in factors))
        )
        excess = sizes.product(product.dims) - _MOST_REUSE * moved - _SMALL_PRODUCT
        product.recording.hand_over("a large matrix product", excess)
    return reductions.sum(product, tuple(range(len(kept), len(order))), dtype)


def _check_match(name: str, a: Size, b: Size) -> None:
    if a != b:
        raise ValueError(f"{name}: the axes to be summed over differ in size, {a} and {b}")


def _batch(count: int) -> list[Hashable]:
    """Labels for leading axes, which line up from the right as they broadcast."""
    return list(range(-count, 0))


def _factors(ufunc: np.ufunc, a: Any, b: Any, dtype: Any, casting: str) -> tuple[Tracer, Tracer]:
    x, y = lift(a), lift(b)
    if not x.dims or not y.dims:
        raise ValueError(f"{ufunc.__name__}: an operand does not have enough dimensions")
    # NumPy has no loops of its own for bfloat16, and would widen it.
    common = loop_types(np.multiply, (x.dtype, y.dtype), dtype, casting)[-1]
    return cast_first(x, common), cast_first(y, common)


def _matmul(a: Any, b: Any, dtype: Any = None, casting: str = "same_kind", **rest: Any) -> Tracer:
    if rest.keys() - {"order", "subok"}:
        raise unsupported(f"numpy.matmul with {', '.join(rest)}")
    x, y = _factors(np.matmul, a, b, dtype, casting)
    _check_match("matmul", x.dims[-1], y.dims[-min(y.ndim, 2)])
    row, column = ["row"] * (x.ndim > 1), ["column"] * (y.ndim > 1)
    labels = [[*_batch(x.ndim - 2), *row, "inner"], [*_batch(y.ndim - 2), "inner", *column]]
    return _contract([x, y], labels, [*_batch(max(x.ndim, y.ndim) - 2), *row, *column])


@implements(np.linalg.vecdot)
def vecdot(
    x1: Any,
    x2: Any,
    /,
    out: Any = None,
    *,
    axes: Any = UNSET,
    axis: Any = UNSET,
    keepdims: bool = False,
    casting: str = "same_kind",
    order: str = "K",
    dtype: Any = None,
    subok: bool = True,
    signature: Any = None,
) -> Tracer:
    """Dot product along one axis, the last by default, with the first operand conjugated."""
    if axes is not UNSET or signature is not None:
        raise unsupported("numpy.vecdot with axes= or signature=", "use axis= and dtype=")
    axis = -1 if axis is UNSET else axis
    x, y = (_axis_last(z, axis) for z in _factors(np.vecdot, x1, x2, dtype, casting))
    _check_match("vecdot", x.dims[-1], y.dims[-1])
    result = reductions.sum(x.conj() * y, -1, x.dtype)
    return deliver(expand_dims(result, axis) if keepdims else result, out)


def _axis_last(x: Tracer, axis: int) -> Tracer:
    axis = normalize_axis_index(axis, x.ndim)
    return permuted(x, [*range(axis), *range(axis + 1, x.ndim), axis])


GENERALIZED.update(matmul=_matmul, vecdot=vecdot)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    x, y = lift(a), lift(b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    x_axes, y_axes = normalize_axis_tuple(pair[0], x.ndim), normalize_axis_tuple(pair[1], y.ndim)
    y_labels = list(range(x.ndim, x.ndim + y.ndim))
    for x_axis, y_axis in zip(x_axes, y_axes, strict=True):
        _check_match("dot", x.dims[x_axis], y.dims[y_axis])
        y_labels[y_axis] = x_axis
    kept = [label for label in (*range(x.ndim), *y_labels) if label not in x_axes]
    return _contract([x, y], [range(x.ndim), y_labels], kept)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Tracer:
    """Sum of products over the last axis of `a`, and the only or second to last axis of `b`."""
    x, y = lift(a), lift(b)
    return deliver(_tensordot(x, y, (-1, -min(y.ndim, 2)) if x.dims and y.dims else 0), out)


@implements(np.inner)
def _inner(a: Any, b: Any) -> Tracer:
    x, y = lift(a), lift(b)
    return _tensordot(x, y, (-1, -1) if x.dims and y.dims else 0)


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Tracer:
    return dot(ravel(a).conj(), ravel(b))


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Tracer:
    return deliver(_tensordot(ravel(a), ravel(b), 0), out)


@implements(np.einsum)
def _einsum(
    subscripts: Any, *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False
) -> Tracer:
    if not isinstance(subscripts, str):
        raise unsupported("numpy.einsum with lists of axes", "use a string of subscripts")
    factors = [lift(x) if dtype is None else lift(x).astype(dtype) for x in operands]
    np.einsum(subscripts, *(np.ones((1,) * x.ndim) for x in factors))  # for NumPy's errors
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    labels = [_labels(term, x.ndim) for term, x in zip(inputs.split(","), factors, strict=True)]
    if any(len(set(own)) < len(own) for own in labels):
        raise unsupported("numpy.einsum with a subscript repeated in one operand")
    if not arrow:
        once = (x for x, uses in Counter(inputs).items() if uses == 1 and x.isalpha())
        output = "..." + "".join(sorted(once))
    batch_rank = max(sum(isinstance(label, int) for label in own) for own in labels)
    kept = _labels(output, batch_rank + len(output.replace("...", "")))
    result = _contract(factors, labels, kept)
    is_view = len(factors) == 1 and out is None and 0 < result.ndim == factors[0].ndim
    if is_view and result is not factors[0]:
        return alias(factors[0], result.copy())
    return deliver(result, out)


def _labels(term: str, rank: int) -> Labels:
    before, _, after = term.partition("...")
    return [*before, *_batch(rank - len(before) - len(after)), *after]
