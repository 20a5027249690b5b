"""Sizes that must agree, when their formulas do not show it: they are compared at each call."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import graph
from foldry.core import sizes
from foldry.core.sizes import Shape, Size
from foldry.frontend.numpy_ops.views import rearranged, required
from foldry.frontend.tracing.tracer import Tracer

_LONG = 1 << 40  # longer than any dimension


def with_dims(x: Tracer, dims: Shape) -> Tracer:
    """`x`, which must turn out to have the shape `dims`."""
    if x.dims == dims:
        return x
    failure = Failure("ValueError", f"a tensor of shape {x.dims} must have the shape {dims}")
    if x.ndim != len(dims):
        raise failure.exception()
    for actual, expected in zip(x.dims, dims, strict=True):
        x = required(required(x, actual - expected, failure), expected - actual, failure)
    sources = [graph.Source(axis) for axis in range(x.ndim)]
    return rearranged(x, lambda part: graph.view(part, dims, sources))


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """What they broadcast to, if dimensions of different names are equal."""
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        long = [size for size in column if not _is_unit(size)] or [s for s in column if s != 1]
        numbers = {size for size in long if isinstance(size, int)}
        if len(numbers) > 1:
            return ir.broadcast_shapes(*shapes)  # raises
        result.append(numbers.pop() if numbers else long[0] if long else 1)
    return tuple(result)


def fitted(x: Tracer, shape: Shape) -> Tracer:
    """`x`, with dimensions that broadcast to `shape` by their formulas alone."""
    if x.ndim > len(shape):
        raise ValueError(f"a tensor of shape {x.dims} does not broadcast to {shape}")
    pairs = zip(x.dims, shape[len(shape) - x.ndim :], strict=True)
    return with_dims(x, tuple(1 if a != b and _is_unit(a) else b for a, b in pairs))


def together(*operands: Tracer) -> list[Tracer]:
    shape = common_shape([x.dims for x in operands])
    return [fitted(x, shape) for x in operands]


def _is_unit(size: Size) -> bool:
    """Also true of the length of `x[:1]`, which is 1 for all but an empty `x`."""
    lengths = (_LONG * 3**power for power in itertools.count())  # far apart, as `n // m` shows
    return bool(sizes.evaluate(size, defaultdict(lambda: next(lengths))) == 1)
