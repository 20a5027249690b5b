"""The loops of one CPU pass: tasks outside, then folds in blocks of tiles, then the stores.

Lanes run along a reduced loop (and are merged at its end) or along a kept one. In the second case
a task may take a strip of vectors, whose states wait on the stack while whole rows stream past.
A ragged last vector steps back to overlap the one before it, so nothing is read out of bounds.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node
from foldry.compiler.ir.kernel import Place, Store, stages
from foldry.compiler.ir.nest import Nest
from foldry.compiler.passes import fallbacks
from foldry.compiler.passes.residency import FIRST_COLUMN
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BOOL, INT64, UINT64, DType
from foldry.schedules.cpu.machines import Cpu
from foldry.schedules.cpu.preset import (
    LINE_BYTES,
    CpuSchedule,
    block_loop,
    bypassed_store,
    lane_loop,
    task_loops,
)
from foldry.targets.cpu import prefetching
from foldry.targets.cpu.lanes import LaneEmitter
from foldry.targets.tir.accumulator import Accumulator, absorb, blocks
from foldry.targets.tir.code import Array, Code, Int, Value, integer, ramp

_PART = "part"
_Slots: TypeAlias = Callable[[], contextlib.AbstractContextManager[Int]]  # a loop over the states
_FRESH = ir.variable("fresh", BOOL)  # the lanes of a vector that no earlier vector has covered


class LoopEmitter(LaneEmitter):
    def __init__(
        self, nest: Nest, code: Code, words: Mapping[str, Value], cpu: Cpu, schedule: CpuSchedule
    ) -> None:
        super().__init__(nest, code, words, cpu, lane_loop(nest, schedule), schedule.lanes)
        self.schedule = schedule
        self.strip: tuple[Int, Int] | None = None  # its first vector, and how many it has
        self.strip_totals: list[Accumulator] = []
        self.strip_fallbacks: dict[Node, Array] = {}

    def run(self, begin: Value, end: Value) -> None:
        """Tasks count through the kept loops in C order, a vector or a strip at a time."""
        self.hoist(self.nest.values)
        if not (loops := task_loops(self.nest, self.schedule)):
            self._stores()
            return
        *outer, (last, last_tasks) = loops
        if not outer:
            self._tasks_along(last, last_tasks, begin, end)
            return
        length = self.code.named(self.size(last_tasks))
        with self.code.loop(begin // length, (end - 1) // length + 1) as row:
            with self.scope(self.unravel(row, outer)):
                first = self.code.larger(begin - row * length, 0)
                stop = self.code.smaller(end - row * length, length)
                self._tasks_along(last, last_tasks, first, stop)

    def _tasks_along(self, loop: int, tasks: sizes.Size, begin: Int, end: Int) -> None:
        in_strips = loop == self.lane and self.schedule.strip > 1
        with self.code.loop(begin, end) as task:
            if in_strips:
                vectors = self.size(sizes.ceil_divide(self.nest.loops[loop].extent, self.lanes))
                first = self.code.named(task * vectors // self.size(tasks))
                self.strip = (
                    first,
                    self.code.named((task + 1) * vectors // self.size(tasks) - first),
                )
                self.indices[FIRST_COLUMN] = integer(self._vector_start(first))
                self._strip_task()
            else:
                counter = self._vector_start(task) if loop == self.lane else task
                with self.scope({loop: counter}), self._each_in_block():
                    self.hoist(self.nest.values)
                    self._stores()

    @contextlib.contextmanager
    def _each_in_block(self) -> Iterator[None]:
        """What only the lanes move is loaded, and transposed, once for all the block's rows."""
        if self.schedule.block == 1:
            yield
            return
        rows = block_loop(self.nest, self.lane)
        first = self.code.named(self.counters.pop(rows) * self.schedule.block)
        stop = self.code.smaller(first + self.schedule.block, self.bounds(rows)[1])
        self.hoist(self.nest.values)
        with self.code.loop(first, stop) as row, self.scope({rows: row}):
            yield

    def _vector_start(self, vector: Int) -> Int:
        extent = self.size(self.nest.loops[self.lane].extent)
        return self.code.smaller(vector * self.lanes, extent - self.lanes)

    def _strip_task(self) -> None:
        for number, folds in enumerate(stages(self.nest.values), 1):
            inner = self.nest.of(Role.REDUCED)[-1]
            totals = [self.accumulator(fold, inner, self.schedule.strip) for fold in folds]
            self.accumulate(totals, in_strip=True)
            self.strip_totals += totals
            for node in fallbacks.after_stage(self.nest.values, number):  # once, not in each tile
                values = self.code.allocate(node.dtype, self.lanes, self.schedule.strip)
                with self._each_in_strip() as slot:
                    (values[slot],) = self.evaluate([node])
                self.strip_fallbacks[node] = values
        self._stores()

    @contextlib.contextmanager
    def _each_in_strip(self) -> Iterator[Int]:
        assert self.strip is not None
        first, count = self.strip
        with (
            self.code.loop(0, count) as slot,
            self.scope({self.lane: self._vector_start(first + slot)}),
        ):
            for finished in self.strip_totals:
                self.finish(finished.fold, finished.result(slot))
            self.known.update((node, values[slot]) for node, values in self.strip_fallbacks.items())
            yield slot

    @contextlib.contextmanager
    def just_one(self) -> Iterator[Int]:
        with self.scope():
            yield 0

    def _stores(self) -> None:
        if once := [store for store in self.nest.stores if not store.per_element]:
            with self._each_in_strip() if self.strip else self.just_one():
                self.store(once)
        if mapped := [store for store in self.nest.stores if store.per_element]:
            self.map(mapped)

    def map(self, stores: Sequence[Store]) -> None:
        each = self._each_in_strip if self.strip else self.just_one
        *outer, inner = self.nest.of(Role.REDUCED)
        step = self.lanes if inner == self.lane else 1
        values = [store.value for store in stores]
        with self._loops(outer, [] if self.strip else values):
            start, stop = self.bounds(inner)
            tile = step * self.schedule.unroll

            def one_by_one(first: Int, last: Int) -> None:
                with self.code.loop(first, last, step) as at:
                    with self.scope({inner: self.code.smaller(at, stop - step)}), each():
                        self.store(stores)

            if bypassed := bypassed_store(self.nest, self.schedule):
                aligned = self._start_of_lines(bypassed, start, stop)
                one_by_one(start, aligned)
                start, self.past_the_cache = aligned, bypassed.operand
            whole = self._end_of_tiles(start, stop, tile)
            with self.code.loop(start, whole, tile) as at, self.scope({inner: at}), each():
                self._prefetch(values, inner, tile, folding=False)
                for offset in range(0, tile, step):
                    self.store(self.nest.shifted_stores(stores, inner, offset))
            self.past_the_cache = None
            if tile > 1:
                one_by_one(whole, stop)

    def _start_of_lines(self, place: Place, start: Int, stop: Int) -> Int:
        """The first step whose element begins a cache line; `stop` if none does."""
        itemsize = self.nest.operands[place.operand].dtype.itemsize
        with self.scope({self.lane: start}):
            address = self.arrays[place.operand].address_of(self.index(place))
        gap = (LINE_BYTES - address % LINE_BYTES) % LINE_BYTES
        first = self.code.smaller(gap // itemsize + start, stop)
        return self.code.select(gap % itemsize < 1, integer(first), integer(stop))

    @contextlib.contextmanager
    def _loops(self, loops: Sequence[int], hoisted: Sequence[Node]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.hoist(hoisted)
            for loop in loops:
                counter = stack.enter_context(self.code.loop(*self.bounds(loop)))
                stack.enter_context(self.scope({loop: counter}))
                self.hoist(hoisted)
            yield

    def fold(self, folds: Sequence[Node]) -> None:
        inner = self.nest.of(folds[0].role)[-1]
        accumulators = [self.accumulator(fold, inner) for fold in folds]
        self.accumulate(accumulators)
        for accumulator in accumulators:
            self.finish(accumulator.fold, self.final_state(accumulator, inner))

    def final_state(self, accumulator: Accumulator, inner: int) -> list[Value]:
        state = accumulator.result()
        return self.merge_lanes(accumulator.reducer, [state]) if inner == self.lane else state

    def accumulate(
        self,
        accumulators: Sequence[Accumulator],
        in_strip: bool = False,
        end_block: Callable[[], None] | None = None,
    ) -> None:
        """Run sibling folds. `end_block` takes the place of their own flushes."""
        each = self._each_in_strip if in_strip else self.just_one
        *outer, inner = self.nest.of(accumulators[0].fold.role)
        step = self.lanes if inner == self.lane else 1
        with each() as slot:
            for accumulator in accumulators:
                accumulator.reset(slot)

        elements = [field for accumulator in accumulators for field in accumulator.element]
        tile = step * self.schedule.unroll
        with (
            self._loops(outer, [] if in_strip else elements),
            self.spans(accumulators, inner, tile) as (start, stop),
        ):
            whole = self._end_of_tiles(start, stop, tile)
            with self._tiles(inner, start, whole, step) as offsets, each() as slot:
                self._prefetch(elements, inner, tile, folding=True)
                tiles = [
                    [self.nest.shifted(one.element, inner, n) for n in offsets]
                    for one in accumulators
                ]
                absorb(accumulators, tiles, slot)
            if tile > 1:
                self.one_by_one(accumulators, inner, whole, stop, each)
            if end_block:
                end_block()
                return
            with each() as slot:
                for accumulator in accumulators:
                    accumulator.flush(slot)

    @contextlib.contextmanager
    def _tiles(self, loop: int, start: Int, stop: Int, step: int) -> Iterator[list[sizes.Size]]:
        """Loops over whole tiles, and gives the offsets of a tile's steps.

        With several streams, the row's tiles are so many equal parts that are read side by side.
        """
        tile, streams = step * self.schedule.unroll, self.schedule.streams
        first, last = self.bounds(loop)
        self.indices[_PART] = integer((self._end_of_tiles(first, last, tile) - first) // streams)
        starts = [sizes.symbol(_PART) * stream for stream in range(streams)]
        with self.code.loop(start, stop, tile) as at:
            with self.scope({loop: at if streams == 1 else (at - first) // streams + first}):
                yield [begin + n for begin in starts for n in range(0, tile // streams, step)]

    def one_by_one(
        self, accumulators: Sequence[Accumulator], loop: int, start: Int, stop: Int, each: _Slots
    ) -> None:
        """Fold a few steps, or vectors, of which the last may be ragged."""
        step = self.lanes if loop == self.lane else 1
        with self.code.loop(start, stop, step) as at:
            first = self.code.smaller(at, stop - step)
            with self.scope({loop: first}), each() as slot:
                if step > 1:
                    self.known[_FRESH] = self._lanes_from(at - first)
                states = [
                    one.element
                    if step == 1 or one.reducer.idempotent
                    else one.reducer.mask(_FRESH, one.element)
                    for one in accumulators
                ]
                absorb(accumulators, [[state] for state in states], slot)

    def spans(
        self, accumulators: Sequence[Accumulator], loop: int, tile: int
    ) -> contextlib.AbstractContextManager[tuple[Int, Int]]:
        """Loops over the stretches that run between two flushes."""
        return blocks(self, accumulators, *self.bounds(loop), tile)

    def accumulator(self, fold: Node, inner: int, slots: int = 1) -> Accumulator:
        varies = slots > 1 or inner == self.lane or self.lane in self.nest.free(fold)
        lanes = self.lanes if varies else 1
        return Accumulator(
            self, fold, self.schedule.unroll, self._lane_type().itemsize, lanes, slots
        )

    def _end_of_tiles(self, start: Int, stop: Int, tile: int) -> Int:
        left_over = integer(stop - start).cast(UINT64) % tile  # unsigned, it is one instruction
        return self.code.named(stop - left_over.cast(INT64))

    def _lane_type(self) -> DType:
        """The integers of which one register holds a vector."""
        return dtypes.integer("i", min(max(self.cpu.vector_bytes // self.lanes, 1), 8))

    def _lanes_from(self, first: Int) -> Value:
        dtype = self._lane_type()
        numbers = ramp(integer(0, dtype), 1, self.lanes)
        return ~(numbers < integer(first).cast(dtype).splat(self.lanes))

    def _prefetch(self, roots: Sequence[Node], loop: int, tile: int, folding: bool) -> None:
        if not self.schedule.prefetch or self.nest.loops[loop].role != Role.REDUCED:
            return
        if loop == self.lane:
            results = folding and not bypassed_store(self.nest, self.schedule)
            ahead = prefetching.next_rows(
                self.nest, roots, loop, tile, self.schedule.abreast, results
            )
        else:
            ahead = prefetching.next_tile(self.nest, roots, loop, tile)
        for place in ahead:
            # A fold of a broadcast runs before the loop over the rows, and so has no next one.
            is_reached = self.nest.moves(place.operand) <= self.counters.keys()
            if is_reached and self.nest.operands[place.operand].strides[self.lane] == 1:
                self.instructions.prefetch(self.arrays[place.operand].pointer_to(self.index(place)))
