"""Functions that are put together from slices, gathers and choices."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import graph
from foldry.compiler.ir.graph import clamp, counter
from foldry.core import sizes
from foldry.core.dtypes import BOOL, INT64
from foldry.core.errors import unsupported
from foldry.core.sizes import Size, is_natural
from foldry.frontend.numpy_ops.conveniences import NEGATIVE_SIZE, where
from foldry.frontend.numpy_ops.indexing import (
    along,
    positions,
    size_tracer,
    with_axis,
)
from foldry.frontend.numpy_ops.views import (
    at_least,
    broadcast_to,
    expand_dims,
    flip,
    ravel,
    read_only,
    rearranged,
    required,
    reshape,
    resized,
)
from foldry.frontend.tracing.operands import cast, common_type, holds_tracer, lift, operand
from foldry.frontend.tracing.scalars import as_shape, shown
from foldry.frontend.tracing.tracer import Tracer, implements

_UNEVEN = Failure("ValueError", "array split does not result in an equal division")
_LONG_WINDOW = Failure("ValueError", "window shape cannot be larger than input array shape")
_EMPTY_AXIS = Failure("ValueError", "an axis that is padded must not be empty")


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    x = lift(ary)
    axis = normalize_axis_index(axis, x.ndim)
    if isinstance(indices_or_sections, int | np.integer):
        count, size = operator.index(indices_or_sections), x.dims[axis]
        if count < 0:
            raise ValueError("number sections must be larger than 0.")
        length = size // count
        x = required(x, length * count - size, _UNEVEN)
        cuts = [length * number for number in range(count + 1)]
    else:
        cuts = [None, *indices_or_sections, None]
    return [along(x, axis, slice(*span)) for span in itertools.pairwise(cuts)]


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Tracer:
    x, axis = with_axis(a, axis)
    before, size, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    if np.ndim(repeats):
        return x.take(np.repeat(np.arange(shown(size)), np.asarray(repeats)), axis)
    count = operator.index(repeats)
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, size, count, *after))
    return reshape(copies, (*before, size * count, *after), copy=True)


def _read_at(x: Tracer, axis: int, index: Tracer) -> Tracer:
    """`take`, for indices that are known to be in bounds and lie along that axis already."""
    indices = [index.parts[0] if i == axis else counter(x.dims, i) for i in range(x.ndim)]
    return Tracer(x.dtype, tuple(graph.gather(part, indices) for part in x.parts))


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Tracer:
    x = lift(a)
    if axis is None:
        return reshape(_roll(ravel(x), shift, 0), x.dims, copy=True)
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    shifts = list(shift) if np.ndim(shift) else [shift]
    if 0 in x.dims:
        return x.copy()
    for i, j in np.broadcast(np.arange(len(shifts)), axes):
        size = size_tracer(x.dims[j])
        index = positions(x.dims, j) - cast(lift(shifts[i]), INT64) % size
        x = _read_at(x, j, where(index < 0, index + size, index))
    return x.copy()


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tracer:
    x = lift(array)
    values = options.pop("constant_values", 0) if mode == "constant" else 0
    modes = ("constant", "edge", "wrap", "reflect", "symmetric")
    is_traced_list = isinstance(values, list | tuple) and holds_tracer(values)
    if mode not in modes or options or is_traced_list or isinstance(pad_width, dict):
        raise unsupported("this use of numpy.pad", f"its modes are {', '.join(modes)}")
    widths = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2))
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    fills = _fills(values, x)
    for axis, (before, after) in enumerate(widths.tolist()):
        if before + after:
            x = _pad_axis(x, axis, before, after, mode, fills[axis])
    return x.copy()


def _fills(values: Any, x: Tracer) -> list[list[Tracer]]:
    """For each axis, the constants that go before and after it."""
    if isinstance(values, Tracer):
        if values.weak_type is int and x.dtype.kind == "u":
            values = values.copy()  # as an int64, which wraps
        if not values.dims:
            return [[cast(values, x.dtype)] * 2] * x.ndim
        pairs: Any = broadcast_to(values, (x.ndim, 2))
        return [[cast(value, x.dtype) for value in pair] for pair in pairs]
    # Whether a value that does not fit wraps or is refused is for NumPy to say.
    nothing = np.empty(0, x.dtype)
    pairs = np.broadcast_to(values, (x.ndim, 2))
    return [list(map(lift, np.pad(nothing, 1, constant_values=pair))) for pair in pairs]


def _pad_axis(
    x: Tracer, axis: int, before: int, after: int, mode: str, fills: list[Tracer]
) -> Tracer:
    size, count = x.dims[axis], size_tracer(x.dims[axis])
    shape = resized(x.dims, axis, before + size + after)
    index = source = positions(shape, axis) - before
    is_even = all(a is b for a, b in zip(*(fill.parts for fill in fills), strict=True))
    fill = fills[0] if is_even else where(index < 0, *fills)
    if size == 0 and mode == "constant":
        return broadcast_to(fill, shape)
    if mode == "wrap":
        source = index % count
    elif mode in ("reflect", "symmetric"):
        period = size_tracer(sizes.maximum(2 * size - 2 * (mode == "reflect"), 1))
        source = index % period
        source = where(source < count, source, period - source - int(mode == "symmetric"))
    inside = Tracer(INT64, (clamp(source.parts[0], size),))
    padded = _read_at(required(x, size - 1, _EMPTY_AXIS), axis, inside)
    return where((index >= 0) & (index < count), padded, fill) if mode == "constant" else padded


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Tracer:
    x, counts = lift(A), as_shape(reps)
    return tiled(at_least(len(counts), x), (1,) * (x.ndim - len(counts)) + counts)


def tiled(x: Tracer, counts: Sequence[Size]) -> Tracer:
    pairs = list(zip(counts, x.dims, strict=True))
    for count in counts:
        x = required(x, count, NEGATIVE_SIZE)
    spaced = expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
    copies = broadcast_to(spaced, tuple(itertools.chain(*pairs)))
    return reshape(copies, [count * size for count, size in pairs], copy=True)


@implements(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Tracer:
    x, widths = lift(x), as_shape(window_shape)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    if len(widths) != len(axes) or any(not is_natural(width) for width in widths):
        raise ValueError("window_shape must have a size of 0 or more for each axis")
    shape = [*x.dims, *widths]
    for number, width in zip(axes, widths, strict=True):
        x = required(x, shape[number] - width, _LONG_WINDOW)
        shape[number] -= width - 1
    indices = [counter(tuple(shape), number) for number in range(x.ndim)]
    for place, number in enumerate(axes, x.ndim):
        indices[number] += counter(tuple(shape), place)
    return read_only(rearranged(x, lambda part: graph.gather(part, indices)))


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Tracer:
    signal, kernel = _sequences(a, v)
    if shown(kernel.dims[0]) > shown(signal.dims[0]):
        return flip(_slide(kernel.conj(), signal, mode)).copy()
    return _slide(signal, kernel.conj(), mode)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Tracer:
    signal, kernel = _sequences(at_least(1, a), at_least(1, v))
    if shown(kernel.dims[0]) > shown(signal.dims[0]):
        signal, kernel = kernel, signal
    return _slide(signal, flip(kernel), mode)


def _sequences(a: Any, v: Any) -> tuple[Tracer, Tracer]:
    x, y = lift(a), lift(v)
    if x.ndim != 1 or y.ndim != 1 or 0 in (*x.dims, *y.dims):
        raise ValueError("both sequences must have one axis, and cannot be empty")
    return x, y


def _slide(signal: Tracer, kernel: Tracer, mode: Any) -> Tracer:
    """The kernel's product with each window of a signal that is no shorter."""
    length = shown(kernel.dims[0])
    overhangs = {"valid": 0, "same": (length // 2, (length - 1) // 2), "full": length - 1}
    if mode not in overhangs:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    # Only products that NumPy forms count: 0 * inf in the padding would be NaN.
    ends, dtype = overhangs[mode], common_type(signal, kernel)
    is_real = _windows(pad(broadcast_to(True, signal.dims), ends), length)
    return (_windows(pad(signal, ends), length) * kernel).sum(-1, dtype, where=is_real)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    lines = [
        expand_dims(ravel(x), [other for other in axes if other != axis])
        for x, axis in zip(xi, axes, strict=True)
    ]
    shape = ir.broadcast_shapes(*(line.dims for line in lines))
    grids = lines if sparse else [broadcast_to(line, shape) for line in lines]
    return tuple(grid.copy() if copy else grid for grid in grids)


@implements(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tracer:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    conditions, choices = list(map(lift, condlist)), list(map(operand, choicelist))
    if any(condition.dtype != BOOL for condition in conditions):
        raise TypeError("invalid entry in condlist: should be boolean ndarray")
    dtype = common_type(*choices, operand(default))
    # NumPy makes an array of each Python int, which then wraps where it does not fit.
    *values, result = (cast(lift(x).copy(), dtype) for x in (*choices, default))
    for condition, value in zip(conditions[::-1], values[::-1], strict=True):
        result = where(condition, value, result)
    return result
