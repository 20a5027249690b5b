"""Composite nodes, which keep their meaning until something takes them apart.

Each has a decomposition into plain nodes, so a pass or a target that knows no better way to run one
calls `decomposed`. A new composite needs an `Op`, a row in `_DECOMPOSITIONS` and one in the
verifier's table.

The two here are made of pieces. They decompose into a choice among all the pieces for each element,
which fuses with anything but costs every element as many reads as there are pieces.
fusion/assembling.py writes the pieces one by one wherever that is cheaper.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph, regions
from foldry.compiler.ir.reducers import pairwise
from foldry.compiler.ir.regions import Region, Span
from foldry.core.dtypes import BOOL, INT64
from foldry.core.sizes import Size

PIECEWISE = (Op.CONCATENATE, Op.UPDATE)


class Piece(NamedTuple):
    region: Region
    value: Node  # It has the region's rank, and broadcasts to its shape.

    @property
    def array(self) -> Node:
        return graph.broadcast_to(self.value, regions.shape_of(self.region))


def concatenate(arrays: Sequence[Node], axis: int) -> Node:
    """The arrays have one type and differ only along `axis`, where none may be empty."""
    first = arrays[0]
    if len(arrays) == 1:
        return first
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :])
    return Node(Op.CONCATENATE, tuple(arrays), first.dtype, shape, axis)


def update(base: Node, region: Region, value: Node) -> Node:
    """`base`, with `value` in a region that is empty only along axes that it takes whole."""
    return Node(Op.UPDATE, (base, value), base.dtype, base.shape, region)


def pieces(node: Node) -> list[Piece]:
    """Writing these in turn gives a `concatenate`, an `update` or an `assemble`."""
    everything = regions.whole(node.shape)
    if node.op is Op.UPDATE:
        return list(map(Piece, (everything, node.region), node.args))
    if node.op is Op.ASSEMBLE:
        return list(map(Piece, node.regions, node.args))
    axis, found = node.axis, []
    start: Size = 0
    for x in node.args:
        span = Span(start, x.shape[axis])
        found.append(Piece((*everything[:axis], span, *everything[axis + 1 :]), x))
        start += span.length
    return found


def gathered_axes(piece: Piece, node: Node) -> list[int]:
    """The axes along which the node's decomposition reads the piece at a computed index."""
    if is_uniform(piece.value):
        return []
    return [a for a in regions.partial_axes(piece.region, node.shape) if piece.value.shape[a] != 1]


def is_uniform(x: Node) -> bool:
    """Whether the array plainly has one value everywhere."""
    return all(size == 1 for size in (x.args[0] if x.op is Op.VIEW else x).shape)


def decomposed(
    roots: Sequence[Node], keep: Callable[[Node], bool] = lambda _: False
) -> tuple[Node, ...]:
    """The same arrays, with no composites but those that the caller has its own way to run."""

    def rule(node: Node) -> Node:
        return _DECOMPOSITIONS[node.op](node) if is_composite(node) and not keep(node) else node

    return ir.rewrite(roots, rule)


def is_composite(node: Node) -> bool:
    return node.op in _DECOMPOSITIONS


def _concatenation(node: Node) -> Node:
    """A tree of choices by the position along the axis."""
    position = graph.counter(node.shape, node.axis)
    choices = []
    for number, (region, value) in enumerate(pieces(node), 1):
        span = region[node.axis]
        place = graph.clamp(position - graph.size_value(span.start), span.length)
        # The bounds in a stack follow from the code alone, and need not be launch arguments.
        stop = ir.const(number, INT64) if span.stop == number else graph.size_value(span.stop)
        choices.append((_read_at(value, {node.axis: place}), stop))

    def choose(first: tuple[Node, Node], second: tuple[Node, Node]) -> tuple[Node, Node]:
        (earlier, boundary), (later, stop) = first, second
        return ir.select(position < boundary, earlier, later), stop

    return graph.broadcast_to(pairwise(choices, choose)[0], node.shape)


def _update(node: Node) -> Node:
    """Each element asks whether the region covers it, and where."""
    base, value = node.args
    tests, places = [], {}
    for axis in regions.partial_axes(node.region, node.shape):
        start, length, step = node.region[axis]
        position, first = graph.counter(node.shape, axis), graph.size_value(start)
        if length == 1:
            tests.append(ir.equal(position, first))
        elif step == 1:
            places[axis] = graph.clamp(position - first, length)
            tests.append(ir.equal(places[axis], position - first))
        else:
            stride = graph.size_value(step)
            places[axis] = graph.clamp(ir.apply(Op.QUOT, position - first, stride), length)
            tests.append(ir.equal(places[axis] * stride, position - first))
    covered = pairwise(tests or [ir.const(True, BOOL)], Node.__and__)
    return graph.broadcast_to(ir.select(covered, _read_at(value, places), base), node.shape)


def _read_at(x: Node, places: dict[int, Node]) -> Node:
    """`x` at those indices along those axes, except where it broadcasts."""
    places = {axis: place for axis, place in places.items() if x.shape[axis] != 1}
    if not places:
        return x
    axes = range(len(x.shape))
    return graph.gather(x, [places.get(axis) or graph.counter(x.shape, axis) for axis in axes])


_DECOMPOSITIONS: dict[Op, Callable[[Node], Node]] = {
    Op.CONCATENATE: _concatenation,
    Op.UPDATE: _update,
}
