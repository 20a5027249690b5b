"""Decomposes, in float32 and integers alone, the float32 functions that usually borrow float64."""

import math
from collections.abc import Callable
from fractions import Fraction

from foldry.compiler import elementary, ir
from foldry.compiler.elementary import coefficients
from foldry.compiler.elementary.floats import (
    flip_sign,
    horner,
    leading,
    odd_series,
    pieces,
    sign_of,
    with_sign_of,
)
from foldry.compiler.elementary.powers import narrow_power
from foldry.compiler.elementary.trigonometric import HALF_PI
from foldry.compiler.ir import Node, Op, bitcast, cast, select
from foldry.core.dtypes import FLOAT32, INT32, INT64, UINT32

_WORD = 2**32 - 1
_LARGEST_EXPONENT = 254
# Quarter turns are counted in 64 bits, 62 of them after the point, with a word to spare below.
_FRACTION_BITS = 62
_TURNS = int(2 ** (_LARGEST_EXPONENT - 150 + _FRACTION_BITS + 32) / HALF_PI)
_SHIFT = 39  # what a remainder of 24 bits can gain within an int64


def expand(op: Op, *args: Node) -> Node:
    """As `elementary.expand`."""
    return _SPELLINGS[op](*args) if op in _SPELLINGS else elementary.expand(op, *args)


def _unpacked(x: Node) -> tuple[Node, Node]:
    """An int64 m and an int32 e with |x| = m * 2 ** (e - 150)."""
    bits = bitcast(abs(x), INT32)
    exponent = ir.maximum(bits >> 23, 1)
    return cast(bits - ((exponent - 1) << 23), INT64), exponent


def _quarter_turns(x: Node) -> Node:
    """|x| / (pi/2) modulo 4, in fixed point. Only three words of 2/pi have a say in that."""
    mantissa, exponent = _unpacked(x)
    words = []
    for number in range(4):
        word = ir.const(_TURNS >> 32 * number & _WORD, UINT32)
        for skipped in range(1, 5):
            below = abs(x) < math.ldexp(1, _LARGEST_EXPONENT - 126 - 32 * skipped)
            word = select(below, _TURNS >> 32 * (number + skipped) & _WORD, word)
        words.append(cast(word, INT64))
    shift = cast((_LARGEST_EXPONENT - exponent) & 31, INT64)
    low, middle, high = (
        mantissa * ((words[n + 1] << 32 | words[n]) >> shift & _WORD) for n in range(3)
    )
    return (high << 32) + middle + (low >> 32)


class _Angle:
    """|x| as whole quarter turns and a remainder, with the remainder's sine and cosine."""

    def __init__(self, x: Node) -> None:
        turns = _quarter_turns(x)
        count = (turns + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS
        rest = turns - (count << _FRACTION_BITS)
        head = leading(cast(rest, FLOAT32), 12)
        tail = cast(rest - cast(head, INT64), FLOAT32)
        first, second = pieces(HALF_PI / Fraction(2**_FRACTION_BITS), 12, 2)
        r = head * first + (tail * first + (head + tail) * second)
        reduced = abs(x) > math.pi / 4
        r = select(abs(x) < math.inf, select(reduced, r, abs(x)), math.nan)
        self.count = select(reduced, cast(count, INT32), 0)
        self.sine = odd_series(r, r * r, coefficients.SIN)
        self.cosine = horner(r * r, (1, *coefficients.COS[FLOAT32]))

    def sine_after(self, quarter_turns: int) -> Node:
        count = self.count + quarter_turns
        magnitude = select(ir.equal(count & 1, 0), self.sine, self.cosine)
        return flip_sign(magnitude, bitcast((count & 2) << 30, UINT32))


def _sin(x: Node) -> Node:
    return flip_sign(_Angle(x).sine_after(0), sign_of(x))


def _cos(x: Node) -> Node:
    return _Angle(x).sine_after(1)


def _fmod(x: Node, y: Node) -> Node:
    """Exact: long division of the mantissas, for as many bits as the exponents can differ."""
    (left, high), (divisor, low) = _unpacked(x), _unpacked(y)
    divisor, gap = ir.maximum(divisor, 1), ir.maximum(high - low, 0)
    for _ in range(math.ceil(_LARGEST_EXPONENT / _SHIFT)):
        shift = ir.minimum(gap, _SHIFT)
        left, gap = ir.apply(Op.REM, left << cast(shift, INT64), divisor), gap - shift
    remainder = with_sign_of(x, cast(left, FLOAT32) * 2.0**-23 * bitcast(low << 23, FLOAT32))
    defined = (abs(x) < math.inf) & (abs(y) > 0)
    return select(defined, select(abs(x) < abs(y), x, remainder), math.nan)


_SPELLINGS: dict[str, Callable[..., Node]] = {
    Op.SIN: _sin,
    Op.COS: _cos,
    Op.TAN: lambda x: _sin(x) / _cos(x),
    Op.POW: narrow_power,
    Op.FMOD: _fmod,
}
