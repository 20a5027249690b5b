"""x^y = exp(y log x). The exponential turns absolute error into relative, so the logarithm needs
as many extra bits as an exponent has. With them, a power that is a float comes out exactly."""

import math

from foldry.compiler import ir
from foldry.compiler.elementary import coefficients
from foldry.compiler.elementary.exponential import LONG_LN2, Exponent, Scaling, per_binade
from foldry.compiler.elementary.floats import (
    at_least,
    at_most,
    either,
    format_of,
    horner,
    leading,
    with_sign_of,
)
from foldry.compiler.elementary.logarithm import split, split_normal
from foldry.compiler.ir import Node, Op, cast, equal, fma, isnan, rare, select
from foldry.core.dtypes import FLOAT32, FLOAT64


def _half(x: Node) -> Node:
    """The leading half of x. Two such parts have an exact product."""
    return leading(x, format_of(x).precision // 2)


def _float32_power(x: Node, y: Node) -> Node:
    """In float64, with polynomials no longer than the result needs."""
    k, m = split_normal(cast(x, FLOAT64))
    s = (m - 1) / (m + 1)
    log2 = fma(s, horner(s * s, coefficients.SHORT_LOG2[FLOAT64]), k)
    z = at_most(at_least(log2 * cast(y, FLOAT64), -200), 200)  # well outside float32
    exponent = Exponent.nearest(z)
    series = horner(z - exponent.value, (1, *coefficients.SHORT_EXP2[FLOAT64]))
    return cast(series * exponent.power(), FLOAT32)


def _long_log(x: Node) -> tuple[Node, Node]:
    """log(x) to about 11 bits more than x has, as a head of half precision and a tail."""
    k, m = split(x)
    f, inverse = m - 1, 1 / (m + 1)
    # log(m) = 2s + 2/3 s^3 + ..., where s = f / (2 + f). The head of s has an exact cube.
    s_head, f_head = leading(f * inverse, format_of(x).precision // 3), _half(f)
    s_tail = (fma(s_head, -2, f) - s_head * f_head - s_head * (f - f_head)) * inverse
    s = s_head + s_tail
    square, cube_head = s * s, s_head * s_head * s_head
    cubic_head = _half(cube_head * (2 / 3))
    cube_tail = fma(s_tail, fma(s_head, s + s_head, square), fma(cubic_head, -1.5, cube_head))

    ln2_head, ln2_tail = per_binade(LONG_LN2, x)
    rest = fma(cube_tail, 2 / 3, fma(s_tail, 2, k * ln2_tail))
    rest = fma(square * square * s, horner(square, coefficients.LONG_LOG[FLOAT64]), rest)
    head = _half(fma(k, ln2_head, fma(s_head, 2, cubic_head + rest)))
    # From the largest term down, each sum cancels and so is exact.
    return head, fma(s_head, 2, k * ln2_head - head) + cubic_head + rest


def _long_exp(head: Node, tail: Node) -> Node:
    """exp(head + tail), with little error but the last rounding."""
    scaling = Scaling(head)
    n, (ln2_head, ln2_tail) = scaling.exponent.value, per_binade(LONG_LN2, head)
    tail = select(abs(head) < 1000, tail, 0)  # where the head decides alone, this may be wild
    r_head, r_tail = fma(n, -ln2_head, scaling.x), fma(n, -ln2_tail, tail)
    r = r_head + r_tail
    linear = r + 1
    lost = (1 - linear) + r_head + r_tail
    series = linear + fma(r * r, horner(r, coefficients.EXPM1[FLOAT64]), lost)
    return scaling.apply(series * scaling.lowering)


def _long_power(x: Node, y: Node) -> Node:
    log_head, log_tail = _long_log(x)
    y_head = _half(y)
    return _long_exp(y_head * log_head, fma(y - y_head, log_head, y * log_tail))


def _is_whole(x: Node) -> Node:
    return equal(ir.apply(Op.TRUNC, x), x)


def power(x: Node, y: Node) -> Node:
    decomposition = _float32_power if x.dtype == FLOAT32 else _long_power
    return _with_special_cases(x, y, decomposition(abs(x), y))


def narrow_power(x: Node, y: Node) -> Node:
    """In no wider type than that of x, for targets that have none."""
    return _with_special_cases(x, y, _long_power(abs(x), y))


def _with_special_cases(x: Node, y: Node, usual: Node) -> Node:
    """As in C's table."""
    size = abs(x)
    finite = (size < math.inf) & (abs(y) < math.inf)
    limit = either((size > 1) ^ (y > 0), 0, math.inf, like=x)
    result = select(finite & (size > 0), usual, limit)
    result = select(equal(size, 1), 1, result)
    result = select(_is_whole(y) & ~_is_whole(y * 0.5), with_sign_of(x, result), result)
    undefined = isnan(x) | isnan(y) | (finite & (x < 0) & ~_is_whole(y))
    result = select(equal(x, 1) | equal(y, 0), 1, select(undefined, math.nan, result))
    return rare(~(finite & (x > 0)), result, usual)
