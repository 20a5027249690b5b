"""Nested tuples, lists and dicts as a flat list of leaves and a hashable outline."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]  # of a dict
    children: tuple["Outline", ...]


class Fixed(NamedTuple):
    """A value that is part of the outline itself, such as None or a string."""

    value: Any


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


def unflatten(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    if isinstance(outline, Fixed):
        return outline.value
    children = [unflatten(child, leaves) for child in outline.children]
    if outline.kind is dict:
        return dict(zip(outline.keys, children, strict=True))
    return getattr(outline.kind, "_make", outline.kind)(children)  # _make: a named tuple
