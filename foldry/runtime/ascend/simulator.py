"""Runs a tile program core by core, one NumPy operation an instruction, and enforces its rules.

The statements are turned into closures once, so that a tile costs few Python calls.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from foldry.abi import tile_program as tiles
from foldry.abi.tile_program import CORE, Grid, Op, Operand, Region, Span, TileProgram
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.runtime.ascend.counts import Counts, charge
from foldry.runtime.ascend.instructions import INSTRUCTIONS
from foldry.runtime.ascend.memory import POISON, Allocation, SimulationError
from foldry.runtime.ascend.products import BLOCK_BYTES, Product

Names: TypeAlias = dict[str, Any]
Action: TypeAlias = Callable[[Names], Any]


class Address(NamedTuple):
    array: int  # its number in the call
    allocation: Allocation
    start: int  # in bytes


def launch(
    program: TileProgram,
    product: Product,
    cores: int,
    arguments: Mapping[str, Any],
    pointers: Mapping[str, Address],
) -> Counts:
    if cores > product.cores:
        raise SimulationError(f"{cores} cores were launched, but there are {product.cores}")
    places = {name: (at.array, at.start - at.allocation.first) for name, at in pointers.items()}
    counts = Counts(product, program, {**places, **arguments})
    run = _Core(program, product, pointers, counts).block(program.body)
    with np.errstate(all="ignore"):
        for core in range(cores):
            counts.work.append(0)
            run({**arguments, CORE: core})
    for address in pointers.values():
        address.allocation.end_launch()
    return counts


def _getter(size: Size) -> Action:
    if isinstance(size, int):
        return lambda _: size
    if len(names := sizes.names(size)) == 1 and size == sizes.symbol(*names):
        return operator.itemgetter(*names)
    return functools.partial(sizes.evaluate, size)


class _Core:
    def __init__(
        self,
        program: TileProgram,
        product: Product,
        pointers: Mapping[str, Address],
        counts: Counts,
    ) -> None:
        self.pointers, self.counts = pointers, counts
        needed = max([program.buffer_bytes, *(b.address + b.nbytes for b in program.buffers)])
        if needed > product.buffer_bytes:
            raise SimulationError(
                f"{needed} bytes overflow the Unified Buffer, which has {product.buffer_bytes}"
            )
        if any(buffer.address % BLOCK_BYTES for buffer in program.buffers):
            raise SimulationError("a buffer is not aligned to 32 bytes")
        unified = np.full(product.buffer_bytes, POISON, np.uint8)
        self.bytes = [unified[b.address :][: b.nbytes // b.copies] for b in program.buffers]
        self.buffers = [x.view(b.dtype) for x, b in zip(self.bytes, program.buffers, strict=True)]

    def block(self, body: Sequence[tiles.Statement]) -> Action:
        actions = list(map(self._statement, body))

        def run(names: Names) -> None:
            for action in actions:
                action(names)

        return run

    def _statement(self, statement: tiles.Statement) -> Action:
        match statement:
            case Op():
                return self._op(statement)
            case tiles.Alloc(buffer):
                fill = self.bytes[buffer].fill
                return lambda _: fill(POISON)
            case tiles.Let(name, size):
                value = _getter(size)
                return lambda names: names.__setitem__(name, value(names))
            case tiles.When(size, body):
                value, run = _getter(size), self.block(body)
                return lambda names: value(names) > 0 and run(names)
            case tiles.For():
                return self._for(statement)
            case tiles.ForBits():
                return self._for_bits(statement)

    def _for(self, loop: tiles.For) -> Action:
        bounds, body = list(map(_getter, loop[1:4])), self.block(loop.body)

        def run(names: Names) -> None:
            for names[loop.counter] in range(*(bound(names) for bound in bounds)):
                body(names)

        return run

    def _for_bits(self, loop: tiles.ForBits) -> Action:
        number, without, body = _getter(loop.number), _getter(loop.without), self.block(loop.body)

        def run(names: Names) -> None:
            bits = number(names) & ~without(names) & ((1 << names["levels"]) - 1)
            while bits:
                weight = bits & -bits
                names[loop.weight], names[loop.place] = weight, weight.bit_length() - 1
                body(names)
                bits -= weight

        return run

    def _op(self, op: Op) -> Action:
        name, instruction = op.instruction, INSTRUCTIONS[op.instruction]
        operands = (*op.ins, op.out)
        types = tiles.signature(op, self.counts.program.buffers)
        if types not in instruction.types:
            raise SimulationError(f"{name} does not support {', '.join(map(str, types))}")
        for slot, x in enumerate(op.ins):
            is_number = isinstance(x, tiles.Constant | tiles.Given | tiles.Counted)
            if is_number and slot not in instruction.scalars:
                raise SimulationError(f"input {slot} of {name} cannot be a scalar")
        by_dma = instruction.unit == "transfer"
        views = [self._operand(x, x is op.out, by_dma) for x in operands]
        meaning, done, work = instruction.meaning, self.counts.instructions, self.counts.work
        cost = charge(op, self.counts.program.buffers)

        def run(names: Names) -> None:
            values = [view(names) for view in views]
            meaning(*values)
            done[name] += 1
            work[-1] += cost.work(*(1, *values[cost.operand].shape)[-2:])

        return run

    def _operand(self, operand: Operand, written: bool, by_dma: bool) -> Action:
        match operand:
            case Span():
                return self._span(operand)
            case Grid():
                return self._grid(operand)
            case Region():
                return self._region(operand, written, by_dma)
            case tiles.Pointer():
                return lambda _: functools.partial(self._gather, operand)
            case tiles.Constant():
                constant = operand.value
                return lambda _: constant
            case tiles.Given(_, name):
                return operator.itemgetter(name)
            case tiles.Counted(dtype, size):
                value = _getter(size)
                return value if dtype is None else lambda names: dtype.type(value(names))

    def _span(self, span: Span) -> Action:
        buffer = self.buffers[span.buffer]
        length, offset = _getter(span.length), _getter(span.offset)
        capacity, block = len(buffer), BLOCK_BYTES // buffer.itemsize

        def view(names: Names) -> Any:
            start = offset(names)
            stop = start + length(names)
            if start % block or not 0 <= start <= stop <= capacity:
                raise _misplaced(buffer, start, stop)
            return buffer[start:stop]

        return view

    def _grid(self, grid: Grid) -> Action:
        buffer, fields = self.buffers[grid.buffer], list(map(_getter, grid[1:]))
        block = BLOCK_BYTES // buffer.itemsize

        def view(names: Names) -> Any:
            rows, columns, pitch, start = [field(names) for field in fields]
            stop = start + rows * pitch
            if start % block or not 0 <= start <= stop <= len(buffer):
                raise _misplaced(buffer, start, stop)
            if columns > pitch or (rows > 1 and pitch > 1 and pitch % block):
                raise SimulationError(f"rows of {columns} at a pitch of {pitch} are not aligned")
            return buffer[start:stop].reshape(rows, pitch)[:, :columns]

        return view

    def _region(self, region: Region, written: bool, by_dma: bool) -> Action:
        (array, allocation, origin), dtype = self.pointers[region.pointer], region.dtype
        fields = list(map(_getter, (region.offset, region.rows, region.columns, *region.strides)))
        moved, itemsize = self.counts.stored if written else self.counts.loaded, dtype.itemsize

        def view(names: Names) -> Any:
            offset, rows, columns, down, along = [field(names) for field in fields]
            if by_dma and (along != 1 or (rows > 1 and down < columns)):
                raise SimulationError(f"DMA cannot move rows of {columns} at strides {down, along}")
            start, strides = origin + offset * itemsize, (down * itemsize, along * itemsize)
            elements = allocation.view(start, dtype, (rows, columns), strides)
            if written:
                allocation.claim(names[CORE], start, (rows, columns), strides)
            moved[array] += elements.nbytes
            return elements

        return view

    def _gather(self, pointer: tiles.Pointer, offsets: Any) -> Any:
        array, allocation, origin = self.pointers[pointer.name]
        self.counts.loaded[array] += offsets.size * pointer.dtype.itemsize
        return allocation.gather(origin, pointer.dtype, offsets)


def _misplaced(buffer: Any, start: int, stop: int) -> SimulationError:
    if 0 <= start <= stop <= len(buffer):
        return SimulationError(f"element {start} of a buffer is not aligned to 32 bytes")
    return SimulationError(f"elements {start} to {stop} are outside a buffer of {len(buffer)}")
