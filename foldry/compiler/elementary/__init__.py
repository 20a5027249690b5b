"""The float functions of the IR, spelled in its primitives so that they vectorise.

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
from foldry.compiler.ir import Node

__all__ = ["exp", "expand", "narrow", "round_to_odd", "widen"]

_SPELLINGS: dict[str, Callable[..., Node]] = {
    "exp": exp, "exp2": exp2, "expm1": expm1, "erf": erf, "erfc": erfc,
    "log": log, "log2": log2, "log10": log10, "log1p": log1p,
    "pow": power, "cbrt": cbrt, "hypot": hypot, "fmod": fmod, "copysign": copysign,
    "sin": sin, "cos": cos, "tan": tan, "asin": asin, "acos": acos, "atan": atan, "atan2": atan2,
    "sinh": sinh, "cosh": cosh, "tanh": tanh, "asinh": asinh, "acosh": acosh, "atanh": atanh,
}  # fmt: skip


def expand(op: str, *args: Node) -> Node:
    """One of `ir.FUNCTIONS`, applied to float32 or float64 operands, in primitives alone."""
    return _SPELLINGS[op](*args)
