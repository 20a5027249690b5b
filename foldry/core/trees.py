"""Nested tuples, lists and dicts as a flat list of leaves and a hashable structure."""

import dataclasses
import functools
import types
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

_VALUES = (bool, int, float, complex, str, bytes, range)
_DICTS = (dict, OrderedDict, Counter)


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]  # of a dict
    children: tuple["Structure", ...]


class Fixed(NamedTuple):
    """A value that is part of the structure itself, such as None or a string.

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


class _Weak(weakref.ref[Any]):
    address: int


def _essence(x: Any) -> object:
    kind = type(x)
    if kind is _Weak:
        return x.address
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


Structure: TypeAlias = Branch | Fixed | None  # None marks a leaf


def flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _structure(tree, is_leaf, leaves)


def _structure(item: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Structure:
    """Not a closure: one that calls itself is a cycle, and would keep the leaves alive."""
    if is_leaf(item):
        leaves.append(item)
        return None
    if isinstance(item, dict):  # a subclass may compute its values
        children = tuple([_structure(item[key], is_leaf, leaves) for key in item])
        return Branch(_kind_of_dict(item), tuple(item), children)
    if isinstance(item, tuple | list):
        return Branch(type(item), (), tuple([_structure(x, is_leaf, leaves) for x in item]))
    return Fixed(item)


def is_copied_whole(item: Any) -> bool:
    """Whether every container with this one's structure behaves as it does."""
    if not isinstance(item, dict):
        return True
    is_plain = type(item) in _DICTS or _factory(item) is not None
    return is_plain and {str, int}.issuperset(map(type, item))  # a structure takes 1.0 for 1


def _kind_of_dict(item: dict[Any, Any]) -> type:
    if type(item) in _DICTS:
        return type(item)
    return _defaulting_to(factory) if (factory := _factory(item)) else dict


@functools.lru_cache(maxsize=256)
def _defaulting_to(factory: Callable[[], Any]) -> type:
    """A type for each default, so that structures tell them apart."""

    def new(kind: type, items: dict[Any, Any]) -> Any:
        return defaultdict(factory, items)

    return type("defaultdict", (dict,), {"__new__": new})


def _factory(item: dict[Any, Any]) -> Callable[[], Any] | None:
    """That of a defaultdict, if it reads nothing that could change: `float`, or `lambda: 1.0`."""
    factory = item.default_factory if type(item) is defaultdict else None
    if isinstance(factory, types.FunctionType):
        code = factory.__code__
        reads = code.co_names or code.co_freevars or code.co_varnames
        return None if reads or types.CodeType in map(type, code.co_consts) else factory
    return factory if type(factory) is type and factory.__module__ == "builtins" else None


def is_held_weakly(x: Any) -> bool:
    return bool(type(x).__weakrefoffset__) and _essence(x) == id(x)


def weakened(structure: Structure, on_death: Callable[[Any], None]) -> Structure:
    """An equal structure that does not keep alive the objects that it knows by their identity."""

    def weak(x: Any) -> Any:
        if not is_held_weakly(x):
            return x
        reference = _Weak(x, on_death)
        reference.address = id(x)
        return reference

    return _with_fixed(structure, weak)


def strengthened(structure: Structure) -> Structure:
    return _with_fixed(structure, lambda x: x() if type(x) is _Weak else x)


def _with_fixed(structure: Structure, change: Callable[[Any], Any]) -> Structure:
    if isinstance(structure, Branch):
        return structure._replace(
            children=tuple([_with_fixed(x, change) for x in structure.children])
        )
    return None if structure is None else Fixed(change(structure.value))


def with_leaves(structure: Structure, leaves: Iterator[Any]) -> Any:
    """The structure with these in the places of its leaves."""
    if isinstance(structure, Branch):
        children = tuple([with_leaves(child, leaves) for child in structure.children])
        return Branch(structure.kind, structure.keys, children)
    return next(leaves) if structure is None else structure


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Fixed):
        return structure.value
    children = [unflatten(child, leaves) for child in structure.children]
    kind: Any = structure.kind
    if issubclass(structure.kind, dict):
        return kind(dict(zip(structure.keys, children, strict=True)))
    return getattr(kind, "_make", kind)(children)  # _make: a named tuple
