"""Which operations may run code that nobody has seen, and so may write to any array."""

import enum
import functools
import inspect
import operator
import threading
import types
import typing
import warnings
from collections import namedtuple
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy._core.umath import _extobj_contextvar

from foldry.errors import package_of
from foldry.frontend.numpy_ops.stand_ins import has_traced_form

error_state: Any = _extobj_contextvar  # what `np.errstate` sets, and quicker than `np.geterr`

ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range})
CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_EMPTIES: tuple[Any, ...] = ((), [], {}, {}.values(), {}.items(), set(), "", range(0))
_ITERATORS = {type(iter(x)) for x in _EMPTIES}
_VIEWS = {type({}.keys()), type({}.values()), type({}.items())}
_INERT = (slice, type, types.ModuleType, np.generic, np.dtype, np.finfo, np.iinfo, np.errstate)
_INERT_TOO = (
    BaseException,
    enum.Enum,
    warnings.catch_warnings,
    np.random.Generator,
    np.random.RandomState,
)
_TRUSTED = {"builtins", "_operator", "math", "cmath", "time", "numpy", "warnings", "_warnings"}
_ON_ANYTHING = set(map(id, (type, isinstance, issubclass, callable, id, operator.is_, typing.cast)))
_ON_CONTAINERS = set(map(id, (len, operator.getitem, operator.setitem, operator.delitem)))
_WRITING_FILES = ("open", "save", "savez", "savetxt", "tofile", "dump", "memmap", "open_memmap")
_CACHED = type(functools.cache(len))  # its author has declared it pure
_PLAIN_DESCRIPTORS = (
    types.FunctionType, types.MemberDescriptorType, types.GetSetDescriptorType, staticmethod,
    types.MethodDescriptorType, classmethod, type(vars(namedtuple("_", "x"))["x"]),
)  # fmt: skip
_PLAIN_OWNERS = (object, type, types.SimpleNamespace, types.MethodType, functools.partial, tuple)
_MOST_ITEMS = 64  # looking further would cost more than assuming the worst


def raises_on_errors() -> bool:
    """Whether `np.errstate` asks for more than a warning. Kernels report no such errors."""
    return _raises(error_state.get())


@functools.lru_cache(maxsize=16)
def _raises(state: object) -> bool:
    """NumPy replaces its state whenever a setting changes."""
    return not {"ignore", "warn"}.issuperset(np.geterr().values())


def is_inert(x: Any) -> bool:
    """Whether testing, iterating or entering it runs only the interpreter's code or NumPy's."""
    kind = type(x)
    if kind in (np.ndarray, np.memmap):
        return not x.dtype.hasobject
    if kind in ATOMS or kind in CONTAINERS or kind in _ITERATORS or kind in _VIEWS:
        return True
    return issubclass(kind, _INERT + _INERT_TOO)


def is_default(kind: type, method: str) -> bool:
    """Whether the class leaves that special method to the interpreter."""
    return any(getattr(kind, method) is getattr(plain, method) for plain in _PLAIN_OWNERS)


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading it is a mere look-up."""
    kind, missing = type(owner), object()
    if kind is types.ModuleType:
        return True
    if not is_default(kind, "__getattribute__"):
        return False
    found = inspect.getattr_static(owner, name, missing)
    if found is missing:
        return not hasattr(kind, "__getattr__")
    return type(found) in _PLAIN_DESCRIPTORS or not hasattr(type(found), "__get__")


def reached_by(fn: Any, values: Sequence[Any]) -> list[Any] | None:
    """The arrays that this call could write to, or None if that could be any."""
    owner, found = values[0] if values else None, list[Any]()
    if getattr(fn, "__name__", None) in _WRITING_FILES:  # which an array may map
        return None
    if id(fn) in _ON_ANYTHING:
        return found
    if (fn is getattr or fn is hasattr or fn is setattr) and len(values) > 1:
        if type(owner) is np.ndarray:
            return [owner] * (fn is setattr)
        is_plain = (
            is_inert(owner)
            or type(owner) is threading.local
            or is_plain_attribute(owner, values[1])
        )
        return (
            found
            if is_plain and (fn is not setattr or is_default(type(owner), "__setattr__"))
            else None
        )
    if type(owner) in CONTAINERS and id(fn) in _ON_CONTAINERS:
        return found if _collect(values[1:2], []) else None
    if type(fn) is types.BuiltinMethodType and type(fn.__self__) is not types.ModuleType:
        is_lookup = type(fn.__self__) in CONTAINERS and fn.__name__ in ("append", "get", "items")
        return found if is_lookup or _collect((fn.__self__, *values), found) else None
    is_pythons = type(fn) is np.ufunc and all("O" in loop for loop in fn.types)  # of frompyfunc
    is_trusted = package_of(fn) in _TRUSTED or has_traced_form(fn) or type(fn) is _CACHED
    return found if is_trusted and not is_pythons and _collect(values, found) else None


def _collect(values: Iterable[Any], found: list[Any], depth: int = 0) -> bool:
    """Adds the arrays among the values, unless something there is not inert."""
    for x in values:
        if not is_inert(x) or type(x) in _ITERATORS or type(x) in _VIEWS:
            return False
        if isinstance(x, np.ndarray):
            found.append(x)
        elif type(x) in CONTAINERS:
            items = x.values() if type(x) is dict else x
            if len(x) > _MOST_ITEMS or depth > 2 or not _collect(items, found, depth + 1):
                return False
    return True
