"""The order in which NumPy would lay out a traced array's axes in memory.

An order lists the axes that are longer than 1, from the slowest to the fastest. C order is `()`,
and None is one that is not known.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, composites
from foldry.core.dtypes import DType
from foldry.core.sizes import Shape

Order: TypeAlias = tuple[int, ...] | None


class Kind(NamedTuple):
    """All that tracing needs to know of an array."""

    shape: Shape
    dtype: DType
    order: Order = ()
    is_scalar: bool = False
    mask_rank: int = 0  # of `x[mask]`, whose shape is then given as that of `x`


def order_of(x: Any) -> Order:
    """Of anything with NumPy's `shape` and `strides`. What has no strides counts as in C order."""
    if isinstance(x, Kind):
        return x.order
    paces = {
        axis: abs(stride)
        for axis, (size, stride) in enumerate(zip(x.shape, getattr(x, "strides", ()), strict=False))
        if size != 1
    }
    if len(paces) > 1 and not all(paces.values()):
        return None
    axes = sorted(paces, key=lambda axis: -paces[axis])
    return () if axes == sorted(axes) else tuple(axes)


def memory_order(root: Node, inputs: Mapping[int, Order]) -> Order:
    """NumPy's results follow their operands, where those agree."""
    found: dict[Node, list[int] | None] = {}
    for node in ir.walk([root]):
        long = [axis for axis, size in enumerate(node.shape) if size != 1]
        given = [(arg, axes) for arg in node.args if (axes := found[arg]) is not None]
        if node.op is Op.INPUT and len(long) > 1:
            order = inputs[node.number]
            found[node] = None if order is None else list(order) or long
        elif len(long) < 2:
            found[node] = long
        elif len(given) < len(node.args) or node.op is Op.GATHER:
            found[node] = None
        elif node.op in composites.PIECEWISE:
            # The first piece that a kernel writes sets the layout, and any may be the first.
            found[node] = long if all(axes == sorted(axes) for _, axes in given) else None
        elif node.op is Op.VIEW:
            found[node] = [to for axis in given[0][1] if (to := node.sources[axis].axis) in long]
        elif node.op is Op.RESHAPE:
            found[node] = long if given[0][1] == sorted(given[0][1]) else None
        else:
            shifted = ([a + len(node.shape) - len(arg.shape) for a in axes] for arg, axes in given)
            found[node] = _merged([[a for a in axes if a in long] for axes in shifted], long)
    if (axes := found[root]) is None:
        return None
    is_whole = len(axes) == sum(size != 1 for size in root.shape)
    return () if axes == sorted(axes) else tuple(axes) if is_whole else None


def _merged(orders: list[list[int]], long: list[int]) -> list[int] | None:
    for candidate in (long, *(order for order in orders if len(order) == len(long))):
        if all(order == sorted(order, key=candidate.index) for order in orders):
            return candidate
    return None
