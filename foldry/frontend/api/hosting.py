"""Running NumPy code on torch tensors, through arrays over the same memory."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from foldry import trees
from foldry.errors import unsupported
from foldry.runtime import arrays


def on_views(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Arrays that `fn` returns, or leaves in the containers among its arguments, become tensors."""
    originals: dict[int, tuple[Any, Any]] = {}  # by the id of what stands for each
    stand_ins: dict[int, Any] = {}

    def viewed(x: Any) -> Any:
        if id(x) not in stand_ins:
            if not trees.flatten(x, arrays.is_tensor)[0]:
                return x
            new = _view(x) if arrays.is_tensor(x) else _rebuilt(x, viewed)
            stand_ins[id(x)], originals[id(new)] = new, (new, x)
        return stand_ins[id(x)]

    def restored(x: Any) -> Any:
        if id(x) in originals:
            return originals[id(x)][1]
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm":
            is_shareable = x.flags.writeable and min(x.strides, default=0) >= 0
            return arrays.as_tensor(x if is_shareable else x.copy())
        return _rebuilt(x, restored) if isinstance(x, tuple | list | dict) else x

    given = [viewed(x) for x in args], {name: viewed(x) for name, x in kwargs.items()}
    kept = [
        x
        for new, _ in list(originals.values())
        if isinstance(new, list | dict)
        for x in (new.values() if isinstance(new, dict) else new)
    ]
    originals.update({id(x): (x, x) for x in kept if id(x) not in originals})
    try:
        return restored(fn(*given[0], **given[1]))
    finally:
        for new, old in originals.values():
            if new is not old and isinstance(old, list | dict):
                items = _rebuilt(new, restored)
                old.clear()
                (old.update if isinstance(old, dict) else old.extend)(items)


def _view(tensor: Any) -> Any:
    arrays.spec_of(tensor)  # refuses the types that kernels lack
    if type(view := arrays.adopt(tensor)) is arrays.DeviceArray:
        raise unsupported("tensors on the CPU beside tensors on a GPU")
    # The code may keep the view, so torch is told that the storage must never move.
    tensor.detach().new_empty(0, dtype=sys.modules["torch"].uint8).set_(
        tensor.untyped_storage()
    ).numpy()
    return view


def _rebuilt(x: Any, change: Callable[[Any], Any]) -> Any:
    children, outline = trees.flatten(x, lambda item: item is not x)
    return trees.unflatten(outline, map(change, children))
