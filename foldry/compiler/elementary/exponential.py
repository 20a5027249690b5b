"""Exponentials: x = n log(2) + r with n whole, and so exp(x) = 2^n exp(r) with r small."""

import math
from dataclasses import dataclass
from fractions import Fraction

from foldry.compiler.elementary import coefficients
from foldry.compiler.elementary.floats import (
    at_least,
    at_most,
    format_of,
    from_bits,
    horner,
    leading,
    pieces,
    to_bits,
    with_sign_of,
)
from foldry.compiler.ir import Node, fma, rare, select

LN2 = math.log(2)
LONG_LN2 = Fraction("0.6931471805599453094172321214581765680755")


def per_binade(constant: Fraction, like: Node) -> list[float]:
    """A constant in two terms, of which the first times any exponent is exact."""
    form = format_of(like)
    return pieces(constant, form.precision - form.exponent_bits, 2)


@dataclass(frozen=True)
class Exponent:
    """A whole number n, held so that n and 2^(n + lift) each cost one instruction."""

    held: Node
    origin: float

    @classmethod
    def nearest(cls, x: Node, factor: float = 1, lift: int = 0) -> "Exponent":
        origin = format_of(x).rounder + format_of(x).bias + lift
        return cls(x + origin if factor == 1 else fma(x, factor, origin), origin)

    @property
    def value(self) -> Node:
        return self.held - self.origin

    def power(self, shift: int = 0) -> Node:
        """2^(n + lift + shift); zero for the exponent below the normal ones."""
        held = self.held + shift if shift else self.held
        return from_bits(to_bits(held) << format_of(held).fraction_bits)


class Scaling:
    """The 2^n of base^x, over the whole range of results.

    There are more binades than exponents, thanks to the subnormals. So the power is lifted and the
    other factor is lowered by as much, which a polynomial does for free. One product then rounds
    into the subnormals, and anything below them is a product with zero, which is never slow.
    Only the top few binades need a second product.
    """

    def __init__(self, x: Node, log_base: float = 1) -> None:
        form = format_of(x)
        self._lift, self._top, self._binade = form.precision, form.bias, LN2 / log_base
        self.lowering = 2.0**-self._lift
        self.x = at_least(x, -(form.bias + self._lift) * self._binade)
        self.exponent = Exponent.nearest(self.x, 1 / self._binade, self._lift)

    def apply(self, lowered: Node) -> Node:
        """2^n times a factor near 1, which the caller has multiplied by `lowering`."""
        spare = 2 * self._lift
        in_two_steps = lowered * self.exponent.power(-spare) * 2.0**spare
        hopeless = self.x > (self._top + 3) * self._binade  # even if the factor holds a half
        large = select(hopeless, math.inf, in_two_steps)
        is_large = self.x > (self._top - self._lift) * self._binade
        return rare(is_large, large, lowered * self.exponent.power())


def _remainder(x: Node, n: Node) -> Node:
    high, low = per_binade(LONG_LN2, x)
    return fma(n, -low, fma(n, -high, x))


def exp(x: Node, times: float = 1, *, never_positive: bool = False) -> Node:
    """`times`, 1 or 1/2, is applied before the result can overflow."""
    scaling = Scaling(x)
    r = _remainder(scaling.x, scaling.exponent.value)
    series = [c * times * scaling.lowering for c in (1, *coefficients.EXP[x.dtype])]
    lowered = horner(r, series)
    return lowered * scaling.exponent.power() if never_positive else scaling.apply(lowered)


def exp2(x: Node) -> Node:
    scaling = Scaling(x, LN2)
    series = [c * scaling.lowering for c in (1, *coefficients.EXP2[x.dtype])]
    return scaling.apply(horner(scaling.x - scaling.exponent.value, series))


def _saturation(like: Node) -> float:
    """From here on exp(x) swamps 1, and 1 swamps exp(-x)."""
    return (format_of(like).precision + 3) * LN2


def _small_expm1(r: Node) -> Node:
    return fma(r * r, horner(r, coefficients.EXPM1[r.dtype]), r)


def _moderate_expm1(x: Node) -> Node:
    """expm1 where 2^n is a normal number. The sign of a zero is lost."""
    exponent = Exponent.nearest(x, 1 / LN2)
    power = exponent.power()
    return fma(power, _small_expm1(_remainder(x, exponent.value)), power - 1)


def _near_overflow(x: Node) -> Node:
    return x > format_of(x).bias * LN2


def expm1(x: Node) -> Node:
    usual = with_sign_of(x, _moderate_expm1(at_least(x, -_saturation(x))))
    return rare(_near_overflow(x), exp(x), usual)


def sinh(x: Node) -> Node:
    grown = _moderate_expm1(abs(x))
    usual = (grown + grown / (grown + 1)) * 0.5
    return with_sign_of(x, rare(_near_overflow(abs(x)), exp(abs(x), times=0.5), usual))


def cosh(x: Node) -> Node:
    half = exp(abs(x), times=0.5)
    return half + 0.25 / half


def tanh(x: Node) -> Node:
    grown = _moderate_expm1(at_most(abs(x) + abs(x), _saturation(x)))
    return with_sign_of(x, grown / (grown + 2))


def erf(x: Node) -> Node:
    """erfc falls as the exponential of a near-parabola, so one polynomial serves every x."""
    size = at_most(abs(x), math.sqrt(format_of(x).precision * LN2))  # erf rounds to 1 there
    decay = fma(size, horner(size, [-c for c in coefficients.ERF[x.dtype]]), -size)
    return with_sign_of(x, abs(_moderate_expm1(decay)))


def erfc(x: Node) -> Node:
    """exp(-x^2) times a smooth factor. x^2 is in two terms, as exp would magnify its rounding."""
    form = format_of(x)
    size = at_most(abs(x), math.sqrt((form.bias + form.precision) * LN2))  # erfc rounds to 0 there
    head = leading(size, form.precision // 2)
    square, rest = head * head, (size - head) * (size + head)
    scaling = Scaling(-square - rest)
    n, (high, low) = scaling.exponent.value, per_binade(LONG_LN2, x)
    decay = _small_expm1(fma(n, -high, -square) - fma(n, low, rest))
    u = size / (size + 3)
    factor = u * horner(u - 0.5, coefficients.ERFC[x.dtype])
    # Both are still less their leading 1, so that little but the last roundings counts.
    product = fma(factor, decay, factor) + decay
    lowered = fma(product, scaling.lowering, scaling.lowering) / fma(size, 2, 1)
    tail = lowered * scaling.exponent.power()
    return select(x < 0, 2 - tail, tail)
