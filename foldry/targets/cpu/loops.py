"""The loops of one CPU pass: tasks outside, then folds in blocks of tiles, then the stores.

Lanes run along a reduced loop (and are merged at its end) or along a kept one. In the second case
a task may take a strip of vectors, whose states wait on the stack while whole rows stream past.
A ragged last vector steps back to overlap the one before it, so nothing is read out of bounds.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from foldry import dtypes, sizes
from foldry.compiler import ir
from foldry.compiler.accumulation import accumulation, total_types
from foldry.compiler.ir import Node
from foldry.compiler.kernel import stages
from foldry.compiler.nest import Nest
from foldry.compiler.reducers import Reducer, State
from foldry.dtypes import BOOL, DType
from foldry.runtime.program import Role
from foldry.schedules.cpu import CpuSchedule, lane_loop, task_loops
from foldry.schedules.machines import Cpu
from foldry.targets.cpu.lanes import LaneEmitter
from foldry.targets.emitter import read, variables, write
from foldry.targets.tir import Array, Code, Int, Value, integer, ramp

_FRESH = ir.variable("fresh", BOOL)  # the lanes of a vector that no earlier vector has covered


@dataclass
class _Accumulator:
    fold: Node
    element: State
    running: list[Array]  # the state of the current block
    total: list[Array]  # of the blocks so far; the same cells if blocks are not needed
    tiles: int | None

    @property
    def reducer(self) -> Reducer:
        reducer: Reducer = self.fold.attr[0]
        return reducer


class LoopEmitter(LaneEmitter):
    def __init__(
        self, nest: Nest, code: Code, words: Mapping[str, Value], cpu: Cpu, schedule: CpuSchedule
    ) -> None:
        super().__init__(nest, code, words, cpu, lane_loop(nest, schedule), schedule.lanes)
        self.schedule = schedule
        self.strip: tuple[Int, Int] | None = None  # its first vector, and how many it has
        self.strip_totals: list[_Accumulator] = []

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
            with self.scope(self.unravel(row, [loop for loop, _ in outer])):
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
                self._strip_task()
            else:
                with self.scope({loop: self._vector_start(task) if loop == self.lane else task}):
                    self.hoist(self.nest.values)
                    self._stores()

    def _vector_start(self, vector: Int) -> Int:
        extent = self.size(self.nest.loops[self.lane].extent)
        return self.code.smaller(vector * self.lanes, extent - self.lanes)

    def _strip_task(self) -> None:
        for folds in stages(self.nest.values):
            self.strip_totals += self._accumulate(folds, self._each_in_strip, self.schedule.strip)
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
                self.finish(finished.fold, read(finished.total, slot))
            yield slot

    @contextlib.contextmanager
    def _just_one(self) -> Iterator[Int]:
        with self.scope():
            yield 0

    def _stores(self) -> None:
        each = self._each_in_strip if self.strip else self._just_one
        if once := [store for store in self.nest.stores if not store.per_element]:
            with each():
                self.store(once)
        if not (mapped := [store for store in self.nest.stores if store.per_element]):
            return
        *outer, inner = self.nest.of(Role.REDUCED)
        step = self.lanes if inner == self.lane else 1
        with self._loops(outer, [] if self.strip else [store.value for store in mapped]):
            start, stop = self.bounds(inner)
            tile = step * self.schedule.unroll
            whole = self.code.named(stop - (stop - start) % tile)
            with self.code.loop(start, whole, tile) as at, self.scope({inner: at}), each():
                self._prefetch([store.value for store in mapped], inner, tile)
                for offset in range(0, tile, step):
                    self.store(self.nest.shifted_stores(mapped, inner, offset))
            if tile > 1:
                with self.code.loop(whole, stop, step) as at:
                    with self.scope({inner: self.code.smaller(at, stop - step)}), each():
                        self.store(mapped)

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
        across = self.nest.of(folds[0].attr[1])[-1] == self.lane
        for accumulator in self._accumulate(folds, self._just_one, slots=1):
            state = read(accumulator.total)
            while across and (half := state[0].lanes // 2):
                low, high = (
                    [self.code.shuffle([field], range(start, start + half)) for field in state]
                    for start in (0, half)
                )
                state = self.combine(accumulator.reducer, low, high)
            self.finish(accumulator.fold, state)

    def _accumulate(
        self,
        folds: Sequence[Node],
        each: Callable[[], contextlib.AbstractContextManager[Int]],
        slots: int,
    ) -> list[_Accumulator]:
        *outer, inner = self.nest.of(folds[0].attr[1])
        step = self.lanes if inner == self.lane else 1
        unroll = self.schedule.unroll
        accumulators = [self._accumulator(fold, inner, slots) for fold in folds]
        blocked = [each for each in accumulators if each.tiles is not None]
        with each() as slot:
            for accumulator in accumulators:
                self.reset(accumulator.reducer, accumulator.total, slot)
            for accumulator in blocked:
                self.reset(accumulator.reducer, accumulator.running, slot)

        elements = [field for accumulator in accumulators for field in accumulator.element]
        tile = step * unroll
        block = min((each.tiles * tile for each in blocked if each.tiles), default=None)
        with self._loops(outer, elements if slots == 1 else []), self._blocks(inner, block) as span:
            start, stop = span
            whole = self.code.named(stop - (stop - start) % tile)
            with self.code.loop(start, whole, tile) as at, self.scope({inner: at}), each() as slot:
                self._prefetch(elements, inner, tile)
                self._absorb(accumulators, slot, inner, range(0, tile, step))
            if tile > 1:
                with self.code.loop(whole, stop, step) as at:
                    first = self.code.smaller(at, stop - step)
                    with self.scope({inner: first}), each() as slot:
                        if step > 1:
                            self.known[_FRESH] = self._lanes_from(at - first)
                        self._absorb(accumulators, slot, inner, [0], masked=step > 1)
            if blocked:
                with each() as slot:
                    for accumulator in blocked:
                        self._flush(accumulator, slot)
        return accumulators

    def _accumulator(self, fold: Node, inner: int, slots: int) -> _Accumulator:
        varies = slots > 1 or inner == self.lane or self.lane in self.nest.free(fold)
        lanes = self.lanes if varies else 1
        element, tiles = accumulation(fold, self.schedule.unroll, self._lane_type().itemsize)
        cells = functools.partial(self.code.allocate, lanes=lanes, count=slots)
        total = list(map(cells, total_types(fold)))
        running = total if tiles is None else [cells(field.dtype) for field in element]
        return _Accumulator(fold, element, running, total, tiles)

    @contextlib.contextmanager
    def _blocks(self, loop: int, length: int | None) -> Iterator[tuple[Int, Int]]:
        start, stop = self.bounds(loop)
        if length is None:
            yield start, stop
            return
        with self.code.loop(start, stop, length) as first:
            yield first, self.code.smaller(first + length, stop)

    def _absorb(
        self,
        accumulators: Sequence[_Accumulator],
        slot: Int,
        loop: int,
        offsets: Sequence[int],
        masked: bool = False,
    ) -> None:
        updates: list[Node] = []
        cells = [cell for accumulator in accumulators for cell in accumulator.running]
        for accumulator in accumulators:
            reducer = accumulator.reducer
            running = variables(id(accumulator), [cell.dtype for cell in accumulator.running])
            self.known.update(zip(running, read(accumulator.running, slot), strict=True))
            states = [self.nest.shifted(accumulator.element, loop, offset) for offset in offsets]
            if masked:
                states = [reducer.mask(_FRESH, state) for state in states]
            updates += reducer.absorb(running, states)
        write(cells, slot, self.evaluate(updates))

    def _flush(self, accumulator: _Accumulator, slot: Int) -> None:
        total, running = read(accumulator.total, slot), read(accumulator.running, slot)
        widened = [field.cast(wide.dtype) for field, wide in zip(running, total, strict=True)]
        write(accumulator.total, slot, self.combine(accumulator.reducer, total, widened))
        self.reset(accumulator.reducer, accumulator.running, slot)

    def _lane_type(self) -> DType:
        """The integers of which one register holds a vector."""
        return dtypes.integer("i", min(max(self.cpu.vector_bytes // self.lanes, 1), 8))

    def _lanes_from(self, first: Int) -> Value:
        dtype = self._lane_type()
        numbers = ramp(integer(0, dtype), 1, self.lanes)
        return ~(numbers < integer(first).cast(dtype).splat(self.lanes))

    def _prefetch(self, roots: Sequence[Node], loop: int, tile: int) -> None:
        pass
