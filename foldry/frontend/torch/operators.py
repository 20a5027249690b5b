"""ATen's operators over tracers. Each result takes the type that torch has worked out for it.

As in torch's CPU kernels, an operator on 16-bit floats works in float32 and rounds its result.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from foldry.core.dtypes import BOOL, FLOAT32, HALVES, DType
from foldry.core.spec import Spec
from foldry.frontend import aten, dialects
from foldry.frontend.numpy_ops import normalisers, norms
from foldry.frontend.numpy_ops.views import broadcast_to, expand_dims, permuted, squeeze
from foldry.frontend.torch import values
from foldry.frontend.tracing.operands import cast, is_inexact, promote, working
from foldry.frontend.tracing.tracer import Tracer

_ops = torch.ops.aten
_Table = dict[Any, Callable[..., Any]]


def _overloads(table: dict[str, Callable[..., Any]]) -> _Table:
    """Keys are lists such as "sum.default sum.dim_IntList"; "default" may be left out."""
    return {
        operator.attrgetter(name if "." in name else f"{name}.default")(_ops): function
        for names, function in table.items()
        for name in names.split()
    }


def _converted(x: Any, dtype: DType) -> Tracer:
    """torch reaches the 16-bit floats by way of float32, even from float64."""
    if dtype not in HALVES or (isinstance(x, Tracer) and x.dtype == dtype):
        return promote(x, dtype)
    return cast(promote(x, FLOAT32), dtype)


def _operand(x: Any, dtype: DType) -> Tracer:
    """What a kernel for that type computes with."""
    return _wide(_converted(x, dtype))


def _scaled(x: Tracer, alpha: Tracer | None) -> Tracer:
    return x if alpha is None else x * alpha


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _wide(x: Tracer) -> Tracer:
    return promote(x, working(x.dtype))


def _power(to: Spec, x: Tracer, exponent: Any) -> Any:
    rounded = float(to.dtype.type(exponent)) if to.dtype in HALVES else exponent
    return _operand(x, to.dtype) ** rounded


def _axes(x: Tracer, dim: Any) -> tuple[int, ...]:
    return dialects.reduced_axes(dialects.ATEN, "sum", x.ndim, dim)


def _vector_norm(
    x: Tracer, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tracer:
    x = x if dtype is None else _converted(x, values.DTYPES[dtype])
    return norms.vector_norm(x, axis=_axes(x, dim), keepdims=keepdim, ord=ord)


def _var_mean(x: Tracer, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return aten.var(x, dim, correction=correction, keepdim=keepdim), aten.mean(x, dim, keepdim)


def _log_softmax(x: Tracer, dim: int, widen: bool) -> Any:
    """One infinite logit makes its whole row NaN in torch, though not in SciPy."""
    overflowed = aten.amax(x, dim, keepdim=True) == np.inf
    return np.where(overflowed, np.nan, normalisers.log_softmax(x, _axes(x, dim)))


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    x, axes = _wide(x), tuple(range(-len(shape), 0))
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    scale = 1 / np.sqrt((centred * centred).mean(axes, keepdims=True) + promote(eps, x.dtype))
    y = centred * scale if weight is None else centred * scale * _wide(weight)
    return y if bias is None else y + _wide(bias), mean, scale


def _layer_norm_backward(
    grad: Any, x: Any, shape: Any, mean: Any, scale: Any, weight: Any, bias: Any, wanted: Any
) -> Any:
    grad, scale, axes = _wide(grad), _wide(scale), tuple(range(-len(shape), 0))
    rows = tuple(range(x.ndim - len(shape)))
    normal = (_wide(x) - _wide(mean)) * scale
    pull = grad if weight is None else grad * _wide(weight)
    along = normal * (pull * normal).mean(axes, keepdims=True)
    x_grad = (pull - pull.mean(axes, keepdims=True) - along) * scale
    return x_grad, (grad * normal).sum(rows), grad.sum(rows)


# Their operands are first converted to the result's type. GELU is not here because
# torch's own is twice as quick, which is more than fusing it would save.
_ARITHMETIC = _overloads({
    "add.Tensor add.Scalar": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=None: a - _scaled(b, alpha),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha=None: b - _scaled(a, alpha),
    "mul.Tensor mul.Scalar": np.multiply,
    "div.Tensor div.Scalar": np.divide,
    "neg": np.negative, "abs": np.absolute, "sqrt": np.sqrt, "tanh": np.tanh,
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "maximum clamp_min": np.maximum, "minimum clamp_max": np.minimum, "clamp": _clamp,
    "logical_not bitwise_not": np.invert,
    "logical_and bitwise_and.Tensor": np.bitwise_and,
    "logical_or bitwise_or.Tensor": np.bitwise_or,
    "threshold_backward": lambda grad, x, threshold: np.where(x <= threshold, 0, grad),
    "clone scalar_tensor": lambda x, **placement: x,
})  # fmt: skip

# These read the operand at that place in float32, and not in 16 bits, if it is a single number.
_UNROUNDED = {
    **dict.fromkeys((_ops.mul.Tensor, _ops.mul.Scalar, _ops.div.Tensor, _ops.div.Scalar), 1),
    _ops.threshold_backward.default: 2,
}

_COMPARISONS = _overloads({
    f"{name}.Tensor {name}.Scalar": getattr(operator, name)
    for name in ("lt", "le", "gt", "ge", "eq", "ne")
})  # fmt: skip

# These are given the Spec of the result, and then their operands as they are.
_OTHER_ELEMENTWISE = _overloads({
    "where.self": lambda to, c, a, b: np.where(c, *(_converted(x, to.dtype) for x in (a, b))),
    "masked_fill.Scalar": lambda to, x, mask, y: np.where(mask, _converted(y, to.dtype), x),
    "pow.Tensor_Scalar": _power,
    "_to_copy": lambda to, x, **placement: _converted(x, to.dtype),
})  # fmt: skip
_VIEWS = _overloads({
    "alias detach": lambda to, x: x,
    "expand": lambda to, x, size, implicit=False: broadcast_to(x, to.shape),
    "unsqueeze": lambda to, x, dim: expand_dims(x, dim),
    "squeeze.dim": lambda to, x, dim: x if len(to.shape) == x.ndim else squeeze(x, dim),
    "transpose.int": lambda to, x, a, b: x.swapaxes(a, b),
    "permute": lambda to, x, dims: permuted(x, [dim % x.ndim for dim in dims]),
})  # fmt: skip

_ONE_PASS = _overloads({
    "sum sum.dim_IntList": aten.sum,
    "prod prod.dim_int": aten.prod,
    "mean mean.dim": aten.mean,
    "max amax": aten.amax, "min amin": aten.amin,
    "argmax": aten.argmax, "argmin": aten.argmin,
    "max.dim": lambda *args: (aten.amax(*args), aten.argmax(*args)),
    "min.dim": lambda *args: (aten.amin(*args), aten.argmin(*args)),
    "all all.dim all.dims": aten.all, "any any.dim any.dims": aten.any,
    "linalg_vector_norm": _vector_norm,
})  # fmt: skip
_SEVERAL_PASSES = _overloads({
    "var.correction": aten.var, "std.correction": aten.std, "var_mean.correction": _var_mean,
    "logsumexp": lambda x, dim, keepdim=False: normalisers.logsumexp(
        x if is_inexact(x.dtype) else promote(x, values.DTYPES[torch.get_default_dtype()]),
        _axes(x, dim), keepdims=keepdim,
    ),
    "_softmax": lambda x, dim, widen: normalisers.softmax(x, _axes(x, dim)),
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": lambda grad, y, dim, _: y * (grad - aten.sum(grad * y, dim, True)),
    "_log_softmax_backward_data": lambda grad, y, dim, _: (
        grad - np.exp(y) * aten.sum(grad, dim, True)
    ),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
})  # fmt: skip
_REDUCTIONS = _ONE_PASS | _SEVERAL_PASSES
_ALL = _ARITHMETIC | _COMPARISONS | _OTHER_ELEMENTWISE | _VIEWS | _REDUCTIONS


def is_reduction(node: fx.Node) -> bool:
    return node.target in _REDUCTIONS or torch.Tag.reduction in getattr(node.target, "tags", ())


def is_view(node: fx.Node) -> bool:
    return node.target in _VIEWS


def passes_in_torch(node: fx.Node) -> int:
    """How often, at least, torch's own kernel goes over its operands."""
    if is_view(node) or node.target is operator.getitem:
        return 0
    return 2 if node.target in _SEVERAL_PASSES else 1


