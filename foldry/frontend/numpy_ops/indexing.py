"""Subscripts: slices become views, and integer arrays become gathers with checked bounds."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import Node, graph
from foldry.compiler.ir.graph import Source, clamp, counter
from foldry.core import sizes
from foldry.core.dtypes import BOOL, INT64
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape, Size
from foldry.frontend.numpy_ops.selection import Selection, is_mask, leading_mask
from foldry.frontend.numpy_ops.ufuncs import elementwise, fail_if_any
from foldry.frontend.numpy_ops.views import ravel, read_only, rearranged, required, with_axes
from foldry.frontend.tracing.aliasing import alias, deliver
from foldry.frontend.tracing.operands import cast, lift, ragged
from foldry.frontend.tracing.scalars import Number, as_shape, as_size, depends_on_data
from foldry.frontend.tracing.tracer import Origin, Tracer, implements

# Within a row a kernel gathers one element at a time, so NumPy's copies are faster past this many.
MOST_GATHERED = 2**14

_EVERYTHING = slice(None)
_NEGATIVE_SIZE = Failure("IndexError", "an index computed from a named size is negative")
_OUTSIDE_SHAPE = Failure("ValueError", "an index is out of bounds for an array of that shape")


@implements(operator.getitem)
def _subscript(a: Tracer, key: Any) -> Tracer | Selection:
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    if not is_mask(first) or not first.ndim or not all(type(item) in (int, slice) for item in rest):
        return getitem(a, key)
    mask = leading_mask(first, a)
    return Selection(getitem(a, (*[_EVERYTHING] * mask.ndim, *rest)).copy(), mask.copy())


def parse(key: Any) -> list[Any]:
    items = key if isinstance(key, tuple) else (key,)
    return [part for item in items for part in _parse_item(item)]


def getitem(a: Any, key: Any) -> Tracer:
    x = base = lift(a)
    given = parse(key)
    items = fill_ellipsis(given, x.ndim)
    shape: list[Size] = []
    sources: list[Source] = []
    arrays: dict[int, Tracer] = {}  # by axis of the sliced array
    first_pick = None
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis, size = len(sources), x.dims[len(sources)]
        for bound in (item.start, item.stop) if isinstance(item, slice) else (item,):
            if isinstance(bound, sizes.Symbolic):
                x = required(x, bound, _NEGATIVE_SIZE)
        if first_pick is None and not isinstance(item, slice):
            first_pick = len(shape)
        if isinstance(item, Tracer):
            arrays[len(shape)], item = item, _EVERYTHING
        if isinstance(item, slice):
            start, length, step = span(item, size)
            sources.append(Source(len(shape), start, step))
            shape.append(length)
        else:
            x, start = checked_index(x, axis, item)
            sources.append(Source(None, start))
    sliced = rearranged(x, lambda part: graph.view(part, tuple(shape), sources))
    is_element = not any(item is Ellipsis for item in given) and len(shape) == len(arrays)
    if arrays:
        picked = _pick(sliced, arrays, first_pick if first_pick and _picks_adjoin(given) else 0)
        # By scalars alone NumPy gives a view, whose writes a gather cannot pass on.
        is_view = not is_element and all(index.is_scalar for index in arrays.values())
        return read_only(alias(base, picked)) if is_view else picked
    if is_element:
        return sliced.copy()
    if sliced.memory:
        read = functools.partial(getitem, base, tuple(given))
        write = functools.partial(operator.setitem, base, tuple(given))
        sliced.origin = Origin(read, write if can_assign(base.dims, given) else None)
    return sliced


def checked_index(x: Tracer, axis: int, index: Size) -> tuple[Tracer, Size]:
    """`x`, provided that the index is in bounds; and that index counted from the start."""
    size = x.dims[axis]
    message = f"index {index} is out of bounds for axis {axis} with size {size}"
    start = size + index if _is_negative(index) else index
    margin = sizes.minimum(start, size - 1 - start)
    return required(x, margin, Failure("IndexError", message)), start


def _parse_item(item: Any) -> Sequence[Any]:
    """One item of a subscript, as None, Ellipsis, a slice, a size or tracers of integers."""
    if item is None or item is Ellipsis:
        return [item]
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return [slice(*(None if bound is None else as_size(bound) for bound in bounds))]
    if isinstance(item, bool | np.bool_):
        raise unsupported("indexing with a single bool")
    if isinstance(item, int | np.integer | sizes.Symbolic):
        return [lift(item).copy() if depends_on_data(item) else as_size(item)]
    if isinstance(item, list | tuple) and not item:
        item = np.empty(0, INT64)
    if not isinstance(item, float | str | Number):
        index = lift(item)
        if index.dtype == BOOL:
            raise ragged()
        if index.dtype.kind in "iu":
            return [index]
    raise IndexError(
        "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) "
        "and integer or boolean arrays are valid indices"
    )


def fill_ellipsis(items: list[Any], rank: int) -> list[Any]:
    places = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(places) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(item is not None for item in items) - len(places)
    if used > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, but {used} were indexed"
        )
    place = places[0] if places else len(items)
    return [*items[:place], *[_EVERYTHING] * (rank - used), *items[place + 1 :]]


def _picks_adjoin(items: list[Any]) -> bool:
    """Whether the integers and arrays stand together; if not, NumPy puts their axes first."""
    picks = [i for i, item in enumerate(items) if isinstance(item, int | sizes.Symbolic | Tracer)]
    return picks[-1] - picks[0] == len(picks) - 1


def _is_negative(index: Size) -> bool:
    return isinstance(index, int) and index < 0


def span(item: slice, size: Size) -> tuple[Size, Size, int]:
    """The start, length and step of a slice."""
    bounds = (item.start, item.stop, item.step)
    if isinstance(size, int) and not any(isinstance(x, sizes.Symbolic) for x in bounds):
        kept = range(size)[item]
        return kept.start if kept else 0, len(kept), kept.step if len(kept) > 1 else 1
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")

    # The elements lie in [low, high). A bound is clamped only on the side where it would add
    # elements, so that slices which trim as much, like x[1:] and x[:-1], get the same formula.
    low, high, shift = (item.start, item.stop, 0) if step > 0 else (item.stop, item.start, 1)
    if low is None:
        low = 0
    else:
        low = sizes.maximum(size + low + shift, 0) if _is_negative(low) else low + shift
    if high is None:
        high = size
    else:
        high = size + high + shift if _is_negative(high) else sizes.minimum(high + shift, size)
    length = sizes.ceil_divide(sizes.maximum(high - low, 0), abs(step))
    return low if step > 0 else high - 1, length, step


def positions(shape: Shape, axis: int) -> Tracer:
    """`counter`, for NumPy's operations."""
    return Tracer(INT64, (counter(shape, axis),))


