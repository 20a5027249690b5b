"""The ufuncs of scipy.special on real numbers, decomposed into the IR so that nothing cancels.

Operands already have the loop's type, which is float32 or float64.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from foldry.compiler import ir
from foldry.compiler.elementary.floats import at_least, at_most, format_of, horner, leading, pieces
from foldry.compiler.ir import Node, Op, apply, equal, isnan, select

_ROOT_OF_HALF = Fraction("0.7071067811865475244008443621048490392848")
_NORMAL_RANGE = 40  # so many deviations from the mean, ndtr has rounded to 0 or 1


def _ndtr(x: Node) -> Node:
    """erfc(z) / 2 for z = -x / sqrt(2).

    In the tail, erfc magnifies the rounding of z by 2 z^2. So what z has lost is worked out from
    exact products, and put back along the slope of log(erfc), which is close to -2 z.
    """
    bits = format_of(x).precision // 2
    x = at_most(at_least(-x, -_NORMAL_RANGE), _NORMAL_RANGE)
    z, head, (high, low) = (
        x * float(_ROOT_OF_HALF),
        leading(x, bits),
        pieces(_ROOT_OF_HALF, bits, 2),
    )
    lost = (head * high - z) + ((x - head) * high + x * low)
    return apply(Op.ERFC, z) * (0.5 - at_least(z, 0) * lost)


def _expit(x: Node) -> Node:
    return 1 / (1 + apply(Op.EXP, -x))


def _log_expit(x: Node) -> Node:
    return -(at_least(-x, 0) + apply(Op.LOG1P, ir.decay(-abs(x))))


def _excess(x: Node, y: Node, difference: Node) -> Node:
    """The larger over the smaller, less 1. `difference` is x - y."""
    return abs(difference) / select(x < y, x, y)


def _log_ratio(x: Node, y: Node, difference: Node) -> Node:
    """log(x / y), even where that quotient would be close to 1, or out of range."""
    excess = _excess(x, y, difference)
    size = apply(Op.LOG1P, excess)
    usual = select(difference < 0, -size, size)
    return ir.rare(~(abs(excess) < math.inf), apply(Op.LOG, x) - apply(Op.LOG, y), usual)


def _logit(x: Node) -> Node:
    return _log_ratio(x, 1 - x, (x + x) - 1)


def _times(logarithm: Op, x: Node, y: Node) -> Node:
    # Zeros are common, and a logarithm of 0 would take its slow path.
    vanishes = equal(x, 0) & ~isnan(y)
    return select(vanishes, 0, x * apply(logarithm, select(vanishes, 1, y)))


def _entr(x: Node) -> Node:
    return select(x < 0, -math.inf, _times(Op.LOG, -x, x))


def _divergence(formula: Callable[[Node, Node], Node], x: Node, y: Node, at_0: ir.Operand) -> Node:
    """`formula` of positive numbers, `at_0` where x is 0, and infinity outside that domain."""
    is_inside = (x > 0) & (y > 0)
    inside = formula(select(is_inside, x, 1), select(is_inside, y, 1))
    outside = select(equal(x, 0) & (y >= 0), at_0, ir.const(math.inf, x.dtype))
    return select(is_inside, inside, select(isnan(x) | isnan(y), math.nan, outside))


def _relative_entropy(x: Node, y: Node) -> Node:
    return x * _log_ratio(x, y, x - y)


def _kullback_leibler(x: Node, y: Node) -> Node:
    """x log(x / y) - x + y.

    With s = (x - y) / (x + y), the logarithm is 2 atanh(s). Where x is close to y, the first term
    of that series is cancelled on paper. Each of the others gains two bits while |s| < 1/2.
    """
    excess = _excess(x, y, x - y)
    s = select(x < y, -excess, excess) / (excess + 2)
    series = horner(s * s, [2 / (2 * n + 3) for n in range(format_of(x).precision // 2)])
    near = s * ((x - y) + x * (s * s * series))
    far = select(x < math.inf, x * (_log_ratio(x, y, x - y) - 1) + y, math.nan)
    return select(excess < 2, near, far)


# By the ufunc's name.
REAL: dict[str, Callable[..., Any]] = {
    **{
        op.value: functools.partial(apply, op)
        for op in (Op.ERF, Op.ERFC, Op.LOG1P, Op.EXPM1, Op.EXP2, Op.CBRT)
    },
    "ndtr": _ndtr,
    "expit": _expit,
    "log_expit": _log_expit,
    "logit": _logit,
    "xlogy": functools.partial(_times, Op.LOG),
    "xlog1py": functools.partial(_times, Op.LOG1P),
    "entr": _entr,
    "rel_entr": lambda x, y: _divergence(_relative_entropy, x, y, at_0=0),
    "kl_div": lambda x, y: _divergence(_kullback_leibler, x, y, at_0=y),
}
