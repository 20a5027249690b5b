"""A loop tree as text that reads like Python, with long expressions cut short."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foldry.abi.geometry import Geometry
from foldry.abi.indexing import extent_formulas
from foldry.abi.program import Argument, Program, Step
from foldry.abi.variant import extent_name
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, tree
from foldry.compiler.ir.kernel import Place
from foldry.compiler.ir.tree import Kind, Level, Tree
from foldry.compiler.passes.residency import SCRATCH
from foldry.core import sizes
from foldry.core.sizes import Size

_WIDTH = 100
_MOST_STATEMENTS = 4  # of one kind in a row, such as the stores of a kernel with many results
_SIGNS = {
    Op.OR: ("|", 1), Op.XOR: ("^", 1), Op.AND: ("&", 2),
    Op.LT: ("<", 0), Op.LE: ("<=", 0), Op.EQ: ("==", 0),
    Op.ADD: ("+", 3), Op.SUB: ("-", 3), Op.MUL: ("*", 4), Op.DIV: ("/", 4),
}  # fmt: skip


class Names(NamedTuple):
    """What users know a kernel's parts by."""

    extents: Mapping[str, Size]  # for each extent's symbol, its formula in the named sizes
    operands: Sequence[str]
    geometry: Geometry
    partials: dict[Size, str]  # It names the arrays of the workspace as they are met, by address.
    params: Sequence[str | bytes]  # A number from the user's code comes as its bytes.


def names_in(program: Program, step: Step, geometry: Geometry) -> Names:
    inputs, outputs = program.interface.inputs, len(program.outputs)
    arrays = [each.name for each in inputs] + [
        f"out{n if outputs > 1 else ''}" for n in range(outputs)
    ]
    arrays += ["failed"] * len(program.flags) + [f"tmp{n}" for n in range(len(program.temporaries))]
    operands = ["index" if each.buffer is None else arrays[each.buffer] for each in step.accesses]
    params = [
        arrays[x.number] if isinstance(x, Argument) else x if isinstance(x, bytes) else str(x)
        for x in step.scalars
    ]
    extents = {extent_name(n): size for n, size in enumerate(extent_formulas(step, geometry))}
    return Names(extents, operands, geometry, {}, params)


