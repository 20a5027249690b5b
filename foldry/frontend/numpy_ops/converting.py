"""`numpy.asarray` and its kin, which NumPy never hands to a tracer."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry.frontend.numpy_ops.views import at_least, rearranged
from foldry.frontend.tracing.aliasing import as_array
from foldry.frontend.tracing.operands import cast, lift, supported
from foldry.frontend.tracing.scalars import Number
from foldry.frontend.tracing.tracer import Ragged, Tracer


def _holds_array(x: Any) -> bool:
    """Numbers alone are left to NumPy, which has their values traced in."""
    if isinstance(x, list | tuple):
        return any(map(_holds_array, x))
    return isinstance(x, Tracer | Ragged) and not isinstance(x, Number)


def _converter(original: Callable[..., Any], **defaults: Any) -> Callable[..., Any]:
    def traced(
        a: Any, dtype: Any, order: Any, copy: Any = None, ndmin: int = 0, **rest: Any
    ) -> Any:
        original(np.empty(0), **rest)  # for NumPy's word on `subok`, `device` and `like`
        if isinstance(copy, enum.Enum):  # as array_api_compat spells it
            copy = {"ALWAYS": True, "NEVER": False}.get(copy.name)
        order = order.upper() if isinstance(order, str) else order
        if isinstance(a, Ragged) and dtype is None and not copy and ndmin < 2:
            return a
        x = lift(a)
        target = x.dtype if dtype is None else supported(dtype)
        if copy is False and (
            target != x.dtype or x.is_scalar or x is not a or order in ("C", "F")
        ):
            x.demand_value(f"numpy.{original.__name__} with copy=False")
        if order not in (None, "K", "A", "C", "F"):
            x.demand_value(f"order={order!r}")
        if order in ("C", "F"):
            x.recording.asked_orders.add(order)
        if copy or target != x.dtype or x.is_scalar:
            x = as_array(cast(x, target))
        elif order in ("C", "F"):  # whether this copies depends on the layout, as for a reshape
            x = rearranged(x, lambda part: part)
        return at_least(ndmin, x) if x.ndim < ndmin else x

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or not _holds_array(args[0]):
            return original(*args, **kwargs)
        given: dict[str, Any] = dict(zip(("a", "dtype", "order"), args, strict=False))
        return traced(**dict[str, Any](dtype=None, order=None) | defaults | given | kwargs)

    return call


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array: _converter(np.array, copy=True),
    np.asarray: _converter(np.asarray),
    np.asanyarray: _converter(np.asanyarray),
    np.ascontiguousarray: _converter(np.ascontiguousarray, order="C", ndmin=1),
    np.asfortranarray: _converter(np.asfortranarray, order="F", ndmin=1),
}