def size_tracer(size: Size) -> Tracer:
    """Unlike `scalars.shown`, this reveals no hidden size."""
    return Tracer(INT64, (graph.size_value(size),))


def _pick(x: Tracer, arrays: dict[int, Tracer], place: int) -> Tracer:
    """Index those axes with the arrays, whose common shape goes at `place` among the others."""
    try:
        picked = ir.broadcast_shapes(*(index.dims for index in arrays.values()))
    except ValueError:
        shapes = " ".join(str(index.dims) for index in arrays.values())
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    others = [axis for axis in range(x.ndim) if axis not in arrays]
    before, after = others[:place], others[place:]
    shape = (*(x.dims[axis] for axis in before), *picked, *(x.dims[axis] for axis in after))
    indices = {axis: counter(shape, i) for i, axis in enumerate(before)}
    indices |= {axis: counter(shape, i) for i, axis in enumerate(after, place + len(picked))}
    for axis, array in arrays.items():
        order = [*[None] * (place + len(picked) - array.ndim), *range(array.ndim)]
        indices[axis] = with_axes(ir.cast(array.parts[0], INT64), order + [None] * len(after))
    return _gather(x, [indices[axis] for axis in range(x.ndim)], unchecked=list(arrays))


def _gather(x: Tracer, indices: list[Node], unchecked: Sequence[int]) -> Tracer:
    """Reads stay in bounds whatever the indices are; the error is raised after the run."""
    checks = []
    for axis in unchecked:
        index, size = indices[axis], x.dims[axis]
        failure = Failure("IndexError", f"an index is out of bounds{_with_size(size)}")
        # An empty axis will do if there are no indices, which may not show until the call.
        x = required(x, size - sizes.minimum(sizes.product(index.shape), 1), failure)
        length = graph.size_value(size)
        wrapped = ir.select(index < 0, index + length, index)
        indices[axis] = clamp(wrapped, size)
        checks.append(((wrapped < 0) | (wrapped >= length), failure))
    parts = [graph.gather(part, indices) for part in x.parts]
    for outside, failure in checks:
        parts = [fail_if_any(part, outside, failure) for part in parts]
    return Tracer(x.dtype, tuple(parts))


