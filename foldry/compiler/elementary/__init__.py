"""The float functions of the IR, decomposed into its primitives so that they vectorise.

Each is within 4 ulps over the whole range of float32 and float64 and has C's special values,
whether or not `fma` is fused. The C library is called only for huge angles and quotients.
"""

from collections.abc import Callable

from foldry.compiler.elementary.algebraic import cbrt, fmod, hypot
from foldry.compiler.elementary.exponential import cosh, erf, erfc, exp, exp2, expm1, sinh, tanh
from foldry.compiler.elementary.floats import copysign
from foldry.compiler.elementary.halves import narrow, round_to_odd, widen
from foldry.compiler.elementary.logarithm import acosh, asinh, atanh, log, log1p, log2, log10
from foldry.compiler.elementary.powers import power
from foldry.compiler.elementary.trigonometric import acos, asin, atan, atan2, cos, sin, tan
from foldry.compiler.ir import Node, Op

__all__ = ["exp", "expand", "narrow", "round_to_odd", "widen"]

_DECOMPOSITIONS: dict[Op, Callable[..., Node]] = {
    Op.EXP: exp, Op.EXP2: exp2, Op.EXPM1: expm1, Op.ERF: erf, Op.ERFC: erfc,
    Op.LOG: log, Op.LOG2: log2, Op.LOG10: log10, Op.LOG1P: log1p,
    Op.POW: power, Op.CBRT: cbrt, Op.HYPOT: hypot, Op.FMOD: fmod, Op.COPYSIGN: copysign,
    Op.SIN: sin, Op.COS: cos, Op.TAN: tan, Op.ASIN: asin, Op.ACOS: acos, Op.ATAN: atan,
    Op.ATAN2: atan2, Op.SINH: sinh, Op.COSH: cosh, Op.TANH: tanh,
    Op.ASINH: asinh, Op.ACOSH: acosh, Op.ATANH: atanh,
}  # fmt: skip


def expand(op: Op, *args: Node) -> Node:
    """One of `ir.FUNCTIONS`, applied to float32 or float64 operands, in primitives alone."""
    return _DECOMPOSITIONS[op](*args)
