"""NumPy's ufuncs on real numbers, decomposed into the IR. Operands have the loop's type."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, apply, equal, select
from foldry.core import dtypes
from foldry.core.dtypes import BOOL, UINT8
from foldry.frontend.tracing.operands import truth

T = TypeVar("T")


def _op(op: Op, on_bool: Op | None = None) -> Callable[..., Node]:
    return lambda *args: apply(on_bool if on_bool and args[0].dtype == BOOL else op, *args)


def _rounding(op: Op) -> Callable[[Node], Node]:
    return lambda x: apply(op, x) if x.dtype.kind == "f" else x


def _comparison(compare: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    def comparison(a: Node, b: Node) -> Node:
        if a.dtype == BOOL:
            return compare(ir.cast(a, UINT8), ir.cast(b, UINT8))
        if a.dtype == b.dtype:
            return compare(a, b)
        # int64 with uint64: a negative operand settles it, and the rest compare as unsigned.
        signed = a if a.dtype.kind == "i" else b
        signs = (x if x is signed else ir.const(0, signed.dtype) for x in (a, b))
        unsigned = (ir.cast(x, dtypes.UINT64) for x in (a, b))
        return select(signed < 0, compare(*signs), compare(*unsigned))

    return comparison


def isnan(x: Node) -> Node:
    return ir.isnan(x) if x.dtype.kind == "f" else ir.const(False, BOOL)


def isinf(x: Node) -> Node:
    return equal(abs(x), np.inf) if x.dtype.kind == "f" else ir.const(False, BOOL)


def isfinite(x: Node) -> Node:
    return abs(x) < np.inf if x.dtype.kind == "f" else ir.const(True, BOOL)


def _sign(x: Node) -> Node:
    if x.dtype.kind == "u":
        return ir.minimum(x, 1)
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def _ignoring_nan(pick: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    def ignoring_nan(a: Node, b: Node) -> Node:
        if a.dtype.kind != "f":
            return pick(a, b)
        return select(isnan(a), b, select(isnan(b), a, pick(a, b)))

    return ignoring_nan


def _truncating_divmod(a: Node, b: Node) -> tuple[Node, Node]:
    """Dividing by 0 gives 0, and the lowest value over -1 wraps; the hardware traps on both."""
    by_zero = equal(b, 0)
    if a.dtype.kind == "u":
        safe = ir.maximum(b, 1)
        quotient = apply(Op.QUOT, a, safe)
    else:
        safe = select(by_zero | equal(b, -1), 1, b)
        quotient = select(equal(b, -1), -a, apply(Op.QUOT, a, safe))
    return select(by_zero, 0, quotient), apply(Op.REM, a, safe)


def _fmod(a: Node, b: Node) -> Node:
    return apply(Op.FMOD, a, b) if a.dtype.kind == "f" else _truncating_divmod(a, b)[1]


def _divmod(a: Node, b: Node) -> tuple[Node, Node]:
    """The quotient rounds down, so the remainder has the divisor's sign."""
    if a.dtype.kind == "u":
        return _truncating_divmod(a, b)
    rest = _fmod(a, b)
    quotient = (a - rest) / b if a.dtype.kind == "f" else _truncating_divmod(a, b)[0]
    overshot = truth(rest) & ((rest < 0) ^ (b < 0))
    quotient, rest = select(overshot, quotient - 1, quotient), select(overshot, rest + b, rest)
    if a.dtype.kind != "f":
        return quotient, rest
    whole = apply(Op.COPYSIGN, apply(Op.RINT, quotient), a / b)
    return select(equal(b, 0), a / b, whole), apply(Op.COPYSIGN, rest, b)


def _reciprocal(x: Node) -> Node:
    return 1 / x if x.dtype.kind == "f" else _truncating_divmod(ir.const(1, x.dtype), x)[0]


def _shift(op: Op, x: Node, count: Node) -> Node:
    """A count that is negative, or as large as the width, shifts every bit out."""
    width = 8 * x.dtype.itemsize
    within = ir.cast(count, dtypes.integer("u", x.dtype.itemsize)) < width
    shifted = apply(op, x, select(within, count, width - 1))
    return shifted if op is Op.SHR and x.dtype.kind == "i" else select(within, shifted, 0)


