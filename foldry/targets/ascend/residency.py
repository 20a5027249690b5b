"""Keeps in the Unified Buffer what a core would otherwise load again."""

import contextlib

from foldry import sizes
from foldry.compiler import ir
from foldry.compiler.ir import Node
from foldry.runtime.ascend.products import BLOCK_BYTES, Product
from foldry.runtime.ascend.program import Span
from foldry.runtime.program import Role
from foldry.schedules import ascend as schedules
from foldry.schedules.ascend import AscendSchedule, lane_multiple
from foldry.sizes import Size
from foldry.targets.ascend.legalising import held_as
from foldry.targets.ascend.transfers import STEPS, Frame, Transfers


class Residency:
    """Of resident rows, which the schedule sees to fit, and the operands of nested reductions.

    The sizes of the latter come with each launch: as much of them stays as there is room for.
    """

    def __init__(self, moves: Transfers, schedule: AscendSchedule, product: Product) -> None:
        self.moves, self.code, self.nest = moves, moves.code, moves.nest
        self.kept, self.reduced = (set(self.nest.of(role)) for role in Role)
        self.rows, self.row_room = schedules.residents(self.nest, schedule, product)
        self.nested = self._reused_in_nested_loops() if schedule.nested else []
        share = 8 if self.rows else 2
        self.nested_room = schedules.room_for(self.nested, product.buffer_bytes // share)
        self.caches = {
            load: self.code.allocate(held_as(load.dtype), room, 0).buffer
            for loads, room in ((self.rows, self.row_room), (self.nested, self.nested_room))
            for load in loads
        }
        self.filled: set[Node] = set()

    @property
    def most_lanes(self) -> Size | None:
        """For which the nested operands fit. It is 0 if even the fewest do not."""
        depth: Size = 0
        for load in filter(self._of_lanes, self.nested):
            loops = self.nest.free(load) - self.kept
            depth = sizes.maximum(depth, sizes.product(self.nest.loops[n].extent for n in loops))
        multiple = lane_multiple(self.nest)
        return None if depth == 0 else self.nested_room // multiple // depth * multiple

    def read(self, load: Node, loops: list[int], frame: Frame) -> Span:
        """The load's distinct elements, along these of the frame's loops."""
        if load not in self.caches or frame.lanes is None:
            return self.moves.read(load.attr, frame)
        return (self._row if load in self.rows else self._nested)(load, loops, frame)

    def _of_lanes(self, load: Node) -> bool:
        return bool(self.nest.free(load) & self.kept)

    def _reused_in_nested_loops(self) -> list[Node]:
        """The loads that stand still along the steps, or along all the kept loops."""
        nest, tiled = self.nest, self.moves.tiled
        folds = [n for n in ir.walk(nest.values) if n.op == "reduce" and n.attr[1] > Role.REDUCED]
        inside = ir.walk(fold for fold in folds if nest.free(fold) & self.reduced)
        return [
            load
            for load in inside
            if load.op == "load"
            and not load.args
            and (moves := nest.free(load)) - self.kept - self.reduced
            and (
                (tiled.lane in moves and not moves & self.reduced)
                or (tiled.step in moves and not moves & self.kept and not nest.window)
            )
        ]

    def _row(self, load: Node, loops: list[int], tile: Frame) -> Span:
        length = self.moves.extent(loops, tile)[0]
        pitch = length if self.moves.tiled.step in loops else tile.length  # to stay aligned
        slot = Span(self.caches[load], length, self.code.let("slot", tile.number * pitch))
        if load not in self.filled:
            self.filled.add(load)
            assert tile.lanes is not None
            shared = not self._of_lanes(load)
            with self.code.when(tile.lanes.is_first) if shared else contextlib.nullcontext():
                self.code.emit("copy", slot, self.moves.read(load.attr, tile))
        return slot

    def _nested(self, load: Node, loops: list[int], tile: Frame) -> Span:
        assert tile.lanes is not None
        code, (length, capacity) = self.code, self.moves.extent(loops, tile)
        slot = self._slot(load, tile, length)
        end = slot.offset + slot.length
        excess = code.let("excess", sizes.maximum(end - self.nested_room, 0))
        missing = excess
        if load not in self.filled:
            missing += sizes.maximum((tile if self._of_lanes(load) else tile.lanes).is_first, 0)
            # Another nested loop around this one might be empty, and then nothing is filled.
            if tile.counters.keys() <= self.nest.free(load) | self.kept | self.reduced:
                self.filled.add(load)
        missing = code.let("missing", missing)
        span = code.allocate(held_as(load.dtype), capacity, length)
        with code.when(missing):
            code.emit("copy", span, self.moves.read(load.attr, tile))
            with code.when(1 - excess):
                code.emit("copy", slot, span._replace(length=slot.length))
        with code.when(1 - missing):
            code.emit("copy", span._replace(length=slot.length), slot)
        return span

    def _slot(self, load: Node, tile: Frame, length: Size) -> Span:
        number: Size = 0
        for loop in sorted(self.nest.free(load) - self.kept):
            at, extent = tile.counters[loop], self.nest.loops[loop].extent
            if loop == self.moves.tiled.step:
                length = self.code.let("length", sizes.minimum(length, extent))
                at, extent = at // STEPS, sizes.ceil_divide(extent, STEPS)
            number = number * extent + at
        block = BLOCK_BYTES // load.dtype.itemsize
        offset = self.code.let("slot", number * sizes.ceil_divide(length, block) * block)
        return Span(self.caches[load], length, offset)
