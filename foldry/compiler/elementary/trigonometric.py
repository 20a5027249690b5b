"""The circular functions and their inverses."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from operator import add

from foldry.compiler import ir
from foldry.compiler.elementary import coefficients
from foldry.compiler.elementary.floats import (
    either,
    flip_sign,
    format_of,
    horner,
    odd_series,
    pieces,
    sign_of,
    to_bits,
    with_sign_of,
)
from foldry.compiler.ir import Node, Op, bitcast, cast, const, equal, fma, rare, select
from foldry.core.dtypes import FLOAT32, FLOAT64, integer

HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")

# Bits for the count of quarter turns. The rest go to each piece of pi/2, and four pieces must
# outlast the cancellation at the float that comes closest to a multiple of it.
_COUNT_BITS = {FLOAT32: 12, FLOAT64: 24}


def _is_negative(bits: Node) -> Node:
    return bitcast(bits, integer("i", bits.dtype.itemsize)) < 0


def _remainder(x: Node, count: Node, compensated: bool) -> Node:
    """x - count pi/2. Each piece after the first may cost a rounding, unless `compensated`."""
    first, *others = pieces(HALF_PI, format_of(x).precision - _COUNT_BITS[x.dtype], 4)
    r, lost = fma(count, -first, x), []
    for piece in others:
        before, r = r, fma(count, -piece, r)
        lost.append(fma(count, -piece, before - r))
    return r + reduce(add, lost) if compensated else r


class _Angle:
    """|x| as whole quarter turns and a remainder, with the remainder's sine and cosine."""

    def __init__(self, x: Node, *, compensated: bool = False) -> None:
        form = format_of(x)
        held = fma(abs(x), 2 / math.pi, form.rounder)
        r = _remainder(abs(x), held - form.rounder, compensated)
        self.sine = odd_series(r, r * r, coefficients.SIN)
        self.cosine = horner(r * r, (1, *coefficients.COS[x.dtype]))
        # The two low bits of the count, each moved to where a sign is.
        top = form.exponent_bits + form.fraction_bits
        self.quarter_turn = to_bits(held) << top
        self.half_turn = (to_bits(held) << (top - 1)) & form.sign_bit

    def if_odd(self, chosen: Node, otherwise: Node) -> Node:
        return select(_is_negative(self.quarter_turn), chosen, otherwise)


def _periodic(name: str, x: Node, near: Callable[[Node], Node]) -> Node:
    """Large angles go from float32 to float64, and from there to the C library."""
    if x.dtype == FLOAT32:
        far = cast(_periodic(name, cast(x, FLOAT64), near), FLOAT32)
    else:
        far = ir.libm(name, x)
    return rare(abs(x) > 1.5 * 2 ** _COUNT_BITS[x.dtype], far, near(x))


def _near_sin(x: Node) -> Node:
    angle = _Angle(x)
    return flip_sign(angle.if_odd(angle.cosine, angle.sine), angle.half_turn ^ sign_of(x))


def _near_cos(x: Node) -> Node:
    angle = _Angle(x)
    return flip_sign(angle.if_odd(angle.sine, angle.cosine), angle.half_turn ^ angle.quarter_turn)


def _near_tan(x: Node) -> Node:
    angle = _Angle(x, compensated=True)  # the ratio magnifies the remainder's error
    ratio = angle.if_odd(angle.cosine, angle.sine) / angle.if_odd(angle.sine, angle.cosine)
    return flip_sign(ratio, angle.quarter_turn ^ sign_of(x))


def sin(x: Node) -> Node:
    return _periodic("sin", x, _near_sin)


def cos(x: Node) -> Node:
    return _periodic("cos", x, _near_cos)


def tan(x: Node) -> Node:
    return _periodic("tan", x, _near_tan)


def _complement(angle: Node) -> Node:
    """pi/2 - angle, with what the rounded constant lacks."""
    high, low = pieces(HALF_PI, format_of(angle).precision, 2)
    return (high - angle) + low


def _folded_asin(x: Node) -> tuple[Node, Node]:
    """Whether |x| is at most 1/2; and asin|x| if so, otherwise acos|x| / 2."""
    small = abs(x) <= 0.5
    square = select(small, x * x, fma(abs(x), -0.5, 0.5))
    sine = select(small, abs(x), ir.apply(Op.SQRT, square))
    return small, odd_series(sine, square, coefficients.ASIN)


def asin(x: Node) -> Node:
    small, angle = _folded_asin(x)
    return with_sign_of(x, select(small, angle, _complement(angle + angle)))


def acos(x: Node) -> Node:
    small, angle = _folded_asin(x)
    signed = with_sign_of(x, angle)
    return select(small, math.pi / 2 - signed, fma(signed, 2, either(x < 0, math.pi, 0, like=x)))


def _first_quadrant(rise: Node, run: Node) -> Node:
    """The angle of a point, measured from the nearer axis so that the slope is at most 1."""
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    angle = odd_series(slope, slope * slope, coefficients.ATAN)
    diagonal = either(run > 0, math.pi / 4, 0, like=run)  # this covers inf / inf and 0 / 0
    return select(equal(rise, run), diagonal, select(steep, _complement(angle), angle))


def atan(x: Node) -> Node:
    return with_sign_of(x, _first_quadrant(abs(x), const(1, x.dtype)))


def atan2(y: Node, x: Node) -> Node:
    angle = _first_quadrant(abs(y), abs(x))
    return with_sign_of(y, select(_is_negative(to_bits(x)), math.pi - angle, angle))
