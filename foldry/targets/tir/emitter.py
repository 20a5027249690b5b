"""What the CPU and CUDA emitters share: turning a nest's expressions into TIR, each value once."""

import contextlib
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from foldry.abi import variant
from foldry.compiler import elementary, ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Place
from foldry.compiler.ir.nest import Nest
from foldry.compiler.ir.reducers import Reducer, State
from foldry.compiler.passes.residency import SCRATCH
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BOOL, HALVES, INT64, DType
from foldry.targets.tir import refolding
from foldry.targets.tir.code import Array, Code, Int, Value, integer, primitive, type_name, write
from foldry.targets.tir.nodes import tirx

CONVERTIBLE = (dtypes.INT32, INT64, dtypes.UINT64)  # from floats, by the hardware


@functools.cache
def _decomposed(
    op: Op, attr: object, sources: tuple[DType, ...], dtype: DType
) -> tuple[State, Node] | None:
    """The operation in simpler ones, with the variables that stand for its operands."""
    args = tuple(map(ir.variable, range(len(sources)), sources))
    x = args[0]
    if attr == ir.NEVER_POSITIVE:
        return args, elementary.exp(x, never_positive=True)
    if op in ir.FUNCTIONS:
        return args, elementary.expand(op, *args)
    if op is Op.CAST and x.dtype in HALVES:
        return args, ir.cast(elementary.widen(ir.bitcast(x, dtypes.UINT16), x.dtype), dtype)
    if op is Op.CAST and dtype in HALVES:
        exact = x if x.dtype.kind == "f" else ir.cast(x, dtypes.FLOAT64)
        return args, ir.bitcast(elementary.narrow(exact, dtype), dtype)
    if op is Op.CAST and x.dtype.kind == "f" and dtype.kind in "iu" and dtype not in CONVERTIBLE:
        # Out of range, NumPy's result is that of a wider signed type, wrapped.
        return args, ir.cast(ir.cast(x, INT64 if dtype.itemsize == 4 else dtypes.INT32), dtype)
    if op is Op.CAST and dtype == BOOL:
        return args, ~ir.equal(x, 0)  # TVM's own cast makes NaN false
    if op in (Op.LT, Op.LE) and x.dtype == BOOL:
        return args, ~x & args[1] if op is Op.LT else ~x | args[1]
    if op is Op.NEG and dtype.kind != "f":
        return args, 0 - x
    if op is Op.ABS and dtype.kind != "f":
        return args, ir.maximum(x, -x) if dtype.kind == "i" else x
    return None


