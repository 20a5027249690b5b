"""Running NumPy code on torch tensors, through arrays over the same memory."""

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry.core import trees
from foldry.core.errors import package_of, unsupported
from foldry.frontend.numpy_ops.stand_ins import has_traced_form
from foldry.frontend.tracing.lazy import Lazy
from foldry.frontend.tracing.routing import Thunk, name_of, unbound
from foldry.frontend.tracing.running import Run
from foldry.runtime import arrays


def on_views(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Arrays that `fn` returns, or leaves in a container that held a tensor, become tensors."""
    views = _Views()
    try:
        named = zip(kwargs, map(views.viewed, kwargs.values()), strict=True)
        return views.restored(fn(*map(views.viewed, args), **dict(named)))
    finally:
        views.write_back()
        views.release()


class _Views:
    def __init__(self) -> None:
        self._stand_ins: dict[int, Any] = {}  # by the id of the original
        self._originals: dict[int, Any] = {}  # and the other way round

    def viewed(self, x: Any) -> Any:
        if id(x) not in self._stand_ins:
            if arrays.is_tensor(x):
                arrays.spec_of(x)  # refuses the types that kernels lack
                if type(new := arrays.adopt(x)) is arrays.DeviceArray:
                    raise unsupported("tensors on the CPU beside tensors on a GPU")
            else:
                new = _rebuilt(x, self.viewed) if trees.flatten(x, arrays.is_tensor)[0] else x
            self._stand_ins[id(x)], self._originals[id(new)] = new, x
        return self._stand_ins[id(x)]

    def restored(self, x: Any) -> Any:
        if id(x) in self._originals:
            return self._originals[id(x)]
        return _rebuilt(x, self.restored) if isinstance(x, tuple | list | dict) else _as_tensor(x)

    def write_back(self) -> None:
        for new in self._stand_ins.values():
            if (old := self._originals[id(new)]) is not new and isinstance(old, list | dict):
                items = _rebuilt(new, self.restored)
                old.clear()
                (old.update if isinstance(old, dict) else old.extend)(items)

    def release(self) -> None:
        """Where the code has kept a view, torch is told that the storage must never move."""
        tensors = filter(arrays.is_tensor, self._originals.values())
        views = [(weakref.ref(self._stand_ins[id(x)]), x.untyped_storage()) for x in tensors]
        self._stand_ins.clear()
        for view, storage in views:
            if view() is not None:
                torch = sys.modules["torch"]
                torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


class RunOnViews(Run):
    """Gives each library operands of its own kind, wherever the code has found them."""

    plain_owners = Run.plain_types

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Thunk:
        if fn is operator.call and args:
            fn, args = args[0], args[1:]
        is_torchs = "torch" in (package_of(fn), package_of(unbound(fn, args, kwargs)[0]))
        is_torchs |= arrays.is_tensor(getattr(fn, "__self__", None))
        is_array = [type(x) in (np.ndarray, Lazy) for x in args]
        if is_torchs or (fn is getattr and is_array[0] and not hasattr(np.ndarray, args[1])):
            args = tuple(map(_as_tensors, self._real(name_of(fn), args)))
        elif has_traced_form(fn) and any(is_array):
            args = tuple(arrays.adopt(x) if arrays.is_tensor(x) else x for x in args)
        return super().call(fn, *args, **kwargs)


def _as_tensors(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_as_tensors, x))
    return _as_tensor(x) if type(x) is np.ndarray else x


def _as_tensor(x: Any) -> Any:
    if not isinstance(x, np.ndarray | np.generic) or x.dtype.kind in "OSUMm":
        return x
    is_shareable = x.flags.writeable and min(x.strides, default=0) >= 0
    return arrays.as_tensor(x if is_shareable else x.copy())


def _rebuilt(x: Any, change: Callable[[Any], Any]) -> Any:
    children, structure = trees.flatten(x, lambda item: item is not x)
    return trees.unflatten(structure, map(change, children))
