"""Whole-array programs: the nodes that are not elementwise, and the graph that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from foldry.abi.program import Failure, Interface
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.reducers import Reducer
from foldry.core import dtypes, sizes
from foldry.core.dtypes import INT64, DType
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape, Size
from foldry.core.spec import Spec


class Output(NamedTuple):
    """One result: a node of the spec's shape and type, or two for a complex one."""

    spec: Spec
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Graph:
    """A traced function. Two graphs are equal if they differ only in their captured arrays."""

    interface: Interface
    outputs: tuple[Output, ...]
    # The function read these arrays from its surroundings. They are the interface's last inputs.
    captured: tuple[Any, ...] = field(default=(), compare=False, repr=False)

    @property
    def roots(self) -> list[Node]:
        return [part for output in self.outputs for part in output.parts]

    def __str__(self) -> str:
        from foldry.compiler.ir import printing  # It imports this module.

        return printing.text(self)


class Source(NamedTuple):
    """Where a view reads along one axis of its operand: `start + step * result_index[axis]`."""

    axis: int | None  # None reads `start` alone.
    start: Size = 0
    step: int = 1


def array_input(number: int, spec: Spec) -> tuple[Node, ...]:
    """The array that is input `number`: one node, or a complex array's real and imaginary parts."""
    dtype = dtypes.component(spec.dtype)
    parts = range(spec.dtype.itemsize // dtype.itemsize)
    return tuple(Node(Op.INPUT, (), dtype, spec.shape, (number, part)) for part in parts)


def scalar_input(number: int, dtype: DType) -> Node:
    """The real number that is input `number`, passed by value."""
    if dtypes.is_time(dtype):
        raise unsupported(f"a {dtype} scalar as an argument", "pass an array")
    return Node(Op.SCALAR, (), dtype, (), number)


def literal(value: Any, dtype: DType) -> Node:
    """A number from the user's code. It is passed at launch, so a new one compiles nothing."""
    return Node(Op.LITERAL, (), dtype, (), np.array(value, dtype).tobytes())


def size_value(size: Size) -> Node:
    return Node(Op.SIZE, (), INT64, (), size)


def position(shape: Shape, axes: Sequence[int]) -> Node:
    """Each element's index among those that differ from it only along `axes`, in C order."""
    return Node(Op.POSITION, (), INT64, shape, tuple(axes))


def counter(shape: Shape, axis: int) -> Node:
    """The index along `axis`, ready to broadcast to `shape`."""
    return position(tuple(n if i == axis else 1 for i, n in enumerate(shape)), [axis])


def clamp(index: Node, size: Size) -> Node:
    return ir.maximum(ir.minimum(index, size_value(size - 1)), 0)


def view(x: Node, shape: Shape, sources: Sequence[Source]) -> Node:
    """Slices, transposes and broadcasts: an axis of `shape` that no source names repeats `x`."""
    if shape == x.shape and all(source == Source(axis) for axis, source in enumerate(sources)):
        return x
    return Node(Op.VIEW, (x,), x.dtype, shape, tuple(sources))


def broadcast_to(x: Node, shape: Shape) -> Node:
    """`shape` must be one that `x` broadcasts to."""
    if shape == x.shape:
        return x
    axes = enumerate(x.shape, len(shape) - len(x.shape))
    return view(x, shape, [Source(None if size == 1 else axis) for axis, size in axes])


def reshape(x: Node, shape: Shape) -> Node:
    """In C order; `shape` must hold as many elements as `x`."""
    x = x.args[0] if x.op is Op.RESHAPE else x
    return x if shape == x.shape else Node(Op.RESHAPE, (x,), x.dtype, shape)


def gather(x: Node, indices: Sequence[Node]) -> Node:
    """`x[*indices]`: one int64 index for each axis, all in bounds and broadcast together."""
    shape = ir.broadcast_shapes(*(index.shape for index in indices))
    return Node(Op.GATHER, (x, *indices), x.dtype, shape)


def require(x: Node, margin: Size, failure: Failure) -> Node:
    """`x`, in a graph that fails before it runs if `margin` is negative; at once, if known."""
    if not isinstance(margin, int):
        return Node(Op.REQUIRE, (x,), x.dtype, x.shape, (margin, failure))
    if margin < 0:
        raise failure.exception()
    return x


def check(x: Node, failed: Node, failure: Failure) -> Node:
    """`x`, in a graph that fails after it has run if the single bool `failed` is true."""
    return Node(Op.CHECK, (x, failed), x.dtype, x.shape, failure)


def reduce(
    reducer: Reducer, values: Sequence[Node], axes: Sequence[int], where: Node | None = None
) -> tuple[Node, ...]:
    """Lift, fold over `axes` (which stay, with size 1) and finish. Only `where` takes part."""
    axes = tuple(sorted(axes))
    shape = ir.broadcast_shapes(*(x.shape for x in (*values, where) if x is not None))
    state = reducer.lift(tuple(values), position(shape, axes))
    if where is not None:
        state = reducer.mask(where, state)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    fields = tuple(broadcast_to(x, shape) for x in state)
    folded = Node(Op.REDUCE, fields, fields[0].dtype, kept, (reducer, axes))
    count = size_value(sizes.product(shape[axis] for axis in axes))
    return reducer.finish(parts(folded), count)


def parts(folded: Node) -> tuple[Node, ...]:
    """The fields of a reduction's final state."""
    return tuple(
        Node(Op.PART, (folded,), x.dtype, folded.shape, number)
        for number, x in enumerate(folded.args)
    )
