"""Covariances, integrals, derivatives and the like, as arithmetic on slices and reductions."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from foldry.abi.program import Failure
from foldry.core.dtypes import FLOAT64
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops.conveniences import where
from foldry.frontend.numpy_ops.indexing import along, positions, size_tracer
from foldry.frontend.numpy_ops.views import at_least, expand_dims, required, squeeze
from foldry.frontend.tracing.operands import as_inexact, common_type, lift, promote, supported
from foldry.frontend.tracing.tracer import Tracer, implements

_TOO_SHORT = Failure("ValueError", "a numerical gradient needs at least 2 elements along its axis")


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tracer:
    if fweights is not None or aweights is not None:
        raise unsupported("numpy.cov with weights", "write it out with numpy.average")
    given = [lift(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ValueError("m and y can have at most 2 dimensions")
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    dtype = np.result_type(common_type(*given), FLOAT64) if dtype is None else supported(dtype)
    first, *second = (promote(at_least(2, x), dtype) for x in given)
    rows = [first.T if not rowvar and given[0].ndim != 1 else first]
    rows += [x.T if not rowvar and x.dims[0] != 1 else x for x in second]
    x = lift(np.concatenate(rows)) if second else rows[0]
    centred = x - x.mean(1, keepdims=True)
    count = size_tracer(x.dims[1])
    freedom = (count - (int(not bias) if ddof is None else int(ddof))).clip(0)
    result = promote((expand_dims(centred, 1) * centred.conj()).sum(-1) / freedom, dtype)
    # With one variable, NumPy drops both axes. So a named number of them is refused here.
    return squeeze(result)


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c: Any = _cov(x, y, rowvar, dtype=dtype)
    if c.dtype.kind == "c":
        raise unsupported("numpy.corrcoef of complex numbers")
    if not c.ndim:
        return c / c
    spread = np.sqrt(c.diagonal())
    return (c / spread[:, None] / spread).clip(-1, 1)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Tracer:
    values = lift(y)
    if x is not None:
        points = lift(x)
        if points.ndim == 1:
            axis = normalize_axis_index(axis, values.ndim)
            points = expand_dims(points, [i for i in range(values.ndim) if i != axis])
        dx = np.diff(points, axis=axis)
    sums = along(values, axis, slice(1, None)) + along(values, axis, slice(-1))
    return lift(sums * dx / 2.0).sum(axis)


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = as_inexact(lift(f))
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if edge_order != 1 or any(map(np.ndim, varargs)):
        raise unsupported("numpy.gradient with coordinates, or with edge_order=2")
    steps = (varargs or (1.0,)) * len(axes) if len(varargs) <= 1 else varargs
    if len(steps) != len(axes):
        raise TypeError("invalid number of arguments")
    slopes = []
    for number, step in zip(axes, steps, strict=True):
        size, position = x.dims[number], positions(x.dims, number)
        widths = [(int(i == number),) * 2 for i in range(x.ndim)]
        padded = lift(np.pad(required(x, size - 2, _TOO_SHORT), widths, "edge"))
        rise = along(padded, number, slice(2, None)) - along(padded, number, slice(-2))
        is_inner = (position > 0) & (position < size_tracer(size - 1))
        slopes.append(promote(where(is_inner, rise / 2, rise) / step, x.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.cross)
def _cross(a: Any, b: Any, *, axis: Any = -1) -> Any:
    vectors: list[Any] = [lift(a), lift(b)]
    u, v = (lift(np.moveaxis(x, axis, -1)) for x in vectors)
    if u.dims[-1] != 3 or v.dims[-1] != 3:
        raise unsupported("numpy.cross of vectors that do not have 3 elements")
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axis)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    points = lift(x)
    result: Any = np.zeros_like(points)
    for coefficient in lift(p):
        result = result * points + coefficient
    return result
