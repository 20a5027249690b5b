"""ONNX's operators that make tensors, or move their elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import NDArray

from foldry.abi.program import Failure
from foldry.compiler.ir import graph
from foldry.core import sizes
from foldry.core.dtypes import FLOAT32, INT64, DType
from foldry.core.sizes import Shape, Size
from foldry.frontend.numpy_ops import views
from foldry.frontend.numpy_ops.indexing import along, getitem, positions, size_tracer, span
from foldry.frontend.numpy_ops.rearranging import tiled
from foldry.frontend.onnx.broadcasting import common_shape, fitted, with_dims
from foldry.frontend.onnx.operators import define, defines
from foldry.frontend.onnx.values import Known, from_sizes, number_in, whole_numbers
from foldry.frontend.tracing.operands import is_inexact, lift
from foldry.frontend.tracing.tracer import Tracer

# No dimension is this long, and formulas that hold it are still far from overflowing.
_FAR = 2**48
# Exporters write the limits of int32, as well as those of int64, for "to the end".
_INT32_LIMITS = (2**31 - 1, 2**31)

define("Identity", lambda x: x)
define("Size", lambda x: from_sizes(sizes.product(x.dims)))
define("Shape", lambda x, *, start=0, end=None: from_sizes(x.dims[start:end]))
define("Transpose", lambda x, *, perm=None: np.transpose(x, perm))
define("Unsqueeze", lambda x, *, axes: views.expand_dims(x, whole_numbers(axes, "axes")))


@defines("Constant")
def _constant(
    *,
    value: NDArray[Any] | None = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Known:
    given = [] if value is None else [value]
    given += [np.array(x, INT64) for x in (value_int, value_ints) if x is not None]
    given += [np.array(x, FLOAT32) for x in (value_float, value_floats) if x is not None]
    if len(given) != 1:
        raise ValueError(f"it must have one value, not {len(given)}")
    return given[0]


def _broadcast(x: Tracer, shape: Shape) -> Tracer:
    for size in shape:
        x = views.required(x, size, Failure("ValueError", f"the shape {shape} has a negative size"))
    return views.broadcast_to(x, shape)


@defines("ConstantOfShape")
def _constant_of_shape(*, input: Sequence[Size], value: NDArray[Any] | None = None) -> Tracer:
    return _broadcast(lift(np.float32(0) if value is None else value.reshape(())[()]), tuple(input))


@defines("Range")
def _range(
    *,
    start: Sequence[Any],
    limit: Sequence[Any],
    delta: Sequence[Any],
    result_type: DType,
    stash_type: int = 1,
) -> Any:
    (first,), (last,), (step,) = start, limit, delta
    if step == 0:
        raise ValueError("delta must not be 0")
    if is_inexact(result_type):
        length: Size = max(math.ceil((last - first) / step), 0)
    else:
        (step,) = whole_numbers(delta, "steps")
        span = sizes.maximum(last - first if step > 0 else first - last, 0)
        length, first = sizes.ceil_divide(span, abs(step)), size_tracer(first)
    return positions((length,), 0) * step + first


@defines("Expand")
def _expand(x: Tracer, *, shape: Sequence[Size]) -> Tracer:
    target = common_shape([x.dims, tuple(shape)])
    failure = Failure("ValueError", f"cannot expand shape {x.dims} to {tuple(shape)}")
    for asked, got in zip(reversed(shape), reversed(target), strict=False):
        miss = (asked - got) * (asked - 1)  # 0 if it turns out to be that size, or 1
        x = views.required(views.required(x, miss, failure), -miss, failure)
    return _broadcast(fitted(x, target), target)


@defines("Tile")
def _tile(x: Tracer, *, repeats: Sequence[Size]) -> Tracer:
    if len(repeats) != x.ndim:
        raise ValueError(f"repeats must have {x.ndim} elements, not {len(repeats)}")
    return tiled(x, repeats)


@defines("Reshape")
def _reshape(x: Tracer, *, shape: Sequence[Size], allowzero: int = 0) -> Tracer:
    copied = [] if allowzero else [axis for axis, size in enumerate(shape) if size == 0]
    if any(axis >= x.ndim for axis in copied) or any(isinstance(n, int) and n < -1 for n in shape):
        raise ValueError(f"cannot reshape {x.dims} to {tuple(shape)}")
    return views.reshape(x, [x.dims[axis] if axis in copied else n for axis, n in enumerate(shape)])


@defines("Flatten")
def _flatten(x: Tracer, *, axis: int) -> Tracer:
    cut = axis if axis == x.ndim else normalize_axis_index(axis, x.ndim)
    return views.reshape(x, (sizes.product(x.dims[:cut]), sizes.product(x.dims[cut:])))


@defines("Squeeze")
def _squeeze(x: Tracer, *, axes: Sequence[Size] | None = None) -> Tracer:
    if axes is None:
        return views.squeeze(x)
    dropped = normalize_axis_tuple(whole_numbers(axes, "axes"), x.ndim)
    dims = tuple(1 if axis in dropped else size for axis, size in enumerate(x.dims))
    return views.squeeze(with_dims(x, dims), dropped)


@defines("Concat")
def _concat(*pieces: Tracer, axis: int) -> Any:
    dims = pieces[0].dims
    axis = normalize_axis_index(axis, len(dims))
    alike = [
        with_dims(x, (*dims[:axis], *x.dims[axis : axis + 1], *dims[axis + 1 :])) for x in pieces
    ]
    return np.concatenate(alike, axis)


@defines("Slice")
def _slice(
    x: Tracer,
    *,
    starts: Sequence[Size],
    ends: Sequence[Size],
    axes: Sequence[Size] | None = None,
    steps: Sequence[Size] | None = None,
) -> Tracer:
    sliced = whole_numbers(range(len(starts)) if axes is None else axes, "axes")
    strides = whole_numbers([1] * len(starts) if steps is None else steps, "steps")
    if not len(starts) == len(ends) == len(sliced) == len(strides):
        raise ValueError("starts, ends, axes and steps must be equally long")
    for axis, *bounds in zip(
        normalize_axis_tuple(sliced, x.ndim), starts, ends, strides, strict=True
    ):
        x = _sliced(x, axis, *bounds)
    return x


def _sliced(x: Tracer, axis: int, start: Size, end: Size, step: Any) -> Tracer:
    first, length, step = span(_python_slice(x.dims[axis], start, end, step), x.dims[axis])
    sources = [graph.Source(other) for other in range(x.ndim)]
    sources[axis] = graph.Source(axis, first, step)
    shape = views.resized(x.dims, axis, length)
    return views.rearranged(x, lambda part: graph.view(part, shape, sources))


def _python_slice(size: Size, start: Size, end: Size, step: int) -> slice:
    """A formula in it counts from the start, and is -1 only for the end of a backward slice."""
    start, end, step = (_within_reach(bound, size) for bound in (start, end, step))
    direction = 1 if step > 0 else -1
    # Left open, the slice keeps the formula of the size, and so still broadcasts against it.
    opens, runs_out = start == -_FAR * direction, end == _FAR * direction
    # Going backwards from before the start gives one element in ONNX, and none in Python.
    if not isinstance(start, int) or (step < 0 and start < -1):
        start = sizes.maximum(_from_start(start, size), 0)
    if not isinstance(end, int):
        end = sizes.maximum(_from_start(end, size), min(direction, 0))
        runs_out = end == -1
    return slice(None if opens else start, None if runs_out else end, step)


def _within_reach(bound: Any, size: Size) -> Any:
    if not isinstance(bound, int):
        return bound
    is_open = abs(bound) > _FAR or (abs(bound) in _INT32_LIMITS and not isinstance(size, int))
    return (_FAR if bound > 0 else -_FAR) if is_open else bound


def _from_start(index: Size, size: Size) -> Size:
    """Adds the size to a negative index. The sign of a formula may not show until the call."""
    return index + size * sizes.minimum(sizes.maximum(-index, 0), 1)


@defines("Split")
def _split(
    x: Tracer,
    *,
    axis: int,
    outputs: int,
    split: Sequence[Size] | None = None,
    num_outputs: int | None = None,
) -> tuple[Tracer, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    if split is None:
        each = sizes.ceil_divide(x.dims[axis], outputs)
        split = [*[each] * (outputs - 1), x.dims[axis] - each * (outputs - 1)]
    if len(split) != outputs or num_outputs not in (None, outputs):
        raise ValueError(f"it has {outputs} outputs, but makes {num_outputs or len(split)} pieces")
    failure = Failure("ValueError", f"cannot split a size of {x.dims[axis]} into {list(split)}")
    for margin in (*split, sum(split) - x.dims[axis], x.dims[axis] - sum(split)):
        x = views.required(x, margin, failure)
    starts = itertools.accumulate(split, initial=0)
    return tuple(_window(x, axis, start, n) for start, n in zip(starts, split, strict=False))


def _window(x: Tracer, axis: int, start: Size, length: Size) -> Tracer:
    piece = along(x, axis, slice(start, start + length))
    return with_dims(piece, views.resized(x.dims, axis, length))


@defines("Gather")
def _gather(x: Tracer, indices: Tracer, *, axis: int) -> Tracer:
    if (number := number_in(indices)) is not None:  # a constant index makes a view
        return along(x, axis, number)
    # A subscript asks for the value of a lone index, so the indices get one more axis.
    axis = normalize_axis_index(axis, x.ndim)
    return views.squeeze(along(x, axis, views.expand_dims(indices, 0)), axis)


@defines("Trilu")
def _trilu(x: Tracer, k: Any = 0, *, upper: int) -> Any:
    return (np.triu if upper else np.tril)(x, k)


@defines("GatherND")
def _gather_nd(x: Tracer, indices: Tracer, *, batch_dims: int = 0) -> Tracer:
    (depth,) = whole_numbers(indices.dims[-1:], "index tuples")
    shape = indices.dims[:-1]
    batch = [positions(shape, axis) for axis in range(batch_dims)]
    return getitem(x, (*batch, *(getitem(indices, (..., axis)) for axis in range(depth))))


@defines("GatherElements")
def _gather_elements(x: Tracer, indices: Tracer, *, axis: int) -> Any:
    """Unlike NumPy's, it does not broadcast: the indices may be shorter along any axis."""
    if indices.ndim != x.ndim:
        raise ValueError(f"the indices must have {x.ndim} dimensions, not {indices.ndim}")
    axis = normalize_axis_index(axis, x.ndim)
    for other, length in enumerate(indices.dims):
        x = x if other == axis or length == x.dims[other] else _window(x, other, 0, length)
    return np.take_along_axis(x, indices, axis)  # type: ignore[arg-type]
