"""Keeps a row of costly values for the stages after the one that computes them.

total = sum(exp(x[j]));  out[j] = exp(x[j]) / total
total = sum(keep(row[j], exp(x[j])));  out[j] = recall(row[j]) / total
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.kernel import Place, Store, is_stage_result, stages
from foldry.compiler.ir.nest import Nest, Operand
from foldry.core import sizes
from foldry.core.sizes import Size, symbol

SCRATCH = "scratch"
_LINE_ELEMENTS = 16


class Room(NamedTuple):
    nbytes: int
    values: int  # So many costly values share it,
    itemsize: int  # and none is wider than this.


def _is_costly(node: Node) -> bool:
    is_nested = node.op is Op.PART and not is_stage_result(node)
    return is_nested or node.op in ir.FUNCTIONS or node.op is Op.FALLBACK


def worth_keeping(stores: tuple[Store, ...], varies: Callable[[Node], bool]) -> dict[Node, Node]:
    """Each costly value that a later pass needs again, with the fold that computes it first."""
    first_fold: dict[Node, Node] = {}
    kept = {}
    mapped = tuple(store.value for store in stores if store.per_element)
    for folds in [*stages(store.value for store in stores), []]:
        earlier = dict(first_fold)

        def stop(node: Node, earlier: dict[Node, Node] = earlier) -> bool:
            return node in earlier or node.op in (Op.PART, Op.FALLBACK)

        readers: Sequence[Node | None] = folds  # None stands for the last pass, which only stores
        for fold in readers or [None]:
            for node in ir.walk(fold.args if fold else mapped, stop):
                if node in earlier:
                    kept[node] = earlier[node]
                elif fold and _is_costly(node) and varies(node):
                    first_fold.setdefault(node, fold)
    return kept


def row_room(room: int, rows: int) -> int:
    """Each row's share of the bytes, which holds a whole `row_pitch` of any type."""
    return room // rows // (8 * _LINE_ELEMENTS) * 8 * _LINE_ELEMENTS


def row_pitch(length: Size) -> Size:
    """The elements from one row to the next, when several are kept side by side."""
    return sizes.ceil_divide(length, _LINE_ELEMENTS) * _LINE_ELEMENTS


def origin_name(loop: int) -> str:
    """The first step along a kept loop of those whose rows are being kept."""
    return f"origin{loop}"


def keep_rows(nest: Nest, room: Room, widths: Mapping[int, int], lane: int | None) -> Nest:
    """For a nest with one reduced loop, whose rows share the room at the address SCRATCH.

    `widths` says how many steps of each kept loop have their rows kept together. Those of the loop
    `lane` lie side by side.
    """
    (loop,) = nest.of(Role.REDUCED)
    worth = worth_keeping(nest.stores, lambda node: loop in nest.free(node))
    fitting = [node for node in worth if node.dtype.itemsize <= room.itemsize][: room.values]
    kept = {node: worth[node] for node in fitting}
    columns = 1 if lane is None else widths.get(lane, 1)
    steps: dict[int, Size] = {loop: columns}
    pitch = row_pitch(nest.loops[loop].extent * columns)
    for axis, width in widths.items():
        if width > 1:
            steps[axis], pitch = (1, pitch) if axis == lane else (pitch, pitch * width)
    rows, places = [], {}
    for number, node in enumerate(kept):
        moves = {axis: step for axis, step in steps.items() if axis in nest.free(node)}
        start = symbol(SCRATCH) + number * row_room(room.nbytes, room.values)
        rows.append(
            Operand(node.dtype, start, tuple(moves.get(n, 0) for n in range(len(nest.loops))))
        )
        origin = sum(symbol(origin_name(axis)) * moves[axis] for axis in moves if axis != loop)
        places[node] = Place(len(nest.operands) + number, -origin)

    known: dict[Node, Node] = {}
    for folds in stages(nest.values):
        finished: dict[Node, Node] = {}
        for fold in folds:
            own = [node for node in ir.walk(fold.args, is_stage_result) if kept.get(node) is fold]
            keeping = dict(known)
            for node in own:
                (value,) = ir.substitute([node], keeping)
                keeping[node] = Node(Op.KEEP, (value,), node.dtype, (), places[node])
            parts = graph.parts(fold.with_args(ir.substitute(fold.args, keeping)))
            finished.update(zip(graph.parts(fold), parts, strict=True))
            # The operand of a recall is there only to order it after the fold that keeps it.
            finished.update((x, Node(Op.RECALL, parts[:1], x.dtype, (), places[x])) for x in own)
        known |= finished
    resident = dataclasses.replace(nest, operands=(*nest.operands, *rows))
    return resident.with_values(ir.substitute(nest.values, known))
