"""Decides which arrays of pieces are written piece by piece, and decomposes all other composites.

A decomposition reads every piece for every element, so it suits only a few pieces. The other way is
an `assemble` node, which is always materialised: each piece becomes a job that stores to its own
region, with plain vector loads and stores, and jobs of one form share their code.

    concatenate([a, b]).max(1)        decomposes, and needs no temporary
    exp(concatenate([a, b]))          assembles exp(a) and exp(b) in the result
    concatenate(hundred).max(1)       assembles a temporary
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from foldry.compiler import ir
from foldry.compiler.fusion.forwarding import Forwarder
from foldry.compiler.ir import Node, Op, composites, graph, regions
from foldry.compiler.ir.composites import PIECEWISE, Piece
from foldry.core import sizes
from foldry.core.sizes import Size

# Past these, a decomposition costs more than writing a temporary and reading it back.
MOST_PIECES = 16
MOST_GATHERS = 4
# Up to these, one kernel is faster than one for each piece.
_FEW_ELEMENTS = 2**10
_SHORT_ROW = 16  # It is written out in full, so the pieces interleave in registers.
# Each of many pieces gets a copy of the map over them, if that has at most this many operations.
_MOST_MAPS = 64
# Leaving a base out from under its updates repays at most this many more kernels.
_MOST_GAPS = 2


class _Cost(NamedTuple):
    """What one element of a decomposition takes."""

    pieces: int = 0
    reads: int = 0
    gathers: int = 0


def assembled(roots: Sequence[Node]) -> tuple[Node, ...]:
    """The same arrays without composites. The caller keeps their checks and requirements."""
    assembler = _Assembler()
    return composites.decomposed(assembler.in_results(assembler.where_needed(roots)))


def gathered_elements(roots: Sequence[Node], *, are_results: bool) -> Size:
    """How many elements the decompositions will gather one at a time, which NumPy copies faster.

    Roots that are not results may yet be reduced, so they count as decomposed.
    """
    assembler = _Assembler()
    roots = assembler.where_needed(roots)
    return sum(
        sizes.product(node.shape)
        for node in ir.walk(assembler.in_results(roots) if are_results else roots)
        if node.op in PIECEWISE and not _is_compact(node)
        for piece in composites.pieces(node)
        if len(node.shape) - 1 in composites.gathered_axes(piece, node)
    )


class _Assembler:
    def __init__(self) -> None:
        self.forwarder = Forwarder()
        self.costs: dict[Node, _Cost] = {}

    def where_needed(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        """Assemble what would cost too much to decompose."""
        roots = self.forwarder.forwarded(roots)
        nodes, results = ir.walk(roots), set(roots)
        users = ir.users(nodes)
        done: dict[Node, Node] = {}
        for old in nodes:
            node = done[old] = old.with_args(done[arg] for arg in old.args)
            if node.op not in PIECEWISE:
                continue
            cost = self.costs[node] = self._cost(node)
            if old not in results and len(users[old]) == 1 and _nests_in(users[old][0], old):
                continue  # Its user decides for both.
            # The steps of a stencil would each gather from all the steps before.
            is_reread = len(users[old]) > 1 and any(x.op is Op.VIEW for x in users[old])
            most = MOST_PIECES if _is_compact(node) else 0 if is_reread else MOST_GATHERS
            if cost.pieces > MOST_PIECES or cost.gathers > most:
                done[old] = _assemble(node, _flattened(node))
        return tuple(done[root] for root in roots)

    def _cost(self, node: Node) -> _Cost:
        costs = [
            self.costs[piece.value]
            if _is_nested(piece)
            else _Cost(1, not composites.is_uniform(piece.value))
            for piece in composites.pieces(node)
        ]
        gathers = sum(bool(composites.gathered_axes(x, node)) for x in composites.pieces(node))
        return _Cost(*map(sum, zip(*costs, _Cost(gathers=gathers), strict=True)))

    def in_results(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        """Assemble each result that is made of pieces, or is a map over such an array."""
        users, results = ir.users(ir.walk(roots)), set(roots)

        def split(root: Node) -> Node:
            def is_map(node: Node) -> bool:
                return node.op in ir.ELEMENTWISE and node.shape == root.shape

            reached = ir.walk([root], lambda node: not is_map(node))
            maps = set(filter(is_map, reached))
            for array in (node for node in reached if node.shape == root.shape):
                if array.op is Op.ASSEMBLE:
                    is_stored_anyway = array in results or not maps.issuperset(users[array])
                    if is_stored_anyway or len(maps) > _MOST_MAPS:
                        continue
                    pieces = composites.pieces(array)
                elif array.op in PIECEWISE and self._is_worth_splitting(array):
                    pieces = _flattened(array)
                else:
                    continue
                # Each piece would compute a reduction beside the array again.
                beside = ir.walk([root], functools.partial(_is_stored_or, array))
                if not any(node.op is Op.REDUCE for node in beside):
                    return _assemble(root, [self._mapped(reached, maps, array, x) for x in pieces])
            return root

        return tuple(map(split, roots))

    def _is_worth_splitting(self, node: Node) -> bool:
        _, reads, gathers = self.costs[node]
        return not _is_compact(node) and (gathers > 0 or reads > 1)

    def _mapped(self, nodes: Sequence[Node], maps: set[Node], array: Node, piece: Piece) -> Piece:
        """The last of the nodes within the piece's region, if `array` held only that piece."""
        shape, sources = regions.shape_of(piece.region), regions.sources(piece.region)
        done = {array: piece.array}
        for node in nodes:
            if node in maps:
                done[node] = Node(
                    node.op, tuple(map(done.__getitem__, node.args)), node.dtype, shape, node.attr
                )
            elif node is not array:
                # What broadcasts stays as small as it is, so that its functions are not repeated.
                own = graph.broadcast_to(node, (1,) * (len(shape) - len(node.shape)) + node.shape)
                narrow = tuple(1 if m == 1 else n for m, n in zip(own.shape, shape, strict=True))
                at = [
                    graph.Source(None) if m == 1 else s
                    for m, s in zip(own.shape, sources, strict=True)
                ]
                done[node] = self.forwarder.view(own, narrow, at) if node.shape else node
        return Piece(piece.region, done[nodes[-1]])


