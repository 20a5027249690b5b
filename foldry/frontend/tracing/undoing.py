"""Taking back what an abandoned run of a function did to its surroundings.

Tracing may run a function several times for one call. If it counts its calls or resets a buffer,
each run must start from the state that the call found.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import numpy as np

from foldry import trees
from foldry.errors import unsupported
from foldry.frontend.tracing.recording import ChangedArrayError
from foldry.frontend.tracing.tracer import Tracer

_UNBOUND = object()


class Place(Protocol):
    """Something that user code can change."""

    def read(self) -> Any: ...
    def has(self, state: Any) -> bool: ...
    def write(self, state: Any) -> None: ...


class Key(NamedTuple):
    """A global, or an attribute in an instance's dict."""

    namespace: dict[str, Any]
    name: str

    def read(self) -> Any:
        return self.namespace.get(self.name, _UNBOUND)

    def has(self, state: Any) -> bool:
        return self.read() is state

    def write(self, state: Any) -> None:
        if state is _UNBOUND:
            del self.namespace[self.name]
        else:
            self.namespace[self.name] = state


class Attribute(NamedTuple):
    """A slot, the contents of a cell, or an attribute of a class."""

    holder: Any
    name: str

    def read(self) -> Any:
        if isinstance(self.holder, type):  # getattr would bind a method anew
            return vars(self.holder).get(self.name, _UNBOUND)
        try:
            return getattr(self.holder, self.name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return _UNBOUND

    def has(self, state: Any) -> bool:
        return self.read() is state

    def write(self, state: Any) -> None:
        if state is _UNBOUND:
            delattr(self.holder, self.name)
        else:
            setattr(self.holder, self.name, state)


class Items(NamedTuple):
    """What a list, a deque, a set or a dict holds."""

    container: Any

    def read(self) -> list[Any]:
        if isinstance(self.container, dict):
            return [x for pair in list(self.container.items()) for x in pair]
        return list(self.container)

    def has(self, state: list[Any]) -> bool:
        return list(map(id, self.read())) == list(map(id, state))

    def write(self, state: list[Any]) -> None:
        container = self.container
        if isinstance(container, dict):  # never cleared, since it may be a module's
            before = dict(zip(state[::2], state[1::2], strict=True))
            for key in container.keys() - before.keys():
                del container[key]
            for key, value in before.items():
                container[key] = value
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(state)


class Elements(NamedTuple):
    array: np.ndarray[Any, Any]

    def read(self) -> Any:
        return self.array.copy()

    def has(self, state: Any) -> bool:
        """Also true of an array that cannot be given that state again."""
        can_write = self.array.flags.writeable and self.array.shape == state.shape
        return not can_write or self.array.tobytes() == state.tobytes()

    def write(self, state: Any) -> None:
        self.array[...] = state


class Unclaimed(NamedTuple):
    """Contents that the code does not write by name, so a change may be another thread's."""

    contents: Place

    def read(self) -> Any:
        return self.contents.read()

    def has(self, state: Any) -> bool:
        return self.contents.has(state)

    def write(self, state: Any) -> None:
        # Taking back another thread's change would lose it. Leaving the function's would repeat it.
        if threading.active_count() > 1:
            what = "a container or an array that a thread or an alias changes during a trace"
            raise ChangedArrayError(*unsupported(what, "pass it as an argument").args)
        self.contents.write(state)


class Start:
    """The state of some places when a call began."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._states = [(place, place.read()) for place in places]
        self._has_run = False
        self.spoilt: list[Any] = []  # arrays that a run changed after its graph had read them

    def rewind(self) -> None:
        """Call before each run."""
        for place, state in self._states if self._has_run else ():
            if not place.has(state):
                place.write(state)
        self._has_run = True


def undoing_leaks(fn: Callable[..., Any], reachable: Collection[Any]) -> Callable[..., Any]:
    """`fn`, refused if it leaves a tracer where it would have left an array, as in a cache."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        saved = [(place, place.read()) for place in _containers(reachable)]
        try:
            return fn(*args, **kwargs)
        finally:
            changed = [(place, before) for place, before in saved if not place.has(before)]
            if any(_holds_tracer(_added(place, before)) for place, before in changed):
                for place, before in changed:  # all, since a flag elsewhere may vouch for the cache
                    place.write(before)
                raise unsupported("keeping a traced array")  # so the originals are traced instead

    return call


def _containers(objects: Collection[Any]) -> Iterator[Items]:
    for x in objects:
        globals_ = x.__globals__ if isinstance(x, FunctionType) else None
        candidates = (x, getattr(x, "__dict__", None), globals_)
        yield from (Items(each) for each in candidates if isinstance(each, list | deque | dict))


def _added(place: Items, before: list[Any]) -> list[Any]:
    old = set(map(id, before))
    return [x for x in place.read() if id(x) not in old]


def _holds_tracer(tree: Any) -> bool:
    return bool(trees.flatten(tree, lambda x: isinstance(x, Tracer))[0])