def is_supported(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_supported(node.args[0])
    if node.op != "call_function" or node.target not in _ALL or not values.tensors(node):
        return False
    operands = list(map(values.example, operands_of(node)))
    given = [x for x in operands if type(x) not in values.NUMBERS]
    if not all(isinstance(x, torch.Tensor) for x in given):
        return False
    if not all(map(values.is_plain, [*given, *values.tensors(node)])):
        return False
    result = values.DTYPES[values.tensors(node)[0].dtype]
    if node.target is _ops._to_copy.default:  # out of range, each library has its own answer
        to_integer = given[0].is_floating_point() and not is_inexact(result) and result != BOOL
        return not to_integer and not node.kwargs.get("pin_memory")
    if node.target is _ops.pow.Tensor_Scalar:
        return is_inexact(result) and len(operands) == 1
    return len(given) == len(operands) or node.target not in _COMPARISONS


def operands_of(node: fx.Node) -> list[fx.Node]:
    """Leaves out sizes within lists: a shape comes from the result's example."""
    return [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, fx.Node)]


def apply(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """The tracer for a supported node, or a tuple of them, given those for its operands."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.get)
    if node.target is operator.getitem:
        return args[0][args[1]]
    function, example = _ALL[node.target], values.example(node)
    if node.target in _ARITHMETIC:
        dtype = values.DTYPES[example.dtype]
        args = [_arithmetic_operand(node, place, x, dtype) for place, x in enumerate(args)]
        if "alpha" in kwargs:
            kwargs = {"alpha": _operand(kwargs["alpha"], dtype)}
    elif node.target in _COMPARISONS:
        dtype = values.DTYPES[torch.result_type(*fx.node.map_arg(node.args, values.example))]
        args = [_operand(x, dtype) for x in args]
    elif node.target not in _REDUCTIONS:
        args = [values.spec_of(example), *args]
    result = function(*args, **kwargs)
    if is_view(node):
        return result
    if isinstance(result, tuple):
        return tuple(map(_like, result, example))
    return _like(result, example)


def _arithmetic_operand(node: fx.Node, place: int, x: Any, dtype: DType) -> Tracer | None:
    if x is None:
        return None
    is_single = not isinstance(x, Tracer) or all(size == 1 for size in x.dims)
    is_unrounded = is_single and _UNROUNDED.get(node.target) == place
    return _operand(x, working(dtype) if is_unrounded else dtype)


def _like(x: Tracer, example: Any) -> Tracer | None:
    return None if example is None else cast(x, values.DTYPES[example.dtype])
