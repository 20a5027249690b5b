"""Unroll-and-jam of a vectorized loop, around a fold or a map that has lanes of its own.

Within a row, lanes run along it. Whatever is computed once a row has a lane for each row instead,
and one transposing merge leads from the first kind of vector to the second. So short rows share
their loops, their square roots and their divisions, and hide each other's latency.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, tree
from foldry.compiler.ir.tree import Kind, Level
from foldry.core import dtypes
from foldry.targets.tir.accumulator import Accumulator
from foldry.targets.tir.code import Value

if TYPE_CHECKING:
    from foldry.targets.cpu.loops import LoopEmitter


def fold(emitter: LoopEmitter, statement: tree.Fold, folds: Sequence[Node]) -> None:
    rows = statement.across
    assert rows is not None
    totals = [Accumulator(emitter, each, 1, 8, rows.trips) for each in folds]
    for total in totals:
        total.reset()
    with unrolling(emitter, rows, [value for each in folds for value in each.args]):
        copies = (emitter.copies([each], {rows.axis: range(rows.trips)}) for each in folds)
        groups = [[emitter.accumulator(copy, statement) for copy in each] for each in copies]

        def end_block() -> None:
            for total, group in zip(totals, groups, strict=True):
                states = [_with_room(row) for row in group] * (rows.trips // len(group))
                total.add(emitter.merge_lanes(total.reducer, states))

        emitter.accumulate(statement, [row for group in groups for row in group], end_block)
    for each, total, group in zip(folds, totals, groups, strict=True):
        state = total.result()
        emitter.finish(
            each, state if group[1:] else [emitter.code.shuffle([x], [0]) for x in state]
        )


@contextlib.contextmanager
def unrolling(emitter: LoopEmitter, rows: Level | None, roots: Sequence[Node]) -> Iterator[None]:
    """Within this each row is a copy, with its own lane of the known values under the roots."""
    if rows is None:
        yield
        return
    known, free = emitter.known, emitter.nest.free
    below = ir.walk(roots, lambda node: node.op is Op.PART and node.args[0] in known)
    emitter.evaluate([node for node in below if node.op is Op.PART and node.args[0] in known])
    vectors = [node for node in below if node in known and rows.axis in free(node)]
    scalars = {node: value for node, value in known.items() if rows.axis not in free(node)}
    for row in range(rows.trips):
        for node, copy in zip(vectors, emitter.shifted(vectors, {rows.axis: row}), strict=True):
            scalars[copy] = emitter.code.shuffle([known[node]], [row % known[node].lanes])
    offsets = emitter.unrolled([rows], Kind.LANE)
    with emitter.setting(known=scalars, offsets=offsets, lane=None, lanes=1):
        yield


def _with_room(row: Accumulator) -> list[Value]:
    """Its block's state, with narrow integers twice as wide, which holds the sum of their lanes."""
    return [
        field.cast(dtypes.integer(field.dtype.kind, 2 * field.dtype.itemsize))
        if field.dtype.kind in "iu" and field.dtype != total.dtype
        else field
        for field, total in zip(row.take(), row.total, strict=True)
    ]
