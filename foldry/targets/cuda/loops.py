"""A loop tree on a GPU, for one thread: find its row, fold each stage with its team, then store.

A thread's lanes are copies like those of an unrolled loop, whose accesses are merged. A cached row
needs no code of its own to stay in registers: it is one tile, written out in full, so each later
stage finds the loads, and whatever else it shares, already known.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, tree
from foldry.compiler.ir.kernel import Place, stages
from foldry.compiler.ir.tree import Kind, Level, Tree, find, trips
from foldry.core import sizes
from foldry.core.dtypes import BOOL
from foldry.core.sizes import Size
from foldry.schedules.cuda.lowering import ACCESS_BYTES
from foldry.schedules.steps import WARP
from foldry.targets.cuda import staging
from foldry.targets.cuda.scalars import ScalarEmitter
from foldry.targets.cuda.teams import Team
from foldry.targets.tir.accumulator import Accumulator, absorb, blocks
from foldry.targets.tir.code import Int, Value, integer
from foldry.targets.tir.cuda_code import CudaCode
from foldry.targets.tir.walker import spread

_COPIES = Kind.UNROLLED, Kind.LANE


class ThreadEmitter(ScalarEmitter):
    def __init__(
        self,
        loops: Tree,
        code: CudaCode,
        words: Mapping[str, Value],
        widths: Sequence[int],
        block: Value,
        thread: Value,
    ) -> None:
        super().__init__(loops, code, words, widths)
        self.lane = find(loops.levels, Kind.LANE) or Level("", 0, Kind.LANE, 1)
        along_rows = self.nest.loops[self.lane.axis].role == Role.REDUCED
        self.team = Team(self, trips(loops.levels, Kind.THREAD), loops.threads, along_rows, thread)
        self.block, self.member = (x.cast(self.index_type) for x in (block, self.team.member))
        self.staged_bytes = 0  # of shared memory, taken by `write_run`
        maps = any(store.per_element for store in self.nest.stores)
        self.results_are_shared = maps or len(stages(self.nest.values)) > 1
        self.is_mapping = False
        self.slots = list(self._slots()) if loops.buffer else []

    def tasks(self, statement: tree.Tasks) -> None:
        """Spare teams repeat the last row, since barriers need every thread."""
        code, nest, teams = self.code, self.nest, self.team.threads // self.team.size
        levels = [x for x in statement.levels if not (nest.window and x.axis == nest.window.chunks)]
        counts = [sizes.ceil_divide(nest.loops[x.axis].extent, x.step) for x in levels]
        total, first = sizes.product(counts), self.block
        if nest.window:
            per_chunk = code.named(self.size(sizes.ceil_divide(total, teams)))
            self.counters[nest.window.chunks] = chunk = code.named(first // per_chunk)
            first -= chunk * per_chunk
        self.number = self.team.number.cast(self.index_type) + first * teams
        self.alive = self.number < self.size(total)
        row = code.smaller(self.number, self.size(total) - 1)
        self.counters |= self.unravel(
            row, [(x.axis, n) for x, n in zip(levels, counts, strict=True)]
        )
        for axis, step in ((x.axis, x.step) for x in levels if x.step > 1):
            last = self.size(nest.loops[axis].extent - step)
            self.counters[axis] = code.smaller(self.counters[axis] * step, last)
        self._walk_jammed(statement.jammed, statement.body)

    def _walk_jammed(self, jammed: Sequence[Level], body: tree.Body) -> None:
        with self.setting(offsets=self.unrolled(jammed, *_COPIES)):
            self.walk(body)

    def fold(self, statement: tree.Fold) -> None:
        folds = [fold for fold in self.copies(statement.folds) if fold not in self.known]
        if not folds:
            return
        is_stage = folds[0].role == Role.REDUCED
        if is_stage and self.slots:
            states = self._fold_cached(statement, folds)
        else:
            tile = trips(statement.levels, *_COPIES)
            accumulators = [Accumulator(self, fold, tile, lane_bytes=4) for fold in folds]
            for accumulator in accumulators:
                accumulator.reset()
            with self.setting(accumulators=accumulators):
                self.walk(statement.body)
            states = [accumulator.result() for accumulator in accumulators]
        for fold, state in zip(folds, states, strict=True):
            if is_stage:
                state = self.team.merge(fold.reducer, state, for_all=self.results_are_shared)
            self.finish(fold, state)

    def update(self, statement: tree.Update) -> None:
        absorb(self.accumulators, [self.tile(accumulator) for accumulator in self.accumulators])

    def map(self, statement: tree.Map) -> None:
        with self.code.when(self.alive), self.scope(), self.setting(is_mapping=True):
            if not self.slots:
                self.walk(statement.body)
            for at, inside in self.slots:
                with self.code.when(self.known[inside]), self.scope({self.lane.axis: 0}):
                    self._walk_slots(statement.body, [at])

    def write(self, statement: tree.Write) -> None:
        stores = self.shifted_stores(statement.stores, self.offsets)
        if self.is_mapping:
            self.store(stores)
            return
        with self.code.when(self.alive & (self.member < 1)), self.scope():
            self.store(stores)

    def loop(self, statement: tree.For) -> None:
        """Visits this thread's steps of a reduced loop, a tile at a time."""
        axis, jammed, body = statement.level.axis, statement.jammed, statement.body
        lanes, team, unroll = (trips(jammed, x) for x in (Kind.LANE, Kind.THREAD, Kind.UNROLLED))
        member, pace = self.member if team > 1 else 0, team * lanes
        start, end = self.bounds(axis)
        start, stop = self.code.named(member * lanes + start), self.code.named(end // lanes * lanes)
        with self._blocks(statement, start, stop, unroll * pace) as (first, last):
            if unroll > 1:
                steps = (last - first + (pace - 1)) // pace
                whole = self.code.named(first + steps // unroll * (unroll * pace))
                with self._loop(axis, first, whole, unroll * pace):
                    self._walk_jammed(jammed, body)
                first = whole
            with self._loop(axis, first, last, pace):
                self._walk_jammed([level for level in jammed if level.kind is Kind.LANE], body)
        if lanes > 1 and statement.is_innermost:  # What is left of a vector may start anywhere.
            with (
                self.setting(widths={}),
                self._blocks(statement, stop + member, end, lanes) as span,
            ):
                with self._loop(axis, *span, team):
                    self.walk(body)

    @contextlib.contextmanager
    def _blocks(
        self, statement: tree.For, start: Int, stop: Int, tile: int
    ) -> Iterator[tuple[Int, Int]]:
        if not statement.is_innermost:
            yield start, stop
            return
        with self.code.when(integer(start, self.index_type) < stop):
            with blocks(self, self.accumulators, start, stop, tile) as span:
                yield span
                for accumulator in self.accumulators:
                    accumulator.flush()

    @contextlib.contextmanager
    def _loop(self, axis: int, start: Int, stop: Int, step: int) -> Iterator[None]:
        with self.code.loop(start, stop, step, self.index_type) as counter:
            with self.scope({axis: counter}):
                yield

    # A row in registers

    def _slots(self) -> Iterator[tuple[Size, Node]]:
        """For each vector of this thread's: where it lies, and whether that is inside the row."""
        axis, lanes = self.lane.axis, self.lane.trips
        extent = self.size(self.nest.loops[axis].extent)
        for number in range(trips((x for x in self.jammed if x.axis == axis), Kind.UNROLLED)):
            at = (self.member + number * self.team.size) * lanes
            name, inside = f"slot{number}", ir.variable(("inside", number), BOOL)
            self.indices[name] = integer(self.code.smaller(at, extent - lanes))
            self.known[inside] = self.code.let((at < extent).tir, BOOL)
            yield sizes.symbol(name), inside

    def _walk_slots(self, body: tree.Body, slots: Sequence[Size]) -> None:
        (row,) = body
        assert isinstance(row, tree.For)
        with self.setting(offsets=spread(self.offsets, self.lane.axis, slots)):
            self._walk_jammed([self.lane], tuple(x for x in row.body if type(x) is not tree.Update))

    def _fold_cached(self, statement: tree.Fold, folds: Sequence[Node]) -> list[list[Value]]:
        axis, tiles = self.lane.axis, []
        for fold in folds:
            vectors = []
            for at, inside in self.slots:
                lanes = [self.shifted(fold.args, {axis: at + n}) for n in range(self.lane.trips)]
                vectors.append(fold.reducer.mask(inside, fold.reducer.tile(lanes)))
            tiles.append(fold.reducer.tile(vectors))
        self.counters[axis] = 0  # A scope would forget the row.
        self._walk_slots(statement.body, [at for at, _ in self.slots])
        self.evaluate([field for tile in tiles for field in tile])
        del self.counters[axis]
        return [[self.known[field] for field in tile] for tile in tiles]

    # Accesses

    def splits_lines(self, operand: int, count: int) -> bool:
        # Fetching whole lines gains 6% on rows of odd length, and loses 12% on a cropped image.
        described = self.nest.operands[operand]
        narrow = count * described.dtype.itemsize < ACCESS_BYTES or 1 < self.team.pace < 8
        return narrow and described.strides[self.lane.axis] == 1

    def write_run(self, length: int, pieces: Sequence[tuple[Place, Value]]) -> None:
        """Through shared memory, where the runs of a warp's threads lie end to end."""
        nest, axis, (first, _) = self.nest, self.lane.axis, pieces[0]
        width = trips(level for level in self.jammed if level.axis == axis)
        nbytes = len(pieces) * ACCESS_BYTES * self.team.threads
        end_to_end = (
            nest.of(Role.KEPT) == [axis]
            and not nest.of(Role.REDUCED)
            and nest.operands[first.operand].strides[axis] * width == length
        )
        full = len(pieces) > 1 and all(piece.lanes == 4 for _, piece in pieces)
        if not end_to_end or not full or self.staged_bytes + nbytes > staging.MOST_BYTES:
            super().write_run(length, pieces)
            return
        self.staged_bytes += nbytes
        thread, vectors = self.team.thread, self.size(nest.loops[axis].extent) // width
        whole_warp = self.number + (WARP - 1 - thread % WARP).cast(self.index_type) < vectors
        with self.code.when(whole_warp):
            address = self.address(first.operand, self.index(first))
            values = [piece for _, piece in pieces]
            staging.store_through_shared(self.code, thread, self.team.threads, address, values)
        with self.code.when(~whole_warp):
            super().write_run(length, pieces)
