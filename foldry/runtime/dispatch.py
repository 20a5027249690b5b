"""From a call's arguments to its prepared launch, in one native comparison when the call repeats."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from foldry import trees
from foldry.runtime import arrays, native
from foldry.runtime.arrays import DeviceArray
from foldry.trees import Branch, Fixed, Outline

T = TypeVar("T")

MOST_SIGNATURES = 512  # remembered by each function; an older one is planned again, not compiled
_RECENT = 4
_KEYWORDS = object()
_UNCHANGING = (type(None), bool, int, float, str, type, np.dtype, np.generic)


class Prepared(NamedTuple):
    call: Callable[..., Any]  # takes the leaves that are not fixed, adopted
    fixed: tuple[int, ...]  # the numbers among the leaves whose values it was made for
    holds: Callable[[], bool] | None = None  # whether it is still right


class Memo(Generic[T]):
    """A bounded table whose entries may also depend on the values of some of a call's leaves."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, leaves: Sequence[Any]) -> T | None:
        entry = self._entries.get(key)
        if entry is not None and entry[0]:
            entry = self._entries.get((key, _values(leaves, entry[0])))
        return None if entry is None else entry[1]

    def put(self, key: Hashable, leaves: Sequence[Any], fixed: tuple[int, ...], value: T) -> None:
        if len(self._entries) >= MOST_SIGNATURES:
            self._entries = dict(list(self._entries.items())[MOST_SIGNATURES // 2 :])
        self._entries[key] = fixed, value
        if fixed:
            self._entries[key, _values(leaves, fixed)] = (), value


def _values(leaves: Sequence[Any], fixed: Sequence[int]) -> str:
    return repr([(number, leaves[number]) for number in fixed])  # tells 0.0 from -0.0; NaN is NaN


def fixed_leaves(
    expected: Outline, given: Outline, leaves: Sequence[Any]
) -> tuple[int, ...] | None:
    """Which of the leaves `expected` has as fixed values; None if the two do not agree."""
    fixed: list[int] = []
    numbers = iter(range(len(leaves)))

    def agree(a: Outline, b: Outline) -> bool:
        if b is None:
            number = next(numbers)
            if isinstance(a, Fixed):
                fixed.append(number)
                return repr(a.value) == repr(leaves[number])
        if isinstance(a, Branch) and isinstance(b, Branch):
            alike = a.keys == b.keys and len(a.children) == len(b.children)
            return alike and all(map(agree, a.children, b.children))
        return a == b

    return tuple(fixed) if agree(expected, given) else None


_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


def forget_launches() -> None:
    """Have every function plan its next call again, as it must once a schedule has been tuned."""
    for dispatcher in list(_dispatchers):
        dispatcher._forget()


class Dispatcher(ABC):
    def __init__(self) -> None:
        Dispatcher._forget(self)
        _dispatchers.add(self)

    def _forget(self) -> None:
        self._recent: tuple[tuple[Callable[..., bool], Any, Callable[..., Any]], ...] = ()
        self._prepared = Memo[Prepared]()

    @abstractmethod
    def _prepare(self, outline: Outline, leaves: list[Any], adopted: list[Any]) -> Prepared:
        """For arguments of a kind that has not been seen, or whose launch no longer holds."""

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every call that is not just like a recent one."""
        leaves, outline = trees.flatten((args, kwargs), arrays.is_leaf)
        adopted = list(map(arrays.adopt, leaves))
        key = (outline, *map(type, leaves), *map(_signature, adopted))
        try:
            prepared = self._prepared.get(key, leaves)
        except TypeError as error:
            raise TypeError(
                f"an argument that is not an array or a number must be hashable: {error}"
            ) from None
        if prepared is None or (prepared.holds and not prepared.holds()):
            prepared = self._prepare(outline, leaves, adopted)
            self._prepared.put(key, leaves, prepared.fixed, prepared)
        elif all(a is b for a, b in zip(leaves, adopted, strict=True)):
            self._remember(prepared, _flat(args, kwargs))
        if prepared.fixed:
            adopted = [x for number, x in enumerate(adopted) if number not in prepared.fixed]
        return prepared.call(*adopted)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        flat = (*args, _KEYWORDS, *kwargs, *kwargs.values()) if kwargs else args  # _flat, inlined
        for matches, holds, call in self._recent:
            if matches(*flat) and (holds is None or holds()):
                return call(*flat)
        return self._dispatch(args, kwargs)

    def _remember(self, prepared: Prepared, flat: tuple[Any, ...]) -> None:
        """Have the next such call recognised natively, if no argument can change under its identity."""
        inputs, leaf = [], 0
        for place, x in enumerate(flat):
            if arrays.is_leaf(x):
                inputs += [] if leaf in prepared.fixed else [place]
                leaf += 1
            elif type(x) is tuple and all(type(item) is int for item in x):
                if not set(range(leaf, leaf := leaf + len(x))) <= set(prepared.fixed):
                    return
            elif x is not _KEYWORDS and not isinstance(x, _UNCHANGING):
                return
        if any(type(flat[place]) is int for place in inputs):
            return  # its size decides whether it fits in a word
        call = launch = prepared.call
        if inputs == [0] != list(range(len(flat))):
            call = lambda first, *_: launch(first)  # noqa: E731
        elif len(inputs) != len(flat):
            call = lambda *flat: launch(*[flat[place] for place in inputs])  # noqa: E731
        matches = native.matcher(flat, [place in inputs for place in range(len(flat))])
        self._recent = ((matches, prepared.holds, call), *self._recent[: _RECENT - 1])


def _flat(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return (*args, _KEYWORDS, *kwargs, *kwargs.values()) if kwargs else args


def _signature(x: Any) -> Hashable:
    if type(x) is np.ndarray:
        return x.shape, x.strides, x.dtype
    if type(x) is DeviceArray:
        return x.layout, x.device
    return type(x) is int and x.bit_length() < 64
