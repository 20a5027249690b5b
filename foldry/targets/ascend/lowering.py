"""Lowers one pass of a kernel to a tile program.

    for each tile of lanes in this core's range:
        for each stage:
            for each tile of steps: load, compute, mask the tail, fold it into the stage's state
        store the results that have one value a lane
        for each tile of steps: load, compute and store those that have one an element

Rounding states are merged as a binary tree, within a tile and between tiles, so n elements cost
log2(n) roundings and need no wider type.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from foldry.abi import tile_program as tiles
from foldry.abi.program import Role
from foldry.abi.tile_program import Constant, Counted, Given, Grid, Span, TileProgram
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.kernel import Store, stages
from foldry.core import sizes
from foldry.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from foldry.core.sizes import Size, symbol
from foldry.runtime.ascend.instructions import INSTRUCTIONS, NUMBERS
from foldry.runtime.ascend.products import Product
from foldry.runtime.ascend.tiling import LEAST_STEPS, WIDTH
from foldry.schedules.ascend.tiles import LEVELS, Pass
from foldry.targets.ascend import describing
from foldry.targets.ascend.legalising import (
    KEEP,
    Folding,
    folding_of,
    held_as,
    instruction_for,
    legalise,
)
from foldry.targets.ascend.residency import Residency
from foldry.targets.ascend.transfers import LANES, STEPS, Frame, Transfers, Trip
from foldry.targets.ascend.writing import Writer

_CHAIN = 32  # states that may be added one after another, for no more roundings than a tree has
_SCALARS = (Op.CONST, Op.GIVEN)

# A tile of lanes: its position, the kept counters, and where its lanes must stop.
_Lanes: TypeAlias = tuple[Size, dict[int, Size], Size]


def lower(name: str, tiled_pass: Pass, product: Product) -> TileProgram:
    values, host = legalise(tiled_pass.nest.values)
    nest = tiled_pass.nest.with_values(values)
    lowering = _Lowering(tiled_pass._replace(nest=nest), product)
    lowering.run()
    pointers, held = lowering.moves.pointers, lowering.residency
    work = describing.work(
        nest, lowering.tiled, lowering.capacity, held.rows.room, held.most_lanes, pointers
    )
    return describing.program(name, nest, lowering.code, pointers, host, work)


class _Lowering:
    def __init__(self, tiled_pass: Pass, product: Product) -> None:
        self.nest, loops, derived = tiled_pass
        self.tiled, self.capacity = tiled_pass.tiled, loops.tile
        self.code, self.nested_levels = Writer(), derived.nested_levels
        self.moves = Transfers(self.code, self.nest, self.tiled, derived.scalar)
        self.residency = Residency(self.moves, tiled_pass, product)

    def run(self) -> None:
        with self._lanes() as lanes:
            for folds in stages(self.nest.values):
                self._stage(folds, lanes)
            self._store([store for store in self.nest.stores if not store.per_element], lanes)
            if mapped := [store for store in self.nest.stores if store.per_element]:
                self._hoist([store.value for store in mapped], lanes)
                with self._tiles(lanes) as tile:
                    self._store(mapped, tile)

    def _store(self, stores: list[Store], frame: Frame) -> None:
        for store in stores:
            self.moves.write(store.place, self._evaluate([store.value], frame)[0], frame)

    # Loops

    @contextlib.contextmanager
    def _lanes(self) -> Iterator[Frame]:
        let, lane = self.code.let, self.tiled.lane
        extents, quantum = describing.kept_extents(self.nest, self.tiled), symbol("quantum")
        total = let("total", sizes.product(extents.values()))
        units = let("units", sizes.ceil_divide(total, quantum))
        own = let("range", symbol(tiles.CORE) * symbol("waves") + symbol("wave"))
        begin = let("begin", own * units // symbol("ranges") * quantum)
        end = let("end", sizes.minimum((own + 1) * units // symbol("ranges") * quantum, total))
        walk = self._block_by_block if self.tiled.is_blocked else self._row_by_row
        with walk(extents, begin, end) as (position, counters, stop):
            self.residency.enter(position - begin, counters)
            valid = {lane: let("valid", sizes.minimum(stop - counters[lane], LANES))}
            capacity = self.capacity // (1 if self.tiled.step is None else LEAST_STEPS)
            counters[lane] = let("at", symbol("band") + counters[lane])
            yield Frame(LANES, capacity, counters, valid)

    @contextlib.contextmanager
    def _row_by_row(self, extents: dict[int, Size], begin: Size, end: Size) -> Iterator[_Lanes]:
        let, (*outer, (lane, width)) = self.code.let, extents.items()
        with contextlib.ExitStack() as loops:
            counters: dict[int, Size] = {}
            passed: Size = 0
            start, stop = begin, end
            if outer:
                runs = self.code.loop("run", begin // width, sizes.ceil_divide(end, width))
                run = loops.enter_context(runs)
                passed = let("passed", run * width)
                counters = self._unravel(run, dict(outer))
                start = let("start", sizes.maximum(begin - passed, 0))
                stop = let("stop", sizes.minimum(end - passed, width))
            at = loops.enter_context(self.code.loop("lane", start, stop, LANES))
            yield passed + at, counters | {lane: at}, stop

    @contextlib.contextmanager
    def _block_by_block(self, extents: dict[int, Size], begin: Size, end: Size) -> Iterator[_Lanes]:
        with self.code.loop("block", begin, end) as position:
            counters = self._unravel(position, extents)
            counters[self.tiled.lane] *= LANES
            yield position, counters, symbol(WIDTH)

    def _unravel(self, flat: Size, extents: dict[int, Size]) -> dict[int, Size]:
        (outermost, _), *inner = extents.items()
        counters = {}
        for loop, extent in reversed(inner):
            rest = self.code.let("rest", flat // extent)
            counters[loop], flat = self.code.let("index", flat - rest * extent), rest
        return counters | {outermost: flat}

    def _ranges(self, role: int, frame: Frame) -> list[tuple[int, Size, Size]]:
        """Each loop of the role, with its first index and its length."""
        ranges, window = [], self.nest.window
        for loop in self.tiled.of(role):
            start: Size = 0
            length = self.nest.loops[loop].extent
            if window and window.loop == loop:
                start = self.code.let("first", frame.counters[window.chunks] * window.size)
                length = self.code.let("length", sizes.minimum(length - start, window.size))
            ranges.append((loop, start, length))
        return ranges

    def _trips(self, role: int, frame: Frame) -> Size:
        lengths = [length for _, _, length in self._ranges(role, frame)]
        if role == Role.REDUCED:
            lengths[-1] = sizes.ceil_divide(lengths[-1], STEPS)
        return self.code.let("trips", sizes.product(lengths))

    @contextlib.contextmanager
    def _tiles(self, lanes: Frame) -> Iterator[Frame]:
        *outer, (step, start, length) = self._ranges(Role.REDUCED, lanes)
        count = self.code.let("tiles", sizes.ceil_divide(length, STEPS))
        area = self.code.let("area", LANES * STEPS)
        with self._stepping([*outer, (step, 0, count)], lanes) as frame:
            done = self.code.let("done", frame.counters[step] * STEPS)
            counters = frame.counters | {step: start + done}
            valid = lanes.valid | {
                step: self.code.let("valid", sizes.minimum(length - done, STEPS))
            }
            yield Frame(area, self.capacity, counters, valid, {}, lanes, frame.number, frame.trips)

    @contextlib.contextmanager
    def _stepping(self, ranges: list[tuple[int, Size, Size]], frame: Frame) -> Iterator[Frame]:
        counters, trips = dict(frame.counters), dict(frame.trips)
        number: Size = 0
        with contextlib.ExitStack() as loops:
            for loop, start, length in ranges:
                counter = loops.enter_context(self.code.loop("step", 0, length))
                counters[loop], trips[loop] = start + counter, Trip(counter, length)
                number = number * length + counter
            number, known = self.code.let("trip", number), dict(frame.known)
            yield dataclasses.replace(
                frame, counters=counters, known=known, number=number, trips=trips
            )

    # Folds

    def _stage(self, folds: list[Node], lanes: Frame) -> None:
        """Sibling folds share one sweep. Only those that round need each tile folded at once."""
        self._hoist([field for fold in folds for field in fold.args], lanes)
        whole = Frame(self.code.let("area", LANES * STEPS), self.capacity, lanes=lanes)
        early = {
            fold: folding_of(fold).rounds or _plain(folding_of(fold)) is not None for fold in folds
        }
        totals = {f: _Total(self, folding_of(f), lanes if early[f] else whole) for f in folds}
        with self._tiles(lanes) as tile:
            keep = self._real_steps(tile)
            for fold in folds:
                state = self._masked(fold, keep, tile)
                if early[fold]:
                    state = self._across(folding_of(fold), state, tile, lanes)
                totals[fold].add(state, tile.number)
        for fold in folds:
            state = totals[fold].finish(self._trips(Role.REDUCED, lanes))
            if not early[fold]:
                state = self._across(folding_of(fold), state, whole, lanes)
            self._finish(fold, state, lanes)

    def _nested(self, fold: Node, frame: Frame) -> None:
        folding, role = folding_of(fold), fold.role
        self._hoist(fold.args, frame)
        trips = self._trips(role, frame)
        if isinstance(trips, int) and trips <= _CHAIN:
            folding = folding._replace(rounds=False)
        total = _Total(self, folding, frame, self.nested_levels)
        with self._stepping(self._ranges(role, frame), frame) as step:
            total.add(self._evaluate(fold.args, step), step.number)
        self._finish(fold, total.finish(trips), frame)

    def _finish(self, fold: Node, state: Sequence[Span], frame: Frame) -> None:
        frame.known[fold] = state[0]
        frame.known.update(zip(graph.parts(fold), state, strict=True))

    def _real_steps(self, tile: Frame) -> Span:
        assert self.tiled.step is not None
        strides = (0, 1) if self.tiled.arrangement == "rows" else (1, 0)
        steps = self.moves.arange(INT32, tile, -tile.valid[self.tiled.step], *strides)
        past = ir.variable("past", INT32)
        return self.apply([ir.cast(past, FLOAT32) < 0], {past: steps}, tile)[0]

    def _masked(self, fold: Node, keep: Span, tile: Frame) -> list[Span]:
        """The tile's state, with the identity past the end of the loop."""
        folding = folding_of(fold)
        bound = dict(zip(folding.a, self._evaluate(fold.args, tile), strict=True))
        return self.apply(folding.masked, bound | {KEEP: keep}, tile)

    def _across(self, folding: Folding, state: list[Span], tile: Frame, lanes: Frame) -> list[Span]:
        """Fold a tile's steps into one state a lane. The tile's state is used up."""
        as_rows = self.tiled.arrangement == "rows"
        if op := _plain(folding):
            (result,) = self.apply(folding.empty, {}, lanes)
            into = Grid(result.buffer, LANES, 1, 1) if as_rows else self.moves.grid(result, lanes)
            self.code.emit(f"{op}_{self.tiled.arrangement}", into, self.moves.grid(state[0], tile))
            return [result]
        with self.code.bits(STEPS - 1) as (_, weight):
            length = self.code.let("length", tile.length // weight)
            half = Frame(self.code.let("half", length // 2), tile.capacity // 2)
            a = front = [Span(field.buffer, half.length) for field in state]
            b = [Span(field.buffer, half.length, half.length) for field in state]
            if as_rows:
                whole = [Span(field.buffer, length) for field in state]
                a, b = ([self.copy(x, half, side) for x in whole] for side in ("evens", "odds"))
            self.combine(folding, a, b, front, half)
        return [self.copy(Span(field.buffer, LANES), lanes) for field in state]

    def combine(
        self, folding: Folding, a: list[Span], b: list[Span], into: list[Span], frame: Frame
    ) -> None:
        bound = dict(zip(folding.a + folding.b, a + b, strict=True))
        for target, field in zip(into, self.apply(folding.combined, bound, frame), strict=True):
            self.code.emit("copy", target, field)

    def copy(self, span: Span, frame: Frame, instruction: str = "copy") -> Span:
        result = self.allocate(self.code.type_of(span), frame)
        self.code.emit(instruction, result, span)
        return result

    def allocate(self, dtype: DType, frame: Frame) -> Span:
        return self.code.allocate(held_as(dtype), frame.capacity, frame.length)

    # Expressions

    def apply(self, roots: Sequence[Node], bound: dict[Node, Span], frame: Frame) -> list[Span]:
        """Evaluate expressions over variables, each into a buffer of its own."""
        return self._evaluate(roots, Frame(frame.length, frame.capacity, known=dict(bound)))

    def _hoist(self, roots: Sequence[Node], frame: Frame) -> None:
        """Compute what the loops about to open do not change."""

        def ready(node: Node) -> bool:
            movable = held_as(node.dtype) in NUMBERS and node.op not in (*_SCALARS, Op.REDUCE)
            return movable and self.nest.free(node) <= frame.counters.keys()

        def done(node: Node) -> bool:
            return node in frame.known or self._of_lanes(node, frame) is not None

        nodes = ir.walk(roots, lambda node: done(node) or ready(node))
        self._evaluate([node for node in nodes if ready(node)], frame)

    def _of_lanes(self, node: Node, frame: Frame) -> Span | None:
        return frame.lanes.known.get(node) if frame.lanes and node.dtype != BOOL else None

    def _evaluate(self, roots: Sequence[Node], frame: Frame) -> list[Span]:
        def stop(node: Node) -> bool:
            return node in frame.known or node.op is Op.PART or bool(self._of_lanes(node, frame))

        for node in ir.walk(roots, stop):
            if node not in frame.known and node.op not in _SCALARS:
                frame.known[node] = self._compute(node, frame)
        return [self._vector(root, frame) for root in roots]

    def _vector(self, node: Node, frame: Frame) -> Span:
        if node.op not in _SCALARS:
            return frame.known[node]
        span = self.allocate(node.dtype, frame)
        self.code.emit("fill", span, _scalar(node))
        return span

    def _compute(self, node: Node, frame: Frame) -> Span:
        if outer := self._of_lanes(node, frame):
            return self.moves.repeat(outer, [self.tiled.lane], frame)
        match node.op:
            case Op.PART:
                self._nested(node.args[0], frame)
                return frame.known[node]
            case Op.LOAD if not node.args:
                loops = self.moves.moving(node.place, frame)
                return self.moves.repeat(self.residency.read(node, loops, frame), loops, frame)
            case Op.LOAD:
                offsets = self.moves.grid(self._indices(node, INT64, 0, frame), frame, valid=True)
                span = self.allocate(node.dtype, frame)
                pointer = self.moves.pointer(node.place.operand)
                self.code.emit("gather", self.moves.grid(span, frame, valid=True), pointer, offsets)
                return span
            case Op.POSITION:
                origin = self.nest.operands[node.place.operand].address
                return self._indices(node, node.dtype, origin, frame)
            case Op.BITCAST if held_as(node.dtype) == held_as(node.args[0].dtype):
                return self._vector(node.args[0], frame)
        name = instruction_for(node)
        assert name is not None, f"{node} was not legalised"
        slots = INSTRUCTIONS[name].scalars if held_as(node.dtype) != INT64 else ()
        ins = [
            _scalar(arg) if arg.op in _SCALARS and slot in slots else self._vector(arg, frame)
            for slot, arg in enumerate(node.args)
        ]
        if INSTRUCTIONS[name].scratch and isinstance(ins[0], Span):
            ins[0] = self.moves.alone(ins[0], frame.capacity)
        span = self.allocate(node.dtype, frame)
        self.code.emit(name, span, *ins)
        return span

    def _indices(self, node: Node, dtype: DType, origin: Size, frame: Frame) -> Span:
        span = self.moves.positions(node.place, dtype, frame, origin)
        strides = self.nest.operands[node.place.operand].gathered
        for index, stride in zip(node.args, strides, strict=False):
            moved = self.allocate(dtype, frame)
            self.code.emit("fill", moved, Counted(dtype, stride))
            self.code.emit("mul", moved, moved, self._vector(index, frame))
            self.code.emit("add", span, span, moved)
        return span


class _Total:
    """A state that takes in others, one a trip.

    One that rounds works as a binary counter: place p of its stack holds 2 ** p trips.
    """

    def __init__(
        self, lowering: _Lowering, folding: Folding, frame: Frame, levels: int = LEVELS[-1]
    ) -> None:
        frame = Frame(frame.length, frame.capacity)
        self.lowering, self.code, self.folding, self.frame = lowering, lowering.code, folding, frame
        self.state = lowering.apply(folding.empty, {}, frame)
        self.stacks = [
            self.code.allocate(self.code.type_of(field), levels * frame.capacity, 0)
            for field in (self.state if folding.rounds else ())
        ]

    def add(self, state: list[Span], trip: Size) -> None:
        if not self.stacks:
            self.lowering.combine(self.folding, self.state, state, self.state, self.frame)
            return
        carry = [self.lowering.copy(field, self.frame) for field in state]
        with self.code.bits(trip, without=trip + 1) as (place, _):
            self.lowering.combine(self.folding, self._held(place), carry, carry, self.frame)
        with self.code.bits(trip + 1, without=trip) as (place, _):
            for held, field in zip(self._held(place), carry, strict=True):
                self.code.emit("copy", held, field)

    def finish(self, trips: Size) -> list[Span]:
        if self.stacks:
            with self.code.bits(trips) as (place, _):
                held = self._held(place)
                self.lowering.combine(self.folding, held, self.state, self.state, self.frame)
        return self.state

    def _held(self, place: Size) -> list[Span]:
        offset = self.code.let("slot", place * self.frame.capacity)
        return [Span(stack.buffer, self.frame.length, offset) for stack in self.stacks]


def _plain(folding: Folding) -> str | None:
    """The operation, if `combine` is a single one that `vreduce` has."""
    combined, *more = folding.combined
    matches = not more and combined.args == folding.a + folding.b
    return combined.op if matches and f"{combined.op}_rows" in INSTRUCTIONS else None


def _scalar(node: Node) -> Constant | Given:
    dtype = held_as(node.dtype)
    return Constant(dtype, node.bits.hex()) if node.op is Op.CONST else Given(dtype, node.name)
