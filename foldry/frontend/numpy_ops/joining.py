"""NumPy's ways to join arrays, which all become one `concatenate` node."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from foldry.abi.program import Failure
from foldry.compiler.ir import composites
from foldry.core.dtypes import BOOL
from foldry.frontend.numpy_ops.folding import cast_first
from foldry.frontend.numpy_ops.indexing import along
from foldry.frontend.numpy_ops.ufuncs import elementwise
from foldry.frontend.numpy_ops.views import (
    at_least,
    broadcast_to,
    expand_dims,
    ravel,
    required,
    resized,
)
from foldry.frontend.tracing.aliasing import deliver
from foldry.frontend.tracing.operands import UNSET, check_casting, common_type, lift, supported
from foldry.frontend.tracing.tracer import Tracer, implements

_EMPTY_PIECE = Failure("ValueError", "an array of a named size must not be empty to be joined")
# Each piece's offset sums the lengths before it, so past this many names numbers are cheaper.
_MOST_NAMES = 16


@implements(np.concatenate)
def _concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tracer:
    given = [ravel(x) if axis is None else lift(x).copy() for x in arrays]
    if not all(x.dims for x in given):
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(0 if axis is None else axis, given[0].ndim)
    if len({(x.ndim, *resized(x.dims, axis, 0)) for x in given}) > 1:
        raise ValueError(
            "all the input array dimensions except for the concatenation axis must match exactly"
        )
    dtype = common_type(*given) if dtype is None else supported(dtype)
    for x in given:
        check_casting(x.dtype, dtype, casting)
    filled = [cast_first(x, dtype) for x in given if x.dims[axis] != 0]
    return deliver(_join(filled, axis) if filled else cast_first(given[0], dtype), out)


def _join(arrays: Sequence[Tracer], axis: int) -> Tracer:
    named = {x.dims[axis] for x in arrays if not isinstance(x.dims[axis], int)}
    if len(named) > _MOST_NAMES:
        arrays[0].recording.reveal(named.pop())
    pieces = (required(x, x.dims[axis] - 1, _EMPTY_PIECE).parts for x in arrays)
    joined = (composites.concatenate(parts, axis) for parts in zip(*pieces, strict=True))
    return Tracer(arrays[0].dtype, tuple(joined))


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Tracer:
    given = [lift(x) for x in arrays]
    if len({x.dims for x in given}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return _concatenate([expand_dims(x, axis) for x in given], axis, out, **options)


@implements(np.vstack)
def _vstack(tup: Any, **options: Any) -> Tracer:
    return _concatenate([at_least(2, x) for x in tup], 0, **options)


@implements(np.hstack)
def _hstack(tup: Any, **options: Any) -> Tracer:
    given = [at_least(1, x) for x in tup]
    return _concatenate(given, min(given[0].ndim - 1, 1), **options)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Tracer:
    return _concatenate([at_least(2, x).T if x.ndim < 2 else x for x in map(lift, tup)], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Tracer:
    return _concatenate([arr, values], axis)


@implements(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = UNSET, append: Any = UNSET) -> Tracer:
    x, order = lift(a), operator.index(n)
    if order == 0:
        return x
    if order < 0:
        raise ValueError(f"order must be non-negative but got {order}")
    if not x.dims:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, x.ndim)
    pieces = [lift(piece) for piece in (prepend, x, append) if piece is not UNSET]
    if len(pieces) > 1:
        edge = resized(x.dims, axis, 1)
        x = _concatenate([p if p.dims else broadcast_to(p, edge) for p in pieces], axis)
    for _ in range(order):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = elementwise(np.not_equal if x.dtype == BOOL else np.subtract, later, earlier)
    return x
