"""The types that a fold runs in: narrow and quick within a block, wide and safe between blocks."""

from typing import NamedTuple

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.nest import Nest
from foldry.compiler.ir.reducers import SUM, State
from foldry.compiler.passes.searching import position_of
from foldry.core import dtypes
from foldry.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType

# A float32 sum may be off by 33 roundings (2e-6 of the sum of magnitudes). A block spends 16 on
# its tiles, 8 on leftovers and up to 5 inside a tile; blocks are then added in float64.
FLOAT_TILES = 16


class Accumulation(NamedTuple):
    element: State  # one element's state, in the types used within a block
    tiles: int | None  # the longest block; None if the state can run for ever as it is


def total_types(fold: Node) -> list[DType]:
    widen = not fold.reducer.selects
    return [FLOAT64 if widen and field.dtype == FLOAT32 else field.dtype for field in fold.args]


def accumulation(fold: Node, tile: int, lane_bytes: int) -> Accumulation:
    """For tiles of `tile` elements. No type narrower than `lane_bytes` would be any quicker."""
    reducer = fold.reducer
    if not reducer.selects and any(field.dtype.kind == "f" for field in fold.args):
        return Accumulation(fold.args, FLOAT_TILES)
    if reducer == SUM and (source := _widened_from(fold.args[0])) is not None:
        bits = 1 if source == BOOL else 8 * source.itemsize
        itemsize = max(lane_bytes, 1 if source == BOOL else 2 * source.itemsize)
        if itemsize < fold.args[0].dtype.itemsize:
            narrow = dtypes.integer("i" if source.kind == "i" else "u", itemsize)
            room = 2 ** (8 * itemsize - bits)
            # One tile is set aside for a block's leftovers.
            return Accumulation((_narrowed(fold.args[0], narrow),), min(room, 2**16) // tile - 1)
    return Accumulation(fold.args, None)


def _widened_from(node: Node) -> DType | None:
    """The type of `x` if the node is an integer cast of `x`, masked with zeros or not."""
    if node.op is Op.SELECT and ir.is_const(node.args[2], 0):
        return _widened_from(node.args[1])
    return node.args[0].dtype if node.op is Op.CAST and node.args[0].dtype.kind in "biu" else None


def _narrowed(node: Node, dtype: DType) -> Node:
    if node.op is Op.SELECT:
        return ir.select(node.args[0], _narrowed(node.args[1], dtype), 0)
    return ir.cast(node.args[0], dtype)


def narrow_positions(nest: Nest, beside_bytes: int = 8) -> Nest:
    """Carry an arg-reduction's index in 32 bits where it fits, beside values up to so wide."""

    def narrow(node: Node) -> Node:
        if node.op is Op.REDUCE and (position := position_of(node)) is not None:
            *values, index = node.args
            if values[0].dtype.itemsize <= beside_bytes:
                short = Node(Op.POSITION, (), INT32, (), position.place)
                if index is not position:
                    short = ir.select(index.args[0], short, dtypes.bounds(INT32)[1])
                return node.with_args([*values, short])
        if node.op is Op.PART:
            return ir.cast(graph.parts(node.args[0])[node.field], node.dtype)
        return node

    return nest.rewritten(narrow) if nest.compact else nest
