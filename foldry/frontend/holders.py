"""Copies of the objects that hold large arrays, such as `self`, with tracers in their place.

NumPy cannot then compute with those arrays unseen, so their contents need not be watched.
"""

import functools
import operator
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from foldry.errors import unsupported
from foldry.frontend.operands import lift
from foldry.frontend.scipy_spelling import redirected


class Holders(NamedTuple):
    arrays: Collection[int]  # by id, like `reachable`; the guards keep both alive
    reachable: Collection[int]

    def replaced(self, root: Any, stand_in: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
        """`root` with stand-ins for the arrays, and the contents of each holder that was copied."""
        done: dict[int, Any] = {}
        copies: list[Any] = []

        def visit(x: Any) -> Any:
            if id(x) not in done:
                done[id(x)] = x  # a cycle leads back to the original, which the guards then find
                done[id(x)] = stand_in(x) if id(x) in self.arrays else copy(x)
            return done[id(x)]

        def copy(x: Any) -> Any:
            kind: Any = type(x)
            if kind is types.MethodType:
                owner = visit(x.__self__)
                return x if owner is x.__self__ else kind(x.__func__, owner)
            is_plain = kind.__new__ is object.__new__ and not any(
                vars(base).get("__slots__") or "__del__" in vars(base) for base in kind.__mro__
            )
            is_object = kind is types.SimpleNamespace or (is_plain and hasattr(x, "__dict__"))
            if kind not in (tuple, list, dict) and not (is_object and id(x) in self.reachable):
                return x
            contents = vars(x) if is_object else x
            before = _values(contents)
            after = list(map(visit, before))
            if all(map(operator.is_, before, after)):
                return x
            is_named = is_object or kind is dict
            new = dict(zip(contents, after, strict=True)) if is_named else kind(after)
            if is_object:
                holder = kind.__new__(kind)
                vars(holder).update(new)
                copies.append(vars(holder))
                return holder
            copies.append(new)
            return new

        return visit(root), copies

    def lifting(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with tracers for the arrays that it and its arguments hold."""

        @functools.wraps(fn, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            (copy, args, kwargs), copies = self.replaced((fn, args, kwargs), lift)
            before = list(map(_values, copies))
            result = redirected(copy)(*args, **kwargs)
            for contents, values in zip(copies, before, strict=True):
                if list(map(id, _values(contents))) != list(map(id, values)):
                    raise unsupported("changing a copy")  # so the originals are traced instead
            return result

        return call


def _values(contents: Any) -> list[Any]:
    return list(contents.values() if isinstance(contents, dict) else contents)
