"""A few statements over 64-bit words, to write the runtime's native routines in Python."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llvmlite import ir

_WORD, _INT = ir.IntType(64), ir.IntType(32)


def _binary(instruction: str) -> Callable[[Word, Operand], Word]:
    def operate(a: Word, b: Operand) -> Word:
        return Word(a.builder, getattr(a.builder, instruction)(a.value, _value(b)))

    return operate


def _comparison(relation: str) -> Callable[[Word, Operand], Word]:
    def compare(a: Word, b: Operand) -> Word:
        holds = a.builder.icmp_signed(relation, a.value, _value(b))
        return Word(a.builder, a.builder.zext(holds, _WORD))

    return compare


class Word:
    """An integer or an address. `word[i]` is the `i`th word in memory from that address."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__, __sub__, __mul__, __floordiv__ = map(_binary, ("add", "sub", "mul", "sdiv"))
    __mod__, __and__, __or__ = map(_binary, ("srem", "and_", "or_"))
    __lt__, __gt__, equals, differs = map(_comparison, ("<", ">", "==", "!="))

    def where(self, chosen: Operand, otherwise: Operand) -> Word:
        picked = self.builder.select(self.truth(), _value(chosen), _value(otherwise))
        return Word(self.builder, picked)

    def at_most(self, limit: Operand) -> Word:
        return (self < limit).where(self, limit)

    def at_least(self, limit: Operand) -> Word:
        return (self > limit).where(self, limit)

    def truth(self) -> Any:
        return self.builder.icmp_signed("!=", self.value, _value(0))

    def low_half(self) -> Word:
        """For a C `int`."""
        return Word(self.builder, self.builder.sext(self.builder.trunc(self.value, _INT), _WORD))

    def address(self, index: Operand) -> Word:
        return self + index * 8

    def pointer(self, index: Operand = 0) -> Any:
        return self.builder.inttoptr(self.address(index).value, _WORD.as_pointer())

    def __getitem__(self, index: Operand) -> Word:
        return Word(self.builder, self.builder.load_atomic(self.pointer(index), "acquire", 8))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.builder.store_atomic(_value(value), self.pointer(index), "release", 8)

    def atomic(self, operation: str, index: Operand, value: Operand) -> Word:
        """Apply "add", "and", "or" or "xchg" to a word in memory, and return what it was."""
        old = self.builder.atomic_rmw(operation, self.pointer(index), _value(value), "seq_cst")
        return Word(self.builder, old)


Operand: TypeAlias = Word | int


def _value(operand: Operand) -> Any:
    return operand.value if isinstance(operand, Word) else ir.Constant(_WORD, operand)


def _signature(arity: int) -> Any:
    return ir.FunctionType(_WORD, [_WORD] * arity)


def _declared(module: Any, name: str, arity: int) -> Any:
    return module.globals.get(name) or ir.Function(module, _signature(arity), name)


class Routine:
    """A C function that takes and returns words."""

    def __init__(self, module: Any, name: str, arity: int) -> None:
        self.module = module
        function = _declared(module, name, arity)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.args = [Word(self.builder, arg) for arg in function.args]

    def address_of(self, name: str) -> Word:
        return Word(self.builder, self.builder.ptrtoint(self.module.get_global(name), _WORD))

    def stack(self, words: Operand) -> Word:
        """Lasts until the routine returns, so it belongs outside loops."""
        return Word(
            self.builder, self.builder.ptrtoint(self.builder.alloca(_WORD, _value(words)), _WORD)
        )

    def call(self, function: str | Word, *args: Operand) -> Word:
        """By name, a routine of this module or of the process; else by address."""
        if isinstance(function, Word):
            callee = self.builder.inttoptr(function.value, _signature(len(args)).as_pointer())
        else:
            callee = _declared(self.module, function, len(args))
        return Word(self.builder, self.builder.call(callee, list(map(_value, args))))

    def instruction(self, text: str, *args: Word) -> None:
        """One machine instruction; $0 is its operand, in a register."""
        signature = ir.FunctionType(ir.VoidType(), [_WORD] * len(args))
        constraints = ",".join([*"r" * len(args), "~{memory}"])
        self.builder.asm(signature, text, constraints, list(map(_value, args)), side_effect=True)

    def intrinsic(self, name: str, *args: Word) -> None:
        """Call one of LLVM's own functions that gives no result."""
        signature = ir.FunctionType(ir.VoidType(), [_WORD] * len(args))
        callee = self.module.declare_intrinsic(name, (), signature)
        self.builder.call(callee, list(map(_value, args)))

    @contextlib.contextmanager
    def on_stack(self, top: Word) -> Iterator[None]:
        """Calls within put their frames below `top`. Their arguments must all fit in registers."""
        pointer = _WORD.as_pointer()
        save, restore = (
            self.module.declare_intrinsic(f"llvm.stack{name}.p0", (), ir.FunctionType(*types))
            for name, types in (("save", (pointer, [])), ("restore", (ir.VoidType(), [pointer])))
        )
        # A frame of unknown size makes LLVM reach its locals without the stack pointer.
        self.stack((top & 1) + 1)[0] = 0
        before = self.builder.call(save, [])
        self.builder.call(restore, [top.pointer()])
        yield
        self.builder.call(restore, [before])

    def when(self, condition: Word) -> contextlib.AbstractContextManager[Any]:
        block: contextlib.AbstractContextManager[Any] = self.builder.if_then(condition.truth())
        return block

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Word], None]]:
        """Repeats until the function that it yields is given a true condition."""
        top, after = self.builder.append_basic_block(), self.builder.append_basic_block()

        def leave_if(condition: Word) -> None:
            with self.when(condition):
                self.builder.branch(after)

        self.builder.branch(top)
        self.builder.position_at_end(top)
        yield leave_if
        self.builder.branch(top)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def count(self, stop: Operand) -> Iterator[Word]:
        before = self.builder.block
        with self.loop() as leave_if:
            counter = Word(self.builder, self.builder.phi(_WORD))
            counter.value.add_incoming(_value(0), before)
            leave_if(counter + 1 > stop)
            yield counter
            counter.value.add_incoming((counter + 1).value, self.builder.block)

    def give(self, result: Operand = 0) -> None:
        self.builder.ret(_value(result))


def new_module(triple: str) -> Any:
    module = ir.Module()
    module.triple = triple
    return module


def reserve(module: Any, name: str, words: int) -> None:
    """Zeroed memory that starts on a cache line."""
    variable = ir.GlobalVariable(module, ir.ArrayType(_WORD, words), name)
    variable.initializer, variable.align = ir.Constant(variable.value_type, None), 128