def _with_size(size: Size) -> str:
    """Leaves out a name, which may be one that the user never gave."""
    return f" for an axis with size {size}" if isinstance(size, int) else ""


def can_assign(shape: Shape, given: list[Any]) -> bool:
    """A slice that may turn out empty has no element to stand in for those that it leaves out."""
    items = [item for item in fill_ellipsis(given, len(shape)) if item is not None]
    return all(
        item == _EVERYTHING or isinstance(span(item, size)[1] if type(item) is slice else item, int)
        for item, size in zip(items, shape, strict=True)
    )


def along(x: Tracer, axis: int, item: Any) -> Tracer:
    """`x` with that subscript on one axis."""
    return getitem(x, (*[_EVERYTHING] * normalize_axis_index(axis, x.ndim), item))


def with_axis(a: Any, axis: int | None) -> tuple[Tracer, int]:
    """For functions in which no axis means the one of the flattened array."""
    x = ravel(a) if axis is None else lift(a)
    return x, normalize_axis_index(0 if axis is None else axis, x.ndim)


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Tracer:
    x, axis = with_axis(a, axis)
    index = lift(indices)
    if index.dtype.kind not in "biu":
        raise TypeError(f"Cannot cast array data from {index.dtype!r} to {INT64!r}")
    index, size = cast(index, INT64), x.dims[axis]
    if mode == "clip":
        index = Tracer(INT64, (clamp(index.parts[0], size),))
    elif mode == "wrap":
        index = elementwise(np.remainder, index, size_tracer(size))
    elif mode != "raise":
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    return deliver(_pick(x, {axis: index}, axis), out)


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tracer, ...]:
    index, dims = lift(indices), as_shape(shape)
    if index.dtype.kind not in "biu":
        raise TypeError("only int indices permitted")
    if order not in ("C", "F"):
        raise ValueError("only 'C' or 'F' order is permitted")
    rest = cast(index, INT64)
    outside = (rest < 0) | (rest >= size_tracer(sizes.product(dims)))
    rest = Tracer(INT64, (fail_if_any(rest.parts[0], outside.parts[0], _OUTSIDE_SHAPE),))
    places = []
    for size in dims[::-1] if order == "C" else dims:
        places.append(rest % size_tracer(size))
        rest = rest // size_tracer(size)
    return tuple(places[::-1] if order == "C" else places)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tracer:
    x, axis = with_axis(arr, axis)
    index = lift(indices)
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    nodes = [counter(x.dims, other) for other in range(x.ndim)]
    nodes[axis] = ir.cast(index.parts[0], INT64)
    return _gather(x, nodes, unchecked=[axis])
