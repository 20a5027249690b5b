"""The library's functions, called straight on arrays."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry import trees
from foldry.errors import UnsupportedError
from foldry.frontend.api.hosting import on_views
from foldry.frontend.api.jit import reduced
from foldry.frontend.numpy_ops.library import EAGER
from foldry.frontend.numpy_ops.plain import IN_NUMPY
from foldry.frontend.tracing.fusing import Fused
from foldry.frontend.tracing.recording import is_tracing
from foldry.runtime import arrays

# Any other argument that is a list or a tuple is data.
_SETTINGS = ("axis", "out", "normalized_shape")


class Eager(Fused):
    """A function of tracers that also takes lists for arrays, and NumPy's `out`.

    What has no kernel goes to `in_numpy`, if that is given and the arrays are on the CPU.
    """

    def __init__(self, fn: Callable[..., Any], in_numpy: Callable[..., Any] | None = None) -> None:
        super().__init__(fn, strict=in_numpy is None)
        functools.update_wrapper(self, fn, updated=())
        self._in_numpy, self._parameters = in_numpy, list(inspect.signature(fn).parameters)

    def __reduce__(self) -> Any:
        return reduced(self, (self._fn, self._in_numpy))

    def __repr__(self) -> str:
        return f"<foldry.{self._fn.__name__}>"

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return self._fn(*args, **kwargs)
        try:
            return self._in_kernels(args, kwargs)
        except UnsupportedError:
            given, _ = trees.flatten((args, kwargs), arrays.is_array)
            if self._in_numpy is None or any(arrays.is_on_gpu(x) or _is_dask(x) for x in given):
                raise
        if any(map(arrays.is_tensor, given)):
            return on_views(self._in_numpy, args, kwargs)
        return self._in_numpy(*args, **kwargs)

    def _in_kernels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        out = named.get("out")
        changes: dict[str, Any] = {
            name: np.asarray(x)
            for name, x in named.items()
            if isinstance(x, list | tuple | range) and name not in _SETTINGS
        }
        for x in named.values() if self._in_numpy else ():
            if type(x) is not np.ndarray and self._dispatches(x):
                raise UnsupportedError
        if out is not None:
            changes["out"] = None
        if changes:
            args = (*map(changes.get, self._parameters, args), *args[len(self._parameters) :])
            kwargs = {name: changes.get(name, x) for name, x in kwargs.items()}
        result = super()._dispatch(args, kwargs)
        if out is None:
            return result
        outs = out if isinstance(out, tuple) else (out,)
        results = result if isinstance(result, tuple) else (result,)
        if len(outs) != len(results) or not all(map(arrays.is_array, outs)):
            raise TypeError(
                f"out must have an array for each result, and not be a {type(out).__name__}"
            )
        arrays.copy_into(outs, results, casting="unsafe")  # as NumPy's reductions cast
        return outs if isinstance(result, tuple) else outs[0]

    def _dispatches(self, x: Any) -> bool:
        """Whether NumPy's function would ask this argument's own code, or keep its class."""
        if isinstance(x, np.ndarray) and arrays.has_own_methods(x):
            own = type(x).__mro__[: type(x).__mro__.index(np.ndarray)]
            return any(callable(getattr(np.ndarray, name, 0)) for cls in own for name in vars(cls))
        is_asked = arrays.has_own_methods(x) and hasattr(np.ndarray, self._fn.__name__)
        return is_asked and hasattr(x, self._fn.__name__) and bool(getattr(x, "__array_ufunc__", 0))

    def _resolve(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, outline = trees.flatten((args, kwargs), arrays.is_leaf)
        if any(map(arrays.is_lazy, leaves)):
            from foldry.frontend.dask import lazy_call  # here, since Dask is optional

            return lazy_call(self._fn, "cpu", args, kwargs)
        return self._launch(args, kwargs, leaves, outline)


def _is_dask(x: Any) -> bool:
    return arrays.is_lazy(x) and not arrays.has_own_methods(x)


def _from_library(name: str) -> Callable[..., Any]:
    """The function that foldry's is named after. SciPy is imported only if it is called."""
    if name in IN_NUMPY:
        return IN_NUMPY[name]
    if hasattr(np, name) or hasattr(np.linalg, name):
        return getattr(np if hasattr(np, name) else np.linalg, name)  # type: ignore[no-any-return]
    return lambda *args, **kwargs: getattr(importlib.import_module("scipy.special"), name)(
        *args, **kwargs
    )


def function(name: str) -> Eager:
    eager = Eager(EAGER[name], _from_library(name))
    eager.__module__ = "foldry"
    vars(eager).update(__name__=name, __qualname__=name)
    return eager
