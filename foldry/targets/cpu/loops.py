"""A loop tree on a CPU: tasks, vectors and their ragged ends, and the blocks of a fold.

A ragged last vector steps back to overlap the one before, so nothing is read out of bounds. Along
a kept loop that computes some results twice, and along a reduced one the overlap is masked.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, tree
from foldry.compiler.ir.kernel import Place
from foldry.compiler.ir.tree import Kind, Level, Tree, find, trips
from foldry.compiler.passes.residency import origin_name
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BOOL, INT64, UINT64, DType
from foldry.schedules.cpu.machines import Cpu
from foldry.schedules.prefetching import LINE_BYTES
from foldry.targets.cpu import jamming, search
from foldry.targets.cpu.lanes import LaneEmitter
from foldry.targets.tir.accumulator import Accumulator, absorb, blocks
from foldry.targets.tir.code import Int, Value, integer, ramp, read, write
from foldry.targets.tir.llvm_code import LlvmCode
from foldry.targets.tir.walker import shifts, spread

Span = tuple[Int, Int]


class LoopEmitter(LaneEmitter):
    def __init__(
        self, loops: Tree, code: LlvmCode, words: Mapping[str, Value], cpu: Cpu, own_tasks: Span
    ) -> None:
        super().__init__(loops, code, words, cpu)
        self.own_tasks = own_tasks
        self.spans: dict[int, Span] = {}  # what the open levels have left of a split axis
        self.steps: dict[Level, Int] = {}  # the number of the step that each open level has reached
        self.running: tree.Fold | tree.Map | None = None
        self.end_block: Callable[[], None] = self._flush
        self.is_tile = False  # It is false for what is left over after the whole tiles.
        # Each makes some values known again, wherever all the levels of their state are open.
        self.restorers: list[tuple[Sequence[Level], Callable[[Int], None]]] = []

    # Kept loops

    def tasks(self, statement: tree.Tasks) -> None:
        """Only the innermost loop counts up. The others are unravelled once for each run of it."""
        if not statement.levels:
            self.walk(statement.body)
            return
        (*outer, last), (begin, end) = statement.levels, self.own_tasks
        with contextlib.ExitStack() as loops:
            if outer:
                length = self.code.named(self._trips(last))
                row = loops.enter_context(self.code.loop(begin // length, (end - 1) // length + 1))
                counts = [sizes.ceil_divide(self.nest.loops[x.axis].extent, x.step) for x in outer]
                for number, step in self.unravel(row, list(enumerate(counts))).items():
                    loops.enter_context(self._at(outer[number], step))
                begin = self.code.larger(begin - row * length, 0)
                end = self.code.smaller(end - row * length, length)
            with self.code.loop(begin, end) as step, self._at(last, step):
                self._walk_jammed(statement.jammed, statement.body)

    def loop(self, statement: tree.For) -> None:
        level = statement.level
        if self.nest.loops[level.axis].role == Role.KEPT:
            with self._each(level):
                self._walk_jammed(statement.jammed, statement.body)
        elif level.inner_step:
            start, stop = self.span(level.axis)
            with self.code.loop(start, stop, level.step) as at:
                part = at, self.code.smaller(at + level.step, stop)
                with self.setting(spans=self.spans | {level.axis: part}), self.scope():
                    self.walk(statement.body)
        else:
            self._sweep(statement)

    def span(self, axis: int) -> Span:
        return self.spans.get(axis) or self.bounds(axis)

    def _trips(self, level: Level) -> Int:
        start, stop = self.span(level.axis)
        return (stop - start + (level.step - 1)) // level.step

    @contextlib.contextmanager
    def _each(self, level: Level) -> Iterator[None]:
        with self.code.loop(0, self._trips(level)) as step, self._at(level, step):
            for state, restore in self.restorers:
                if level in state and not self._closed(state):
                    restore(self.slot(state))
            yield

    @contextlib.contextmanager
    def _at(self, level: Level, step: Int) -> Iterator[None]:
        """One step of a kept level. Those of a split are as nearly equal in length as can be."""
        code, axis, (start, stop) = self.code, level.axis, self.span(level.axis)
        spans = self.spans
        if unit := level.inner_step:
            units, count = code.named((stop - start + (unit - 1)) // unit), self._trips(level)
            first, end = (code.named(n * units // count * unit + start) for n in (step, step + 1))
            spans = spans | {axis: (first, code.smaller(end, stop))}
        else:
            first = step * level.step + start
        if (width := trips(x for x in self.jammed if x.axis == axis)) > 1:
            first = code.smaller(first, self.bounds(axis)[1] - width)
        if not level.in_state:
            self.indices[origin_name(axis)] = integer(first)
        with self.setting(spans=spans, steps=self.steps | {level: step}):
            with self.scope({} if unit else {axis: first}):
                yield

    def _walk_jammed(self, jammed: Sequence[Level], body: tree.Body) -> None:
        lane, lanes = (
            (x.axis, x.trips) if (x := find(jammed, Kind.LANE)) else (self.lane, self.lanes)
        )
        with self.setting(offsets=self.unrolled(jammed, Kind.UNROLLED), lane=lane, lanes=lanes):
            self.walk(body)

    # States with axes

    def _closed(self, state: Sequence[Level]) -> list[Level]:
        return [level for level in state if level.kind is Kind.SERIAL and level not in self.steps]

    def slot(self, state: Sequence[Level]) -> Int:
        slot: Int = 0
        for level in state:
            slot = slot * level.trips + self.steps[level] if level.kind is Kind.SERIAL else slot
        return slot

    @contextlib.contextmanager
    def each_slot(self, state: Sequence[Level]) -> Iterator[Int]:
        with contextlib.ExitStack() as loops:
            for level in self._closed(state):
                loops.enter_context(self._each(level))
            yield self.slot(state)

    def let(self, statement: tree.Let) -> None:
        nodes, state = self.copies(statement.values), statement.state
        values = self.evaluate(nodes)
        if state:
            cells = [
                self.code.allocate(x.dtype, x.lanes, trips(state, Kind.SERIAL)) for x in values
            ]
            write(cells, self.slot(state), values)
            self.restorers.append(
                (state, lambda slot: self.known.update(zip(nodes, read(cells, slot), strict=True)))
            )

    # Folds and maps

    def fold(self, statement: tree.Fold) -> None:
        folds = self.copies(statement.folds, self.unrolled(statement.state, Kind.UNROLLED))
        if statement.across:
            jamming.fold(self, statement, folds)
        elif statement.searches:
            search.fold(self, statement)
        else:
            accumulators = [self.accumulator(fold, statement) for fold in folds]
            self.accumulate(statement, accumulators)
            for accumulator in accumulators:
                self._finish(accumulator, statement)

    def accumulator(self, fold: Node, statement: tree.Fold) -> Accumulator:
        own = find((*statement.levels, *statement.state), Kind.LANE)
        lanes = own.trips if own else self.lanes_of(fold)
        tile = trips(statement.levels, Kind.STREAM, Kind.UNROLLED)
        lane_bytes = self._lane_type(own.trips if own else self.lanes).itemsize
        return Accumulator(self, fold, tile, lane_bytes, lanes, trips(statement.state, Kind.SERIAL))

    def accumulate(
        self,
        statement: tree.Fold,
        accumulators: Sequence[Accumulator],
        end_block: Callable[[], None] | None = None,
    ) -> None:
        """Runs the fold's loops. `end_block` takes the place of the accumulators' own flushes."""
        with self.each_slot(statement.state) as slot:
            for accumulator in accumulators:
                accumulator.reset(slot)
        end_block = end_block or self._flush
        with self.setting(running=statement, accumulators=accumulators, end_block=end_block):
            self.walk(statement.body)

    def _flush(self) -> None:
        if isinstance(self.running, tree.Fold):
            with self.each_slot(self.running.state) as slot:
                for accumulator in self.accumulators:
                    accumulator.flush(slot)

    def final_state(
        self, accumulator: Accumulator, statement: tree.Fold, slot: Int = 0
    ) -> list[Value]:
        state, has_lanes = accumulator.result(slot), find(statement.levels, Kind.LANE)
        return self.merge_lanes(accumulator.reducer, [state]) if has_lanes else state

    def _finish(self, accumulator: Accumulator, statement: tree.Fold) -> None:
        fold, state, cells = accumulator.fold, statement.state, accumulator.total
        if not state:
            self.finish(fold, self.final_state(accumulator, statement))
            return
        if find(statement.levels, Kind.LANE):
            cells = [self.code.allocate(x.dtype, 1, trips(state, Kind.SERIAL)) for x in cells]
            with self.each_slot(state) as slot:
                write(cells, slot, self.final_state(accumulator, statement, slot))
        self.restorers.append((state, lambda slot: self.finish(fold, read(cells, slot))))

    def update(self, statement: tree.Update) -> None:
        assert isinstance(self.running, tree.Fold)
        fresh = _fresh(statement.folds[0].role)
        tiles = [
            [x.reducer.mask(fresh, state) for state in self.tile(x)]
            if fresh in self.known and not x.reducer.idempotent
            else self.tile(x)
            for x in self.accumulators
        ]
        absorb(self.accumulators, tiles, self.slot(self.running.state))

    def map(self, statement: tree.Map) -> None:
        values = [store.value for store in statement.stores]
        with jamming.unrolling(
            self, statement.across, self.copies(values) if statement.across else ()
        ):
            with self.setting(running=statement, accumulators=(), end_block=self._flush):
                self.walk(statement.body)

    def write(self, statement: tree.Write) -> None:
        """The vectors of a row's tile go in turn, or their values would fill the registers."""
        rows = self.of_role(Role.REDUCED, wanted=False)
        for shift in shifts(self.of_role(Role.REDUCED)):
            offsets = {**rows, **{axis: [step] for axis, step in shift.items()}}
            self.store(self.shifted_stores(statement.stores, offsets))

    def prefetch(self, statement: tree.Prefetch) -> None:
        for shift in shifts(self.of_role(Role.KEPT)) if self.is_tile else ():
            for place in statement.places:
                for axis, steps in shift.items():
                    place = self.nest.moved(place, axis, steps)
                self.instructions.prefetch(self.arrays[place.operand].pointer_to(self.index(place)))

    # Reduced loops

    def _sweep(self, statement: tree.For) -> None:
        """The last rolled level of an axis: whole tiles, and then the steps that are left over."""
        start, stop = self.span(statement.level.axis)
        if not statement.is_innermost:
            self._tiles_and_rest(statement, start, stop)
        elif isinstance(self.running, tree.Map) and (place := self.running.non_temporal):
            aligned = self._start_of_lines(place, statement.level.axis, start, stop)
            self.one_by_one(statement, start, aligned, stop)
            self._tiles_and_rest(statement, aligned, stop, place.operand)
        else:
            with self._blocks(statement, start, stop) as (first, end):
                self._tiles_and_rest(statement, first, end)
                self.end_block()

    def _blocks(
        self, statement: tree.For, start: Int, stop: Int
    ) -> contextlib.AbstractContextManager[Span]:
        if isinstance(self.running, tree.Fold) and self.running.stops_early:
            return search.until_settled(self, start, stop, statement.level.step)
        return blocks(self, self.accumulators, start, stop, statement.level.step)

    def _tiles_and_rest(
        self, statement: tree.For, start: Int, stop: Int, non_temporal: int | None = None
    ) -> None:
        axis, tile = statement.level.axis, statement.level.step
        whole, offsets = self._end_of_tiles(start, stop, tile), self.offsets
        first, last = self.span(axis)
        if streams := find(statement.jammed, Kind.STREAM):  # The row's tiles make equal parts.
            part = (self._end_of_tiles(first, last, tile) - first) // streams.trips
            self.indices[f"part{axis}"] = integer(part)
            offsets = spread(
                offsets, axis, [sizes.symbol(f"part{axis}") * n for n in range(streams.trips)]
            )
        with self.code.loop(start, whole, tile) as at:
            with self.scope({axis: (at - first) // streams.trips + first if streams else at}):
                with self.setting(offsets=offsets, is_tile=True, non_temporal=non_temporal):
                    self._walk_jammed(statement.jammed, statement.body)
        if tile > 1:
            self.one_by_one(statement, whole, stop, stop)

    def one_by_one(self, statement: tree.For, start: Int, stop: Int, end: Int) -> None:
        """A few steps, or vectors, of which the last may be ragged. None goes past `end`."""
        axis, lane = statement.level.axis, find(statement.jammed, Kind.LANE)
        step = lane.trips if lane else 1
        with self.code.loop(start, stop, step) as at:
            first = self.code.smaller(at, end - step)
            with self.scope({axis: first}), self.setting(is_tile=False):
                if step > 1 and self.accumulators:
                    self.known[_fresh(self.nest.loops[axis].role)] = self._lanes_from(
                        at - first, step
                    )
                self._walk_jammed([lane] if lane else [], statement.body)

    def _start_of_lines(self, place: Place, axis: int, start: Int, stop: Int) -> Int:
        """The first step whose element begins a cache line; `stop` if none does."""
        itemsize = self.nest.operands[place.operand].dtype.itemsize
        with self.scope({axis: start}):
            address = self.arrays[place.operand].address_of(self.index(place))
        gap = (LINE_BYTES - address % LINE_BYTES) % LINE_BYTES
        first = self.code.smaller(gap // itemsize + start, stop)
        return self.code.select(gap % itemsize < 1, integer(first), integer(stop))

    def _end_of_tiles(self, start: Int, stop: Int, tile: int) -> Int:
        left_over = integer(stop - start).cast(UINT64) % tile  # Unsigned, it is one instruction.
        return self.code.named(stop - left_over.cast(INT64))

    def _lane_type(self, lanes: int) -> DType:
        """The integers of which one register holds a vector."""
        return dtypes.integer("i", min(max(self.cpu.vector_bytes // lanes, 1), 8))

    def _lanes_from(self, first: Int, lanes: int) -> Value:
        dtype = self._lane_type(lanes)
        numbers = ramp(integer(0, dtype), 1, lanes)
        return ~(numbers < integer(first).cast(dtype).splat(lanes))


def _fresh(role: int) -> Node:
    """The lanes of a vector that no earlier vector has covered."""
    return ir.variable(("fresh", role), BOOL)
