"""Reductions of datetime64 and timedelta64, as reductions of their int64 ticks.

NaT is the lowest int64, so it wins a minimum and loses a maximum. Where it must do the opposite,
1 is taken from every tick: that keeps the order of the times, and wraps NaT round to the top.

NumPy's releases differ in which nan-functions skip NaT, and in whether an overflow raises. Both
follow the one that is installed.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.core.dtypes import FLOAT64, INT64, DType
from foldry.frontend.numpy_ops.folding import Fold
from foldry.frontend.numpy_ops.ufuncs import fail_if_any
from foldry.frontend.tracing.operands import UNSET, Times, lift, time_refusal
from foldry.frontend.tracing.tracer import Tracer

Reduce: TypeAlias = Callable[..., Tracer]  # `reductions.reduce`, whose module imports this one

_NAT = np.iinfo(INT64).min
_OVERFLOW = Failure("OverflowError", "overflow in a sum or a difference of times")
_NAT_IS_LARGEST = {np.maximum: True, np.fmin: True, np.minimum: False, np.fmax: False}


def ranked(x: Times, *, nat_is_largest: bool) -> Tracer:
    """Integers in the order of the times, with NaT at one end."""
    return x.ticks - 1 if nat_is_largest else x.ticks


def reduce(
    of_integers: Reduce,
    ufunc: np.ufunc,
    x: Times,
    axis: Any,
    dtype: Any,
    keepdims: Any,
    initial: Any,
    where: Any,
) -> Times:
    """`ufunc.reduce`. NumPy is asked first, since it raises for the likes of a sum of dates."""
    result_type = ufunc.reduce(np.zeros((1,) * x.ndim, x.dtype), axis, dtype).dtype
    if result_type != x.dtype or ufunc not in (np.add, *_NAT_IS_LARGEST):
        raise time_refusal(x.dtype)
    has_initial = initial is not UNSET and initial is not None
    start = _initial_ticks(ufunc, x, initial) if has_initial else initial
    options = {"axis": axis, "keepdims": keepdims, "where": where}
    if ufunc is np.add:
        total = of_integers(np.add, x.ticks, initial=start, **options)
        lowest = of_integers(np.minimum, x.ticks, initial=start if has_initial else 0, **options)
        (node,) = total.parts
        if _overflow_raises():  # a sum in float64 is close, unless that of the ticks has wrapped
            close = of_integers(np.add, x.ticks, dtype=FLOAT64, initial=start, **options)
            has_wrapped = (abs(close - total) > 2.0**62) | (total == _NAT)
            node = fail_if_any(node, (has_wrapped & (lowest != _NAT)).parts[0], _OVERFLOW)
        return _times(x.dtype, node, is_nat=lowest == _NAT)
    shifts = _NAT_IS_LARGEST[ufunc]
    if has_initial and shifts:
        start = start - 1
    extreme = of_integers(ufunc, ranked(x, nat_is_largest=shifts), initial=start, **options)
    return Times(x.dtype, extreme + 1 if shifts else extreme)


def _initial_ticks(ufunc: np.ufunc, x: Times, initial: Any) -> Tracer:
    """NumPy's reduction of nothing gives `initial` in the array's unit, or the error."""
    if isinstance(initial, Tracer):
        initial.demand_value("a traced initial= for times")
    return lift(ufunc.reduce(np.empty(0, x.dtype), initial=initial).view(INT64))


def span(smallest: Times, largest: Times) -> Times:
    """The difference of a minimum and a maximum, which are NaT together."""
    dtype = np.subtract.resolve_dtypes((largest.dtype, smallest.dtype, None))[-1]
    (node,) = (largest.ticks - smallest.ticks).parts
    node = fail_if_any(node, node < 0, _OVERFLOW) if _overflow_raises() else node
    return _times(dtype, node, is_nat=largest.ticks == _NAT)


@functools.cache
def _overflow_raises() -> bool:
    try:
        np.full(3, -_NAT - 1, "m8[s]").sum()
    except OverflowError:
        return True
    return False


def mean(of_integers: Reduce, x: Times, axis: Any, dtype: Any, keepdims: Any, where: Any) -> Times:
    """The quotient is rounded toward 0, and the mean of nothing is NaT."""
    np.mean(np.zeros((1,) * x.ndim, x.dtype), axis, dtype)  # for NumPy's word on the arguments
    total = reduce(of_integers, np.add, x, axis, dtype, keepdims, UNSET, where).ticks
    fold = Fold(x, axis, keepdims, where)
    count = fold.result(INT64, (fold.count(),))
    quotient = ir.apply(Op.QUOT, total.parts[0], ir.maximum(count.parts[0], 1))
    return _times(x.dtype, quotient, is_nat=(total == _NAT) | (count == 0))


def _times(dtype: DType, ticks: Node, is_nat: Tracer) -> Times:
    return Times(dtype, Tracer(INT64, (ir.select(is_nat.parts[0], _NAT, ticks),)))
