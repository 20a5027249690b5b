"""Keeps in the Unified Buffer what a core would otherwise load again."""

import contextlib

from foldry.abi.program import Role
from foldry.abi.tile_program import Span
from foldry.compiler.ir import Node
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.runtime.ascend.products import BLOCK_BYTES, Product
from foldry.schedules.ascend import residency as ascend_residency
from foldry.schedules.ascend.tiles import Pass, lane_multiple
from foldry.targets.ascend.legalising import held_as
from foldry.targets.ascend.transfers import STEPS, Frame, Transfers


class Residency:
    """Of resident rows, which are known to fit, and of cached loads, whose sizes come at launch."""

    def __init__(self, moves: Transfers, tiled_pass: Pass, product: Product) -> None:
        self.moves, self.code, self.nest, self.tiled = moves, moves.code, moves.nest, moves.tiled
        self.rows = ascend_residency.resident(tiled_pass, product)
        self.cached = ascend_residency.cached(tiled_pass, product)
        self.buffers = {
            load: self.code.allocate(held_as(load.dtype), staying.room, 0).buffer
            for staying in (self.rows, self.cached)
            for load in staying.loads
        }
        self.filled: set[tuple[Node, bool]] = set()  # by whether it was inside a tile

    @property
    def most_lanes(self) -> Size | None:
        """For which the cached loads fit. It is 0 if even the fewest do not."""
        extents: dict[int, Size] = {}
        if window := self.nest.window:
            extents[window.loop] = window.size
        if (step := self.tiled.step) is not None:
            length = extents.get(step, self.nest.loops[step].extent)
            extents[step] = sizes.ceil_divide(length, STEPS) * STEPS
        depth: Size = 0
        for load in self.cached.loads:
            if self.tiled.lane in self.nest.free(load):
                depth = sizes.maximum(depth, ascend_residency.depth(self.nest, load, extents))
        multiple = lane_multiple(self.nest)
        return None if depth == 0 else self.cached.room // multiple // depth * multiple

    def enter(self, walked: Size, counters: dict[int, Size]) -> None:
        """A tile of lanes, by its distance from the start of the core's range and by its place."""
        self.walked, self.counters = walked, dict(counters)

    def read(self, load: Node, loops: list[int], frame: Frame) -> Span:
        """The load's distinct elements, along these of the frame's loops."""
        if load in self.cached.loads:
            return self._cached(load, loops, frame)
        if load in self.rows.loads:
            return self._row(load, loops, frame)
        return self.moves.read(load.place, frame)

    def _row(self, load: Node, loops: list[int], tile: Frame) -> Span:
        slot = self._slot(load, tile, self.moves.extent(loops, tile)[0])
        if is_new := self._is_new(load, tile):
            with self.code.when(is_new) if is_new != 1 else contextlib.nullcontext():
                self.code.emit("copy", slot, self.moves.read(load.place, tile))
        return slot

    def _cached(self, load: Node, loops: list[int], frame: Frame) -> Span:
        code, (length, capacity) = self.code, self.moves.extent(loops, frame)
        span, used = code.allocate(held_as(load.dtype), capacity, length), length
        if loops == [self.tiled.step]:
            used = code.let("length", sizes.minimum(length, self.nest.loops[loops[0]].extent))
        slot = self._slot(load, frame, used)
        excess = code.let("excess", sizes.maximum(slot.offset + used - self.cached.room, 0))
        missing = code.let("missing", excess + self._is_new(load, frame))
        with code.when(missing):
            code.emit("copy", span, self.moves.read(load.place, frame))
            with code.when(1 - excess):
                code.emit("copy", slot, span._replace(length=used))
        with code.when(1 - missing):
            code.emit("copy", span._replace(length=used), slot)
        return span

    def _slot(self, load: Node, frame: Frame, length: Size) -> Span:
        number: Size = 0
        for loop in sorted(self.nest.free(load) & frame.trips.keys()):
            number = number * frame.trips[loop].total + frame.trips[loop].number
        block = BLOCK_BYTES // load.dtype.itemsize
        offset = self.code.let("slot", number * sizes.ceil_divide(length, block) * block)
        return Span(self.buffers[load], length, offset)

    def _is_new(self, load: Node, frame: Frame) -> Size:
        """1 if the load's slot has yet to be filled with these elements, and else 0."""
        if (place := (load, frame.lanes is not None)) in self.filled:
            return 0
        still = sorted(frame.trips.keys() - self.nest.free(load))
        # Another nested loop around this one might be empty, and then nothing is filled.
        if all(self.nest.loops[n].role == Role.REDUCED for n in still):
            self.filled.add(place)
        repeats = sum((frame.trips[n].number for n in still), self._since_it_moved(load))
        return sizes.maximum(1 - self.code.let("repeats", repeats), 0)

    def _since_it_moved(self, load: Node) -> Size:
        """Positive if the core's last tile of lanes had the same elements of it, and else 0."""
        moves = ascend_residency.moving(self.nest, load)
        passed: Size = 0
        for loop in reversed(self.tiled.of(Role.KEPT)):
            if loop in moves:
                return passed and sizes.minimum(self.walked, passed)
            passed += self.counters[loop]
        return self.walked