def repeated_product(x: T, exponent: int, multiply: Callable[[T, T], T]) -> T:
    """`x` to a positive power, by squaring."""
    result = x
    for bit in bin(exponent)[3:]:
        result = multiply(result, result)
        if bit == "1":
            result = multiply(result, x)
    return result


LARGEST_MULTIPLIED_EXPONENT = 4  # past it, products of floats are less accurate than pow


def constant_power(x: Node, exponent: float) -> Node | None:
    """`x ** exponent` without pow, where there is such a way."""
    if exponent == 0:
        return ir.const(1, x.dtype)
    if x.dtype.kind != "f":
        return repeated_product(x, int(exponent), operator.mul)
    if exponent == 0.5:
        return apply(Op.SQRT, x)
    if exponent == -0.5:  # unlike sqrt, pow ignores the sign of zero and of infinity
        return abs(1 / apply(Op.SQRT, select(equal(x, -np.inf), np.inf, x)))
    if abs(exponent) <= LARGEST_MULTIPLIED_EXPONENT and exponent == int(exponent):
        product = repeated_product(x, abs(int(exponent)), operator.mul)
        return product if exponent > 0 else 1 / product
    return None


def _power(x: Node, exponent: Node) -> Node:
    if x.dtype.kind == "f":
        return apply(Op.POW, x, exponent)
    result = ir.const(1, x.dtype)
    for bit in range(int(np.iinfo(x.dtype).max).bit_length()):
        result = select(truth(exponent & (1 << bit)), result * x, result)
        x = x * x
    return result


def _logaddexp(a: Node, b: Node, *, exp: Op, unit: float) -> Node:
    gap = select(equal(a, b), 0, -abs(a - b))  # equal infinities are no distance apart
    return ir.maximum(a, b) + unit * apply(Op.LOG1P, apply(exp, gap))


_SAME_NAME = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh"
_maximum, _minimum, _multiply = _op(Op.MAX, Op.OR), _op(Op.MIN, Op.AND), _op(Op.MUL, Op.AND)

# By the ufunc's name. A function returns one node for each of the ufunc's results.
REAL: dict[str, Callable[..., Any]] = {
    **{name: _op(Op(name)) for name in (*_SAME_NAME.split(), "hypot", "copysign")},
    **{f"arc{op[1:]}": _op(op) for op in (Op.ASIN, Op.ACOS, Op.ATAN, Op.ASINH, Op.ACOSH, Op.ATANH)},
    **{op.value: _rounding(op) for op in (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT)},
    "arctan2": _op(Op.ATAN2),
    "add": _op(Op.ADD, Op.OR),
    "subtract": _op(Op.SUB),
    "multiply": _multiply,
    "divide": _op(Op.DIV),
    "negative": _op(Op.NEG),
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "absolute": lambda x: x if x.dtype.kind in "bu" else abs(x),
    "fabs": abs,
    "sign": _sign,
    "signbit": lambda x: ir.bitcast(x, dtypes.integer("i", x.dtype.itemsize)) < 0,
    "heaviside": lambda x, at_zero: select(equal(x, 0), at_zero, ir.maximum(_sign(x), 0)),
    "square": lambda x: _multiply(x, x),
    "reciprocal": _reciprocal,
    "power": _power,
    "float_power": _power,
    "divmod": _divmod,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": _fmod,
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": _ignoring_nan(_maximum),
    "fmin": _ignoring_nan(_minimum),
    "logaddexp": functools.partial(_logaddexp, exp=Op.EXP, unit=1),
    "logaddexp2": functools.partial(_logaddexp, exp=Op.EXP2, unit=1 / math.log(2)),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "less": _comparison(operator.lt),
    "less_equal": _comparison(operator.le),
    "greater": _comparison(operator.gt),
    "greater_equal": _comparison(operator.ge),
    "equal": _comparison(equal),
    "not_equal": _comparison(lambda a, b: ~equal(a, b)),
    "isnan": isnan,
    "isinf": isinf,
    "isfinite": isfinite,
    **{
        f"{kind}_{op}": _op(op) for kind in ("logical", "bitwise") for op in (Op.AND, Op.OR, Op.XOR)
    },
    **dict.fromkeys(("logical_not", "invert"), _op(Op.NOT)),
    "left_shift": functools.partial(_shift, Op.SHL),
    "right_shift": functools.partial(_shift, Op.SHR),
}
