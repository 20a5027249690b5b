"""A fold's state while it runs: narrow within a block of tiles, wide between blocks."""

import contextlib
from collections.abc import Iterator, Sequence

from foldry.compiler.ir import Node
from foldry.compiler.ir.reducers import State
from foldry.compiler.passes.accumulation import accumulation, total_types
from foldry.targets.tir.code import Int, Value, read, write
from foldry.targets.tir.emitter import Emitter, variables


class Accumulator:
    """Holds `slots` independent states, each of `lanes` lanes, for tiles of `tile` elements."""

    def __init__(
        self,
        emitter: Emitter,
        fold: Node,
        tile: int,
        lane_bytes: int,
        lanes: int = 1,
        slots: int = 1,
    ) -> None:
        self.emitter, self.fold = emitter, fold
        self.reducer = fold.reducer
        self.element, self.most_tiles = accumulation(fold, tile, lane_bytes)
        allocate = emitter.code.allocate
        self.running = self.total = [allocate(dtype, lanes, slots) for dtype in total_types(fold)]
        if self.most_tiles is not None:
            self.running = [allocate(field.dtype, lanes, slots) for field in self.element]

    def reset(self, slot: Int = 0) -> None:
        self.emitter.reset(self.reducer, self.total, slot)
        if self.running is not self.total:
            self.emitter.reset(self.reducer, self.running, slot)

    def flush(self, slot: Int = 0) -> None:
        """End a block."""
        if self.running is not self.total:
            self.add(self.take(slot), slot)

    def take(self, slot: Int = 0) -> list[Value]:
        """The block's state, leaving it empty."""
        state = read(self.running, slot)
        self.emitter.reset(self.reducer, self.running, slot)
        return state

    def add(self, state: Sequence[Value], slot: Int = 0) -> None:
        total = read(self.total, slot)
        widened = [field.cast(wide.dtype) for field, wide in zip(state, total, strict=True)]
        write(self.total, slot, self.emitter.combine(self.reducer, total, widened))

    def result(self, slot: Int = 0) -> list[Value]:
        return read(self.total, slot)


def absorb(
    accumulators: Sequence[Accumulator], tiles: Sequence[Sequence[State]], slot: Int = 0
) -> None:
    """Add a tile to each. They are evaluated together, so that siblings share their loads."""
    emitter = accumulators[0].emitter
    updates: list[Node] = []
    for accumulator, tile in zip(accumulators, tiles, strict=True):
        running = variables(accumulator.fold, [cell.dtype for cell in accumulator.running])
        emitter.known.update(zip(running, read(accumulator.running, slot), strict=True))
        updates += accumulator.reducer.absorb(running, tile)
    cells = [cell for accumulator in accumulators for cell in accumulator.running]
    write(cells, slot, emitter.evaluate(updates))


@contextlib.contextmanager
def blocks(
    emitter: Emitter, accumulators: Sequence[Accumulator], start: Int, stop: Int, tile_steps: int
) -> Iterator[tuple[Int, Int]]:
    """Cuts a loop into the longest spans that may run between two flushes."""
    limits = [each.most_tiles for each in accumulators if each.most_tiles is not None]
    if not limits:
        yield start, stop
        return
    length = min(limits) * tile_steps
    with emitter.code.loop(start, stop, length, emitter.index_type) as first:
        yield first, emitter.code.smaller(first + length, stop)