class Emitter(ABC):
    """`known` holds the values that the enclosing blocks computed, `counters` the open loops."""

    def __init__(
        self, nest: Nest, code: Code, words: Mapping[str, Value], index_type: DType = INT64
    ) -> None:
        self.nest, self.code, self.words, self.index_type = nest, code, words, index_type
        self.indices = {name: word.cast(index_type) for name, word in words.items()}
        self.known: dict[Node, Value] = {}
        self.counters: dict[int, Int] = {}

    @abstractmethod
    def load(self, loads: Sequence[Node]) -> None:
        """Make these loads known. They come together so that neighbours can share instructions."""

    @abstractmethod
    def instruction(self, node: Node, args: Sequence[Value]) -> Value | None:
        """The target's own way to do an operation, where TIR has none or a wrong one."""

    @abstractmethod
    def position(self, node: Node) -> Value: ...

    @contextlib.contextmanager
    def scope(self, counters: Mapping[int, Int] | None = None) -> Iterator[None]:
        outer = self.known, self.counters
        self.known, self.counters = dict(self.known), {**self.counters, **(counters or {})}
        yield
        self.known, self.counters = outer

    @contextlib.contextmanager
    def serially(self, role: int) -> Iterator[list[int]]:
        """Gives all of a row's loops of that role, to be walked one element at a time."""
        nest = self.nest
        if nest.unsplit:
            self.nest = dataclasses.replace(nest, loops=nest.unsplit, unsplit=())
        with self.scope():
            yield self.nest.of(role)
        self.nest = nest

    def lanes_of(self, node: Node) -> int:
        return 1

    def size(self, size: sizes.Size) -> Int:
        return self.code.size(size, self.indices)

    def bounds(self, loop: int) -> tuple[Int, Int]:
        extent, window = self.size(self.nest.loops[loop].extent), self.nest.window
        if window is None or window.loop != loop:
            return 0, extent
        size = self.size(window.size)
        start = self.code.named(self.counters[window.chunks] * size)
        return start, self.code.smaller(start + size, extent)

    def unravel(self, flat: Int, loops: Sequence[tuple[int, sizes.Size]]) -> dict[int, Int]:
        """The counters of loops with these numbers of steps, from a step's number in C order."""
        counters = {}
        for loop, steps in reversed(loops[1:]):
            rest = self.code.named(flat // self.size(steps))
            counters[loop], flat = self.code.named(flat - rest * self.size(steps)), rest
        return counters | {loop: flat for loop, _ in loops[:1]}

    def index(self, place: Place) -> Value:
        """Of the element that the open loops have reached, apart from indices read from data."""
        strides = self.nest.operands[place.operand].strides
        steps = (
            self.counters[n] * self.size(strides[n]) for n in sorted(self.nest.moves(place.operand))
        )
        return integer(sum(steps) + self.size(place.offset), self.index_type)

    def evaluate(self, roots: Sequence[Node]) -> list[Value]:
        """The tree has placed their folds before this, so only the refolds are still to run."""
        pending = self._pending(roots)
        self.load([node for node in pending if node.op is Op.LOAD and not node.args])
        self.compute_all(pending)
        return [self.known[root] for root in roots]

    def compute_all(self, nodes: Sequence[Node]) -> None:
        """Make known these nodes, which come after their operands."""
        for node in nodes:
            if node not in self.known:
                self.known[node] = self._compute(node)

    def _pending(self, roots: Sequence[Node]) -> list[Node]:
        def stop(node: Node) -> bool:
            return node in self.known or node.op in (*ir.FOLDS, Op.RARE, Op.FALLBACK)

        return [node for node in ir.walk(roots, stop) if node not in self.known]

    def finish(self, fold: Node, state: Sequence[Value]) -> None:
        """Record a fold's final state, which its parts may read in any type."""
        self.known[fold] = state[0]
        self.known.update((_field(fold, number), value) for number, value in enumerate(state))

    def apply(self, roots: Sequence[Node], bound: Mapping[Node, Value]) -> list[Value]:
        """Evaluate expressions over variables."""
        outer, self.known = self.known, dict(bound)
        results = self.evaluate(roots)
        self.known = outer
        return results

    def combine(self, reducer: Reducer, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        left, right = (variables(side, [field.dtype for field in a]) for side in "ab")
        bound = dict(zip(left + right, [*a, *b], strict=True))
        return self.apply(reducer.combine(left, right), bound)

    def reset(self, reducer: Reducer, cells: Sequence[Array], slot: Int = 0) -> None:
        empty = self.apply(reducer.empty([cell.dtype for cell in cells]), {})
        write(cells, slot, empty)

    def constant(self, node: Node) -> Value:
        value = ir.value_of(node)
        if node.dtype in HALVES:
            return integer(int(value.view(dtypes.UINT16)), node.dtype)
        return Value(tirx.const(value.item(), type_name(node.dtype)), node.dtype)

    def _compute(self, node: Node) -> Value:
        match node.op:
            case Op.CONST:
                return self.constant(node)
            case Op.PARAM:
                word = self.words[variant.param_name(node.number)]
                bits = word.cast(dtypes.integer("u", node.dtype.itemsize))
                return (
                    bits.cast(BOOL) if node.dtype == BOOL else self.code.bitcast(bits, node.dtype)
                )
            case Op.LOAD:
                self.load([node])
                return self.known[node]
            case Op.POSITION:
                return self.position(node)
            case Op.PART:
                return self.known[_field(node.args[0], node.field)].cast(node.dtype)
            case Op.RARE:
                return self._rare(node)
            case Op.FALLBACK:
                return refolding.fallback(self, node)
            case Op.REFOLD:
                refolding.refold(self, [node])
                return self.known[node]
        return self.operate(node, [self.known[arg] for arg in node.args])

    def operate(self, node: Node, args: Sequence[Value]) -> Value:
        if node.op is Op.SELECT:
            return self.code.select(*args)
        if node.op is Op.BITCAST:
            return self.code.bitcast(args[0], node.dtype)
        lanes = max(arg.lanes for arg in args)
        args = [arg.splat(lanes) for arg in args]
        if (value := self.instruction(node, args)) is not None:
            return value
        sources = tuple(arg.dtype for arg in args)
        if simpler := _decomposed(node.op, node.attr, sources, node.dtype):
            return self.apply([simpler[1]], dict(zip(simpler[0], args, strict=True)))[0]
        if node.op is Op.CAST:
            return self.code.let(args[0].cast(node.dtype).tir, node.dtype, lanes)
        return self.code.let(primitive(node.op, *args).tir, node.dtype, lanes)

    def any_lane(self, mask: Value) -> Value:
        return mask

    def _rare(self, node: Node) -> Value:
        condition, usually = self.evaluate([node.args[0], node.args[2]])
        given = (self.known[x] for x in ir.walk([node], self.known.__contains__) if x in self.known)
        cell = self.code.allocate(node.dtype, max(self.lanes_of(node), *(x.lanes for x in given)))
        cell[0] = usually
        with self.code.when(self.any_lane(condition)), self.scope():
            (seldom,) = self.evaluate([node.args[1]])
            cell[0] = self.code.select(condition, seldom, usually)
        return cell[0]


def _field(fold: Node, number: int) -> Node:
    return ir.variable((fold, number), fold.dtype)


def variables(name: object, types: Sequence[DType]) -> State:
    return tuple(ir.variable((name, number), dtype) for number, dtype in enumerate(types))


def word_names(nest: Nest) -> tuple[str, ...]:
    """The launch arguments that a nest needs."""
    nodes = ir.walk(nest.values)
    needed = [loop.extent for loop in nest.loops] + ([nest.window.size] if nest.window else [])
    if any(node.op is Op.REFOLD for node in nodes):
        needed += [loop.extent for loop in nest.unsplit]
    for operand in nest.used_operands.values():
        needed += [operand.address, *operand.strides, *operand.gathered]
    names = {name for size in needed for name in sizes.names(size)} - {SCRATCH}
    names |= {variant.param_name(node.number) for node in nodes if node.op is Op.PARAM}
    return tuple(sorted(names))
