"""Where other systems' reductions depart from NumPy's: one table, and the code that reads it."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from foldry.abi.program import Failure
from foldry.compiler.ir.reducers import AND, MAX, MIN, OR
from foldry.core import sizes
from foldry.core.dtypes import BOOL, INT64, INTEGERS, UINT8, DType
from foldry.frontend.api.eager import Eager
from foldry.frontend.numpy_ops import moments, reductions
from foldry.frontend.numpy_ops.folding import Fold, cast_first
from foldry.frontend.numpy_ops.ufuncs import elementwise
from foldry.frontend.numpy_ops.views import required
from foldry.frontend.tracing.aliasing import deliver
from foldry.frontend.tracing.operands import is_inexact, lift, promote, supported
from foldry.frontend.tracing.recording import is_tracing
from foldry.frontend.tracing.tracer import Tracer
from foldry.runtime import arrays


@dataclass(frozen=True)
class Dialect:
    """One system's rules. In all of them an empty list of axes means every axis, as a rule."""

    name: str
    empty_list_reduces_nothing: tuple[str, ...] = ()  # the operations that break that rule
    keepdims: bool = False  # when the caller does not say
    sum_types: Mapping[DType, DType] = field(default_factory=dict)  # others keep their type
    truth_types: Mapping[DType, DType] = field(default_factory=dict)  # others give bool
    truncates_integer_mean: bool = True  # or else refuses it
    extreme_of_nothing: bool = False  # max gives the type's lowest value, and not an error
    scalar_has_axis: bool = True  # a 0-d array takes axis 0 or -1
    arg_axis: int | None = None  # of argmax when the caller does not say; None flattens
    correction: int = 0  # what var takes off the divisor
    highest_rank: int | None = None
    empty_sum_may_be_complex: bool = True


ATEN = Dialect(
    "aten",
    empty_list_reduces_nothing=("all", "any"),
    sum_types=dict.fromkeys((BOOL, *INTEGERS), INT64),
    truth_types={UINT8: UINT8},
    truncates_integer_mean=False,
    correction=1,
)
ONNX = Dialect("onnx", keepdims=True, extreme_of_nothing=True, scalar_has_axis=False, arg_axis=0)
PADDLE = Dialect("paddle")
ACLNN = Dialect("aclnn", highest_rank=8, empty_sum_may_be_complex=False)

_BY_NAME = {dialect.name: dialect for dialect in (ATEN, ONNX, PADDLE, ACLNN)}
_EMPTY_COMPLEX = Failure("ValueError", "the sum of an empty array cannot have a complex type")


def reduce(
    dialect: Dialect,
    operation: str,
    x: Any,
    axes: Any = None,
    keepdims: Any = None,
    dtype: Any = None,
    out: Any = None,
    correction: Any = None,
) -> Any:
    """NumPy's reduction of that name under the dialect's rules, on arrays, tensors or tracers."""
    dtype = None if dtype is None else _element_type(dtype)
    if out is not None:  # its type is that of the whole computation, not of a last cast
        if not isinstance(out, Tracer) and not arrays.is_array(out):
            raise TypeError(f"out must be an array, not {type(out).__name__}")
        if dtype is not None and dtype != _element_type(out.dtype):
            raise TypeError(f"out must have type {dtype}, not {out.dtype}")
        dtype = _element_type(out.dtype)
    keepdims = dialect.keepdims if keepdims is None else bool(keepdims)
    correction = dialect.correction if correction is None else correction
    result = _eager(x, _as_tuple(axes), dialect.name, operation, keepdims, dtype, correction)
    if out is None or is_tracing():
        return deliver(result, out)
    if arrays.is_tensor(out) and not out.numel():
        out.resize_(result.shape)  # torch's way to say "allocate it for me"
    arrays.copy_into([out], [result], casting="equiv")
    return out


def reduced_axes(dialect: Dialect, operation: str, rank: int, axes: Any) -> tuple[int, ...]:
    """The axes that the dialect means by `axes`, none of them negative."""
    given = _as_tuple(axes)
    if given is None or (not given and operation not in dialect.empty_list_reduces_nothing):
        return tuple(range(rank))
    chosen = normalize_axis_tuple(given, rank or int(dialect.scalar_has_axis))
    return chosen if rank else ()


