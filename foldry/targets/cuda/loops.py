"""One thread's loops in a GPU pass: find its row, fold each stage with its team, then store.

A resident row needs no code of its own to stay in registers: its elements are written out in full,
so each later stage finds the loads, and whatever else it shares, already known.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node
from foldry.compiler.ir.kernel import Place, Store, stages
from foldry.compiler.ir.nest import Nest
from foldry.compiler.ir.reducers import State
from foldry.core import sizes
from foldry.core.dtypes import BOOL
from foldry.core.sizes import Size
from foldry.schedules.cuda.preset import (
    ACCESS_BYTES,
    WARP,
    CudaSchedule,
    assign_nest,
    blocks_per_chunk,
    team_counts,
)
from foldry.targets.cuda import staging
from foldry.targets.cuda.scalars import CudaCode, ScalarEmitter
from foldry.targets.cuda.teams import Team
from foldry.targets.tir.accumulator import Accumulator, absorb, blocks
from foldry.targets.tir.code import Int, Value, integer

# Where an element lies from the open loops' counters: steps along each of some loops.
Shift = Mapping[int, Size]


class ThreadEmitter(ScalarEmitter):
    def __init__(
        self,
        nest: Nest,
        code: CudaCode,
        words: Mapping[str, Value],
        schedule: CudaSchedule,
        thread: Value,
    ) -> None:
        self.loops = assign_nest(nest, schedule)
        self.row_lanes = schedule.lanes if schedule.vector == "reduced" else 1
        if schedule.vector == "kept":  # a thread's columns are siblings
            copies = (
                nest.shifted_stores(nest.stores, self.loops.lane, n) for n in range(schedule.lanes)
            )
            nest = dataclasses.replace(nest, stores=tuple(x for stores in copies for x in stores))
        super().__init__(nest, code, words, schedule.widths)
        self.schedule, self.team = schedule, Team(self, schedule, thread)
        self.member = self.team.member.cast(self.index_type)
        self.staged_bytes = 0  # of shared memory, taken by `write_run`
        maps = any(store.per_element for store in nest.stores)
        self.results_are_shared = maps or len(stages(nest.values)) > 1
        self.slots: list[tuple[Size, Node]] = []  # of a resident row: where, and whether inside it

    def run(self, block: Value) -> None:
        alive = self._find_row(block.cast(self.index_type))
        if self.schedule.rows == "resident":
            self._find_slots()
        self.hoist(self.nest.values)
        with self.code.when(alive):
            if once := [store for store in self.nest.stores if not store.per_element]:
                with self.code.when(self.member < 1), self.scope():
                    self.store(once)
            if mapped := [store for store in self.nest.stores if store.per_element]:
                self._map(mapped)

    def _find_row(self, block: Value) -> Value:
        """Whether it has one. Spare teams repeat the last, since barriers need every thread."""
        code, nest, schedule = self.code, self.nest, self.schedule
        first: Int = block
        if nest.window:
            per_chunk = code.named(self.size(blocks_per_chunk(nest, self.loops, schedule)))
            self.counters[nest.window.chunks] = chunk = code.named(block // per_chunk)
            first = block - chunk * per_chunk
        counts = team_counts(nest, self.loops, schedule)
        total = self.size(sizes.product(counts))
        teams = schedule.threads // schedule.team
        self.number = number = self.team.number.cast(self.index_type) + first * teams
        row, lane = code.smaller(number, total - 1), self.loops.lane
        self.counters |= self.unravel(row, list(zip(self.loops.kept, counts, strict=True)))
        if lane in self.loops.kept and schedule.lanes > 1:
            last = self.size(nest.loops[lane].extent - schedule.lanes)
            self.counters[lane] = code.smaller(self.counters[lane] * schedule.lanes, last)
        return number < total

    def splits_lines(self, operand: int, count: int) -> bool:
        # Fetching whole lines gains 6% on rows of odd length, and loses 12% on a cropped image.
        described = self.nest.operands[operand]
        narrow = count * described.dtype.itemsize < ACCESS_BYTES or 1 < self.team.pace < 8
        return narrow and described.strides[self.loops.lane] == 1

    def write_run(self, length: int, pieces: Sequence[tuple[Place, Value]]) -> None:
        """Through shared memory, where the runs of a warp's threads lie end to end."""
        schedule, lane, (first, _) = self.schedule, self.loops.lane, pieces[0]
        nbytes = len(pieces) * ACCESS_BYTES * schedule.threads
        end_to_end = (
            self.loops.kept == (lane,)
            and not self.loops.reduced
            and self.nest.operands[first.operand].strides[lane] * schedule.lanes == length
        )
        full = len(pieces) > 1 and all(piece.lanes == 4 for _, piece in pieces)
        if not end_to_end or not full or self.staged_bytes + nbytes > staging.MOST_BYTES:
            super().write_run(length, pieces)
            return
        self.staged_bytes += nbytes
        thread = self.team.thread
        vectors = self.size(self.nest.loops[lane].extent) // schedule.lanes
        whole_warp = self.number + (WARP - 1 - thread % WARP).cast(self.index_type) < vectors
        with self.code.when(whole_warp):
            address = self.address(first.operand, self.index(first))
            values = [piece for _, piece in pieces]
            staging.store_through_shared(self.code, thread, schedule.threads, address, values)
        with self.code.when(~whole_warp):
            super().write_run(length, pieces)

    def _find_slots(self) -> None:
        extent = self.size(self.nest.loops[self.loops.lane].extent)
        for number in range(self.schedule.unroll):
            at = (self.member + number * self.schedule.team) * self.row_lanes
            name, inside = f"slot{number}", ir.variable(("inside", number), BOOL)
            self.indices[name] = integer(self.code.smaller(at, extent - self.row_lanes))
            self.known[inside] = self.code.let((at < extent).tir, BOOL)
            self.slots.append((sizes.symbol(name), inside))

    def _shifted(self, roots: Sequence[Node], shift: Shift) -> State:
        for loop, steps in shift.items():
            roots = self.nest.shifted(roots, loop, steps)
        return tuple(roots)

    def _vector(self, shift: Shift) -> list[Shift]:
        lane = self.loops.lane
        return [{**shift, lane: shift.get(lane, 0) + n} for n in range(self.row_lanes)]

    def fold(self, folds: Sequence[Node]) -> None:
        role = folds[0].role
        if role == Role.REDUCED and self.slots:
            states = self._fold_resident(folds)
        else:
            tile = self.schedule.unroll * self.row_lanes if role == Role.REDUCED else 4
            accumulators = [Accumulator(self, fold, tile, lane_bytes=4) for fold in folds]
            for accumulator in accumulators:
                accumulator.reset()
            self._sweep(
                role,
                [field for accumulator in accumulators for field in accumulator.element],
                lambda shifts: absorb(
                    accumulators,
                    [[self._shifted(each.element, s) for s in shifts] for each in accumulators],
                ),
                accumulators,
            )
            states = [accumulator.result() for accumulator in accumulators]
        for fold, state in zip(folds, states, strict=True):
            if role == Role.REDUCED:
                state = self.team.merge(fold.reducer, state, for_all=self.results_are_shared)
            self.finish(fold, state)

    def _fold_resident(self, folds: Sequence[Node]) -> list[list[Value]]:
        lane, tiles = self.loops.lane, []
        for fold in folds:
            reducer, vectors = fold.reducer, []
            for at, inside in self.slots:
                elements = [self._shifted(fold.args, shift) for shift in self._vector({lane: at})]
                vectors.append(reducer.mask(inside, reducer.tile(elements)))
            tiles.append(reducer.tile(vectors))
        self.counters[lane] = 0  # not in a scope, which would forget the row
        self.evaluate([field for tile in tiles for field in tile])
        del self.counters[lane]
        return [[self.known[field] for field in tile] for tile in tiles]

    def _map(self, stores: list[Store]) -> None:
        def visit(shifts: Sequence[Shift]) -> None:
            copies = []
            for shift in shifts:
                copy = stores
                for loop, steps in shift.items():
                    copy = self.nest.shifted_stores(copy, loop, steps)
                copies += copy
            self.store(copies)

        if not self.slots:
            self._sweep(Role.REDUCED, [store.value for store in stores], visit, [])
        for at, inside in self.slots:
            with self.code.when(self.known[inside]), self.scope({self.loops.lane: 0}):
                visit(self._vector({self.loops.lane: at}))

    def _sweep(
        self,
        role: int,
        hoisted: Sequence[Node],
        visit: Callable[[Sequence[Shift]], None],
        accumulators: Sequence[Accumulator],
    ) -> None:
        """Visit this thread's elements of the loops of a role, a tile at a time."""
        loops, shared = self.nest.of(role), role == Role.REDUCED
        tiled = self.loops.tiled if shared else loops[-1]
        assert tiled is not None
        unroll = self.schedule.unroll if shared else 4
        vector = self._vector if shared else lambda shift: [shift]
        with contextlib.ExitStack() as stack:
            self.hoist(hoisted)
            for loop in loops:
                if loop != tiled:
                    stack.enter_context(self._loop(loop, *self._share(loop)))
                    self.hoist(hoisted)
            start, stop, pace = self._share(tiled)
            with self._blocks(accumulators, start, stop, unroll * pace) as (first, last):
                steps = (last - first + (pace - 1)) // pace
                whole = self.code.named(first + steps // unroll * (unroll * pace))
                with self._loop(tiled, first, whole, unroll * pace):
                    visit([s for n in range(unroll) for s in vector({tiled: n * pace})])
                if unroll > 1:
                    with self._loop(tiled, whole, last, pace):
                        visit(vector({}))
            if tiled == self.loops.lane and self.row_lanes > 1:  # what is left of a vector
                widths, self.widths = self.widths, {}  # these elements start anywhere
                end = self.bounds(tiled)[1]
                with self._blocks(accumulators, stop + self.member, end, self.row_lanes) as span:
                    with self._loop(tiled, *span, self.schedule.team):
                        visit([{}])
                self.widths = widths

    def _share(self, loop: int) -> tuple[Int, Int, int]:
        """This thread's first step, the end of the whole vectors, and its stride."""
        start, stop = self.bounds(loop)
        if loop != self.loops.spread:
            return start, stop, 1
        lanes = self.row_lanes
        stop = self.code.named(stop // lanes * lanes)
        return self.code.named(self.member * lanes + start), stop, self.schedule.team * lanes

    @contextlib.contextmanager
    def _blocks(
        self, accumulators: Sequence[Accumulator], start: Int, stop: Int, tile: int
    ) -> Iterator[tuple[Int, Int]]:
        with self.code.when(integer(start, self.index_type) < stop):
            with blocks(self, accumulators, start, stop, tile) as span:
                yield span
                for accumulator in accumulators:
                    accumulator.flush()

    @contextlib.contextmanager
    def _loop(self, loop: int, start: Int, stop: Int, step: int) -> Iterator[None]:
        with self.code.loop(start, stop, step, self.index_type) as counter:
            with self.scope({loop: counter}):
                yield