def text(trees: Sequence[Tree], names: Names) -> str:
    """Of a kernel's passes."""
    lines = []
    for number, each in enumerate(trees, 1):
        printer = _Printer(each, names)
        lines += [f"# pass {number} of {len(trees)}"] * (len(trees) > 1)
        lines += map(printer.note, each.notes)
        if each.buffer:
            room = f"{each.buffer.nbytes} bytes of " * bool(each.buffer.nbytes)
            lines.append(f"# rows are cached in {room}{each.buffer.scope}")
        lines += printer.body(each.body)
    return "\n".join(line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..." for line in lines)


class _Printer:
    def __init__(self, loops: Tree, names: Names) -> None:
        self.tree, self.nest, self.names = loops, loops.nest, names
        self.values: dict[Node, str] = {}
        self.counts: Counter[str] = Counter()
        self.open: dict[int, Level] = {}  # the innermost open level of each axis

    def note(self, note: tree.Note) -> str:
        arrays = ", ".join(dict.fromkeys(map(self._array, note.operands)))
        return f"# {note.text}" + f": {arrays}" * bool(arrays)

    def body(self, body: tree.Body) -> Iterator[str]:
        for statement in body:
            match statement:
                case tree.Let():
                    yield from _few(self._let(statement))
                case tree.Tasks():
                    yield from self._loops(statement.levels, statement.jammed, statement.body)
                case tree.For():
                    yield from self._loops([statement.level], statement.jammed, statement.body)
                case tree.Fold():
                    yield self._start(statement)
                    yield from self.body(statement.body)
                case tree.Update():
                    yield from _few([self._update(fold) for fold in statement.folds])
                case tree.Map():
                    yield from ["# non-temporal stores"] * bool(statement.non_temporal)
                    yield from self.body(statement.body)
                case tree.Write():
                    stores = [
                        (self._place(x.place), self._expression(x.value)) for x in statement.stores
                    ]
                    yield from _few([f"{place} = {value}" for place, value in stores])
                case tree.Prefetch():
                    arrays = (self._array(place.operand) for place in statement.places)
                    yield f"prefetch({', '.join(dict.fromkeys(arrays))})"

    def _loops(
        self, levels: Sequence[Level], jammed: Sequence[Level], body: tree.Body
    ) -> Iterator[str]:
        if not levels:
            yield from self.body(body)
            return
        level, outer = levels[0], self.open
        kind = "" if level.kind is Kind.SERIAL else f"{level.kind} "
        own = (x for x in jammed if x.axis == level.axis and x.trips != 1)
        notes = [f"{x.kind} {x.trips}" if x.trips else str(x.kind) for x in own]
        if level.kind is Kind.TASK and self.tree.threads > 1 and not levels[1:]:
            notes.append(f"in blocks of {self.tree.threads} threads")
        yield ", ".join([f"{kind}for {level.name} in range({self._range(level)})", *notes]) + ":"
        self.open, known = outer | {level.axis: level}, dict(self.values)
        yield from ("  " + line for line in self._loops(levels[1:], jammed, body))
        self.open, self.values = (
            outer,
            known | {x: n for x, n in self.values.items() if x.op is Op.FALLBACK},
        )

    def _range(self, level: Level) -> str:
        given = (x.name for x in self.tree.levels if x.axis == level.axis and x != level)
        window, step = self.nest.window, f", {level.step or next(given)}" * (level.step != 1)
        if around := self.open.get(level.axis):
            return f"{around.name}, {around.name} + {around.step}{step}"
        if window and window.loop == level.axis:
            chunk = self.open[window.chunks].name
            return f"{chunk} * {window.size}, ({chunk} + 1) * {window.size}{step}"
        extent = self.nest.loops[level.axis].extent
        known = {
            name: self.names.extents.get(name, sizes.symbol(name)) for name in sizes.names(extent)
        }
        return "0, " * bool(step) + f"{sizes.evaluate(extent, known, sizes.maximum)}{step}"

    def _name(self, node: Node, stem: str) -> str:
        self.values[node] = f"{stem}{self.counts[stem]}"
        self.counts[stem] += 1
        return self.values[node]

    def _let(self, statement: tree.Let) -> list[str]:
        computed = [x for x in statement.values if _bare(x).op not in (Op.CONST, Op.PARAM, Op.PART)]
        texts = [self._expression(node) for node in computed]
        return [
            f"{self._name(node, 'v')} = {text}" for node, text in zip(computed, texts, strict=True)
        ]

    def _start(self, statement: tree.Fold) -> str:
        axes = ", ".join(level.name for level in statement.state if level.kind is Kind.SERIAL)
        for fold in statement.folds:
            self.values[fold] = self._name(fold, fold.reducer.name) + f"[{axes}]" * bool(axes)
        notes = ["searched by tiles"] * statement.searches + ["stops early"] * statement.stops_early
        names = " = ".join(self.values[fold] for fold in statement.folds)
        return f"{names} = identity" + f"  # {', '.join(notes)}" * bool(notes)

    def _update(self, fold: Node) -> str:
        element = ", ".join(self._expression(x) for x in fold.args if x.op is not Op.CONST)
        return f"{self.values[fold]}.update({element or self._expression(fold.args[0])})"

    def _array(self, operand: int) -> str:
        count, address = len(self.names.operands), self.nest.operands[operand].address
        if operand < count:
            return self.names.operands[operand]
        if SCRATCH in sizes.names(address):
            return "cached"
        return self.names.partials.setdefault(address, f"partial{len(self.names.partials)}")

    def _place(self, place: Place) -> str:
        """The indices of the user's arrays come in the order of their strides."""
        axes = [axis for axis in self.open if axis in self.nest.moves(place.operand)]
        if place.operand < len(self.names.operands):  # A stride of 0 may be left to the launch.
            strides = [abs(loop.strides[place.operand]) for loop in self.names.geometry.loops]
            axes = sorted((axis for axis in axes if strides[axis]), key=lambda axis: -strides[axis])
        indices = ", ".join(self.open[axis].name for axis in axes)
        return self._array(place.operand) + f"[{indices}]" * bool(indices)

    def _expression(self, root: Node) -> str:
        def stop(node: Node) -> bool:
            return node in self.values or node.op in (Op.PART, Op.RECALL)

        done: dict[Node, tuple[str, int]] = {}  # with the precedence of its outermost operator
        for node in ir.walk([root], stop):
            args = [done[arg] for arg in node.args if arg in done]
            text, precedence = (
                (self.values[node], 9) if node in self.values else self._node(node, args)
            )
            done[node] = text[: 2 * _WIDTH], precedence
        return done[root][0]

    def _node(self, node: Node, args: Sequence[tuple[str, int]]) -> tuple[str, int]:
        texts = [text for text, _ in args]
        if node.op in _SIGNS:
            sign, own = _SIGNS[node.op]
            a, b = (f"({text})" if its < own + n else text for n, (text, its) in enumerate(args))
            return f"{a} {sign} {b}", own
        match node.op:
            case Op.CAST | Op.FALLBACK:  # Types and the careful forms would hide the loops.
                return args[-1]
            case Op.CONST:
                return str(ir.value_of(node)), 9
            case Op.PARAM:
                name = self.names.params[node.number]
                return name if isinstance(name, str) else str(np.frombuffer(name, node.dtype)[0]), 9
            case Op.PART:
                fold = node.args[0]
                return self.values.get(fold, "redone") + f".{node.field}" * (len(fold.args) > 1), 9
            case Op.KEEP:
                return f"({self._place(node.place)} := {texts[0]})", 9
            case Op.LOAD | Op.POSITION | Op.RECALL:
                return self._place(node.place) + "".join(
                    f"[{x}]" for x in texts if node.op is not Op.RECALL
                ), 9
        return f"{'where' if node.op is Op.SELECT else node.op}({', '.join(texts)})", 9


def _bare(node: Node) -> Node:
    return _bare(node.args[0]) if node.op is Op.CAST else node


def _few(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_STATEMENTS:
        return lines
    return [*lines[: _MOST_STATEMENTS - 1], f"... and {len(lines) - _MOST_STATEMENTS + 1} more"]
