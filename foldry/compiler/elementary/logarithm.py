"""Logarithms: x = 2^k m with m near 1, and so log(x) = k log(2) + log(m)."""

import math
from collections.abc import Callable
from fractions import Fraction

from foldry.compiler import ir
from foldry.compiler.elementary import coefficients
from foldry.compiler.elementary.exponential import LN2, per_binade
from foldry.compiler.elementary.floats import (
    bits_of,
    either,
    format_of,
    from_bits,
    horner,
    outside,
    to_bits,
    with_sign_of,
)
from foldry.compiler.ir import Node, Op, equal, fma, rare, select

_LONG_LOG10_2 = Fraction("0.3010299956639811952137388947244930267682")


def split_normal(x: Node) -> tuple[Node, Node]:
    """k and m, both floats, with x = 2^k m and m in [sqrt(1/2), sqrt(2)); x is positive."""
    form, lowest = format_of(x), bits_of(math.sqrt(0.5), x)
    carried = to_bits(x) + (bits_of(1, x) - lowest)  # the exponent now steps at sqrt(2)
    held = from_bits((carried >> form.fraction_bits) | bits_of(form.rounder, x))
    m = from_bits((carried & ((1 << form.fraction_bits) - 1)) + lowest)
    return held - (form.rounder + form.bias), m


def split(x: Node) -> tuple[Node, Node]:
    """`split_normal` for subnormal numbers too."""
    form = format_of(x)
    subnormal = x < form.smallest_normal
    k, m = split_normal(select(subnormal, x * 2.0**form.precision, x))
    return k - either(subnormal, form.precision, 0, like=x), m


def _small_log1p(f: Node) -> Node:
    """log(1 + f) = 2 atanh(s). Since 2s = f - s f, the leading term is the exact f."""
    s = f / (f + 2)
    square = s * s
    return fma(s, fma(square, horner(square, coefficients.LOG[f.dtype]), -f), f)


def _logarithm(x: Node, join: Callable[[Node, Node], Node]) -> Node:
    """`join` makes the result from k and log(m)."""

    def from_parts(k: Node, m: Node) -> Node:
        return join(k, _small_log1p(m - 1))

    positive = select(x < math.inf, from_parts(*split(x)), x)
    unusual = select(x > 0, positive, either(equal(x, 0), -math.inf, math.nan, like=x))
    abnormal = outside(x, format_of(x).smallest_normal, math.inf)
    return rare(abnormal, unusual, from_parts(*split_normal(x)))


def log(x: Node) -> Node:
    return _logarithm(x, lambda k, rest: fma(k, LN2, rest))


def log2(x: Node) -> Node:
    return _logarithm(x, lambda k, rest: fma(rest, 1 / LN2, k))


def log10(x: Node) -> Node:
    """With log10(2) in two terms, so that powers of ten give whole numbers."""
    high, low = per_binade(_LONG_LOG10_2, x)
    return _logarithm(x, lambda k, rest: fma(k, high, fma(k, low, rest * math.log10(math.e))))


def _moderate_log1p(x: Node) -> Node:
    """log1p for x above -1 and not huge. m - 1 is taken from x, as 1 + x has lost low bits."""
    k, m = split_normal(x + 1)
    inverse_power = from_bits(to_bits(m) - to_bits(x + 1) + bits_of(1, x))
    return fma(k, LN2, _small_log1p(fma(x, inverse_power, inverse_power - 1)))


def _huge(like: Node) -> float:
    """This swamps 1, and its square is still finite."""
    return 2.0 ** format_of(like).precision


def log1p(x: Node) -> Node:
    extreme = outside(x + 1, format_of(x).smallest_normal, _huge(x))
    return rare(extreme, log(x + 1), with_sign_of(x, _moderate_log1p(x)))


def asinh(x: Node) -> Node:
    size = abs(x)
    excess = size + x * x / (ir.apply(Op.SQRT, fma(x, x, 1)) + 1)
    return with_sign_of(x, rare(size > _huge(x), log(size) + LN2, _moderate_log1p(excess)))


def acosh(x: Node) -> Node:
    above = x - 1
    excess = above + ir.apply(Op.SQRT, fma(above, above, above + above))
    extreme = select(x < 1, math.nan, log(x) + LN2)
    return rare(outside(x, 1, _huge(x)), extreme, _moderate_log1p(excess))


def atanh(x: Node) -> Node:
    size = abs(x)
    inside = _moderate_log1p((size + size) / (1 - size)) * 0.5
    beyond = either(equal(size, 1), math.inf, math.nan, like=x)
    return with_sign_of(x, select(size < 1, inside, beyond))
