"""Rows that are searched: an arg-reduction finds its tile first, and a fold of bools stops early.

`compiler/searching.py` says which folds allow that. The chunks of a split row share one word, the
number of the first that is settled. Only later ones stop for it, so threads cannot change a result.
"""

import contextlib
from collections.abc import Iterator, Sequence

from foldry.compiler import ir
from foldry.compiler.ir import Node
from foldry.compiler.passes import searching
from foldry.core.dtypes import INT64
from foldry.targets.cpu.loops import LoopEmitter
from foldry.targets.tir.accumulator import Accumulator
from foldry.targets.tir.code import Int, Value, integer

_TILES_PER_LOOK = 8


class SearchEmitter(LoopEmitter):
    def fold(self, folds: Sequence[Node]) -> None:
        if self.nest.of(folds[0].role)[-1] != self.lane:
            super().fold(folds)
            return
        accumulators = [self.accumulator(searching.rough(fold), self.lane) for fold in folds]
        self.accumulate(accumulators)
        for fold, accumulator in zip(folds, accumulators, strict=True):
            state = self.final_state(accumulator, self.lane)
            self.finish(fold, state if accumulator.fold is fold else self._found(fold, state[-1]))

    def _found(self, fold: Node, rough_index: Value) -> list[Value]:
        """The state of the one tile that starts at that index."""
        position = searching.position_of(fold)
        assert position is not None
        with self.scope({self.lane: 0}):
            origin = self.code.shuffle([self.position(position)], [0])
        first, stop = self.bounds(self.lane)
        step = (rough_index - origin).cast(INT64)
        start = self.code.select(step < stop, step, integer(first))
        end = self.code.smaller(start + self.lanes * self.schedule.unroll, stop)
        accumulator = self.accumulator(fold, self.lane)
        accumulator.reset()
        self.one_by_one([accumulator], self.lane, start, end, self.just_one)
        return self.final_state(accumulator, self.lane)

    def spans(
        self, accumulators: Sequence[Accumulator], loop: int, tile: int
    ) -> contextlib.AbstractContextManager[tuple[Int, Int]]:
        if loop != self.lane or not searching.may_stop_early(self.nest.stores):
            return super().spans(accumulators, loop, tile)
        (accumulator,) = accumulators
        return self._until_settled(accumulator, _TILES_PER_LOOK * tile)

    @contextlib.contextmanager
    def _until_settled(self, accumulator: Accumulator, length: int) -> Iterator[tuple[Int, Int]]:
        (start, stop), window = self.bounds(self.lane), self.nest.window
        with self.code.loop(start, stop, length) as first:
            if window and window.settled:
                chunk = integer(self.counters[window.chunks])
                word = self.arrays[window.settled.operand].address_of(self.index(window.settled))
                with self.code.when(self.instructions.peek(word) < chunk):
                    self.code.leave_loop()
            yield first, self.code.smaller(first + length, stop)
            best, *_ = accumulator.result()
            name = ir.variable("best", best.dtype)
            test = searching.is_settled(accumulator.fold, name)
            assert test is not None
            (settled,) = self.apply([test], {name: best})
            with self.code.when(self.any_lane(settled)):
                if window and window.settled:
                    self.instructions.post(word, chunk)
                self.code.leave_loop()
