"""NumPy's ufuncs on complex numbers, each held as its real and its imaginary node."""

from collections.abc import Callable

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, apply, equal, select
from foldry.compiler.ir.scaled import multiply
from foldry.frontend.numpy_ops.arithmetic import isfinite, isinf, isnan, repeated_product
from foldry.frontend.tracing.tracer import Parts

_LARGEST_MULTIPLIED_EXPONENT = 99  # as in NumPy


def _pick(condition: Node, a: Parts, b: Parts) -> Parts:
    return select(condition, a[0], b[0]), select(condition, a[1], b[1])


def _real(value: float, like: Parts) -> Parts:
    return ir.const(value, like[0].dtype), ir.const(0, like[0].dtype)


def _divide(a: Parts, b: Parts) -> Parts:
    """Smith's method, which never squares the divisor."""
    upright = abs(b[0]) >= abs(b[1])
    # Turning both by a right angle leaves the quotient as it is.
    a, b = (_pick(upright, z, (z[1], -z[0])) for z in (a, b))
    ratio = select(equal(b[1], 0), 0, b[1] / b[0])
    scale = b[0] + b[1] * ratio
    return (a[0] + a[1] * ratio) / scale, (a[1] - a[0] * ratio) / scale


def _absolute(z: Parts) -> Node:
    return apply(Op.HYPOT, *z)


def _sign(z: Parts) -> Parts:
    length = _absolute(z)
    return _pick(equal(length, 0), z, (z[0] / length, z[1] / length))


def _exp(z: Parts) -> Parts:
    length = apply(Op.EXP, z[0])
    # At an infinite real part, the length settles what it can even if there is no angle.
    is_settled = isinf(z[0]) & ~(abs(z[1]) < np.inf)
    real = select(is_settled, length, length * apply(Op.COS, z[1]))
    imag = select(is_settled & (z[0] < 0), 0, length * apply(Op.SIN, z[1]))
    return real, select(equal(z[1], 0), z[1], imag)


def _log(z: Parts) -> Parts:
    return apply(Op.LOG, _absolute(z)), apply(Op.ATAN2, z[1], z[0])


def _sqrt(z: Parts) -> Parts:
    larger = apply(Op.SQRT, 0.5 * abs(z[0]) + 0.5 * _absolute(z))
    smaller = select(equal(larger, 0), 0, abs(z[1]) / (2 * larger))
    real, imag = _pick(z[0] < 0, (smaller, larger), (larger, smaller))
    real, imag = (select(isinf(z[1]), np.inf, part) for part in (real, imag))
    return real, apply(Op.COPYSIGN, imag, z[1])


def _equal(a: Parts, b: Parts) -> Node:
    return equal(a[0], b[0]) & equal(a[1], b[1])


def _power(z: Parts, exponent: Parts) -> Parts:
    zero = _real(0, z)
    general = _pick(_equal(z, zero) & (exponent[0] > 0), zero, _exp(multiply(exponent, _log(z))))
    return _pick(_equal(exponent, zero), _real(1, z), general)


def constant_power(z: Parts, exponent: float) -> Parts | None:
    """`z ** exponent` without logarithms, where there is such a way."""
    if exponent == 0.5:
        return _sqrt(z)
    if not 0 < abs(exponent) <= _LARGEST_MULTIPLIED_EXPONENT or exponent != int(exponent):
        return None
    product = repeated_product(z, abs(int(exponent)), multiply)
    return product if exponent > 0 else _divide(_real(1, z), product)


COMPLEX: dict[str, Callable[..., Node | Parts]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[0], a[1] - b[1]),
    "multiply": multiply,
    "divide": _divide,
    "negative": lambda z: (-z[0], -z[1]),
    "positive": lambda z: z,
    "conjugate": lambda z: (z[0], -z[1]),
    "absolute": _absolute,
    "sign": _sign,
    "square": lambda z: multiply(z, z),
    "reciprocal": lambda z: _divide(_real(1, z), z),
    "rint": lambda z: (apply(Op.RINT, z[0]), apply(Op.RINT, z[1])),
    "power": _power,
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "isnan": lambda z: isnan(z[0]) | isnan(z[1]),
    "isinf": lambda z: isinf(z[0]) | isinf(z[1]),
    "isfinite": lambda z: isfinite(z[0]) & isfinite(z[1]),
}