def truncated_quotient(a: Tracer, b: Tracer) -> Tracer:
    """Integer division as in C, towards zero."""
    return (a - elementwise(np.fmod, a, b)) // b


def _element_type(dtype: Any) -> DType:
    is_torch = type(dtype).__module__ == "torch"
    return supported(str(dtype).removeprefix("torch.") if is_torch else dtype)


def _as_tuple(axes: Any) -> tuple[int, ...] | None:
    if axes is None:
        return None
    is_list = isinstance(axes, Iterable) and getattr(axes, "ndim", 1) > 0
    given = list(axes) if is_list else [axes]
    if any(isinstance(axis, bool) for axis in given):
        raise TypeError("an axis must be an integer, not a bool")
    return tuple(map(operator.index, given))


def _traced(
    a: Any, axis: Any, name: str, operation: str, keepdims: bool, dtype: Any, correction: Any
) -> Tracer:
    dialect, x = _BY_NAME[name], lift(a)
    if dialect.highest_rank is not None and x.ndim > dialect.highest_rank:
        raise ValueError(f"{name} takes at most {dialect.highest_rank} dimensions, not {x.ndim}")
    if operation in ("argmax", "argmin") and axis is None:
        axis = dialect.arg_axis
    axes = reduced_axes(dialect, operation, x.ndim, axis)
    what = f"{name}'s {operation}"
    match operation:
        case "sum" | "prod":
            dtype = dialect.sum_types.get(x.dtype, x.dtype) if dtype is None else dtype
            if dtype.kind == "c" and not dialect.empty_sum_may_be_complex:
                x = required(x, sizes.product(x.dims) - 1, _EMPTY_COMPLEX)
            total = reductions.sum if operation == "sum" else reductions.prod
            return total(x, axes, dtype, keepdims=keepdims)
        case "mean":
            x = x if dtype is None else cast_first(x, dtype)
            if dialect.truncates_integer_mean and not is_inexact(x.dtype):
                return _integer_mean(Fold(x, axes, keepdims), x)
            _check_inexact(what, x.dtype)
            return moments.mean(x, axes, keepdims=keepdims)
        case "var" | "std":
            _check_inexact(what, x.dtype, x.dtype if dtype is None else dtype)
            spread = moments.var if operation == "var" else moments.std
            return spread(x, axes, dtype, ddof=correction, keepdims=keepdims)
        case "all" | "any":
            dtype = dialect.truth_types.get(x.dtype, BOOL) if dtype is None else dtype
            if dtype not in (BOOL, *dialect.truth_types.values()):
                raise TypeError(f"{what} cannot give {dtype}")
            test = reductions.all if operation == "all" else reductions.any
            return promote(test(x, axes, keepdims=keepdims), dtype)
    if x.dtype.kind == "c":
        raise TypeError(f"{what} cannot order complex numbers")
    result = _extreme(dialect, operation, x, axes, keepdims)
    if dtype is not None and dtype != result.dtype:
        raise TypeError(f"out must have type {result.dtype}, not {dtype}")
    return result


def _extreme(
    dialect: Dialect, operation: str, x: Tracer, axes: tuple[int, ...], keepdims: bool
) -> Tracer:
    if operation in ("argmax", "argmin"):
        search = reductions.argmax if operation == "argmax" else reductions.argmin
        (axis,) = (None,) if len(axes) == x.ndim else axes
        return search(x, axis, keepdims=keepdims)
    largest = operation == "max"
    if not dialect.extreme_of_nothing:
        return (reductions.max if largest else reductions.min)(x, axes, keepdims=keepdims)
    reducer = (OR if largest else AND) if x.dtype == BOOL else (MAX if largest else MIN)
    fold = Fold(x, axes, keepdims)
    return fold.result(x.dtype, fold.states(reducer, x.parts))


def _integer_mean(fold: Fold, x: Tracer) -> Tracer:
    """In integers throughout: a float64 quotient would lose the low bits of a large one."""
    total = fold.exact_sum(x.parts[0])
    dividend, count = (fold.result(total.dtype, (n,)) for n in (total, fold.count(total.dtype)))
    return promote(truncated_quotient(dividend, count), x.dtype)


def _check_inexact(what: str, *types: DType) -> None:
    for dtype in types:
        if not is_inexact(dtype):
            raise TypeError(f"{what} needs a floating-point or complex type, not {dtype}")


_eager = Eager(_traced)
