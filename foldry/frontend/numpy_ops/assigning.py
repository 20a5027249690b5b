"""`a[key] = value`: slices and integers give an `update` node, and masks give a choice."""

import operator
from typing import Any

import numpy as np

from foldry.abi.program import Failure
from foldry.compiler.ir import composites, graph
from foldry.compiler.ir.graph import Source
from foldry.compiler.ir.regions import Span
from foldry.core import dtypes, sizes
from foldry.core.dtypes import FLOAT64, DType
from foldry.core.errors import unsupported
from foldry.core.sizes import Size
from foldry.frontend.numpy_ops import indexing
from foldry.frontend.numpy_ops.indexing import getitem, positions
from foldry.frontend.numpy_ops.selection import Selection, is_mask, leading_mask, spread
from foldry.frontend.numpy_ops.ufuncs import elementwise, fail_if_any
from foldry.frontend.numpy_ops.views import broadcast_to, expand_dims
from foldry.frontend.tracing.aliasing import assign, writable
from foldry.frontend.tracing.operands import (
    as_element_of,
    cast,
    is_inexact,
    lift,
    promote,
    ragged,
    rounded,
)
from foldry.frontend.tracing.tracer import Tracer, implements

_NAN = Failure("ValueError", "cannot convert float NaN to integer")


@implements(operator.setitem)
def _setitem(a: Tracer, key: Any, value: Any) -> None:
    target = writable(a)
    if isinstance(value, Selection):
        if not is_mask(key) or not value.is_by(leading_mask(key, target), target.ndim):
            raise ragged()
        assign(target, value.values, spread(value.mask, target).parts[0])
        return
    given = [] if is_mask(key) else indexing.parse(key)
    by_array = is_mask(key) or any(isinstance(item, Tracer) and item.dims for item in given)
    new = _element(value, target.dtype, by_array)
    if is_mask(key):
        mask = leading_mask(key, target)
        if new.ndim > target.ndim - mask.ndim:
            raise ragged()
        assign(target, new, spread(mask, target).parts[0])
        return
    if any(isinstance(item, Tracer) for item in given):
        _assign_one_a_row(target, key, new)
    elif not _is_view(new, target, given):  # as it is at the end of `a[key] += b`
        _assign_part(target, given, new)


def _element(value: Any, dtype: DType, by_array: bool) -> Tracer:
    """NumPy takes some scalars through Python's `int`, which refuses what an array would wrap."""
    new = as_element_of(value, dtype)
    if dtype.kind not in "iu" or not isinstance(value, Tracer | np.generic):
        return new
    x = lift(value)
    is_checked = x.weak_type is float or (x.is_scalar and dtype.kind == "i" and not by_array)
    if not is_checked or x.weak_type is int or x.dtype.kind == "c" or np.can_cast(x.dtype, dtype):
        return new
    lowest, highest = dtypes.bounds(dtype)
    whole = elementwise(np.trunc, promote(rounded(x), FLOAT64)) if is_inexact(x.dtype) else x
    too_large = Failure("OverflowError", f"the number is out of bounds for {dtype}")
    (node,) = cast(x, dtype).parts
    node = fail_if_any(node, ((whole < lowest) | (whole >= highest + 1)).parts[0], too_large)
    return Tracer(dtype, (fail_if_any(node, elementwise(np.isnan, x).parts[0], _NAN),))


def _is_view(x: Tracer, base: Tracer, given: list[Any]) -> bool:
    source = getattr(x.origin and x.origin.read, "args", None)
    return source is not None and source[0] is base and source[1] == tuple(given)


def _assign_part(target: Tracer, given: list[Any], new: Tracer) -> None:
    part = getitem(target, tuple(given))
    bounds = [(x.start, x.stop) if isinstance(x, slice) else (x,) for x in given]
    is_named = any(isinstance(bound, sizes.Symbolic) for each in bounds for bound in each)
    if is_named or not indexing.can_assign(target.dims, given):
        raise unsupported("assigning to part of an array with named sizes", "use numpy.where")
    while new.ndim > part.ndim and new.dims[0] == 1:
        new = getitem(new, 0)
    values = broadcast_to(new, part.dims) if new.dims else new
    if 0 in part.dims:
        return
    if all(item is Ellipsis or item == slice(None) for item in given):
        assign(target, values)
        return
    value = new if new.dtype == target.dtype else cast(new, target.dtype)
    assign(target, _updated(Tracer(target.dtype, target.parts), given, value))


def _updated(base: Tracer, given: list[Any], value: Tracer) -> Tracer:
    """The value gets the base's axes, each running forwards, and stays as small as it is."""
    items = indexing.fill_ellipsis(given, base.ndim)
    rank = sum(item is None or isinstance(item, slice) for item in items)
    own = iter((1,) * (rank - value.ndim) + value.dims)
    region: list[Span] = []
    shape: list[Size] = []
    sources = []
    for item in items:
        axis = len(region)
        if item is None:
            next(own)
            sources.append(Source(None))
        elif isinstance(item, slice):
            start, length, step = indexing.span(item, base.dims[axis])
            region.append(Span(start + min(step, 0) * (length - 1), length, abs(step)))
            shape.append(next(own))
            sources.append(Source(axis) if step > 0 else Source(axis, shape[-1] - 1, -1))
        else:
            base, start = indexing.checked_index(base, axis, item)
            region.append(Span(start, 1))
            shape.append(1)
    views = (graph.view(x, tuple(shape), sources[rank - value.ndim :]) for x in value.parts)
    pairs = zip(base.parts, views, strict=True)
    return Tracer(base.dtype, tuple(composites.update(x, tuple(region), y) for x, y in pairs))


def _assign_one_a_row(target: Tracer, key: Any, new: Tracer) -> None:
    """`a[np.arange(len(a)), columns] = new`, the one scatter in which no two writes can meet."""
    rows, columns = key if isinstance(key, tuple) and len(key) == 2 else (None, None)
    if (
        target.ndim != 2
        or type(rows) is not np.ndarray
        or rows.shape != target.dims[:1]
        or not np.array_equal(rows, np.arange(len(rows)))
        or not isinstance(columns, np.ndarray | list)
        or lift(columns).dims != rows.shape
    ):
        raise unsupported(
            "assigning to part of an array by an array, except `a[np.arange(len(a)), columns]`",
            "use numpy.where",
        )
    every_column = positions(target.dims[1:], 0)
    covered = expand_dims(getitem(every_column, columns), 1) == every_column
    assign(target, expand_dims(broadcast_to(new, rows.shape), 1), covered.parts[0])
