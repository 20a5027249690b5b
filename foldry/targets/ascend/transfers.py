"""Moves tiles between global memory and the Unified Buffer, and repeats vectors across them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from foldry.abi.tile_program import Counted, Grid, Op, Pointer, Region, Span
from foldry.compiler.ir import Node
from foldry.compiler.ir.kernel import Place
from foldry.compiler.ir.nest import Nest
from foldry.core import sizes
from foldry.core.dtypes import BOOL, INT8, DType
from foldry.core.sizes import Size
from foldry.runtime.ascend.instructions import INSTRUCTIONS
from foldry.runtime.ascend.products import BLOCK_BYTES
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules.ascend.tiles import STATES_A_BLOCK, Tiled
from foldry.targets.ascend.legalising import held_as
from foldry.targets.ascend.writing import Writer

LANES, STEPS = sizes.symbol("lanes"), sizes.symbol("steps")
_PIECE = 128  # strided elements that one transfer moves, each in a block of its own


def operand_of(pointer: str) -> int:
    return int(pointer.removeprefix("operand"))


class Trip(NamedTuple):
    number: Size
    total: Size


@dataclass(frozen=True)
class Frame:
    """Where values are computed: how long each is, and what is known there already."""

    length: Size
    capacity: int
    counters: dict[int, Size] = field(default_factory=dict)  # of the open loops
    valid: dict[int, Size] = field(default_factory=dict)  # how much of each tiled loop is real
    known: dict[Node, Span] = field(default_factory=dict)
    lanes: "Frame | None" = None  # around a tile, the frame that has one value a lane
    number: Size = 0  # of a tile, among those of the reduced loops
    trips: dict[int, Trip] = field(default_factory=dict)  # of the open loops that are not kept


class Transfers:
    def __init__(self, code: Writer, nest: Nest, tiled: Tiled, scalar: tuple[int, ...]) -> None:
        self.code, self.nest, self.tiled, self.scalar = code, nest, tiled, scalar
        self.pointers: dict[int, Pointer] = {}

    def pointer(self, operand: int) -> Pointer:
        dtype = self.nest.operands[operand].dtype
        stored = INT8 if dtype == BOOL else held_as(dtype)
        return self.pointers.setdefault(operand, Pointer(f"operand{operand}", stored))

    def grid(self, span: Span, frame: Frame, valid: bool = False) -> Grid:
        """The value as rows and columns: all of them, or only the real ones."""
        whole: tuple[Size, Size] = (1, LANES)
        if frame.lanes is not None:
            whole = (LANES, STEPS) if self.tiled.arrangement == "rows" else (STEPS, LANES)
        real = (1 if loop is None else frame.valid[loop] for loop in self._axes(frame))
        rows, columns = real if valid else whole
        return Grid(span.buffer, rows, columns, whole[1], span.offset)

    def moving(self, place: Place, frame: Frame) -> list[int]:
        """The frame's tiled loops along which the operand moves."""
        moves = self.nest.moves(place.operand)
        return [loop for loop in self._axes(frame) if loop is not None and loop in moves]

    def read(self, place: Place, frame: Frame) -> Span:
        """The operand's distinct elements in this frame: a tile, a vector or a single one."""
        dtype, loops = self.pointer(place.operand).dtype, self.moving(place, frame)
        length, capacity = self.extent(loops, frame)
        span = self.code.allocate(dtype, capacity, length)
        region, by_dma = self._region(place, frame, loops)
        pitch = self.grid(span, frame).pitch if len(loops) == 2 else length
        into = Grid(span.buffer, region.rows, region.columns, pitch)
        if by_dma:
            self.code.emit("load", into, region)
            return span
        for local, blocks, remote in self._strided(into, region, Op("fetch", into, (region,))):
            self.code.emit("load", blocks, remote)
            spread = Span(blocks.buffer, blocks.rows * blocks.pitch)
            self.code.emit(f"firsts_of_{blocks.pitch}", local, spread)
        return span

    def extent(self, loops: list[int], frame: Frame) -> tuple[Size, int]:
        """The length and the capacity of a value that changes along these loops."""
        if not loops:
            return 1, LEAST_STEPS
        if len(loops) == 2 or frame.lanes is None:
            return frame.length, frame.capacity
        if loops == [self.tiled.lane]:
            return LANES, frame.lanes.capacity
        return STEPS, frame.capacity // (1 if self.tiled.arrangement == "rows" else STATES_A_BLOCK)

    def alone(self, span: Span, capacity: int) -> Span:
        """Out of a larger buffer: the vendor's temporaries, and second copies, are of its size."""
        if self.code.buffers[span.buffer].capacity <= capacity:
            return span
        copy = self.code.allocate(self.code.type_of(span), capacity, span.length)
        self.code.emit("copy", copy, span)
        return copy

    def repeat(self, span: Span, loops: list[int], frame: Frame) -> Span:
        """Fill the frame with a value that changes only along these loops."""
        if len(loops) == sum(loop is not None for loop in self._axes(frame)):
            return span
        dtype, down_a_column = self.code.type_of(span), loops != [self.tiled.column]
        span = self.alone(span, self.extent(loops, frame)[1])
        result = self.code.allocate(dtype, frame.capacity, frame.length)
        into = self.grid(result, frame)
        if not loops:
            into = Grid(result.buffer, 1, frame.length, frame.length)
        if down_a_column:
            self.code.emit(
                "repeat_columns", into, Grid(span.buffer, span.length, 1, 1, span.offset)
            )
        else:
            row = Grid(span.buffer, 1, span.length, span.length, span.offset)
            self.code.emit("repeat_rows", into, row)
        return result

    def write(self, place: Place, span: Span, frame: Frame) -> None:
        loops = [loop for loop in self._axes(frame) if loop is not None]
        region, by_dma = self._region(place, frame, loops)
        grid = self.grid(self.alone(span, frame.capacity), frame, valid=True)
        if by_dma:
            self.code.emit("store", region, grid)
            return
        for local, blocks, remote in self._strided(grid, region, Op("scatter", region, (grid,))):
            piece = self.alone(local, _PIECE)
            column = Grid(piece.buffer, piece.length, 1, 1, piece.offset)
            self.code.emit("repeat_columns", blocks._replace(columns=blocks.pitch), column)
            self.code.emit("store", remote, blocks)

    def positions(self, place: Place, dtype: DType, frame: Frame, origin: Size = 0) -> Span:
        """The index of each of the frame's elements in the operand."""
        strides = self.nest.operands[place.operand].strides
        steps = [0 if loop is None else strides[loop] for loop in self._axes(frame)]
        return self.arange(dtype, frame, origin + self._offset(place, frame), *steps)

    def arange(self, dtype: DType, frame: Frame, *first_and_steps: Size) -> Span:
        span = self.code.allocate(dtype, frame.capacity, frame.length)
        self.code.emit(
            "arange", self.grid(span, frame), *(Counted(None, n) for n in first_and_steps)
        )
        return span

    def _strided(
        self, grid: Grid, region: Region, one_by_one: Op
    ) -> Iterator[tuple[Span, Grid, Region]]:
        """Opens loops over pieces of the rows. DMA takes a piece as a column of short rows.

        Gives the piece as it is in the tile, as DMA has it, and in global memory. What runs
        backwards or stands still is left to the scalar unit, as are types that cannot be packed.
        """
        code, (down, along) = self.code, region.strides
        block = BLOCK_BYTES // region.dtype.itemsize
        if along == 1 or f"firsts_of_{block}" not in INSTRUCTIONS:
            code.body.append(one_by_one)
            return
        with code.when(1 - along):
            code.body.append(one_by_one)
        with (
            code.when(along),
            code.loop("line", 0, region.rows) as row,
            code.loop("piece", 0, region.columns, _PIECE) as first,
        ):
            count = code.let("count", sizes.minimum(region.columns - first, _PIECE))
            offset = region.offset + row * down + first * along
            yield (
                Span(grid.buffer, count, code.let("slot", grid.offset + row * grid.pitch + first)),
                Grid(code.allocate(region.dtype, _PIECE * block, 0).buffer, count, 1, block),
                region._replace(offset=offset, rows=count, columns=1, strides=(along, 1)),
            )

    def _axes(self, frame: Frame) -> tuple[int | None, int]:
        return (
            (None, self.tiled.lane) if frame.lanes is None else (self.tiled.row, self.tiled.column)
        )

    def _offset(self, place: Place, frame: Frame) -> Size:
        strides = self.nest.operands[place.operand].strides
        return sum((at * strides[loop] for loop, at in frame.counters.items()), place.offset)

    def _region(self, place: Place, frame: Frame, loops: list[int]) -> tuple[Region, bool]:
        """The real elements along these loops, and whether DMA can move them."""
        strides = self.nest.operands[place.operand].strides
        columns, along = (frame.valid[loops[-1]], strides[loops[-1]]) if loops else (1, 1)
        rows, down = (frame.valid[loops[0]], strides[loops[0]]) if loops[1:] else (1, columns)
        by_dma = along == 1 and not (loops[1:] and place.operand in self.scalar)
        region = Region(
            *self.pointer(place.operand), self._offset(place, frame), rows, columns, (down, along)
        )
        return region, by_dma
