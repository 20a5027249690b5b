"""Prints a tile program as HIVM MLIR, the dialect of Huawei's AscendNPU-IR."""

import contextlib
import itertools
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.abi import tile_program as tiles
from foldry.abi.tile_program import Grid, Op, Operand, Region, Span, TileProgram
from foldry.core import sizes
from foldry.core.dtypes import BFLOAT16, BOOL, FLOAT32, DType
from foldry.core.sizes import Size
from foldry.runtime.ascend.instructions import INSTRUCTIONS

_UB, _GM = "#hivm.address_space<ub>", "#hivm.address_space<gm>"
_ENTRY = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"


def function(program: TileProgram) -> str:
    printer = _Printer(program)
    declared = [f"%{name}: {_pointer_type(dtype)}" for name, dtype in program.pointers]
    declared += [f"%{name}: index" for name in program.indices]
    declared += [f"%{name}: {type_name(dtype)}" for dtype, name in program.numbers]
    with printer.region(f"func.func @{program.symbol}({', '.join(declared)}) {_ENTRY}"):
        block = printer.value("hivm.hir.get_block_idx -> i64")
        printer.names[tiles.CORE] = printer.value(f"arith.index_cast {block} : i64 to index")
        printer.block(program.body)
        printer.line("return")
    return "\n".join(printer.lines) + "\n"


def type_name(dtype: DType) -> str:
    return {BOOL: "i1", BFLOAT16: "bf16"}.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")


def _pointer_type(dtype: DType) -> str:
    return f"memref<?x{type_name(dtype)}, {_GM}>"


@dataclass(frozen=True)
class _Index:
    """An SSA value with the arithmetic that `sizes.evaluate` asks for."""

    printer: "_Printer"
    name: str

    def combined(self, op: str, other: "_Index | int") -> "_Index":
        if isinstance(other, int) and (op, other) in (("addi", 0), ("muli", 1)):
            return self
        name = other.name if isinstance(other, _Index) else self.printer.index(other)
        return _Index(self.printer, self.printer.value(f"arith.{op} {self.name}, {name} : index"))

    def __add__(self, other: "_Index | int") -> "_Index":
        return self.combined("addi", other)

    def __mul__(self, other: "_Index | int") -> "_Index":
        return self.combined("muli", other)

    def __floordiv__(self, other: "_Index | int") -> "_Index":
        return self.combined("divsi", other)

    def __rfloordiv__(self, other: int) -> "_Index":
        return _Index(self.printer, self.printer.index(other)) // self

    __radd__, __rmul__ = __add__, __mul__


def _larger(a: _Index | int, b: int) -> _Index | int:
    return a.combined("maxsi", b) if isinstance(a, _Index) else max(a, b)


