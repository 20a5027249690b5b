"""`numpy.asarray` and its kin, which NumPy never hands to a tracer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from foldry.frontend.numpy_ops.views import at_least
from foldry.frontend.tracing.aliasing import as_array
from foldry.frontend.tracing.operands import cast, lift, supported
from foldry.frontend.tracing.scalars import Number
from foldry.frontend.tracing.tracer import Tracer


def _holds_array(x: Any) -> bool:
    """Numbers alone are left to NumPy, which has the function traced again with their values."""
    if isinstance(x, list | tuple):
        return any(map(_holds_array, x))
    return isinstance(x, Tracer) and not isinstance(x, Number)


def _converter(original: Callable[..., Any], *, copies: bool) -> Callable[..., Any]:
    def traced(a: Any, dtype: Any = None, *, copy: Any = copies, ndmin: int = 0) -> Tracer:
        x = lift(a)
        target = x.dtype if dtype is None else supported(dtype)
        if copy or target != x.dtype or x.is_scalar:
            x = as_array(cast(x, target))
        result: Tracer = at_least(ndmin, x) if x.ndim < ndmin else x
        return result

    def call(*args: Any, **kwargs: Any) -> Any:
        # Whether another order makes a copy depends on the layout, which a tracer does not have.
        is_traced = args and _holds_array(args[0]) and kwargs.keys() <= {"dtype", "copy", "ndmin"}
        return (traced if is_traced else original)(*args, **kwargs)

    return call


def _ascontiguousarray(a: Any, *args: Any, **kwargs: Any) -> Any:
    """It copies or not by the layout, so neither array may be used once the other has changed."""
    if not _holds_array(a):
        return np.ascontiguousarray(a, *args, **kwargs)
    return at_least(1, FUNCTIONS["asarray"](a, *args, **kwargs))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ascontiguousarray": _ascontiguousarray,
    "array": _converter(np.array, copies=True),
    "asarray": _converter(np.asarray, copies=False),
    "asanyarray": _converter(np.asanyarray, copies=False),
}
