"""Reducers: each is written once, over IR nodes, and serves every target.

A reducer is a frozen dataclass whose repr identifies it in the kernel cache. Its methods work for
any types of state, because emitters widen float32 states between blocks of a long fold.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.core import dtypes
from foldry.core.dtypes import DType

State: TypeAlias = tuple[Node, ...]
T = TypeVar("T")


def pairwise(items: Sequence[T], combine: Callable[[T, T], T]) -> T:
    """Combine as a balanced tree, keeping the order: short chains for the CPU, and less error."""
    if len(items) == 1:
        return items[0]
    half = (len(items) + 1) // 2
    return combine(pairwise(items[:half], combine), pairwise(items[half:], combine))


class Reducer(ABC):
    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def selects(self) -> bool:
        """Whether `combine` only ever picks among its operands, and so never rounds."""
        return False

    @property
    def idempotent(self) -> bool:
        """Whether an element may be counted twice."""
        return False

    @property
    def careful(self) -> bool:
        """Whether a `fallback` runs it only for the rows that are in doubt."""
        return False

    @abstractmethod
    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        """The state of no elements."""

    def lift(self, values: State, index: Node) -> State:
        """The state of one element."""
        return values

    @abstractmethod
    def combine(self, a: State, b: State) -> State:
        """Associative, commutative and free of branches."""

    def finish(self, state: State, count: Node) -> State:
        return state

    def tile(self, states: Sequence[State]) -> State:
        """Combine a few neighbours along one axis, in case that is cheaper than one at a time."""
        return pairwise(states, self.combine)

    def absorb(self, running: State, states: Sequence[State]) -> State:
        """Add a tile to a running state."""
        return self.combine(running, self.tile(states))

    def empty(self, types: Sequence[DType]) -> State:
        return tuple(map(ir.const, self.identity(types), types))

    def mask(self, keep: Node, state: State) -> State:
        """The state where `keep` holds, and the identity elsewhere."""
        empty = self.empty([field.dtype for field in state])
        return tuple(
            field if field is nothing else ir.select(keep, field, nothing)
            for field, nothing in zip(state, empty, strict=True)
        )


@dataclass(frozen=True)
class Plain(Reducer):
    """The fold of one elementwise operation."""

    op: Op

    @property
    def name(self) -> str:
        return {Op.ADD: "sum", Op.MUL: "product"}.get(self.op, self.op)

    @property
    def selects(self) -> bool:
        return self.op in (Op.MAX, Op.MIN)

    @property
    def idempotent(self) -> bool:
        return self.op in (Op.MAX, Op.MIN, Op.AND, Op.OR)

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        lowest, highest = dtypes.bounds(types[0])
        all_bits = -1 if types[0].kind == "i" else highest
        return ({Op.MUL: 1, Op.MAX: lowest, Op.MIN: highest, Op.AND: all_bits}.get(self.op, 0),)

    def combine(self, a: State, b: State) -> State:
        return (ir.apply(self.op, a[0], b[0]),)

    def tile(self, states: Sequence[State]) -> State:
        terms = [term for (term,) in states]
        if self.op is Op.ADD and all(x.op is Op.MUL and x.dtype.kind == "f" for x in terms):
            chains = [terms[start : start + 4] for start in range(0, len(terms), 4)]
            states = [(functools.reduce(_add_product, chain),) for chain in chains]
        return super().tile(states)


def _add_product(total: Node, product: Node) -> Node:
    return ir.fma(product.args[0], product.args[1], total)


SUM, PRODUCT, MAX, MIN, AND, OR, XOR = map(
    Plain, (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR)
)


@dataclass(frozen=True)
class CarefulExtreme(Plain):
    """A maximum or minimum that a `fallback` runs only as far as it must."""

    careful = True


def _total(terms: Sequence[Node]) -> Node:
    return SUM.tile([(term,) for term in terms])[0]


@dataclass(frozen=True)
class ArgExtreme(Reducer):
    """State (value, index). NaN beats every number, and the lower index wins a tie.

    A complex value is two fields, of which the second settles ties and only the first may be NaN.
    """

    largest: bool
    selects = idempotent = True

    @property
    def name(self) -> str:
        return "argmax" if self.largest else "argmin"

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        worst = (dtypes.bounds(dtype)[not self.largest] for dtype in types[:-1])
        return *worst, dtypes.bounds(types[-1])[1]

    def lift(self, values: State, index: Node) -> State:
        return *values, index

    def combine(self, a: State, b: State) -> State:
        return _pick(self._beats(b, a) | (~self._beats(a, b) & (b[-1] < a[-1])), b, a)

    def finish(self, state: State, count: Node) -> State:
        return state[-1:]

    def tile(self, states: Sequence[State]) -> State:
        if any(state[-1].op is not Op.POSITION for state in states):
            return super().tile(states)
        return pairwise(states, self.earlier_or_better)  # the indices rise along the tile

    def earlier_or_better(self, earlier: State, later: State) -> State:
        """`combine`, without comparing the indices."""
        return _pick(self._beats(later, earlier), later, earlier)

    def _beats(self, a: State, b: State) -> Node:
        return _beats(a[:-1], b[:-1], self.largest)


@dataclass(frozen=True)
class ComplexExtreme(ArgExtreme):
    """State (rank, imaginary, real, index), which gives the element itself: the first, of NaNs."""

    @property
    def name(self) -> str:
        return "max" if self.largest else "min"

    def finish(self, state: State, count: Node) -> State:
        return state[2], state[1]


def _beats(a: State, b: State, largest: bool) -> Node:
    x, y = a[0], b[0]
    beats = ~(x <= y) if largest else ~(y <= x)
    if x.dtype.kind == "f":
        beats &= ir.equal(y, y)
    if len(a) > 1:
        beats |= ir.equal(x, y) & (b[1] < a[1] if largest else a[1] < b[1])
    return beats


def _pick(condition: Node, a: State, b: State) -> State:
    return tuple(ir.select(condition, x, y) for x, y in zip(a, b, strict=True))


ARGMAX, ARGMIN = ArgExtreme(largest=True), ArgExtreme(largest=False)


@dataclass(frozen=True)
class Moments(Reducer):
    """State (count, pivot, offset, squares): the mean is pivot + offset, the squares are about it.

    The mean stays in two pieces because data far from zero would otherwise lose, to its rounding,
    the very digits that the variance is made of.
    """

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return 0, 0, 0, 0

    def lift(self, values: State, index: Node) -> State:
        one, zero = (ir.const(value, values[0].dtype) for value in (1, 0))
        return one, values[0], zero, zero

    def combine(self, a: State, b: State) -> State:
        (a_count, a_pivot, a_offset, a_squares), (b_count, b_pivot, b_offset, b_squares) = a, b
        count = a_count + b_count
        share = b_count / _at_least_one(count)
        pivot = ir.select(ir.equal(a_count, 0), b_pivot, a_pivot)
        gap = (b_pivot - pivot) + (b_offset - a_offset)
        squares = ir.fma(gap * (share * a_count), gap, a_squares + b_squares)
        return count, pivot, ir.fma(gap, share, a_offset), squares

    def tile(self, states: Sequence[State]) -> State:
        if len(states) == 1 or not all(ir.is_const(state[3], 0) for state in states):
            return super().tile(states)
        weights, values = [state[0] for state in states], [state[1] for state in states]
        if all(ir.is_const(weight, 1) for weight in weights):
            count = ir.const(len(states), values[0].dtype)
            inverse, pivot = ir.const(1 / len(states), count.dtype), values[0]
            gaps = [value - pivot for value in values[1:]]
        else:
            count = _total(weights)
            inverse = 1 / _at_least_one(count)
            pivot = _total([value * inverse for value in values])
            gaps = [(value - pivot) * weight for value, weight in zip(values, weights, strict=True)]
        spread = pairwise(gaps, Node.__add__)
        offset = spread * inverse
        return count, pivot, offset, ir.fma(-offset, spread, _total([gap * gap for gap in gaps]))


def _at_least_one(count: Node) -> Node:
    return ir.select(count > 1, count, 1)


@dataclass(frozen=True)
class LogSumExp(Reducer):
    """State (top, total) stands for total * exp(top), so no term can overflow.

    Beside a top of +inf, the total means nothing.
    """

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return -np.inf, 0

    def lift(self, values: State, index: Node) -> State:
        return values[0], ir.const(1, values[0].dtype)

    def combine(self, a: State, b: State) -> State:
        return self.tile([a, b])

    def tile(self, states: Sequence[State]) -> State:
        top = pairwise([top for top, _ in states], ir.maximum)
        # An infinite top is not subtracted: -inf would make the total NaN, where it should be 0.
        base = ir.select(abs(top) < np.inf, top, 0)
        terms = [total * ir.decay(x - base) for x, total in states]
        return top, pairwise(terms, Node.__add__)

    def absorb(self, running: State, states: Sequence[State]) -> State:
        return self.tile([*states, running])


@dataclass(frozen=True)
class LogSumExpRest(Reducer):
    """State (top, rest) stands for (1 + rest) * exp(top), so the top term absorbs no small one."""

    name = "logsumexp"
    careful = True

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return -np.inf, -1

    def lift(self, values: State, index: Node) -> State:
        return values[0], ir.const(0, values[0].dtype)

    def combine(self, a: State, b: State) -> State:
        gap = ir.select(ir.equal(a[0], b[0]), 0, -abs(a[0] - b[0]))  # so too for equal infinities
        higher, lower = _pick(a[0] < b[0], (b[1], a[1]), (a[1], b[1]))
        return ir.maximum(a[0], b[0]), higher + (1 + lower) * ir.decay(gap)

    def finish(self, state: State, count: Node) -> State:
        return (state[0] + ir.apply(Op.LOG1P, state[1]),)


@dataclass(frozen=True, repr=False)
class Recorded(Reducer):
    """A reducer given as expressions: `combined`, over the variables ("a", i) and ("b", i)."""

    nothing: State  # of `const` nodes
    combined: State

    @property
    def selects(self) -> bool:
        # Code that looks at bits is tied to its types, so it too must be left as narrow as it is.
        return any(node.op is Op.BITCAST for node in ir.walk(self.combined))

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return tuple(ir.value_of(field).item() for field in self.nothing)

    def combine(self, a: State, b: State) -> State:
        retyped = {old.dtype: new.dtype for old, new in zip(self.nothing, a, strict=True)}

        def instantiate(node: Node) -> Node:
            dtype = retyped.get(node.dtype, node.dtype)
            if node.op is Op.VARIABLE:
                side, number = node.name
                return (a if side == "a" else b)[int(number)]
            if node.op in (Op.CONST, Op.LITERAL):
                return ir.const(ir.value_of(node), dtype)
            if node.op is Op.CAST:
                return ir.cast(node.args[0], dtype)
            return Node(node.op, node.args, dtype, (), node.attr)

        return ir.rewrite(self.combined, instantiate)

    def __repr__(self) -> str:
        return f"Recorded({ir.listing([*self.nothing, *self.combined])!r})"
