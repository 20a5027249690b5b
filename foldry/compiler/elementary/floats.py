"""The layout of float32 and float64, and the small steps that the functions are built from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from foldry.compiler.ir import Node, bitcast, const, fma, maximum, minimum, select
from foldry.core.dtypes import FLOAT32, FLOAT64, DType, integer


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    fraction_bits: int

    @property
    def precision(self) -> int:
        return self.fraction_bits + 1

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.fraction_bits)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, and leaves it in the sum's low bits.

        That takes the place of conversions to and from int64, which AVX2 lacks.
        """
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {FLOAT32: Format(8, 23), FLOAT64: Format(11, 52)}


def format_of(x: Node) -> Format:
    return _FORMATS[x.dtype]


def to_bits(x: Node) -> Node:
    return bitcast(x, integer("u", x.dtype.itemsize))


def from_bits(bits: Node) -> Node:
    return bitcast(bits, FLOAT32 if bits.dtype.itemsize == 4 else FLOAT64)


def bits_of(value: float, like: Node) -> int:
    return int(np.array(value, like.dtype).view(to_bits(like).dtype))


def binade(x: Node) -> Node:
    """The power of two just under abs(x), kept to where it and its reciprocal are both normal."""
    smallest = format_of(x).smallest_normal
    power = from_bits(to_bits(x) & bits_of(math.inf, x))
    return minimum(maximum(power, smallest), 1 / smallest)


def outside(x: Node, low: float, high: float) -> Node:
    """Whether x is NaN or not in [low, high), both positive. One comparison, thanks to wrapping."""
    return to_bits(x) - bits_of(low, x) >= bits_of(high, x) - bits_of(low, x)


def sign_of(x: Node) -> Node:
    """The bits of x, all cleared but the sign."""
    return to_bits(x) & format_of(x).sign_bit


def flip_sign(x: Node, sign: Node) -> Node:
    return from_bits(to_bits(x) ^ sign)


def with_sign_of(x: Node, magnitude: Node) -> Node:
    """Make `magnitude` negative where x is, -0.0 included."""
    return from_bits(to_bits(magnitude) | sign_of(x))


def copysign(x: Node, y: Node) -> Node:
    return with_sign_of(y, abs(x))


def at_least(x: Node, bound: float) -> Node:
    """One instruction where `maximum` takes three. A NaN x stays."""
    return select(x < bound, bound, x)


def at_most(x: Node, bound: float) -> Node:
    return select(x > bound, bound, x)


def either(condition: Node, chosen: float, otherwise: float, like: Node) -> Node:
    """One of two constants of the type of `like`."""
    return select(condition, const(chosen, like.dtype), otherwise)


def leading(x: Node, bits: int) -> Node:
    """x cut to its first bits. Products of such parts are exact, whether fma is fused or not."""
    dropped = format_of(x).precision - bits
    return from_bits(to_bits(x) & (2 * format_of(x).sign_bit - (1 << dropped)))


def pieces(constant: Fraction, bits: int, count: int) -> list[float]:
    """Terms that add up to a constant; all but the last have so many significant bits."""
    if count == 1:
        return [float(constant)]
    unit = Fraction(2) ** (math.frexp(constant)[1] - bits)
    first = round(constant / unit) * unit
    return [float(first), *pieces(constant - first, bits, count - 1)]


def horner(x: Node, coefficients: Sequence[float]) -> Node:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd_series(x: Node, square: Node, table: Mapping[DType, Sequence[float]]) -> Node:
    """x + x^3 P(x^2). The exact term comes last, so that little but one rounding counts."""
    return fma(x * square, horner(square, table[x.dtype]), x)
