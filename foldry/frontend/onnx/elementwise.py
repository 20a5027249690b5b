"""ONNX's elementwise operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.core.dtypes import FLOAT64, DType
from foldry.core.errors import unsupported
from foldry.frontend.dialects import truncated_quotient
from foldry.frontend.numpy_ops.conveniences import where
from foldry.frontend.numpy_ops.folding import cast_first
from foldry.frontend.numpy_ops.ufuncs import elementwise
from foldry.frontend.numpy_ops.views import broadcast_to
from foldry.frontend.onnx.broadcasting import fitted, together
from foldry.frontend.onnx.operators import define, defines
from foldry.frontend.onnx.values import element_type, number_in
from foldry.frontend.tracing.operands import as_inexact, is_inexact, promote
from foldry.frontend.tracing.tracer import Tracer

_SAME_NAME = "Abs Ceil Cos Cosh Exp Expm1 Floor Log Log1p Reciprocal Sign Sin Sinh Sqrt Tan Tanh"
_UNARY: dict[str, np.ufunc] = {
    **{name: getattr(np, name.lower()) for name in _SAME_NAME.split()},
    "Acos": np.arccos, "Asin": np.arcsin, "Atan": np.arctan,
    "Acosh": np.arccosh, "Asinh": np.arcsinh, "Atanh": np.arctanh,
    "Neg": np.negative, "Round": np.rint, "IsNaN": np.isnan,
    "Not": np.logical_not, "BitwiseNot": np.invert,
}  # fmt: skip
_FOLDED: dict[str, np.ufunc] = {
    "Add": np.add, "Sum": np.add, "Sub": np.subtract, "Mul": np.multiply,
    "Max": np.maximum, "Min": np.minimum,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
}  # fmt: skip


def _folded(ufunc: np.ufunc, *operands: Tracer) -> Tracer:
    return functools.reduce(functools.partial(elementwise, ufunc), together(*operands))


def _erf(x: Tracer) -> Tracer:
    x = as_inexact(x)
    return Tracer(x.dtype, (ir.apply(Op.ERF, x.parts[0]),))


def _sigmoid(x: Tracer) -> Tracer:
    return 1 / (1 + elementwise(np.exp, -x))


def _softplus(x: Tracer) -> Tracer:
    return elementwise(np.logaddexp, x, 0)


def _hard_sigmoid(x: Tracer, *, alpha: float, beta: float) -> Tracer:
    return (x * alpha + beta).clip(0, 1)


def _elu(x: Tracer, *, alpha: float) -> Tracer:
    return where(x < 0, elementwise(np.expm1, x) * alpha, x)


_ACTIVATIONS: dict[str, Callable[..., Tracer]] = {
    "Erf": _erf,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "HardSigmoid": _hard_sigmoid,
    "Elu": _elu,
    "Relu": lambda x: elementwise(np.maximum, x, 0),
    "LeakyRelu": lambda x, *, alpha: where(x < 0, x * alpha, x),
    "PRelu": lambda x, slope: where(x < 0, x * fitted(slope, x.dims), x),
    "ThresholdedRelu": lambda x, *, alpha: where(x > alpha, x, 0),
    "Selu": lambda x, *, alpha, gamma: _elu(x, alpha=alpha) * gamma,
    "Celu": lambda x, *, alpha: where(x < 0, elementwise(np.expm1, x / alpha) * alpha, x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6, beta=0.5),
    "Swish": lambda x, *, alpha: x * _sigmoid(x * alpha),
    "Mish": lambda x: x * elementwise(np.tanh, _softplus(x)),
}

for _name, _ufunc in _UNARY.items():
    define(_name, functools.partial(elementwise, _ufunc))
for _name, _ufunc in _FOLDED.items():
    define(_name, functools.partial(_folded, _ufunc))
for _name, _function in _ACTIVATIONS.items():
    define(_name, _function)
define("Where", lambda *operands: where(*together(*operands)))
define("Mean", lambda *operands: _folded(np.add, *operands) / len(operands))


@defines("Div")
def _div(a: Tracer, b: Tracer) -> Tracer:
    a, b = together(a, b)
    return a / b if is_inexact(a.dtype) else truncated_quotient(a, b)


@defines("Mod")
def _mod(a: Tracer, b: Tracer, *, fmod: int) -> Tracer:
    return _folded(np.fmod if fmod else np.remainder, a, b)


@defines("BitShift")
def _shift(x: Tracer, count: Tracer, *, direction: str) -> Tracer:
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction must be LEFT or RIGHT, not {direction!r}")
    return _folded(np.left_shift if direction == "LEFT" else np.right_shift, x, count)


@defines("Pow")
def _pow(base: Tracer, exponent: Tracer) -> Tracer:
    dtype = FLOAT64 if is_inexact(exponent.dtype) and not is_inexact(base.dtype) else base.dtype
    if (number := number_in(exponent)) is not None:
        return elementwise(np.power, promote(base, dtype), number)
    return _folded(np.power, promote(base, dtype), promote(exponent, dtype))


@defines("Gelu")
def _gelu(x: Tracer, *, approximate: str) -> Tracer:
    if approximate == "tanh":  # 1 + tanh(z) is 2 * sigmoid(2 * z), which does not cancel
        return x * _sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    if approximate != "none":
        raise ValueError(f"approximate must be none or tanh, not {approximate!r}")
    return x * 0.5 * (1 + _erf(x * math.sqrt(0.5)))


@defines("Clip")
def _clip(x: Tracer, min: Any = None, max: Any = None) -> Tracer:
    """The bounds are attributes before opset 11, and inputs from then on."""
    return x.clip(min, max)


@defines("IsInf")
def _is_inf(x: Tracer, *, detect_negative: int, detect_positive: int) -> Tracer:
    return (x == -np.inf) & bool(detect_negative) | (x == np.inf) & bool(detect_positive)


# Saturating and rounding modes concern only the 8-bit floats, which are not supported.
@defines("Cast")
def _cast(x: Tracer, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tracer:
    return cast_first(x, element_type(to))


@defines("CastLike")
def _cast_like(
    x: Tracer, like: Tracer, *, result_type: DType, saturate: int = 1, round_mode: str = "up"
) -> Tracer:
    return cast_first(x, result_type)


@defines("Dropout")
def _dropout(
    x: Tracer, ratio: Any = None, *, training_mode: Any = (False,), seed: int = 0
) -> tuple[Tracer, Tracer]:
    if any(training_mode):
        raise unsupported("Dropout in training mode")
    return x, broadcast_to(True, x.dims)
