"""Elementwise functions of NumPy's that are not ufuncs."""

import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import graph
from foldry.core import dtypes
from foldry.core.dtypes import BOOL, DType
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops.ufuncs import elementwise
from foldry.frontend.numpy_ops.views import broadcast_to, required
from foldry.frontend.tracing.aliasing import alias, as_array, assign, deliver
from foldry.frontend.tracing.operands import (
    UNSET,
    Operand,
    as_operand,
    cast,
    check_casting,
    common_type,
    convert,
    dims_of,
    is_inexact,
    lift,
    operand,
    promote,
    rounded,
    supported,
    type_of,
)
from foldry.frontend.tracing.scalars import as_shape
from foldry.frontend.tracing.tracer import Tracer, implements

NEGATIVE_SIZE = Failure("ValueError", "negative dimensions are not allowed")


def _wrapped(x: Operand, dtype: DType) -> Operand:
    """A Python int as `numpy.where` takes it: some versions let one wrap round."""
    if type(x) is int and dtype.kind in "iu":
        return int(np.where(True, x, dtype.type(0)))
    return x


@implements(np.where)
def _numpys_where(condition: Any, *choices: Any) -> Tracer:
    """Before 2.6, NumPy widens bfloat16 if a Python float comes first, so it is asked the type."""
    if not choices:
        raise unsupported("numpy.where with one argument", "its size would depend on the data")
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    a, b = map(operand, choices)
    zeros = (t() if isinstance(t, type) else np.zeros((), t) for t in (type_of(a), type_of(b)))
    return where(condition, a, b, dtype=supported(np.where(True, *zeros).dtype))


def where(condition: Any, chosen: Any, otherwise: Any, *, dtype: DType | None = None) -> Tracer:
    """The result has the choices' common type, unless `dtype` is given."""
    (keep,), a, b = convert(operand(condition), BOOL), operand(chosen), operand(otherwise)
    dtype = common_type(a, b) if dtype is None else dtype
    shape = ir.broadcast_shapes(keep.shape, dims_of(a), dims_of(b))
    pairs = zip(*(as_operand(_wrapped(x, dtype), dtype) for x in (a, b)), strict=True)
    parts = tuple(graph.broadcast_to(ir.select(keep, *pair), shape) for pair in pairs)
    return as_array(Tracer(dtype, parts))


@implements(np.astype)
def _astype(
    x: Tracer,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
    device: Any = None,
) -> Tracer:
    target = supported(dtype)
    check_casting(x.dtype, target, casting)
    return x if target == x.dtype and not copy else cast(lift(x), target)


@implements(np.copy)
def _copy(a: Tracer, order: str = "K", subok: bool = False) -> Tracer:
    return Tracer(a.dtype, lift(a).parts)


@implements(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = UNSET,
    max: Any = UNSET,
) -> Tracer:
    x = lift(a)
    low, high = a_min if min is UNSET else min, a_max if max is UNSET else max
    if x.dtype.kind in "iu":  # a Python int beyond the type's range clips nothing
        lowest, highest = dtypes.bounds(x.dtype)
        low = None if isinstance(low, int) and low <= lowest else low
        high = None if isinstance(high, int) and high >= highest else high
    result = x.copy()
    for ufunc, bound in ((np.maximum, low), (np.minimum, high)):
        result = result if bound is None else elementwise(ufunc, result, bound)
    return deliver(result, out)


@implements(np.round, np.around)
def _round(a: Any, decimals: Any = 0, out: Any = None) -> Tracer:
    x, digits = lift(a), operator.index(decimals)
    scale = 10.0 ** abs(digits)
    if digits >= 0 and x.dtype.kind in "iu":
        result = x.copy()
    elif digits == 0:
        result = elementwise(np.rint, x)
    elif digits > 0:
        result = elementwise(np.rint, x * scale) / scale
    else:
        result = promote(elementwise(np.rint, x / scale) * scale, x.dtype)
    return deliver(result, out)


def _component(x: Tracer, number: int) -> Tracer:
    return alias(x, Tracer(dtypes.component(x.dtype), (lift(x).parts[number],)))


@implements(np.real)
def real(val: Tracer) -> Tracer:
    return _component(val, 0)


@implements(np.imag)
def imag(val: Tracer) -> Tracer:
    return _component(val, 1) if val.dtype.kind == "c" else _full_like(val, 0)


@implements(np.angle)
def _angle(z: Tracer, deg: bool = False) -> Tracer:
    angle = elementwise(np.arctan2, imag(z), real(z))
    return elementwise(np.degrees, angle) if deg else angle


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tracer:
    x = lift(x)
    parts = x.parts
    if is_inexact(x.dtype):
        dtype = dtypes.component(x.dtype)
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        values = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
        (for_nan,), (high,), (low,) = (cast(operand(value), dtype).parts for value in values)
        parts = tuple(
            ir.select(abs(part) < np.inf, part, _by_sign(part, high, low, for_nan))
            for part in rounded(x).parts
        )
    result = Tracer(x.dtype, parts)
    return result if copy else assign(x, result)


def _by_sign(x: ir.Node, positive: ir.Node, negative: ir.Node, neither: ir.Node) -> ir.Node:
    return ir.select(x > 0, positive, ir.select(x < 0, negative, neither))


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Tracer:
    operands = operand(a), operand(b)
    x, y = (cast(z, common_type(*operands, 1.0)) for z in operands)
    close: Tracer = (abs(x - y) <= abs(y) * rtol + atol) & elementwise(np.isfinite, y)
    close |= elementwise(np.equal, x, y)
    return close | elementwise(np.isnan, x) & elementwise(np.isnan, y) if equal_nan else close


@implements(np.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Tracer:
    return _isclose(*args, **kwargs).all()


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Tracer | bool:
    x, y = lift(a1), lift(a2)
    if x.dims != y.dims and x.shape != y.shape:  # sizes of different names may yet be equal
        return False
    return ((x == y) | (x != x) & (y != y) if equal_nan else x == y).all()


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tracer:
    dtype = lift(fill_value).dtype if dtype is None else supported(dtype)
    is_cast = type(fill_value) is float and not is_inexact(dtype)  # where an int would have to fit
    value = lift(fill_value) if is_cast else operand(fill_value)
    filling, dims = cast(value, dtype), as_shape(shape)
    for size in dims:
        filling = required(filling, size, NEGATIVE_SIZE)
    return as_array(broadcast_to(filling, dims).copy())


@implements(np.full_like)
def _full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tracer:
    x = lift(a)
    return full(x.dims if shape is None else shape, fill_value, x.dtype if dtype is None else dtype)


def _filled_with(value: int) -> Callable[..., Tracer]:
    return lambda a, *args, **kwargs: _full_like(a, value, *args, **kwargs)


implements(np.zeros_like, np.empty_like)(_filled_with(0))
implements(np.ones_like)(_filled_with(1))
