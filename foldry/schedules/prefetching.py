"""What to ask for ahead, where the hardware cannot foresee it. Out of bounds, that does no harm."""

from collections.abc import Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Place, is_stage_result
from foldry.compiler.ir.nest import Nest
from foldry.schedules.loops import Loops

LINE_BYTES = 64


def places(nest: Nest, loops: Loops, roots: Sequence[Node], results: bool) -> list[Place]:
    """For one tile of a stage or a map. `results` adds the places that the row is written to."""
    lane, row = loops.lanes[-1].axis, loops.of(Role.REDUCED)[-1]
    body = ir.walk(roots, lambda node: node.op is Op.PART)
    direct = (node.place for node in body if node.op is Op.LOAD and not node.args)
    loads = [place for place in direct if row.axis in nest.moves(place.operand)]
    ahead = []
    if lane != row.axis:  # With lanes along columns, the next tile's rows have the same columns.
        ahead = [nest.moved(x, row.axis, row.step + n) for x in loads for n in range(row.step)]
    elif (kept := loops.of(Role.KEPT)) and any(map(is_stage_result, body)):
        # In a later stage this row is in the cache, and memory is idle.
        rows = [nest.moved(place, kept[-1].axis, kept[-1].step) for place in loads]
        rows += [store.place for store in nest.stores if store.per_element and results]
        for place in rows:
            line = LINE_BYTES // nest.operands[place.operand].dtype.itemsize
            ahead += [nest.moved(place, row.axis, step) for step in range(0, row.step, line)]
    return [place for place in ahead if nest.operands[place.operand].strides[lane] == 1]
