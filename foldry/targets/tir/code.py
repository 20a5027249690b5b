"""Writes TIR statement by statement, and hands it to TVM's code generators exactly as written.

No lowering pass runs: the loops are already scheduled, and TVM's simplifier treats floats as real
numbers (it rewrites `x - x`, `x != x` and `(a + b) - a`).
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from foldry.compiler.ir import Op
from foldry.core import sizes
from foldry.core.dtypes import BOOL, HALVES, INT32, INT64, UINT8, UINT16, DType
from foldry.targets.tir.nodes import tirx, tvm

_COMPARISONS = {Op.LT: tirx.LT, Op.LE: tirx.LE, Op.EQ: tirx.EQ}
_LOGICAL = {Op.AND: tirx.And, Op.OR: tirx.Or, Op.XOR: tirx.NE, Op.NOT: tirx.Not}
_LOGICAL |= {Op.MIN: tirx.And, Op.MAX: tirx.Or}
_ARITHMETIC = {
    Op.ADD: tirx.Add, Op.SUB: tirx.Sub, Op.MUL: tirx.Mul, Op.DIV: tirx.Div, Op.QUOT: tirx.Div,
    Op.REM: tirx.Mod, Op.MIN: tirx.Min, Op.MAX: tirx.Max, Op.SHR: tirx.RShift, Op.SHL: tirx.LShift,
    Op.AND: tirx.BitwiseAnd, Op.OR: tirx.BitwiseOr, Op.XOR: tirx.BitwiseXor,
    Op.NOT: tirx.BitwiseNot,
}  # fmt: skip


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """16-bit floats travel as their bits."""
    name = (UINT16 if dtype in HALVES else dtype).name
    return f"{name}x{lanes}" if lanes > 1 else name


def stored_type(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


def _arithmetic(
    node: Any, neutral: int | None, swap: bool = False
) -> Callable[[Value, Int], Value]:
    def operate(a: Value, b: Int) -> Value:
        if isinstance(b, int) and b == neutral:
            return a
        other = integer(b, a.dtype).tir
        return Value(node(other, a.tir) if swap else node(a.tir, other), a.dtype, a.lanes)

    return operate


@dataclass(frozen=True, eq=False)
class Value:
    """A TIR expression. The operators are for indices: no overflow, and `//` truncates."""

    tir: Any
    dtype: DType
    lanes: int = 1

    __add__ = __radd__ = _arithmetic(tirx.Add, 0)
    __mul__ = __rmul__ = _arithmetic(tirx.Mul, 1)
    __sub__, __rsub__ = _arithmetic(tirx.Sub, 0), _arithmetic(tirx.Sub, None, swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic(tirx.Div, 1), _arithmetic(tirx.Div, None, swap=True)
    __mod__ = _arithmetic(tirx.Mod, None)

    def __lt__(self, other: Int) -> Value:
        return Value(tirx.LT(self.tir, integer(other, self.dtype).tir), BOOL, self.lanes)

    def __and__(self, other: Value) -> Value:
        return Value(tirx.And(self.tir, other.tir), BOOL, self.lanes)

    def __invert__(self) -> Value:
        return Value(tirx.Not(self.tir), BOOL, self.lanes)

    def cast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return Value(tirx.Cast(type_name(dtype, self.lanes), self.tir), dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes >= lanes:
            return self
        return Value(tirx.Broadcast(self.tir, lanes), self.dtype, lanes)


Int: TypeAlias = Value | int


def integer(value: Int, dtype: DType = INT64) -> Value:
    return value if isinstance(value, Value) else _constant(value, dtype)


@functools.lru_cache(maxsize=1024)
def _constant(value: int, dtype: DType) -> Value:
    return Value(tirx.const(value, type_name(dtype)), dtype)


_ZERO = integer(0, INT32)


def primitive(op: Op, *args: Value) -> Value:
    """TIR's own form of an operation, for operands of one type and width."""
    dtype, operands = args[0].dtype, (arg.tir for arg in args)
    if op in _COMPARISONS:
        return Value(_COMPARISONS[op](*operands), BOOL, args[0].lanes)
    return Value((_LOGICAL if dtype == BOOL else _ARITHMETIC)[op](*operands), dtype, args[0].lanes)


def ramp(start: Value, step: Int, lanes: int) -> Value:
    if lanes == 1:
        return start
    return Value(tirx.Ramp(start.tir, integer(step, start.dtype).tir, lanes), start.dtype, lanes)


@dataclass(frozen=True)
class Array:
    """Memory that TIR can index: a pointer, or an allocation whose elements may be vectors."""

    code: Code
    buffer: Any
    dtype: DType
    lanes: int = 1

    def __getitem__(self, index: Int) -> Value:
        index = integer(index, INT32)
        element = tirx.BufferLoad(self.buffer, [index.tir])
        value = self.code.let(element, stored_type(self.dtype), self.lanes * index.lanes)
        return value.cast(self.dtype)

    def __setitem__(self, index: Int, value: Value) -> None:
        index = integer(index, INT32)
        value = value.cast(stored_type(value.dtype)).splat(self.lanes * index.lanes)
        self.code.statements.append(tirx.BufferStore(self.buffer, value.tir, [index.tir]))

    def pointer_to(self, index: Int) -> Any:
        return tirx.address_of(tirx.BufferLoad(self.buffer, [integer(index, INT32).tir]))

    def address_of(self, index: Int) -> Value:
        return self.code.let(tirx.reinterpret("int64", self.pointer_to(index)), INT64)


