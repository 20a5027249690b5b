"""The library's functions, called straight on arrays."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry.frontend.api.jit import Jit
from foldry.frontend.numpy_ops.library import EAGER
from foldry.frontend.tracing.recording import is_tracing
from foldry.runtime import arrays

# Any other argument that is a list or a tuple is data.
_SETTINGS = ("axis", "out", "normalized_shape")


class Eager(Jit):
    """A `jit` function that also takes lists for arrays, and NumPy's `out`."""

    def __init__(self, fn: Callable[..., Any], target: str | None = None) -> None:
        super().__init__(fn, target)
        self._parameters = list(inspect.signature(fn).parameters)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return self._fn(*args, **kwargs)
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        out = named.get("out")
        changes: dict[str, Any] = {
            name: np.asarray(x)
            for name, x in named.items()
            if isinstance(x, list | tuple | range) and name not in _SETTINGS
        }
        if out is not None:
            changes["out"] = None
        if changes:
            args = (*map(changes.get, self._parameters, args), *args[len(self._parameters) :])
            kwargs = {name: changes.get(name, x) for name, x in kwargs.items()}
        result = super()._dispatch(args, kwargs)
        if out is None:
            return result
        (out,) = out if isinstance(out, tuple) else (out,)
        if not arrays.is_array(out):
            raise TypeError(f"out must be an array, not {type(out).__name__}")
        arrays.copy_into([out], [result], casting="unsafe")  # as NumPy's reductions cast
        return out


def function(name: str) -> Eager:
    eager = Eager(EAGER[name])
    eager.__module__ = "foldry"
    vars(eager).update(__name__=name, __qualname__=name)
    return eager
