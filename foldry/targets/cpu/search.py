"""Rows that are searched: an arg-reduction finds its tile first, and a fold of bools stops early.

`passes/searching.py` says which folds allow that. The chunks of a split row share one word, the
number of the first that is settled. Only later ones stop for it, so threads cannot change a result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from foldry.compiler import ir
from foldry.compiler.ir import Node, tree
from foldry.compiler.passes import searching
from foldry.core.dtypes import INT64
from foldry.targets.tir.code import Int, Value, integer
from foldry.targets.tir.walker import shifts

if TYPE_CHECKING:
    from foldry.targets.cpu.loops import LoopEmitter

_TILES_PER_LOOK = 8


def fold(emitter: LoopEmitter, statement: tree.Fold) -> None:
    rows = {x: at for at in shifts(emitter.offsets) for x in emitter.shifted(statement.folds, at)}
    accumulators = [emitter.accumulator(searching.rough(each), statement) for each in rows]
    emitter.accumulate(statement, accumulators)
    for (each, shift), accumulator in zip(rows.items(), accumulators, strict=True):
        state = emitter.final_state(accumulator, statement)
        if accumulator.fold is not each:
            with emitter.setting(offsets={axis: [step] for axis, step in shift.items()}):
                state = _found(emitter, statement, each, state[-1])
        emitter.finish(each, state)


def _found(
    emitter: LoopEmitter, statement: tree.Fold, exact: Node, rough_index: Value
) -> list[Value]:
    """The state of the one tile that starts at that index."""
    (row,), code, position = statement.body, emitter.code, searching.position_of(exact)
    assert isinstance(row, tree.For) and position is not None
    with emitter.scope({row.level.axis: 0}):
        step = (rough_index - emitter.position(position)).cast(INT64)
    first, stop = emitter.bounds(row.level.axis)
    start = code.select(step < stop, step, integer(first))
    end = code.smaller(start + row.level.step, stop)
    accumulator = emitter.accumulator(exact, statement)
    accumulator.reset()
    with emitter.setting(running=statement, accumulators=[accumulator]):
        emitter.one_by_one(row, start, end, end)
    return emitter.final_state(accumulator, statement)


@contextlib.contextmanager
def until_settled(
    emitter: LoopEmitter, start: Int, stop: Int, tile: int
) -> Iterator[tuple[Int, Int]]:
    """Loops over stretches of the row, as long as a later one could change the result."""
    code, window, (accumulator,) = emitter.code, emitter.nest.window, emitter.accumulators
    with code.loop(start, stop, _TILES_PER_LOOK * tile) as first:
        if window and window.settled:
            chunk = integer(emitter.counters[window.chunks])
            word = emitter.arrays[window.settled.operand].address_of(emitter.index(window.settled))
            with code.when(emitter.instructions.peek(word) < chunk):
                code.leave_loop()
        yield first, code.smaller(first + _TILES_PER_LOOK * tile, stop)
        best, *_ = accumulator.result()
        name = ir.variable("best", best.dtype)
        test = searching.is_settled(accumulator.fold, name)
        assert test is not None
        (settled,) = emitter.apply([test], {name: best})
        with code.when(emitter.any_lane(settled)):
            if window and window.settled:
                emitter.instructions.post(word, chunk)
            code.leave_loop()
