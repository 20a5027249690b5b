"""Nested tuples, lists and dicts as a flat list of leaves and a hashable outline."""

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

_VALUES = (bool, int, float, complex, str, bytes, range)


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]  # of a dict
    children: tuple["Outline", ...]


class Fixed(NamedTuple):
    """A value that is part of the outline itself, such as None or a string.

    Two are equal only if no code could tell their values apart: not 1 and True, nor 0.0 and -0.0,
    nor two objects of which either may yet change. So the value need not be hashable.
    """

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and _essence(self.value) == _essence(other.value)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_essence(self.value))


def _essence(x: Any) -> object:
    kind = type(x)
    if kind in _VALUES or issubclass(kind, np.generic):
        return kind, repr(x)
    if issubclass(kind, np.dtype):
        return kind, x
    parts: Any
    if kind is tuple or kind is frozenset:
        parts = x
    elif kind is slice:
        parts = x.start, x.stop, x.step
    elif kind is types.MethodType:
        parts = x.__func__, x.__self__
    elif getattr(vars(kind).get("__dataclass_params__"), "frozen", False):
        parts = (getattr(x, field.name, None) for field in dataclasses.fields(x))
    else:
        return id(x)
    return kind, *map(_essence, parts)


Outline: TypeAlias = Branch | Fixed | None  # None marks a leaf


def flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Outline]:
    leaves: list[Any] = []

    def outline(item: Any) -> Outline:
        if is_leaf(item):
            leaves.append(item)
            return None
        if isinstance(item, dict):
            return Branch(dict, tuple(item), tuple(map(outline, item.values())))
        if isinstance(item, tuple | list):
            return Branch(type(item), (), tuple(map(outline, item)))
        return Fixed(item)

    return leaves, outline(tree)


def with_leaves(outline: Outline, leaves: Iterator[Any]) -> Any:
    """The outline with these in the places of its leaves."""
    if isinstance(outline, Branch):
        children = tuple([with_leaves(child, leaves) for child in outline.children])
        return Branch(outline.kind, outline.keys, children)
    return next(leaves) if outline is None else outline


def unflatten(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    if isinstance(outline, Fixed):
        return outline.value
    children = [unflatten(child, leaves) for child in outline.children]
    if outline.kind is dict:
        return dict(zip(outline.keys, children, strict=True))
    return getattr(outline.kind, "_make", outline.kind)(children)  # _make: a named tuple