def read(cells: Sequence[Array], slot: Int = 0) -> list[Value]:
    return [cell[slot] for cell in cells]


def write(cells: Sequence[Array], slot: Int, state: Sequence[Value]) -> None:
    for cell, field in zip(cells, state, strict=True):
        cell[slot] = field


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self.statements: list[Any] = []
        self.allocations: list[Any] = []

    def variable(self, name: str, dtype: DType) -> Value:
        return Value(tvm.ir.Var(name, type_name(dtype)), dtype)

    def let(self, expression: Any, dtype: DType, lanes: int = 1) -> Value:
        """Compute it here, once. LLVM makes a register of the cell."""
        # `Bind` would show it to TVM's analyser, which fails on bool vectors and takes time
        # exponential in a chain of selects.
        stored = stored_type(dtype)
        cell = self.allocate(stored, lanes)
        cell[0] = Value(expression, dtype, lanes)
        return Value(tirx.BufferLoad(cell.buffer, [_ZERO.tir]), stored, lanes).cast(dtype)

    def named(self, value: Int) -> Int:
        return value if isinstance(value, int) else self.let(value.tir, value.dtype, value.lanes)

    def run(self, call: Any) -> None:
        self.statements.append(tirx.Evaluate(call))

    def smaller(self, a: Int, b: Int) -> Int:
        return self._extreme(min, tirx.Min, a, b)

    def larger(self, a: Int, b: Int) -> Int:
        return self._extreme(max, tirx.Max, a, b)

    def _extreme(self, of_numbers: Callable[[int, int], int], node: Any, a: Int, b: Int) -> Int:
        if isinstance(a, int) and isinstance(b, int):
            return of_numbers(a, b)
        dtype = next(x.dtype for x in (a, b) if isinstance(x, Value))
        return self.let(node(integer(a, dtype).tir, integer(b, dtype).tir), dtype)

    def size(self, size: sizes.Size, words: Mapping[str, Value]) -> Int:
        value: Int = sizes.evaluate(size, words, self.larger)
        return value

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        lanes = max(condition.lanes, a.lanes, b.lanes)
        choice = tirx.Select(condition.tir, a.splat(lanes).tir, b.splat(lanes).tir)
        return self.let(choice, a.dtype, lanes)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        name = type_name(dtype, value.lanes)
        if name == type_name(value.dtype, value.lanes):
            return Value(value.tir, dtype, value.lanes)
        named = self.let(value.tir, value.dtype, value.lanes)  # CUDA C takes its address
        return self.let(
            tvm.ir.Call("tirx.reinterpret", [named.tir], ret_ty=name), dtype, value.lanes
        )

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """The picked lanes of the vectors laid end to end."""
        if len(vectors) == 1 and list(picks) == list(range(vectors[0].lanes)):
            return vectors[0]
        picked = tirx.Shuffle([v.tir for v in vectors], [integer(n, INT32).tir for n in picks])
        return self.let(picked, vectors[0].dtype, len(picks))

    def at(self, address: Value, dtype: DType, lanes: int = 1) -> Array:
        """The memory at an address, with no assumption about its alignment."""
        name = type_name(stored_type(dtype), lanes)
        pointer = tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(name), "global"), address.tir)
        buffer = tirx.decl_buffer(
            (integer(2**62).tir,), name, "array", data_alignment=1, layout=None, scope="global"
        )
        self.statements.append(tirx.DeclBuffer(buffer, data=pointer))
        return Array(self, buffer, dtype, lanes)

    def allocate(self, dtype: DType, lanes: int = 1, count: int = 1, scope: str = "local") -> Array:
        name = type_name(stored_type(dtype), lanes)
        buffer = tirx.decl_buffer((count,), name, scope, layout=None, scope=scope)
        self.allocations.append(tirx.AllocBuffer(buffer))
        return Array(self, buffer, dtype, lanes)

    @contextlib.contextmanager
    def _block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        outer, self.statements = self.statements, []
        yield
        outer.append(wrap(_sequence(self.statements)))
        self.statements = outer

    @contextlib.contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1, dtype: DType = INT64) -> Iterator[Value]:
        counter = self.variable("i", dtype)
        first, stride = integer(start, dtype), integer(step, dtype)
        extent = integer(stop - start, dtype)
        kind = tirx.ForKind.SERIAL
        with self._block(
            lambda body: tirx.For(counter.tir, first.tir, extent.tir, kind, body, step=stride.tir)
        ):
            yield counter

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self._block(lambda body: tirx.IfThenElse(condition.tir, body, None))

    def leave_loop(self) -> None:
        self.run(tirx.break_loop())

    def body(self) -> Any:
        return _sequence(self.allocations + self.statements)


def _sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)


def generate(functions: Mapping[str, Any], target: Mapping[str, Any]) -> Any:
    """Run the target's code generator on PrimFuncs, by the names they are to be called."""
    resolved = tvm.target.Target(dict(target))
    module = tvm.IRModule(
        {
            name: function.with_attr({"global_symbol": name, "target": resolved})
            for name, function in functions.items()
        }
    )
    return tvm.get_global_func(f"target.build.{resolved.kind.name}")(module, resolved)
