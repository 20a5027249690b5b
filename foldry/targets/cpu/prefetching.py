"""What to ask for ahead, where the hardware cannot foresee it. Out of bounds, that does no harm."""

from collections.abc import Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Place, is_stage_result
from foldry.compiler.ir.nest import Nest
from foldry.schedules.cpu.preset import LINE_BYTES


def next_tile(nest: Nest, roots: Sequence[Node], loop: int, tile: int) -> list[Place]:
    """With lanes along columns: the same columns of the next tile's rows."""
    loads = _loads(nest, _body(roots), loop)
    return [nest.moved(place, loop, tile + row) for place in loads for row in range(tile)]


def next_rows(
    nest: Nest, roots: Sequence[Node], loop: int, tile: int, abreast: int, results: bool
) -> list[Place]:
    """With lanes along a row: in a later stage the row is in the cache, and memory is idle.

    `results` adds the places that the row will be written to.
    """
    body, kept = _body(roots), nest.of(Role.KEPT)
    if not kept or not any(is_stage_result(node) or node.op is Op.VARIABLE for node in body):
        return []
    rows = [nest.moved(place, kept[-1], abreast) for place in _loads(nest, body, loop)]
    written = [store.place for store in nest.stores if store.per_element and results]
    rows += [nest.moved(place, kept[-1], row) for place in written for row in range(abreast)]
    return [
        nest.moved(row, loop, step)
        for row in rows
        for step in range(0, tile, LINE_BYTES // nest.operands[row.operand].dtype.itemsize)
    ]


def _body(roots: Sequence[Node]) -> list[Node]:
    return ir.walk(roots, lambda node: node.op is Op.PART)


def _loads(nest: Nest, body: Sequence[Node], loop: int) -> list[Place]:
    direct = (node.place for node in body if node.op is Op.LOAD and not node.args)
    return [place for place in direct if loop in nest.moves(place.operand)]
