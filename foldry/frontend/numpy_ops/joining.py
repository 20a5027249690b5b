"""Joining arrays: each element of the result selects among the pieces, by its position."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import Node, graph
from foldry.compiler.ir.reducers import pairwise
from foldry.core import sizes
from foldry.core.dtypes import BOOL, INT64
from foldry.core.sizes import Size
from foldry.frontend.numpy_ops.folding import cast_first
from foldry.frontend.numpy_ops.indexing import MOST_GATHERED, along, clamp, counter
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
from foldry.frontend.tracing.tracer import Parts, Tracer, implements

_EMPTY_PIECE = Failure("ValueError", "an array of a named size must not be empty to be joined")


class _Piece(NamedTuple):
    parts: Parts
    end: Node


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
    shape = resized(arrays[0].dims, axis, sum(x.dims[axis] for x in arrays))
    # Each element of the result reads every piece that is not a broadcast.
    reads = sum(sizes.product(x.dims) != 1 for x in arrays) * sizes.product(shape)
    arrays[0].recording.hand_over("joining large arrays", reads - MOST_GATHERED)
    indices = [counter(shape, other) for other in range(len(shape))]
    position = indices[axis]
    pieces = []
    start: Size = 0
    for number, x in enumerate(arrays, 1):
        length = x.dims[axis]
        parts = required(x, length - 1, _EMPTY_PIECE).parts
        if length != 1:  # or else it broadcasts
            indices[axis] = clamp(position - graph.size_value(start), length)
            parts = tuple(graph.gather(part, indices) for part in parts)
        start += length
        # The bounds in a stack follow from the code alone, and need not be launch arguments.
        end = ir.const(number, INT64) if start == number else graph.size_value(start)
        pieces.append(_Piece(parts, end))

    def choose(first: _Piece, second: _Piece) -> _Piece:
        pairs = zip(first.parts, second.parts, strict=True)
        return _Piece(tuple(ir.select(position < first.end, *pair) for pair in pairs), second.end)

    joined = pairwise(pieces, choose).parts
    return Tracer(arrays[0].dtype, tuple(graph.broadcast_to(part, shape) for part in joined))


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
