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

from foldry.core import dtypes
from foldry.core.errors import package_of
from foldry.frontend.numpy_ops.stand_ins import has_traced_form

error_state: Any = _extobj_contextvar  # what `np.errstate` sets, and quicker than `np.geterr`

ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range})
CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_EMPTIES: tuple[Any, ...] = ((), [], {}, {}.values(), {}.items(), set(), "", range(0))
_ITERATORS = {type(iter(x)) for x in _EMPTIES}
_VIEWS = {type({}.keys()), type({}.values()), type({}.items())}
_NUMPYS = {kind for dtype in dtypes.SUPPORTED for kind in (type(dtype), dtype.type)}
# Operations among these run no code of anyone's, and reach no array.
PLAIN = frozenset({*ATOMS, *CONTAINERS, *_ITERATORS, *_NUMPYS, slice, type, types.ModuleType})
_INERT = (
    type, np.generic, np.dtype, np.finfo, np.iinfo, np.errstate, np.random.Generator,
    np.random.RandomState, BaseException, enum.Enum, warnings.catch_warnings,
)  # fmt: skip
_TRUSTED = {"builtins", "_operator", "math", "cmath", "time", "numpy", "warnings", "_warnings"}
ON_ANYTHING = set(map(id, (type, isinstance, issubclass, callable, id, operator.is_, typing.cast)))
_ON_CONTAINERS = set(map(id, (len, operator.getitem, operator.setitem, operator.delitem)))
_WRITING_FILES = ("open", "save", "savez", "savetxt", "tofile", "dump", "memmap", "open_memmap")
_CACHED = type(functools.cache(len))
_PLAIN_DESCRIPTORS = (
    types.FunctionType, types.MemberDescriptorType, types.GetSetDescriptorType, staticmethod,
    types.MethodDescriptorType, classmethod, type(vars(namedtuple("_", "x"))["x"]),
)  # fmt: skip
_PLAIN_OWNERS = (object, type, types.SimpleNamespace, types.MethodType, functools.partial, tuple)
_DEFAULTS = {
    id(getattr(x, name)) for x in _PLAIN_OWNERS for name in ("__getattribute__", "__setattr__")
}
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
    is_record = kind is np.void  # which may be a view
    return kind in PLAIN or kind in _VIEWS or (issubclass(kind, _INERT) and not is_record)


def is_default(kind: type, method: str) -> bool:
    """Whether the class leaves that special method to the interpreter."""
    return id(getattr(kind, method)) in _DEFAULTS


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading it is a mere look-up."""
    kind, missing = type(owner), object()
    if kind is types.ModuleType:  # these two only import their parts on demand
        is_computed = name not in vars(owner) and "__getattr__" in vars(owner)
        return not is_computed or owner.__name__ in ("numpy", "scipy")
    if not is_default(kind, "__getattribute__"):
        return False
    found = next((vars(cls)[name] for cls in kind.__mro__ if name in vars(cls)), missing)
    if found is missing and not hasattr(kind, "__getattr__") and not issubclass(kind, type):
        return True
    found = (
        found if type(found) in _PLAIN_DESCRIPTORS else inspect.getattr_static(owner, name, missing)
    )
    if found is missing:
        return not hasattr(kind, "__getattr__")
    return type(found) in _PLAIN_DESCRIPTORS or not hasattr(type(found), "__get__")


def reached_by(fn: Any, values: Sequence[Any]) -> list[Any] | None:
    """The arrays that this call could write to, or None if that could be any."""
    owner, name = values[0] if values else None, getattr(fn, "__name__", None)
    if id(fn) in ON_ANYTHING:
        return []
    if (fn is getattr or fn is hasattr or fn is setattr) and len(values) > 1:
        if type(owner) is np.ndarray:
            return [owner] * (fn is setattr)
        if fn is setattr and not is_default(type(owner), "__setattr__"):
            return None
        is_plain = is_inert(owner) or type(owner) is threading.local
        return [] if is_plain or is_plain_attribute(owner, values[1]) else None
    if _is_bound(fn):
        if type(fn.__self__) in CONTAINERS and name in ("append", "get", "items"):
            return []
        values = (fn.__self__, *values)
    if type(owner) in CONTAINERS and id(fn) in _ON_CONTAINERS:
        values = values[1:2]
    found: list[Any] = []
    return found if _is_trusted(fn, values) and _collect(values, found) else None


def _is_trusted(fn: Any, values: Sequence[Any]) -> bool:
    """Whether it touches no array but those that it is given."""
    if type(fn) is _CACHED:  # as libraries' tests of types are
        return any(isinstance(x, type | types.ModuleType) for x in values)
    if type(fn) is np.ufunc:
        return not all("O" in loop for loop in fn.types)  # as one from `frompyfunc` has
    if getattr(fn, "__name__", None) in _WRITING_FILES:  # which an array may map
        return False
    return _is_bound(fn) or package_of(fn) in _TRUSTED or has_traced_form(fn)


def _is_bound(fn: Any) -> bool:
    is_builtin = type(fn) in (types.BuiltinMethodType, types.MethodWrapperType)
    return is_builtin and fn.__self__ is not None and type(fn.__self__) is not types.ModuleType


def _collect(values: Iterable[Any], found: list[Any], depth: int = 0) -> bool:
    """Adds the arrays among the values, unless something there is not inert."""
    for x in values:
        if type(x) in ATOMS:
            continue
        if not is_inert(x) or type(x) in _ITERATORS or type(x) in _VIEWS:
            return False
        if isinstance(x, np.ndarray):
            found.append(x)
        elif type(x) in CONTAINERS:
            items = x.values() if type(x) is dict else x
            if len(x) > _MOST_ITEMS or depth > 2 or not _collect(items, found, depth + 1):
                return False
    return True
