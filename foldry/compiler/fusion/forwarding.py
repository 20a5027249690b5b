"""Store-to-load forwarding: a view that lies within one piece of an array reads that piece.

    out[i] = f(out[i - 1])      becomes      row = f(row);  out[i] = row

Without it, each step of such a loop would need the whole of `out` as it then was.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, composites, graph, regions
from foldry.compiler.ir.composites import PIECEWISE, Piece
from foldry.compiler.ir.graph import Source
from foldry.compiler.ir.regions import Region
from foldry.core.sizes import Shape

# Named bounds cannot be sorted, so they are searched in turn, and only among this many pieces.
_MOST_SEARCHED = 16


class _Skip(NamedTuple):
    """The updates after `base` write only within `hull`.

    As in a Fenwick tree, the number of those is the lowest set bit of `depth`.
    """

    depth: int
    base: Node
    hull: Region


class Forwarder:
    def __init__(self) -> None:
        self._skips: dict[Node, _Skip] = {}
        self._pieces: dict[Node, tuple[list[Piece], list[int]]] = {}

    def forwarded(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        """The same arrays. The caller keeps their checks and requirements, which this drops."""
        return ir.rewrite(roots, self._rule)

    def _rule(self, node: Node) -> Node:
        match node.op:
            case Op.REQUIRE | Op.CHECK:
                return node.args[0]
            case Op.VIEW:
                return self.view(node.args[0], node.shape, node.sources)
            case Op.UPDATE:
                self._skips[node] = self._skip(node)
        return node

    def view(self, x: Node, shape: Shape, sources: Sequence[Source]) -> Node:
        """As `graph.view`, for an array that has been forwarded."""
        while 0 not in shape:
            if x.op is Op.VIEW:
                x, sources = x.args[0], [_composed(source, sources) for source in x.sources]
            elif x.op in PIECEWISE and (piece := self._holder(x, regions.read_by(shape, sources))):
                x, sources = piece.array, list(map(_within, piece.region, sources))
            else:
                break
        return graph.view(x, shape, sources)

    def _holder(self, node: Node, read: Region) -> Piece | None:
        """The piece that gives all of the region its values."""
        if node.op is Op.UPDATE:
            candidates = [self._last_write(node, read)]
        else:
            if node not in self._pieces:
                pieces = composites.pieces(node)
                bounds = (piece.region[node.axis].start for piece in pieces)
                self._pieces[node] = pieces, [x for x in bounds if isinstance(x, int)]
            (pieces, starts), first = self._pieces[node], read[node.axis].start
            if len(starts) == len(pieces) and isinstance(first, int):
                candidates = [pieces[bisect.bisect(starts, first) - 1]]
            else:
                candidates = pieces[:_MOST_SEARCHED]
        return next((x for x in candidates if regions.contains(x.region, read, node.shape)), None)

    def _last_write(self, node: Node, read: Region) -> Piece:
        while skip := self._skips.get(node):
            if regions.are_disjoint(skip.hull, read):
                node = skip.base
            elif regions.are_disjoint(node.region, read):
                node = node.args[0]
            else:
                return Piece(node.region, node.args[1])
        return Piece(regions.whole(node.shape), node)

    def _skip(self, update: Node) -> _Skip:
        base, hull = update.args[0], update.region
        depth = 1 + (self._skips[base].depth if base in self._skips else 0)
        for _ in range((depth & -depth).bit_length() - 1):
            _, base, earlier = self._skips[base]
            hull = regions.hull(hull, earlier, update.shape)
        return _Skip(depth, base, hull)


def _composed(inner: Source, outer: Sequence[Source]) -> Source:
    if inner.axis is None:
        return inner
    axis, start, step = outer[inner.axis]
    return Source(axis, inner.start + inner.step * start, 1 if axis is None else inner.step * step)


def _within(span: regions.Span, source: Source) -> Source:
    """The source, counted within a span that contains it."""
    axis, start, step = source
    # A step that the span's does not divide is never taken.
    return Source(axis, (start - span.start) // span.step, step // span.step or 1)
