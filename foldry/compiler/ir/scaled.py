"""Reducers that keep a power of two beside their state, so that nothing overflows or underflows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from foldry.compiler import ir
from foldry.compiler.elementary.floats import binade, bits_of, format_of, from_bits, to_bits
from foldry.compiler.ir import Node
from foldry.compiler.ir.reducers import Moments, Reducer, State, pairwise
from foldry.core.dtypes import INT64, DType


def multiply(a: State, b: State) -> State:
    """The product of two real numbers, or of two complex ones that are held as their parts."""
    if len(a) == 1:
        return (a[0] * b[0],)
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@dataclass(frozen=True)
class FlushedProduct(Reducer):
    """A product in which a subnormal partial result becomes 0, so that lost digits show at the end.

    The result is therefore accurate whenever it is finite and not 0.
    """

    name = "product"

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return (1, 0)[: len(types)]

    def combine(self, a: State, b: State) -> State:
        product = multiply(a, b)
        is_small = [ir.equal(to_bits(part) & bits_of(math.inf, part), 0) for part in product]
        return tuple(ir.select(pairwise(is_small, Node.__and__), 0, part) for part in product)


@dataclass(frozen=True)
class ScaledProduct(Reducer):
    """State (*mantissa, exponent) stands for mantissa * 2 ** exponent, real or complex."""

    name = "product"
    careful = True

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return 1, *[0] * (len(types) - 1)

    def lift(self, values: State, index: Node) -> State:
        return _frexp(values)

    def combine(self, a: State, b: State) -> State:
        *mantissa, exponent = _frexp(multiply(a[:-1], b[:-1]))
        return *mantissa, a[-1] + b[-1] + exponent

    def value(self, state: State) -> State:
        *mantissa, more = _frexp(state[:-1])
        form, bits = format_of(state[0]), to_bits(state[0]).dtype
        most = 2 * (form.bias - 1)  # two normal factors reach past both ends of the type
        exponent = ir.minimum(ir.maximum(state[-1] + more, -most), most)
        first, second = (
            from_bits(ir.cast(half + form.bias, bits) << form.fraction_bits)
            for half in (exponent >> 1, exponent - (exponent >> 1))
        )
        return tuple(part * first * second for part in mantissa)


def _frexp(parts: State) -> State:
    unit, form = pairwise(list(map(binade, parts)), ir.maximum), format_of(parts[0])
    exponent = ir.cast(to_bits(unit) >> form.fraction_bits, INT64) - form.bias
    return *(part * _reciprocal(unit) for part in parts), exponent


def _reciprocal(unit: Node) -> Node:
    form = format_of(unit)
    return from_bits((2 * form.bias << form.fraction_bits) - to_bits(unit))


@dataclass(frozen=True)
class ScaledSquares(Reducer):
    """State (unit, squares) stands for squares * unit ** 2, with the unit a power of two."""

    name = "squares"
    careful = True

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return _least_unit(types[0]), 0

    def lift(self, values: State, index: Node) -> State:
        scaled = values[0] * _reciprocal(binade(values[0]))
        return binade(values[0]), scaled * scaled

    def combine(self, a: State, b: State) -> State:
        unit = ir.maximum(a[0], b[0])
        p, q = (own * _reciprocal(unit) for own in (a[0], b[0]))
        return unit, a[1] * p * p + b[1] * q * q


def _least_unit(dtype: DType) -> float:
    return format_of(ir.const(0, dtype)).smallest_normal


@dataclass(frozen=True)
class ScaledMoments(Reducer):
    """State (unit, count, pivot, offset, squares): the `Moments` of x / unit, but for the pivot.

    The unit is the power of two of the largest magnitude. The pivot stays one of the elements, so
    equal values have squares of exactly 0.
    """

    name = "moments"
    careful = True

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return _least_unit(types[0]), 0, 0, 0, 0

    def lift(self, values: State, index: Node) -> State:
        return binade(values[0]), *Moments().lift(values, index)

    def combine(self, a: State, b: State) -> State:
        return self._merged([a, b])

    def tile(self, states: Sequence[State]) -> State:
        if len(states) > 1 and all(ir.is_const(state[1], 1) for state in states):
            return self._merged(states)
        return super().tile(states)

    def _merged(self, states: Sequence[State]) -> State:
        unit = pairwise([state[0] for state in states], ir.maximum)
        scale, rescaled = _reciprocal(unit), []
        for own, count, pivot, offset, squares in states:
            if not ir.is_const(count, 1):
                offset, squares = offset * (own * scale), squares * (own * scale) * (own * scale)
            rescaled.append((count, pivot * scale, offset, squares))
        if all(ir.is_const(state[1], 1) for state in states):
            count, pivot, offset, squares = Moments().tile(rescaled)
        else:
            count, pivot, offset, squares = Moments().combine(*rescaled)
        return unit, count, pivot * unit, offset, squares

    def finish(self, state: State, count: Node) -> State:
        """The unit, and in terms of it the squares about the mean."""
        unit, _, pivot, offset, squares = state
        unit = binade(unit)  # that of no elements may have come from a wider type, as 0
        mean = pivot / unit + offset
        return unit, squares + (mean - mean)  # an infinite element makes them NaN
