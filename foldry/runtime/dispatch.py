"""From a call's arguments to its prepared launch, with no Python code run when the call repeats."""

import operator
import sys
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from foldry.core import trees
from foldry.core.trees import Branch, Fixed, Structure
from foldry.runtime import arrays
from foldry.runtime.native import calls, cpython, signatures
from foldry.runtime.native.signatures import Context, Entry, Family

T = TypeVar("T")

MOST_SIGNATURES = 512  # remembered by each function; an older one is planned again, not compiled

_adopters: dict[type, Callable[[Any], Any] | None] = {}
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()
# `_dispatch` as a graph break, or `torch.compile` would trace the compiler. It warns of a cache.
_outside_dynamo: list[Callable[..., Any]] = []


class Prepared(NamedTuple):
    call: Callable[..., Any]
    inputs: tuple[int, ...]  # the leaves that it takes, adopted
    fixed: tuple[int, ...]  # the numbers among the leaves whose values it was made for
    holds: Callable[[], bool] | None = None  # whether it is still right


class Memo(Generic[T]):
    """A bounded table whose entries may also depend on the values of some of a call's leaves."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[tuple[int, ...], T]] = {}

    def get(self, key: Hashable, leaves: Sequence[Any] = ()) -> T | None:
        entry = self._entries.get(key)
        if entry is not None and entry[0]:
            entry = self._entries.get((key, _values(leaves, entry[0])))
        return None if entry is None else entry[1]

    def put(
        self, key: Hashable, value: T, leaves: Sequence[Any] = (), fixed: tuple[int, ...] = ()
    ) -> None:
        if len(self._entries) >= MOST_SIGNATURES:
            self._entries = dict(list(self._entries.copy().items())[MOST_SIGNATURES // 2 :])
        self._entries[key] = fixed, value
        if fixed:
            self._entries[key, _values(leaves, fixed)] = (), value


def _values(leaves: Sequence[Any], fixed: Sequence[int]) -> str:
    return repr([(number, leaves[number]) for number in fixed])  # tells 0.0 from -0.0; NaN is NaN


def sort_leaves(
    expected: Structure, given: Structure, leaves: Sequence[Any]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Which leaves `expected` takes, in its order, and which it has as fixed values.

    None if the two structures differ in more than the order of their dicts.
    """
    inputs: list[int] = []
    fixed: list[int] = []

    numbered = trees.with_leaves(given, iter(range(len(leaves))))
    agrees = _agree(expected, numbered, leaves, inputs, fixed)
    return (tuple(inputs), tuple(fixed)) if agrees else None


def _agree(
    a: Structure, b: Any, leaves: Sequence[Any], inputs: list[int], fixed: list[int]
) -> bool:
    if isinstance(b, int):
        (inputs if a is None else fixed).append(b)
        return a is None or a == Fixed(leaves[b])
    if not isinstance(a, Branch) or not isinstance(b, Branch):
        return bool(a == b)
    if set(a.keys) != set(b.keys) or len(a.children) != len(b.children):
        return False
    named = dict(zip(b.keys, b.children, strict=False))
    pairs = zip(a.children, map(named.get, a.keys) if named else b.children, strict=True)
    return all(_agree(x, y, leaves, inputs, fixed) for x, y in pairs)


def fixed_leaves(
    expected: Structure, given: Structure, leaves: Sequence[Any]
) -> tuple[int, ...] | None:
    """The second half of `sort_leaves`, for a call whose dicts are in the order traced."""
    sorted_leaves = sort_leaves(expected, given, leaves)
    return None if sorted_leaves is None else sorted_leaves[1]


def forget_launches() -> None:
    """Have every function plan its next call again, as it must once a schedule has been tuned."""
    for dispatcher in list(_dispatchers):
        dispatcher._forget()


