"""ONNX's reductions, global pools and normalisations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from foldry.compiler import ir
from foldry.core.errors import unsupported
from foldry.core.sizes import Size
from foldry.frontend import dialects
from foldry.frontend.dialects import ONNX
from foldry.frontend.numpy_ops import conveniences, moments, normalisers, norms
from foldry.frontend.numpy_ops.indexing import size_tracer
from foldry.frontend.numpy_ops.ufuncs import elementwise
from foldry.frontend.numpy_ops.views import expand_dims, flip, reshape
from foldry.frontend.onnx.broadcasting import fitted, with_dims
from foldry.frontend.onnx.operators import define, defines
from foldry.frontend.onnx.values import element_type, whole_numbers
from foldry.frontend.tracing.operands import as_inexact, promote
from foldry.frontend.tracing.tracer import Tracer

_Axes: TypeAlias = tuple[int, ...]
_Reduction: TypeAlias = Callable[[Tracer, _Axes, bool], Tracer]


def _plain(operation: str, x: Tracer, axes: _Axes, keepdims: bool) -> Tracer:
    return dialects.reduce(ONNX, operation, x, axes, keepdims) if axes else x


_sum = functools.partial(_plain, "sum")


def _log_sum_exp(x: Tracer, axes: _Axes, keepdims: bool) -> Tracer:
    return normalisers.logsumexp(x, axes, keepdims=keepdims) if axes else x


def _norm(x: Tracer, axes: _Axes, keepdims: bool, order: int = 2) -> Tracer:
    return norms.vector_norm(x, axis=axes, keepdims=keepdims, ord=order) if axes else abs(x)


# Over no axes, the square, magnitude or logarithm still applies.
_REDUCTIONS: dict[str, _Reduction] = {
    **{n: functools.partial(_plain, n.lower()) for n in ("Sum", "Prod", "Mean", "Max", "Min")},
    "SumSquare": lambda x, *how: _sum(x * x, *how),
    "L1": lambda x, *how: _sum(abs(x), *how),
    "L2": _norm,
    "LogSum": lambda x, *how: elementwise(np.log, _sum(as_inexact(x), *how)),
    "LogSumExp": _log_sum_exp,
}


def _axes(x: Tracer, axes: Sequence[Size]) -> _Axes:
    return dialects.reduced_axes(ONNX, "sum", x.ndim, whole_numbers(axes, "axes"))


def _reduce(
    reduction: _Reduction,
    x: Tracer,
    *,
    axes: Sequence[Size] = (),
    keepdims: int = ONNX.keepdims,
    noop_with_empty_axes: int = 0,
) -> Tracer:
    chosen = () if noop_with_empty_axes and not axes else _axes(x, axes)
    return reduction(x, chosen, bool(keepdims))


def _search(
    operation: str, x: Tracer, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Any:
    if not select_last_index:
        return dialects.reduce(ONNX, operation, x, axis, keepdims)
    from_end = dialects.reduce(ONNX, operation, flip(x, axis), axis, keepdims)
    return size_tracer(x.dims[axis] - 1) - from_end


def _axes_from(x: Tracer, axis: int) -> _Axes:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


def _softmax(function: Callable[..., Tracer], x: Tracer, *, axis: int, version: int) -> Tracer:
    """Before opset 13, every axis from `axis` on is normalised together."""
    return softmax_over(function, x, _axes_from(x, axis)[: 1 if version >= 13 else None])


def softmax_over(function: Callable[..., Tracer], x: Tracer, axes: _Axes) -> Tracer:
    if 0 in x.dims:
        return x
    # SciPy's refuses an empty axis, by way of NumPy's maximum. ONNX's maximum does not.
    (logits,), (checked,) = x.parts, x.max(axes, keepdims=True).parts
    (top,) = _plain("max", x, axes, True).parts
    return Tracer(x.dtype, ir.substitute(function(x, axes).parts, {checked: top, logits: logits}))


for _name, _reduction in _REDUCTIONS.items():
    define(f"Reduce{_name}", functools.partial(_reduce, _reduction))
define("ArgMax", functools.partial(_search, "argmax"))
define("ArgMin", functools.partial(_search, "argmin"))
define("Softmax", functools.partial(_softmax, normalisers.softmax))
define("LogSoftmax", functools.partial(_softmax, normalisers.log_softmax))


def _spatial(x: Tracer) -> _Axes:
    if x.ndim < 2:
        raise ValueError(f"the input needs a batch and a channel axis, but has shape {x.dims}")
    return tuple(range(2, x.ndim))


define("GlobalAveragePool", lambda x: _plain("mean", x, _spatial(x), True))
define("GlobalMaxPool", lambda x: _plain("max", x, _spatial(x), True))
define("GlobalLpPool", lambda x, *, p: _norm(x, _spatial(x), True, p))


def _per_channel(values: Tracer, x: Tracer) -> Tracer:
    added = tuple(axis - 1 for axis in _spatial(x))
    return expand_dims(with_dims(values, (x.dims[1],)), added)


@defines("LayerNormalization")
def _layer_norm(
    x: Tracer,
    scale: Tracer,
    bias: Tracer | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> tuple[Tracer, Tracer, Tracer]:
    axes, stash = _axes_from(x, axis), element_type(stash_type)
    shift = None if bias is None else fitted(bias, x.dims)
    y = normalisers.layer_norm(x, fitted(scale, x.dims), shift, axis=axes, eps=epsilon)
    inverse = 1 / elementwise(np.sqrt, moments.var(x, axes, keepdims=True) + epsilon)
    return y, promote(moments.mean(x, axes, keepdims=True), stash), promote(inverse, stash)


@defines("RMSNormalization")
def _rms_norm(x: Tracer, scale: Tracer, *, axis: int, epsilon: float, stash_type: int) -> Tracer:
    return normalisers.rms_norm(x, fitted(scale, x.dims), axis=_axes_from(x, axis), eps=epsilon)


@defines("InstanceNormalization")
def _instance_norm(x: Tracer, scale: Tracer, bias: Tracer, *, epsilon: float) -> Tracer:
    scale, bias = _per_channel(scale, x), _per_channel(bias, x)
    return normalisers.layer_norm(x, scale, bias, axis=_spatial(x), eps=epsilon)


@defines("GroupNormalization")
def _group_norm(
    x: Tracer,
    scale: Tracer,
    bias: Tracer,
    *,
    num_groups: int,
    epsilon: float,
    version: int,
    stash_type: int = 1,
) -> Tracer:
    if num_groups < 1:
        raise ValueError(f"num_groups must be positive, not {num_groups}")
    spatial = [x.dims[axis] for axis in _spatial(x)]
    groups = reshape(x, (x.dims[0], num_groups, x.dims[1] // num_groups, *spatial))
    # Opset 18 has a scale and a bias for each group, and later ones for each channel.
    each = (num_groups, groups.dims[2] if version >= 21 else 1, *[1] * len(spatial))
    scale, bias = reshape(scale, each), reshape(bias, each)
    y = normalisers.layer_norm(groups, scale, bias, axis=_spatial(groups), eps=epsilon)
    return reshape(y, x.dims)


@defines("BatchNormalization")
def _batch_norm(
    x: Tracer,
    *parameters: Tracer,
    epsilon: float,
    momentum: float,
    outputs: int,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tracer:
    if training_mode or outputs > 1 or not spatial:
        raise unsupported("BatchNormalization in training mode, or with spatial=0")
    columns = x if x.ndim > 1 else expand_dims(x, 1)
    scale, bias, mean, variance = (_per_channel(values, columns) for values in parameters)
    return (x - mean) * (scale / elementwise(np.sqrt, variance + epsilon)) + bias


@defines("LpNormalization")
def _lp_norm(x: Tracer, *, axis: int, p: int) -> Tracer:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    length = _norm(x, _axes(x, [axis]), True, p)
    return x / conveniences.where(length == 0, 1, length)


@defines("MeanVarianceNormalization")
def _mean_variance_norm(x: Tracer, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tracer:
    chosen = _axes(x, axes)
    centred = x - moments.mean(x, chosen, keepdims=True)
    return centred / (moments.std(x, chosen, keepdims=True) + epsilon)