class _Printer:
    def __init__(self, program: TileProgram) -> None:
        self.buffers = program.buffers
        self.lines: list[str] = []
        self.names = {name: f"%{name}" for name in program.indices}
        self._known: dict[str, str] = {}  # the pure operations in scope, by their text
        self._depth = 0
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines += ["  " * self._depth + line for line in text.splitlines()]

    def value(self, operation: str) -> str:
        if operation not in self._known:
            self._known[operation] = f"%{next(self._numbers)}"
            self.line(f"{self._known[operation]} = {operation}")
        return self._known[operation]

    @contextlib.contextmanager
    def region(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        outer, self._known = self._known, dict(self._known)
        self._depth += 1
        yield
        self._known, self._depth = outer, self._depth - 1
        self.line("}")

    def index(self, size: Size) -> str:
        if isinstance(size, int):
            return self.value(f"arith.constant {size} : index")
        values = {name: _Index(self, self.names[name]) for name in sizes.names(size)}
        return str(sizes.evaluate(size, values, _larger).name)

    def block(self, body: Sequence[tiles.Statement]) -> None:
        for statement in body:
            match statement:
                case Op():
                    self._op(statement)
                case tiles.Alloc(buffer):
                    self.line(f"%buffer{buffer} = memref.alloc() : {self._buffer_type(buffer)}")
                case tiles.Let(name, size):
                    self.names[name] = self.index(size)
                case tiles.When(size, inner):
                    with self._if_positive(self.index(size)):
                        self.block(inner)
                case tiles.For(counter, start, stop, step, inner):
                    with self._for(counter, start, stop, step):
                        self.block(inner)
                case tiles.ForBits():
                    self._for_bits(statement)

    def _for(self, counter: str, *bounds: Size) -> contextlib.AbstractContextManager[None]:
        start, stop, step = map(self.index, bounds)
        self.names[counter] = f"%{counter}"
        return self.region(f"scf.for %{counter} = {start} to {stop} step {step}")

    def _if_positive(self, value: str) -> contextlib.AbstractContextManager[None]:
        condition = self.value(f"arith.cmpi sgt, {value}, {self.index(0)} : index")
        return self.region(f"scf.if {condition}")

    def _for_bits(self, loop: tiles.ForBits) -> None:
        number, without = (_Index(self, self.index(size)) for size in (loop.number, loop.without))
        bits = number.combined("andi", without.combined("xori", -1))
        with self._for(loop.place, 0, sizes.symbol("levels"), 1):
            weight = _Index(self, self.value(f"arith.shli {self.index(1)}, %{loop.place} : index"))
            self.names[loop.weight] = weight.name
            with self._if_positive(bits.combined("andi", weight).name):
                self.block(loop.body)

    def _op(self, op: Op) -> None:
        text = INSTRUCTIONS[op.instruction].text
        wanted = {name for _, name, _, _ in string.Formatter().parse(text) if name}
        ins = list(map(self._operand, op.ins))
        element = type_name(self._type(op.out))
        fields = {"element": element, "fresh": f"%{next(self._numbers)}"}
        for slot, (name, its_type) in enumerate(ins):
            fields |= {f"in{slot}": name, f"in{slot}_type": its_type}
        fields["ins"] = " : ".join(", ".join(column) for column in zip(*ins, strict=True))
        if "in0_retyped" in wanted:
            fields["in0_retyped"] = ins[0][1].replace(type_name(self._type(op.ins[0])), element)
        if wanted & {"out", "outs"}:
            name, its_type = self._operand(op.out)
            fields |= {"out": name, "out_type": its_type, "outs": f"{name} : {its_type}"}
        indices: dict[str, Any] = {"zero": 0, "one": 1, **op.out._asdict()}
        if isinstance(op.out, Region):
            indices["row_stride"], indices["column_stride"] = op.out.strides
            fields |= {"pointer": f"%{op.out.pointer}", "pointer_type": _pointer_type(op.out.dtype)}
        fields |= {name: self.index(indices[name]) for name in sorted(wanted - set(fields))}
        self.line(text.format_map(fields))

    def _type(self, operand: Any) -> DType:
        is_local = isinstance(operand, Span | Grid)
        dtype: DType = (self.buffers[operand.buffer] if is_local else operand).dtype
        return dtype

    def _buffer_type(self, number: int) -> str:
        buffer = self.buffers[number]
        return f"memref<{buffer.capacity}x{type_name(buffer.dtype)}, {_UB}>"

    def _operand(self, operand: Operand) -> tuple[str, str]:
        """Its name and its type."""
        match operand:
            case Span(buffer, length, offset):
                return self._local(buffer, offset, [length], [1])
            case Grid(buffer, rows, columns, pitch, offset):
                return self._local(buffer, offset, [rows, columns], [pitch, 1])
            case Region(pointer, dtype, offset, rows, columns, strides):
                source = f"%{pointer}", _pointer_type(dtype)
                return self._view(source, dtype, _GM, offset, [rows, columns], strides)
            case tiles.Pointer(name, dtype):
                return f"%{name}", _pointer_type(dtype)
            case tiles.Given(dtype, name):
                return f"%{name}", type_name(dtype)
            case tiles.Constant(dtype, bits):
                # A float's bits can give infinities and NaNs too, and lose nothing.
                hexadecimal = "0x" + bytes.fromhex(bits)[::-1].hex().upper()
                number = hexadecimal if dtype == FLOAT32 else operand.value
                return self.value(f"arith.constant {number} : {type_name(dtype)}"), type_name(dtype)
            case tiles.Counted(None, size):
                return self.index(size), "index"
            case tiles.Counted(_, size):
                return self.value(f"arith.index_cast {self.index(size)} : index to i64"), "i64"

    def _local(
        self, buffer: int, offset: Size, shape: Sequence[Size], strides: Sequence[Size]
    ) -> tuple[str, str]:
        source = f"%buffer{buffer}", self._buffer_type(buffer)
        return self._view(source, self.buffers[buffer].dtype, _UB, offset, shape, strides)

    def _view(
        self,
        source: tuple[str, str],
        dtype: DType,
        space: str,
        offset: Size,
        shape: Sequence[Size],
        strides: Sequence[Size],
    ) -> tuple[str, str]:
        def static(size: Size) -> str:
            return str(size) if isinstance(size, int) else "?"

        def listed(numbers: Sequence[Size]) -> str:
            return ", ".join(str(n) if isinstance(n, int) else self.index(n) for n in numbers)

        layout = f"strided<[{', '.join(map(static, strides))}], offset: {static(offset)}>"
        result = f"memref<{'x'.join(map(static, shape))}x{type_name(dtype)}, {layout}, {space}>"
        start, extents = listed([offset]), listed(shape)
        if len(shape) == 1:  # the vendor's compiler bounds its temporaries through a subview only
            view = f"subview {source[0]}[{start}] [{extents}] [1]"
        else:
            where = f"offset: [{start}], sizes: [{extents}], strides: [{listed(strides)}]"
            view = f"reinterpret_cast {source[0]} to {where}"
        return self.value(f"memref.{view} : {source[1]} to {result}"), result
