"""`a[key] = value`: each element of `a` asks whether the subscript covers it, and where."""

import operator
from typing import Any

import numpy as np

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import graph
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BOOL, FLOAT64, INT64, DType
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops import indexing
from foldry.frontend.numpy_ops.indexing import clamp, counter, getitem, positions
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
    excess = sizes.product(target.dims) * bool(values.dims) - indexing.MOST_GATHERED
    target.recording.hand_over("assigning to part of a large array", excess)
    covered, places, axes = ir.const(True, BOOL), [], iter(range(target.ndim))
    for item in indexing.fill_ellipsis(given, target.ndim):
        if item is None:
            places.append(ir.const(0, INT64))
            continue
        axis = next(axes)
        position = counter(target.dims, axis)
        if item == slice(None):
            places.append(position)
        elif isinstance(item, slice):
            start, length, step = indexing.span(item, target.dims[axis])
            offset = Tracer(INT64, (position - graph.size_value(start),))
            (place,), (rest,) = (offset // step).parts, (offset % step).parts
            covered &= ir.equal(rest, 0) & (place >= 0) & (place < graph.size_value(length))
            places.append(clamp(place, length))
        else:
            checked, index = indexing.checked_index(
                Tracer(INT64, (graph.broadcast_to(position, target.dims),)), axis, item
            )
            covered &= ir.equal(checked.parts[0], graph.size_value(index))
    if values.dims:
        values = Tracer(values.dtype, tuple(graph.gather(node, places) for node in values.parts))
    assign(target, values, covered)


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
