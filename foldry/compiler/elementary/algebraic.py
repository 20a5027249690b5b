"""Roots and remainders."""

import math

from foldry.compiler import ir
from foldry.compiler.elementary import coefficients
from foldry.compiler.elementary.exponential import Exponent
from foldry.compiler.elementary.floats import (
    either,
    format_of,
    horner,
    leading,
    outside,
    with_sign_of,
)
from foldry.compiler.elementary.logarithm import split
from foldry.compiler.ir import Node, Op, cast, equal, fma, rare, select
from foldry.core.dtypes import FLOAT32, FLOAT64

_QUOTIENT_BITS = 26  # times a float32, or either half of a float64, this is exact in float64


def cbrt(x: Node) -> Node:
    k, m = split(abs(x))
    third = Exponent.nearest(k, 1 / 3)
    left_over = fma(third.value, -3, k)  # -1, 0 or 1
    cube = m * Exponent.nearest(left_over).power()
    up, down = math.cbrt(2), math.cbrt(0.5)
    through_all_three = (1, (up - down) / 2, (up + down) / 2 - 1)
    guess = horner(m, coefficients.CBRT[x.dtype]) * horner(left_over, through_all_three)
    # One step of Halley's method triples the correct bits.
    excess = fma(guess * guess, guess, -cube)
    root = fma(-guess, excess / fma(cube, 3, excess + excess), guess) * third.power()
    return select((abs(x) > 0) & (abs(x) < math.inf), with_sign_of(x, root), x)


def hypot(x: Node, y: Node) -> Node:
    def length(a: Node, b: Node) -> Node:
        return ir.apply(Op.SQRT, fma(a, a, b * b))

    form, usual = format_of(x), length(x, y)
    # Scaled by this, the square of the least subnormal is normal and that of any float finite.
    far = 2.0 ** (form.bias // 2 + form.precision)
    scale = either(usual < 1, far, 1 / far, like=x)
    infinite = equal(abs(x), math.inf) | equal(abs(y), math.inf)  # even if the other is NaN
    unusual = select(infinite, math.inf, length(x * scale, y * scale) / scale)
    lowest_safe = math.sqrt(form.smallest_normal * 2**form.precision)
    return rare(outside(usual, lowest_safe, math.inf), unusual, usual)


def fmod(x: Node, y: Node) -> Node:
    """Exact, as C's is."""
    a, b = cast(abs(x), FLOAT64), cast(abs(y), FLOAT64)
    quotient = ir.apply(Op.TRUNC, a / b)
    if x.dtype == FLOAT32:
        left = fma(-quotient, b, a)
    else:
        head = leading(b, format_of(b).precision - _QUOTIENT_BITS)
        left = fma(-quotient, b - head, fma(-quotient, head, a))
        left = select(left < 0, left + b, left)  # the division rounded up to a whole number
    exact = (quotient < 2**_QUOTIENT_BITS) & (b < math.inf)
    return rare(~exact, ir.libm("fmod", x, y), with_sign_of(x, cast(left, x.dtype)))