class Dispatcher(ABC):
    """A callable that prepares a launch for each kind of arguments, and remembers it."""

    # While this is not None, even a repeated call reaches `_dispatch`.
    _bypass: ContextVar[Any] = ContextVar("never set", default=None)

    def __init__(self) -> None:
        self._prepared = Memo[Prepared]()
        self._shortcuts: _Shortcuts | None = None
        _dispatchers.add(self)

    @abstractmethod
    def _prepare(self, structure: Structure, leaves: list[Any], adopted: list[Any]) -> Prepared:
        """For arguments of a kind that has not been seen, or whose launch no longer holds."""

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Once a call has repeated, a native function hides this and comes here only on a miss."""
        if "torch._dynamo" not in sys.modules:
            return self._dispatch(args, kwargs)
        if not _outside_dynamo:
            _outside_dynamo.append(sys.modules["torch"].compiler.disable(_dispatch))
        return _outside_dynamo[0](self, args, kwargs)

    if TYPE_CHECKING:
        __call__ = _call
    else:  # a method would be a Python frame, which is a third of the cost of a small call
        __call__ = property(operator.attrgetter("_call"))

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Subclasses extend this to turn arguments that only they understand into others."""
        return (self._shortcuts.retry if self._shortcuts else self._resolve)(*args, **kwargs)

    def _resolve(self, /, *args: Any, **kwargs: Any) -> Any:
        """For the calls that native code does not know."""
        return self._launch(args, kwargs, *trees.flatten((args, kwargs), arrays.is_leaf))

    def _launch(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any], structure: Structure
    ) -> Any:
        adopted = list(map(arrays.adopt, leaves))
        key = (structure, *map(type, leaves), *map(arrays.signature, adopted))
        prepared = self._prepared.get(key, leaves)
        if prepared is None or (prepared.holds and not prepared.holds()):
            prepared = self._prepare(structure, leaves, adopted)
            self._prepared.put(key, prepared, leaves, prepared.fixed)
        elif cpython.layouts_hold() and all(
            x is y or type(x) is not np.ndarray for x, y in zip(leaves, adopted, strict=True)
        ):
            if (shortcuts := self._shortcuts) is None:
                shortcuts = self._shortcuts = _Shortcuts(self)
                vars(self)["_call"] = shortcuts.call
            shortcuts.add(args, kwargs, leaves, prepared, keep=key)
        return prepared.call(*map(adopted.__getitem__, prepared.inputs))

    def _forget(self) -> None:
        self._prepared = Memo[Prepared]()
        if self._shortcuts is not None:
            self._shortcuts.clear()


def _dispatch(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return dispatcher._dispatch(args, kwargs)


class _Shortcuts:
    """The table in which native code finds the calls that have repeated."""

    def __init__(self, owner: Dispatcher) -> None:
        self._families: dict[bytes, Family] = {}
        self._count = 0
        in_python = types.MethodType(Dispatcher._call, owner)
        context = Context(self._families, _adopters, in_python, owner._bypass)
        self.call = calls.builtin(signatures.CALL, context)
        self.retry = calls.builtin(signatures.CALL, context._replace(otherwise=owner._resolve))
        self._encode = calls.builtin(signatures.ENCODE, context)

    def add(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        leaves: list[Any],
        prepared: Prepared,
        keep: object,
    ) -> None:
        for x in leaves:
            if isinstance(x, tuple | list | dict):
                return  # an array-like that would be encoded as a container
            _adopters[type(x)] = None if arrays.is_number(x) else arrays.adopter(x)
        bits = b"".join(np.asarray(leaves[number]).tobytes() for number in prepared.fixed)
        signature = self._encode(*args, **kwargs)
        if signature is None or len(bits) != 8 * len(prepared.fixed):
            return
        if self._count >= MOST_SIGNATURES:
            self.clear()
        self._count += 1
        fixed = calls.pack(prepared.fixed)
        family = self._families.get(signature)
        if family is None or family.fixed != fixed:
            family = self._families[signature] = Family(fixed, {})
        inputs = calls.pack(prepared.inputs)
        family.entries[bits] = Entry(prepared.call, inputs, prepared.holds, keep)

    def clear(self) -> None:
        self._families.clear()
        self._count = 0
