"""Emits a fallback: its quick value, and a plain serial loop over each row that is in doubt.

One thread walks the whole row, whatever the schedule, so this needs no barrier and no workspace.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.passes import fallbacks
from foldry.compiler.passes.accumulation import total_types
from foldry.targets.tir.code import Array, Value, integer, read, write

if TYPE_CHECKING:
    from foldry.targets.tir.emitter import Emitter

_TILE = 4  # elements that share one merge into the running state


def fallback(emitter: Emitter, node: Node) -> Value:
    doubt, careful, quick = node.args
    code, folds = emitter.code, fallbacks.careful_folds(node)
    (usual,) = emitter.evaluate([quick])
    cell = code.allocate(node.dtype, max(usual.lanes, emitter.lanes_of(node)))
    cell[0] = usual
    with contextlib.ExitStack() as blocks:
        if folds:
            loops = blocks.enter_context(emitter.serially(folds[0].role))
            _hoist(emitter, folds, loops)
            starts = (integer(0, emitter.index_type) < emitter.bounds(n)[1] for n in loops)
            blocks.enter_context(code.when(functools.reduce(Value.__and__, starts)))
        with emitter.scope(dict.fromkeys(loops, 0) if folds else {}):
            for fold in folds:  # the first element alone clears most rows
                emitter.finish(fold, emitter.evaluate(fold.args))
            (in_doubt,) = emitter.evaluate([_screen(doubt, folds)])
        with code.when(emitter.any_lane(in_doubt)), emitter.scope():
            if folds:
                refold(emitter, folds, doubt)
            in_doubt, redone = emitter.evaluate([doubt, careful])
            cell[0] = code.select(in_doubt, redone, usual)
    return cell[0]


def refold(emitter: Emitter, folds: Sequence[Node], doubt: Node | None = None) -> None:
    """Run sibling folds and finish them: at the end of their loops, or when no lane is in doubt."""
    code, index_type = emitter.code, emitter.index_type
    cells = {
        fold: [code.allocate(dtype, emitter.lanes_of(fold)) for dtype in total_types(fold)]
        for fold in folds
    }
    for fold, state in cells.items():
        emitter.reset(fold.reducer, state)
    with emitter.serially(folds[0].role) as (*outer, inner), contextlib.ExitStack() as blocks:
        _hoist(emitter, folds, [*outer, inner])
        for loop in outer:
            counter = blocks.enter_context(code.loop(*emitter.bounds(loop), 1, index_type))
            blocks.enter_context(emitter.scope({loop: counter}))
            _leave_if_cleared(emitter, cells, doubt)
        extent = emitter.bounds(inner)[1]
        whole = code.named(extent // _TILE * _TILE)
        for start, stop, tile in ((0, whole, _TILE), (whole, extent, 1)):
            with code.loop(start, stop, tile, index_type) as at, emitter.scope({inner: at}):
                _leave_if_cleared(emitter, cells, doubt)
                for fold, state in cells.items():
                    elements = [emitter.nest.shifted(fold.args, inner, n) for n in range(tile)]
                    _absorb(emitter, fold, state, emitter.evaluate(fold.reducer.tile(elements)))
    for fold, state in cells.items():
        emitter.finish(fold, read(state))


def _screen(doubt: Node, folds: Sequence[Node]) -> Node:
    """The test that every row pays for: the first half of `a & b`, if that needs no element."""
    is_enough = doubt.op is Op.AND and set(folds).isdisjoint(ir.walk(doubt.args[:1]))
    return doubt.args[0] if is_enough else doubt


def _absorb(emitter: Emitter, fold: Node, cells: Sequence[Array], tile: Sequence[Value]) -> None:
    widened = [field.cast(cell.dtype) for field, cell in zip(tile, cells, strict=True)]
    write(cells, 0, emitter.combine(fold.reducer, read(cells), widened))


def _hoist(emitter: Emitter, folds: Sequence[Node], loops: Sequence[int]) -> None:
    """Compute once what all the elements share, which may be an earlier fallback."""
    outside = emitter.counters.keys() - set(loops)

    def is_shared(node: Node) -> bool:
        return emitter.nest.free(node) <= outside

    fields = [field for fold in folds for field in fold.args]
    emitter.evaluate(list(filter(is_shared, ir.walk(fields, is_shared))))


def _leave_if_cleared(emitter: Emitter, cells: dict[Node, list[Array]], doubt: Node | None) -> None:
    if doubt is not None:
        with emitter.scope():
            for fold, state in cells.items():
                emitter.finish(fold, read(state))
            (in_doubt,) = emitter.evaluate([doubt])
        with emitter.code.when(~emitter.any_lane(in_doubt)):
            emitter.code.leave_loop()
