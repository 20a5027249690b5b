"""The functions that C calls, in LLVM IR: they pick a case, lay out its words and run a share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from foldry.abi import selection, variant
from foldry.abi.geometry import Geometry
from foldry.abi.program import Argument, Program, Role, Step
from foldry.abi.variant import Binary
from foldry.core import sizes
from foldry.core.dtypes import FLOAT32, FLOAT64, DType
from foldry.core.sizes import Size
from foldry.export.forms import Case
from foldry.runtime import liveness
from foldry.runtime.native.assembler import Operand, Routine, Word
from foldry.runtime.saved import samples

BAD_ARGUMENT = 1
FIRST_FAILURE = 2  # the program's requirements and then its flags count up from here

_WORD, _INT, _BYTE = map(ir.IntType, (64, 32, 8))
_ALIGNMENT = 64
_TYPICAL_SIZE = 1024  # stands in for a named size in pairing temporaries of similar sizes


class Compiled(NamedTuple):
    case: Case
    chosen_for: list[Geometry]
    binary: Binary


@dataclass(frozen=True)
class _Number:
    """A word with the arithmetic that `sizes.evaluate` and `selection.rank` use."""

    word: Word

    def _operand(self, other: _Number | int) -> Word:
        return other.word if isinstance(other, _Number) else Word(self.word.builder, _WORD(other))

    def __add__(self, other: _Number | int) -> _Number:
        return _Number(self.word + self._operand(other))

    def __sub__(self, other: _Number | int) -> _Number:
        return _Number(self.word - self._operand(other))

    def __abs__(self) -> _Number:
        return _Number(self.word.at_least(self.word * -1))

    def __mul__(self, other: _Number | int) -> _Number:
        return _Number(self.word * self._operand(other))

    def __floordiv__(self, other: _Number | int) -> _Number:
        return _Number(self.word // self._operand(other))

    def __rfloordiv__(self, other: int) -> _Number:
        return _Number(self._operand(other) // self.word)

    __radd__, __rmul__ = __add__, __mul__

    def at_most(self, other: _Number | int) -> _Number:
        return _Number(self.word.at_most(self._operand(other)))

    def bit_length(self) -> _Number:
        builder = self.word.builder
        return _Number(Word(builder, builder.ctlz(self.word.value, ir.IntType(1)(0)))) * -1 + 64


class _Function(Routine):
    """A routine with C's own types. It sees each parameter's bits as a word."""

    def __init__(self, module: Any, name: str, result: Any, parameters: Sequence[Any]) -> None:
        self.module, self.result = module, result
        function = ir.Function(module, ir.FunctionType(result, parameters), name)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.args = [Word(self.builder, self._bits(arg)) for arg in function.args]
        self.named: dict[str, Word] = {}

    def _bits(self, arg: Any) -> Any:
        if not isinstance(arg.type, ir.IntType):
            arg = self.builder.bitcast(arg, _INT if arg.type == ir.FloatType() else _WORD)
        return self.builder.sext(arg, _WORD)

    def word(self, value: Operand) -> Word:
        return value if isinstance(value, Word) else Word(self.builder, _WORD(value))

    def size(self, size: Size, values: Mapping[str, Word] | None = None) -> Word:
        def larger(a: _Number | int, b: int) -> _Number:
            word = a.word if isinstance(a, _Number) else self.word(a)
            return _Number((word > b).where(word, b))

        numbers = {name: _Number(word) for name, word in (values or self.named).items()}
        value = sizes.evaluate(size, numbers, larger)
        return value.word if isinstance(value, _Number) else self.word(value)

    def give(self, result: Operand = 0) -> None:
        self.builder.ret(self.builder.trunc(self.word(result).value, self.result))

    def give_if(self, condition: Word, result: int) -> None:
        with self.when(condition):
            self.give(result)


class Glue:
    def __init__(
        self,
        module: Any,
        name: str,
        program: Program,
        steps: list[list[Compiled]],
        captured: Sequence[bytes],
    ) -> None:
        self.module, self.name, self.program, self.steps = module, name, program, steps
        self.captured = captured
        self.sizes = samples.size_names(program)
        self.specs = program.buffers

    def define(self) -> None:
        for number, (step, cases) in enumerate(zip(self.program.steps, self.steps, strict=True)):
            self._define_choice(number, step, cases)
        self._define_output_shape()
        self._define_workspace_size()
        self._define_phases()
        self._define_run()

    def _query(self, suffix: str, result: Any, *more: Any) -> _Function:
        """A function of the sizes, which gives -1 for those that the program refuses."""
        f = _Function(self.module, self.name + suffix, result, [_WORD] * len(self.sizes) + [*more])
        f.named = dict(zip(self.sizes, f.args, strict=False))
        for margin in [*map(sizes.symbol, self.sizes), *(m for m, _ in self.program.requirements)]:
            f.give_if(f.size(margin) < 0, -1)
        return f

    def _define_choice(self, number: int, step: Step, cases: list[Compiled]) -> None:
        """It gives the number of the best case that is right, or -1 if the step has no work."""
        f = self._query(f".choice{number}", _WORD)
        kept = sizes.product(axis.extent for axis in step.axes if axis.role == Role.KEPT)
        f.give_if(f.size(kept) < 1, -1)
        best, lowest = f.word(len(cases) - 1), f.word(selection.WORST_RANK)
        for index, (case, chosen_for, _) in enumerate(cases[:-1]):
            actual = [_Number(f.size(loop.extent)).bit_length() for loop in case.form.loops]
            sampled = dict.fromkeys(map(selection.magnitudes, chosen_for))
            main = chosen_for[0].main
            rank = selection.rank(case.specialisation, sampled, actual, main, _Number.at_most).word
            for margin in case.margins:
                rank = (f.size(margin) < 0).where(selection.WORST_RANK, rank)
            best, lowest = (rank < lowest).where(index, best), lowest.at_most(rank)
        f.give(best)

    def _chosen(self, f: _Function, number: int) -> Iterator[Compiled]:
        """What the caller emits for each case runs only if that is the one chosen."""
        choice = f.call(f"{self.name}.choice{number}", *f.named.values())
        for index, compiled in enumerate(self.steps[number]):
            with f.when(choice.equals(index)):
                yield compiled

    def _numbers(self, f: _Function, compiled: Compiled) -> dict[str, Word]:
        words = {name: f.size(x) for name, x in variant.loop_words(compiled.case.form).items()}
        for name, size in compiled.binary.derived:
            words[name] = f.size(size, words)
        return words

    def _own_buffers(self, f: _Function) -> list[Word]:
        """Where in the workspace each flag and temporary starts, and last where they end."""
        program = self.program
        own = range(len(program.interface.inputs) + len(program.outputs), len(self.specs))
        nbytes = {n: sizes.product(self.specs[n].shape) * self.specs[n].dtype.itemsize for n in own}
        flags, temporaries = own[: len(program.flags)], own[len(program.flags) :]
        named = dict.fromkeys(self.sizes, _TYPICAL_SIZE)
        typical = {n: sizes.evaluate(nbytes[n], named) for n in temporaries}
        slots = [*([n] for n in flags), *liveness.assign_slots(program, typical, {}).values()]
        starts: dict[int, Word] = {}
        end = f.word(0)
        for members in slots:
            starts.update(dict.fromkeys(members, end))
            formulas = dict.fromkeys(nbytes[n] for n in members)
            room = functools.reduce(Word.at_least, map(f.size, formulas))
            end += (room + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        return [*(starts[n] for n in own), end]

    def _define_output_shape(self) -> None:
        f = self._query("_output_shape", _INT, _INT, _WORD)
        output, shape = f.args[-2:]
        for number, spec in enumerate(self.program.outputs):
            with f.when(output.equals(number)):
                for axis, size in enumerate(spec.shape):
                    shape[axis] = f.size(size)
                f.give(len(spec.shape))
        f.give(-1)

    def _define_workspace_size(self) -> None:
        """Kernels run one after another, so they share the room after the temporaries."""
        f = self._query("_workspace_size", _WORD)
        most = f.stack(1)
        most[0] = 0
        for number in range(len(self.steps)):
            for compiled in self._chosen(f, number):
                needed = f.size(compiled.binary.workspace, self._numbers(f, compiled))
                most[0] = needed.at_least(most[0])
        f.give(self._own_buffers(f)[-1] + most[0])

    def _define_phases(self) -> None:
        """One more than the passes reports the flags, or gives an idle call its status."""
        f = self._query("_phases", _INT)
        count = f.stack(1)
        count[0] = int(bool(self.program.flags))
        for number in range(len(self.steps)):
            for compiled in self._chosen(f, number):
                count[0] = count[0] + len(compiled.binary.passes)
        f.give((count[0] > 0).where(count[0], 1))

    def _define_run(self) -> None:
        program = self.program
        given = program.interface.passed(len(self.captured))
        types = [_scalar_type(x.spec.dtype) if x.by_value else _WORD for x in given]
        types += [_WORD] * (len(program.outputs) + len(self.sizes) + 1) + [_INT] * 3
        f = _Function(self.module, self.name, _INT, types)
        args = iter(f.args)
        places = [next(args) for _ in given]
        places += [self._constant(f, n, data) for n, data in enumerate(self.captured)]
        places += [next(args) for _ in program.outputs]
        f.named = {name: next(args) for name in self.sizes}
        workspace, phase, tid, threads = args

        most_words = max(
            (len(p.words) for cases in self.steps for c in cases for p in c.binary.passes),
            default=0,
        )
        table, skipped = f.stack(most_words), f.stack(1)  # the phases of the steps so far
        for wrong in (phase < 0, tid < 0, tid + 1 > threads, *(n < 0 for n in f.named.values())):
            f.give_if(wrong, BAD_ARGUMENT)
        for status, (margin, _) in enumerate(program.requirements, FIRST_FAILURE):
            f.give_if(f.size(margin) < 0, status)
        with f.when(workspace.equals(0)):
            f.give_if(f.call(f"{self.name}_workspace_size", *f.named.values()), BAD_ARGUMENT)
        *own, shared = (workspace + start for start in self._own_buffers(f))
        places += own

        skipped[0] = 0
        for number, step in enumerate(program.steps):
            for compiled in self._chosen(f, number):
                words = self._numbers(f, compiled) | {variant.WORKSPACE: shared}
                words |= _operand_words(f, step, compiled.case, places)
                for index, each in enumerate(compiled.binary.passes):
                    with f.when(phase.equals(skipped[0] + index)):
                        for slot, name in enumerate(each.words):
                            table[slot] = words[name]
                        _run_share(f, each.symbol, table, f.size(each.tasks, words), tid, threads)
                skipped[0] = skipped[0] + len(compiled.binary.passes)

        reporting = phase.equals(skipped[0]) if program.flags else (phase + skipped[0]).equals(0)
        f.give_if(reporting.equals(0), BAD_ARGUMENT)
        for index, flag in enumerate(own[: len(program.flags)]):
            raised = f.builder.load(f.builder.inttoptr(flag.value, _BYTE.as_pointer()))
            status = FIRST_FAILURE + len(program.requirements) + index
            f.give_if(Word(f.builder, f.builder.zext(raised, _WORD)), status)
        f.give()

    def _constant(self, f: _Function, number: int, data: bytes) -> Word:
        name, kind = f"{self.name}.captured{number}", ir.ArrayType(_BYTE, len(data))
        constant = ir.GlobalVariable(self.module, kind, name)
        constant.initializer = ir.Constant(kind, bytearray(data))
        constant.global_constant, constant.align = True, _ALIGNMENT
        return f.address_of(name)


def _scalar_type(dtype: DType) -> Any:
    floats: dict[DType, Callable[[], Any]] = {FLOAT32: ir.FloatType, FLOAT64: ir.DoubleType}
    return floats[dtype]() if dtype in floats else ir.IntType(8 * dtype.itemsize)


def _operand_words(f: _Function, step: Step, case: Case, places: list[Word]) -> dict[str, Word]:
    words = {}
    for operand, (access, offset) in enumerate(zip(step.accesses, case.form.offsets, strict=True)):
        start = f.size(offset)
        if access.buffer is not None:
            start = places[access.buffer] + start * access.dtype.itemsize
        words[variant.address_name(operand)] = start
    for number, scalar in enumerate(step.scalars):
        if isinstance(scalar, Argument):
            word = places[scalar.number]
        elif isinstance(scalar, bytes):
            word = f.word(int.from_bytes(scalar, "little", signed=True))
        else:
            word = f.size(scalar)
        words[variant.param_name(number)] = word
    return words


def _run_share(
    f: _Function, symbol: str, table: Word, tasks: Word, tid: Word, threads: Word
) -> None:
    def boundary(thread: Word) -> Word:
        return tasks // threads * thread + (tasks % threads).at_most(thread)

    begin, end = boundary(tid), boundary(tid + 1)
    with f.when(begin < end):
        signature = ir.FunctionType(_INT, [_WORD] * 3)
        function = f.module.globals.get(symbol) or ir.Function(f.module, signature, symbol)
        f.builder.call(function, [table.value, begin.value, end.value])
    f.give()
