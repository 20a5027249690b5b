"""Functions that rearrange an array, or describe it, and compute nothing."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from foldry.abi.program import Failure
from foldry.compiler.ir import Node, graph
from foldry.compiler.ir.graph import Source
from foldry.core import sizes
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape, Size
from foldry.frontend.tracing.aliasing import alias
from foldry.frontend.tracing.layouts import memory_order
from foldry.frontend.tracing.operands import check_broadcasts, lift
from foldry.frontend.tracing.scalars import as_shape, shown
from foldry.frontend.tracing.tracer import Origin, Tracer, implements


def rearranged(x: Tracer, rearrange: Callable[[Node], Node]) -> Tracer:
    return alias(x, Tracer(x.dtype, tuple(map(rearrange, x.parts))))


def required(x: Tracer, margin: Size, failure: Failure) -> Tracer:
    """`x`, provided that `margin` is not negative."""
    return rearranged(x, lambda part: x.recording.require(part, margin, failure))


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def with_axes(x: Node, order: Sequence[int | None]) -> Node:
    """The axes in that order. None adds an axis of size 1; those left out must have size 1."""
    shape = tuple(1 if axis is None else x.shape[axis] for axis in order)
    places = {axis: place for place, axis in enumerate(order)}
    return graph.view(x, shape, [Source(places.get(axis)) for axis in range(len(x.shape))])


def permuted(x: Tracer, order: Sequence[int | None]) -> Tracer:
    return rearranged(x, lambda part: with_axes(part, order))


def _order_after(rearrange: Callable[..., Any]) -> Callable[..., Tracer]:
    """Trace a NumPy function that moves and adds axes, by watching where it puts the strides."""

    def traced(a: Any, *args: Any, **kwargs: Any) -> Tracer:
        x = lift(a)
        numbered = np.lib.stride_tricks.as_strided(np.empty(1), (1,) * x.ndim, range(x.ndim))
        order = rearrange(numbered, *args, **kwargs).strides
        view, back = permuted(x, order), [order.index(axis) for axis in range(x.ndim)]
        if view.memory:
            write = functools.partial(operator.setitem, x, ...)
            view.origin = Origin(lambda: permuted(x, order), lambda new: write(permuted(new, back)))
        return view

    return traced


for _function in (np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose):
    implements(_function)(_order_after(_function))


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tracer:
    x = lift(a)
    added = axis if isinstance(axis, tuple | list) else (axis,)
    rank = x.ndim + len(added)
    added, old = normalize_axis_tuple(added, rank), iter(range(x.ndim))
    return permuted(x, [None if place in added else next(old) for place in range(rank)])


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Tracer:
    x = lift(a)
    if axis is None:
        if not all(isinstance(size, int) for size in x.dims):
            raise unsupported("squeezing every axis of an array with named sizes", "give axis=")
        axis = tuple(place for place, size in enumerate(x.dims) if size == 1)
    dropped = normalize_axis_tuple(axis, x.ndim)
    if any(x.dims[place] != 1 for place in dropped):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return permuted(x, [place for place in range(x.ndim) if place not in dropped])


def at_least(rank: int, *arrays: Any) -> Any:
    results = [expand_dims(x, tuple(range(rank - x.ndim))) for x in map(lift, arrays)]
    return results[0] if len(results) == 1 else tuple(results)


implements(np.atleast_1d)(functools.partial(at_least, 1))
implements(np.atleast_2d)(functools.partial(at_least, 2))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Tracer:
    x = lift(m)
    flipped = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    sources = [
        Source(place, size - 1, -1) if place in flipped else Source(place)
        for place, size in enumerate(x.dims)
    ]
    return rearranged(x, lambda part: graph.view(part, x.dims, sources))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tracer:
    x, target = lift(array), as_shape(shape)
    if any(isinstance(size, int) and size < 0 for size in target):
        raise ValueError("all elements of broadcast shape must be non-negative")
    check_broadcasts(x.dims, target)
    return read_only(rearranged(x, lambda part: graph.broadcast_to(part, target)))


def read_only(view: Tracer) -> Tracer:
    view.memory = view.memory and view.memory._replace(writable=False)
    return view


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tracer:
    x, wanted = lift(a), as_shape(shape)
    if order == "F":
        return reshape(x.T, wanted[::-1], copy=copy).T  # type: ignore[no-any-return]
    if order != "C":
        raise unsupported(f"order={order!r}", "a traced array has no layout")
    count = sizes.product(x.dims)
    failure = Failure("ValueError", f"cannot reshape array of size {count} into shape {wanted}")
    target = _with_unknown_size(wanted, count, failure)
    excess = sizes.product(target) - count
    for margin in (excess, -excess, *target):
        x = required(x, margin, failure)
    result = rearranged(x, lambda part: _reshaped(part, target))
    return result.copy() if copy else result


def _with_unknown_size(shape: Shape, count: Size, failure: Failure) -> Shape:
    known = [size for size in shape if not isinstance(size, int) or size >= 0]
    if len(known) == len(shape):
        return shape
    if len(known) < len(shape) - 1:
        raise ValueError("can only specify one unknown dimension")
    if 0 in known:
        raise failure.exception()
    return tuple(size if size in known else count // sizes.product(known) for size in shape)


def _reshaped(x: Node, shape: Shape) -> Node:
    """A view where only axes of size 1 come and go, since views fuse with anything."""
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in long] != [size for size in shape if size != 1]:
        return graph.reshape(x, shape)
    return with_axes(x, [None if size == 1 else long.pop(0) for size in shape])


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Tracer:
    x = lift(a)
    if order == "K":
        axes = memory_order(x.parts[0], x.recording.orders)
        if axes is None or (axes and x.recording.asked_orders) or "F" in x.recording.asked_orders:
            raise unsupported("order='K' for an array whose layout is not known", "use order='C'")
        x, order = permuted(x, axes) if axes else x, "C"
    return reshape(x, -1, order)


@implements(np.shape)
def _shape(a: Any) -> tuple[Any, ...]:
    return tuple(map(shown, lift(a).dims))


@implements(np.size)
def _size(a: Any, axis: int | None = None) -> Any:
    dims = lift(a).dims
    return shown(
        sizes.product(dims) if axis is None else dims[normalize_axis_index(axis, len(dims))]
    )


@implements(np.result_type)
def _result_type(*items: Any) -> Any:
    return np.result_type(*(_type_example(x) if isinstance(x, Tracer) else x for x in items))


def _type_example(x: Tracer) -> Any:
    return x.weak_type() if x.weak_type else x.dtype


implements(np.ndim)(operator.attrgetter("ndim"))
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")
