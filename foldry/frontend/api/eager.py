"""The library's functions, called straight on arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry.core import trees
from foldry.core.errors import UnsupportedError
from foldry.core.trees import Structure
from foldry.frontend.api.hosting import on_views
from foldry.frontend.api.jit import reduced
from foldry.frontend.numpy_ops.library import EAGER
from foldry.frontend.numpy_ops.plain import original
from foldry.frontend.tracing.fusing import Fused
from foldry.frontend.tracing.operands import UNSET
from foldry.frontend.tracing.recording import is_tracing
from foldry.runtime import arrays
from foldry.runtime.dispatch import Memo, Prepared

# Any other argument that is a list or a tuple is data.
_SETTINGS = ("axis", "out", "initial", "normalized_shape")
_SEQUENCES = (list, tuple, range)
_PLAIN = {np.ndarray, np.memmap, bool, int, float, complex, str, type(None), type(UNSET)}


class Eager(Fused):
    """A function of tracers that also takes lists for arrays, and NumPy's `out`.

    What has no kernel goes to `in_numpy`, if that is given and the arrays are on the CPU.
    """

    def __init__(self, fn: Callable[..., Any], in_numpy: Callable[..., Any] | None = None) -> None:
        super().__init__(fn, strict=in_numpy is None)
        functools.update_wrapper(self, fn, updated=())
        # The annotations speak of tracers, which the caller never sees.
        parameters = inspect.signature(fn).parameters
        bare = [x.replace(annotation=x.empty) for x in parameters.values()]
        self.__signature__, self._parameters = inspect.Signature(bare), list(parameters)
        self._in_numpy, self._refused = in_numpy, Memo[bool]()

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
        outs = out if isinstance(out, tuple) else (out,)
        if self._in_numpy and any(map(self._has_own_way, (*named.values(), *outs))):
            raise UnsupportedError(f"{self!r} has no kernel for an argument of this class")
        changes: dict[str, Any] = {
            name: np.asarray(x, bool if name == "where" else None)
            for name, x in named.items()
            if isinstance(x, _SEQUENCES) and name not in _SETTINGS
        }
        if out is not None:
            changes["out"] = None
        if changes:
            args = (*map(changes.get, self._parameters, args), *args[len(self._parameters) :])
            kwargs = {name: changes.get(name, x) for name, x in kwargs.items()}
        result = super()._dispatch(args, kwargs)
        if out is None:
            return result
        results = result if isinstance(result, tuple) else (result,)
        if self._in_numpy and _is_numpys_to_fill(outs, results):
            raise UnsupportedError(f"{self!r} has no kernel for this `out`")
        if len(outs) != len(results) or not all(map(arrays.is_array, outs)):
            raise TypeError(
                f"out must have an array for each result, and not be a {type(out).__name__}"
            )
        arrays.copy_into(outs, results, casting="unsafe")  # as NumPy's reductions cast
        return outs if isinstance(result, tuple) else outs[0]

    def _has_own_way(self, x: Any) -> bool:
        """Whether NumPy's function would ask this argument's own code, or keep its class."""
        kind, name = type(x), self._fn.__name__
        if kind in _PLAIN or isinstance(x, (*_SEQUENCES, type, np.dtype, np.generic)):
            return False
        if isinstance(x, np.ndarray):
            return True
        if not arrays.is_array(x):  # a trace would know it by identity, and miss a change in it
            return not arrays.is_on_gpu(x)
        has_method = hasattr(np.ndarray, name) and hasattr(x, name)
        is_asked = has_method and bool(getattr(x, "__array_ufunc__", None))
        return arrays.has_own_methods(x) and (is_asked or hasattr(kind, "__array_function__"))

    def _prepare(self, structure: Structure, leaves: list[Any], adopted: list[Any]) -> Prepared:
        """A refusal is remembered, since tracing takes far longer than NumPy's answer does."""
        key = (structure, *map(arrays.signature, adopted))
        if self._refused.get(key, leaves):
            raise UnsupportedError
        try:
            return super()._prepare(structure, leaves, adopted)
        except UnsupportedError:
            if self._in_numpy and not any(map(arrays.is_on_gpu, leaves)):
                numbers = tuple(n for n, x in enumerate(leaves) if arrays.is_number(x))
                self._refused.put(key, True, leaves, numbers)  # any may be the cause, as `ord` is
            raise

    def _resolve(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs), arrays.is_leaf)
        if any(map(arrays.is_lazy, leaves)):
            from foldry.frontend.dask import lazy_call  # here, since Dask is optional

            return lazy_call(self._fn, "cpu", args, kwargs)
        return self._launch(args, kwargs, leaves, structure)


def _is_dask(x: Any) -> bool:
    return arrays.is_lazy(x) and not arrays.has_own_methods(x)


def _is_numpys_to_fill(outs: tuple[Any, ...], results: tuple[Any, ...]) -> bool:
    """NumPy may compute in the type of an `out`, and has its own errors for a wrong rank."""
    if not isinstance(results[0], np.ndarray | np.generic):
        return False
    return any(
        out is None or (isinstance(out, np.ndarray) and (out.ndim, out.dtype) != (x.ndim, x.dtype))
        for out, x in zip(outs, results, strict=False)
    )


def function(name: str) -> Eager:
    eager = Eager(EAGER[name], original(name))
    eager.__module__ = "foldry"
    vars(eager).update(__name__=name, __qualname__=name)
    return eager
