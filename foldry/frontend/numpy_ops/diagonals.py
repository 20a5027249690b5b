"""The diagonals and triangles of matrices."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from foldry.compiler.ir import graph
from foldry.compiler.ir.graph import Source
from foldry.core import sizes
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape
from foldry.frontend.numpy_ops.conveniences import where
from foldry.frontend.numpy_ops.indexing import positions
from foldry.frontend.numpy_ops.rearranging import pad
from foldry.frontend.numpy_ops.views import broadcast_to, read_only, rearranged
from foldry.frontend.tracing.aliasing import assign, deliver, writable
from foldry.frontend.tracing.operands import as_element_of, cast, lift
from foldry.frontend.tracing.tracer import Tracer, implements


def height_above_diagonal(shape: Shape) -> Tracer:
    return positions(shape, 1) - positions(shape, 0)


def _diagonals(m: Any) -> tuple[Tracer, Tracer]:
    """The matrices, in which a vector is each row, and the heights of their elements."""
    x = lift(m)
    x = broadcast_to(x, x.dims * 2) if x.ndim == 1 else x
    if not x.ndim:
        raise TypeError("a triangle needs an array with at least one axis")
    return x, height_above_diagonal(x.dims[-2:])


@implements(np.tril)
def _tril(m: Any, k: Any = 0) -> Tracer:
    x, above = _diagonals(m)
    return where(above <= k, x, cast(0, x.dtype))


@implements(np.triu)
def _triu(m: Any, k: Any = 0) -> Tracer:
    x, above = _diagonals(m)
    return where(above >= k, x, cast(0, x.dtype))


@implements(np.diagonal)
def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tracer:
    x, shift = lift(a), operator.index(offset)
    if x.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    axes = normalize_axis_tuple((axis1, axis2), x.ndim)
    starts = dict(zip(axes, (max(-shift, 0), max(shift, 0)), strict=True))
    length = sizes.maximum(sizes.minimum(*(x.dims[axis] - starts[axis] for axis in axes)), 0)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (*(x.dims[axis] for axis in others), length)
    sources = [
        Source(len(others), starts[axis]) if axis in axes else Source(others.index(axis))
        for axis in range(x.ndim)
    ]
    return read_only(rearranged(x, lambda part: graph.view(part, shape, sources)))


@implements(np.trace)
def _trace(
    a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Tracer:
    return deliver(_diagonal(a, offset, axis1, axis2).sum(-1, dtype), out)


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Tracer:
    x, shift = lift(v), operator.index(k)
    if x.ndim == 2:
        return _diagonal(x, shift)
    if x.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    rows, above = _diagonals(pad(x, (max(shift, 0), max(-shift, 0))))
    return where(above == shift, rows, cast(0, x.dtype))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = writable(a)
    value = as_element_of(val, x.dtype)
    if value.dims and value.memory and x.memory and value.memory.aliases is x.memory.aliases:
        # NumPy goes element by element here, and would read some that it had just written.
        raise unsupported("filling a diagonal from a view of the same array", "give it a copy")
    if x.ndim != 2 or wrap or (value.dims and x.dims != value.dims * 2):
        raise unsupported("this use of numpy.fill_diagonal", "use numpy.where")
    assign(x, value, (_diagonals(x)[1] == 0).parts[0])