def _is_stored_or(array: Node, node: Node) -> bool:
    return node is array or node.op is Op.ASSEMBLE


def _is_nested(piece: Piece) -> bool:
    return piece.value.op in PIECEWISE and piece.value.shape == regions.shape_of(piece.region)


def _nests_in(user: Node, node: Node) -> bool:
    if user.op is Op.UPDATE:
        return node is user.args[0] or _is_nested(Piece(user.region, node))
    return user.op is Op.CONCATENATE


def _is_compact(node: Node) -> bool:
    count, row = sizes.product(node.shape), node.shape[-1:]
    if isinstance(count, int) and count <= _FEW_ELEMENTS:
        return True
    axes = regions.partial_axes(node.region, node.shape) if node.op is Op.UPDATE else [node.axis]
    return axes == [len(node.shape) - 1] and isinstance(row[0], int) and row[0] <= _SHORT_ROW


def _flattened(node: Node) -> list[Piece]:
    """The pieces of the node and of those nested in it, in the order of their writes."""
    found, pending = [], [Piece(regions.whole(node.shape), node)]
    while pending:
        piece = pending.pop()
        if _is_nested(piece):
            inner = reversed(composites.pieces(piece.value))
            pending += [Piece(regions.nested(piece.region, region), x) for region, x in inner]
        else:
            found.append(piece)
    last_writes = {piece.region: number for number, piece in enumerate(found)}
    return _without_hidden_base([found[n] for n in sorted(last_writes.values())], node)


def _without_hidden_base(pieces: list[Piece], node: Node) -> list[Piece]:
    """Write only the gaps of a first piece that the others mostly hide, as in a filled buffer."""
    base, *rest = pieces
    if not rest or regions.partial_axes(base.region, node.shape):
        return pieces
    gaps = regions.gaps([piece.region for piece in rest], node.shape)
    if gaps is None or len(gaps) > _MOST_GAPS:
        return pieces
    shapes = list(map(regions.shape_of, gaps))
    if not sizes.is_natural(sizes.product(node.shape) - 2 * sum(map(sizes.product, shapes))):
        return pieces
    views = (
        graph.view(base.array, *x) for x in zip(shapes, map(regions.sources, gaps), strict=True)
    )
    return [*map(Piece, gaps, views), *rest]


def _assemble(like: Node, pieces: Sequence[Piece]) -> Node:
    # Lowering computes its root even if that is materialised, so each piece gets a root of its own.
    arrays = (piece.array for piece in pieces)
    roots = (
        Node(Op.VIEW, (x,), x.dtype, x.shape, regions.sources(regions.whole(x.shape)))
        for x in arrays
    )
    return Node(Op.ASSEMBLE, tuple(roots), like.dtype, like.shape, tuple(x.region for x in pieces))
