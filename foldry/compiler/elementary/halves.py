"""Conversions to and from the bits of float16 and bfloat16, for machines that lack them."""

from foldry.compiler.elementary.floats import from_bits, sign_of, to_bits
from foldry.compiler.ir import Node, cast, equal, isnan, minimum, select
from foldry.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, UINT16, UINT32, DType

# float16, seen from float32
_DROPPED_BITS = 23 - 10
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = 2.0**-14
_SIGN, _INFINITY, _NAN, _EXPONENT_ONE = 0x8000, 0x7C00, 0x7E00, 0x0400


def round_to_odd(x: Node) -> Node:
    """float64 to float32, truncated, with the last bit set if anything was lost.

    No inexact result looks like a tie, so rounding it to a shorter type is as good as rounding x.
    """
    nearest = cast(x, FLOAT32)
    back = cast(nearest, FLOAT64)
    truncated = to_bits(nearest) - cast(abs(back) > abs(x), UINT32)
    return from_bits(truncated | cast(~equal(back, x), UINT32))


def _shift_to_even(bits: Node, count: int) -> Node:
    """A right shift that rounds to nearest, and ties to even. A carry moves on to the exponent."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def narrow(x: Node, dtype: DType) -> Node:
    """The uint16 bits of the float16 or bfloat16 nearest to a float32 or float64."""
    if x.dtype == FLOAT64:
        x = round_to_odd(x)
    if dtype == BFLOAT16:
        # Rounding could carry a NaN's payload away, and truncating alone could drop all of it.
        quiet = (to_bits(x) >> 16) | 0x40
        return cast(select(isnan(x), quiet, _shift_to_even(to_bits(x), 16)), UINT16)
    size = abs(x)
    normal = minimum(_shift_to_even(to_bits(size) - _REBIAS, _DROPPED_BITS), _INFINITY)
    # The last place of 0.5 is that of float16's subnormals, so the sum does the rounding.
    subnormal = to_bits(size + 0.5) & 0xFFFF
    magnitude = select(isnan(x), _NAN, select(size < _SMALLEST_NORMAL, subnormal, normal))
    return cast(magnitude | (sign_of(x) >> 16), UINT16)


def widen(bits: Node, dtype: DType) -> Node:
    """The float32 that the uint16 bits of a float16 or bfloat16 stand for."""
    bits = cast(bits, UINT32)
    if dtype == BFLOAT16:
        return from_bits(bits << 16)
    size = bits & (_SIGN - 1)
    normal = (size << _DROPPED_BITS) + _REBIAS
    # Give a subnormal the leading 1 of the lowest binade, then take that away as a float.
    subnormal = to_bits(from_bits(normal + (1 << 23)) - _SMALLEST_NORMAL)
    finite = select(size < _EXPONENT_ONE, subnormal, normal)
    return from_bits(select(size < _INFINITY, finite, normal + _REBIAS) | ((bits & _SIGN) << 16))
