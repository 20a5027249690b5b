"""Copies of a function, and of objects such as `self`, with tracers in place of large arrays.

NumPy cannot then compute with those arrays unseen, so their contents need not be watched.
"""

import functools
import operator
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from foldry.errors import unsupported
from foldry.frontend.tracing.operands import lift_out_of_reach
from foldry.frontend.tracing.redirecting import redirected
from foldry.frontend.tracing.undoing import Items


def with_lifted_names(fn: Any, named: dict[str, Any]) -> Callable[..., Any]:
    """`fn`, with tracers for these of its global and free names."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracers = {name: lift_out_of_reach(x) for name, x in named.items()}
        cells = tuple(
            types.CellType(tracers.pop(name)) if name in tracers else cell
            for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        )
        copy = types.FunctionType(
            fn.__code__, fn.__globals__ | tracers, None, fn.__defaults__, cells
        )
        copy.__kwdefaults__ = fn.__kwdefaults__
        return redirected(copy)(*args, **kwargs)

    return call


class Holders(NamedTuple):
    arrays: Collection[int]  # by id, like `reachable`; the guards keep both alive
    reachable: Collection[int]

    def replaced(self, root: Any, stand_in: Callable[[Any], Any]) -> tuple[Any, list[Items]]:
        """`root` with stand-ins for the arrays, and the contents of each holder that was copied."""
        done: dict[int, Any] = {}
        copies: list[Items] = []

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
            is_object = hasattr(x, "__dict__") and self._can_copy(kind)
            if kind not in (tuple, list, dict) and not (is_object and id(x) in self.reachable):
                return x
            contents = vars(x) if is_object else x
            before = list(contents.values() if isinstance(contents, dict) else contents)
            after = list(map(visit, before))
            if all(map(operator.is_, before, after)):
                return x
            is_named = is_object or kind is dict
            new = dict(zip(contents, after, strict=True)) if is_named else kind(after)
            if is_object:
                holder = kind.__new__(kind)
                vars(holder).update(new)
                copies.append(Items(vars(holder)))
                return holder
            copies.append(Items(new))
            return new

        return visit(root), copies

    def _can_copy(self, kind: Any) -> bool:
        """Whether an instance is no more than its attributes. A cached method knows its `self`."""
        if kind.__new__ is not object.__new__:
            return kind is types.SimpleNamespace
        return not any(
            own.get("__slots__")
            or "__del__" in own
            or any(id(x) in self.reachable and hasattr(x, "cache_info") for x in own.values())
            for own in map(vars, kind.__mro__)
        )

    def lifting(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with tracers for the arrays that it and its arguments hold."""

        @functools.wraps(fn, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            (copy, args, kwargs), copies = self.replaced((fn, args, kwargs), lift_out_of_reach)
            before = list(map(Items.read, copies))
            result = redirected(copy)(*args, **kwargs)
            if not all(map(Items.has, copies, before)):
                raise unsupported("changing a copy")  # so the originals are traced instead
            return result

        return call
