"""Noticing when something that a function reads from its surroundings has changed."""

import contextlib
import ctypes
import functools
import inspect
import mmap
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from foldry.errors import is_library_file
from foldry.frontend.tracing.bytecode import instructions, may_write, rebound, written
from foldry.frontend.tracing.lifting import Holders, with_lifted_names
from foldry.frontend.tracing.undoing import (
    Attribute,
    Elements,
    Items,
    Key,
    Place,
    Unclaimed,
    undoing_leaks,
)
from foldry.runtime.arrays import is_array

_WATCHED_BYTES = 256 * 1024  # arrays up to this size are copied, to notice when they change
_MAX_OBJECTS = 20_000  # past this many, checking costs more than tracing again
_IMMUTABLE = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)
_VOLATILE_MODULES = ("numpy.random.", "random.", "secrets.", "time.", "datetime.", "uuid.")
_OPAQUE = (Iterator, random.Random, MutableMapping, MutableSequence, types.MappingProxyType)
_BUFFERS = (memoryview, mmap.mmap, ctypes.Array)
_ARRAY_PROTOCOLS = (
    "__array__",
    "__array_interface__",
    "__array_struct__",
    "__cuda_array_interface__",
)
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
# Code that uses these can read attributes without naming them.
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_REBINDING = {"setattr", "delattr"}
_COUNT = "the number of attributes"
# Methods that do not run when an instance is computed with.
_IDLE_METHODS = {"__init__", "__post_init__", "__new__", "__repr__", "__str__", "__eq__"}
_IDLE_METHODS |= {"__hash__", "__setattr__", "__delattr__"}


class Guards:
    """What `fn` can reach by name, as it is now. `others` are objects that it will be handed.

    `holds()` tells whether a graph traced now would still be right, and is compiled to a single
    expression since it runs on every call. `trivial` is true if there is nothing to check, and
    `volatile` if `holds()` never can be. `writable` has what `fn` both reads and may change.

    An array too large to watch makes it volatile, since NumPy may have computed with it unseen.
    With `lifts`, those that only `fn` itself names are left unwatched, and so are those that it
    reaches only through its arguments' attributes. What is traced must then be `lifting(fn)`.
    """

    __slots__ = ("_holders", "_lifted", "_reachable", "holds", "trivial", "volatile", "writable")

    def __init__(self, fn: Callable[..., Any], *others: Any, lifts: bool = False) -> None:
        survey = _Survey(fn, others, lifts)
        self._holders = None
        if lifts and survey.is_volatile and (found := _survey_through_holders(fn, others)):
            survey, self._holders = found
        self.writable = survey.writable()
        self._lifted = {} if survey.is_volatile else survey.lifted
        self._reachable = list(survey.seen.values()) if self._lifted or self._holders else []
        conditions = ["False"] if survey.is_volatile else survey.conditions
        source = (
            "def holds():\n"
            f"    try: return {' and '.join(conditions) or 'True'}\n"
            "    except (KeyError, ValueError, AttributeError): return False  # now unbound\n"
        )
        scope = {} if survey.is_volatile else survey.scope
        exec(source, scope)
        self.holds: Callable[[], bool] = scope["holds"]
        self.trivial, self.volatile = not conditions, survey.is_volatile

    def expire_if_broken(self) -> None:
        """Call after a trace. One that changed what it read must run again, even on equal state."""
        if not self.holds():
            self.holds = lambda: False

    def lifting(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` with tracers for the unwatched arrays; itself, if there are none."""
        if not self._lifted and not self._holders:
            return fn
        fn = with_lifted_names(fn, self._lifted) if self._lifted else fn
        return undoing_leaks(self._holders.lifting(fn) if self._holders else fn, self._reachable)


def writable_by(fn: Callable[..., Any], *others: Any) -> list[Place]:
    """`Guards.writable`, for a trace that is not to be guarded."""
    return _Survey(fn, others, lifts=False).writable()


def _survey_through_holders(
    fn: Callable[..., Any], others: tuple[Any, ...]
) -> "tuple[_Survey, Holders] | None":
    """A survey that leaves large arrays unwatched, if copying their holders hides them all."""
    survey = _Survey(fn, others, lifts=True, holds_arrays=True)
    if survey.is_volatile or not survey.held:
        return None
    holders = Holders(survey.held, survey.seen)
    (copy, copies), _ = holders.replaced((fn, others), lambda array: None)
    return None if _Survey(copy, copies, lifts=True).is_volatile else (survey, holders)


class _Survey:
    """A walk over what is reachable, which writes a condition for each binding that it follows.

    Any attribute name in the code may be meant for any object, so the walk goes on until neither
    new objects nor new names turn up.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        others: tuple[Any, ...],
        lifts: bool,
        holds_arrays: bool = False,
    ) -> None:
        self.conditions: list[str] = []
        self.scope: dict[str, Any] = {}  # the values that the conditions name
        self.is_volatile = False
        self.seen: dict[int, Any] = {}  # by id
        # Large arrays that are left unwatched: those that `fn` names, and the ids of any others.
        self.lifted: dict[str, Any] = {}
        self.held: set[int] = set()
        self._holds_arrays = holds_arrays
        # What the conditions are about, and what the code can do to those places.
        self._bindings: list[tuple[str, Place]] = []
        self._contents: dict[int, Place] = {}  # by id
        self._rebound: set[str] = set()
        self._written: set[str] = set()
        self._may_write = False
        self._names: set[str] = set()  # of the attributes that the code reads
        self._owners: list[tuple[Any, set[str]]] = []  # each with the attributes already followed
        self._pending = [fn, *others]
        # A function from an installed package has that package's globals to be watched.
        self._home = _package(getattr(inspect.unwrap(fn), "__module__", None))
        if lifts and isinstance(fn, types.FunctionType) and self._is_users(fn):
            self._lift_arrays(fn)
        while self._pending and len(self.seen) <= _MAX_OBJECTS:
            self._visit(self._pending.pop())
            if not self._pending:
                for owner, followed in self._owners:
                    self._follow_attributes(owner, followed)
        self.is_volatile |= len(self.seen) > _MAX_OBJECTS

    def writable(self) -> list[Place]:
        rebinds_any = not self._rebound.isdisjoint(_REBINDING)
        bindings = [place for name, place in self._bindings if rebinds_any or name in self._rebound]
        if not self._may_write:
            return bindings
        named = self._rebound | self._written
        pending, own = [place.read() for name, place in self._bindings if name in named], set()
        while pending:
            if (key := id(pending.pop())) in self._contents and key not in own:
                own.add(key)
                pending += items.read() if isinstance(items := self._contents[key], Items) else ()
        return bindings + [x if key in own else Unclaimed(x) for key, x in self._contents.items()]

    def _lift_arrays(self, fn: types.FunctionType) -> None:
        """Follow the function's own bindings, but not on to the large arrays that they hold."""
        self.lifted = _large_arrays_named_by(fn)
        if self.lifted:
            self._pending[0] = None  # not marked as seen: a call to itself would read the originals
            self._visit_function(fn)
        for x in self.lifted.values():
            del self._pending[[each is x for each in self._pending].index(True)]
            self._expect_layout(x)

    def _expect_layout(self, x: Any) -> None:
        self._expect("{0}.shape == {1} and {0}.dtype == {2}", x, x.shape, x.dtype)

    def _expect(self, template: str, *values: Any) -> None:
        names = [f"_{id(value)}" for value in values]
        self.scope.update(zip(names, values, strict=True))
        self.conditions.append(template.format(*names))

    def _bind(self, template: str, holder: Any, value: Any) -> None:
        self._expect(template + " is {}", holder, value)
        self._pending.append(value)

    def _bind_key(self, namespace: Any, name: str, place: Place | None = None) -> None:
        self._bindings.append((name, place or Key(namespace, name)))
        if name in namespace:
            self._bind(f"{{}}[{name!r}]", namespace, namespace[name])
        else:
            self._expect(f"{name!r} not in {{}}", namespace)

    def _is_users(self, x: Any) -> bool:
        """Whether a function, a class or a module is the user's own."""
        name = x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", "")
        if _package(name) == self._home and self._home not in ("foldry", "numpy", "builtins"):
            return True
        if isinstance(x, types.FunctionType):
            return not is_library_file(x.__code__.co_filename)
        module = x if isinstance(x, types.ModuleType) else sys.modules.get(name)
        filename = getattr(module, "__file__", None)
        return not is_library_file(filename) if filename else name not in sys.builtin_module_names

    def _visit(self, x: Any) -> None:
        if isinstance(x, _IMMUTABLE) or id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if self._holds_arrays and _is_large(x):
            self.held.add(id(x))
            self._expect_layout(x)
        elif _is_volatile(x):
            self.is_volatile = True
        elif isinstance(x, np.ndarray):
            self._expect("{0}.shape == {1} and {0}.tobytes() == {2}", x, x.shape, x.tobytes())
            self._contents[id(x)] = Elements(x)
        elif isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif isinstance(x, types.MethodType):
            self._pending += x.__func__, x.__self__
        elif isinstance(x, types.BuiltinMethodType):
            self._pending.append(x.__self__)
        elif isinstance(x, functools.partial):
            self._pending += x.func, x.args, x.keywords
        elif isinstance(x, property):
            self._pending.append(x.fget)
        elif isinstance(x, functools.cached_property):
            self._pending.append(x.func)
        elif isinstance(x, staticmethod | classmethod):
            self._pending.append(x.__func__)
        else:
            self._visit_items(x)
            self._pending.append(inspect.getattr_static(x, "__wrapped__", None))
            self._owners.append((x, set()))

    def _visit_function(self, fn: types.FunctionType) -> None:
        if not self._is_users(fn):
            self._pending.append(getattr(fn, "__wrapped__", None))
            return
        self._may_write |= may_write(fn.__code__)
        self._written |= written(fn.__code__)
        global_names = set()
        for instruction in instructions(fn.__code__):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                self.is_volatile |= _is_volatile_module(instruction.argval)
                self._pending.append(sys.modules.get(instruction.argval))
            elif instruction.opname in _ATTRIBUTE_READS:
                self._names.add(instruction.argval)
        self._names |= global_names & _REFLECTION
        self._rebound.update(rebound(fn.__code__), global_names & _REBINDING)
        for name in sorted(global_names):
            self._bind_key(fn.__globals__, name)
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self._bind_attribute(cell, "cell_contents", known_as=name)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, defaults):
                self._bind_attribute(fn, defaults)
        self._owners.append((fn, set()))

    def _visit_items(self, x: Any) -> None:
        if isinstance(x, tuple | frozenset):
            self._pending += x
        elif isinstance(x, list | set | deque | dict):
            self._contents[id(x)] = Items(x)
            for items in (x, x.values()) if isinstance(x, dict) else (x,):
                self._expect("{}({}, {})", _same_items, items, tuple(items))
                self._pending += items

    def _follow_attributes(self, owner: Any, followed: set[str]) -> None:
        if isinstance(owner, types.ModuleType) and not self._is_users(owner):
            # Libraries are taken not to change, but may lead to what does, such as numpy.random.
            found = (vars(owner).get(name) for name in self._names)
            self.is_volatile |= any(map(_is_volatile, found))
            self.is_volatile |= owner is np and "random" in self._names  # not imported until used
            return
        is_class = isinstance(owner, type)
        lineage = owner.__mro__ if is_class else type(owner).__mro__
        classes = list(filter(self._is_users, lineage))
        own = {} if is_class else getattr(owner, "__dict__", {})
        present = set(own).union(*map(vars, classes))
        if not self._names & _REFLECTION and not any("__getattr__" in vars(c) for c in lineage):
            present &= self._names | self._implicit_methods(lineage, is_class)
        elif _COUNT not in followed:  # it may have looked for an attribute that is not there yet
            followed.add(_COUNT)
            for namespace in (own, *map(vars, classes)):
                self._expect("len({}) == {}", namespace, len(namespace))
        for name in sorted(filter(str.isidentifier, present - followed)):
            followed.add(name)
            if not is_class and hasattr(owner, "__dict__"):
                self._bind_key(own, name)
            for cls in classes:
                if isinstance(vars(cls).get(name), types.MemberDescriptorType) and not is_class:
                    self._bind_attribute(owner, name)
                elif name in vars(cls):
                    self._bind_key(vars(cls), name, Attribute(cls, name))

    def _bind_attribute(self, holder: Any, name: str, known_as: str = "") -> None:
        self._bindings.append((known_as or name, Attribute(holder, name)))
        try:
            self._bind(f"{{}}.{name}", holder, getattr(holder, name))
        except (ValueError, AttributeError):  # an empty cell or slot may be filled at any time
            self.is_volatile = True

    def _implicit_methods(self, lineage: tuple[type, ...], is_class: bool) -> set[str]:
        """Methods that no user code names, since Python or a library base class calls them."""
        inherited = {name for cls in lineage if not self._is_users(cls) for name in vars(cls)}
        return {
            name
            for cls in filter(self._is_users, lineage)
            for name, value in vars(cls).items()
            if isinstance(value, types.FunctionType)
            and (name in inherited or name.startswith("__"))
            and (is_class or name not in _IDLE_METHODS)
        }


def _package(module_name: str | None) -> str:
    return (module_name or "builtins").partition(".")[0]


def _large_arrays_named_by(fn: types.FunctionType) -> dict[str, Any]:
    """By global or free name. Nothing, if a copy of the function would not behave the same."""
    code = fn.__code__
    named = {}
    for instruction in instructions(code):
        action, _, scope = instruction.opname.partition("_")
        name = instruction.argval
        if scope == "GLOBAL" or (scope == "DEREF" and name in code.co_freevars):
            if action != "LOAD" or (scope == "GLOBAL" and name in code.co_freevars):
                return {}
            named[name] = fn.__globals__.get(name) if scope == "GLOBAL" else None
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            named[name] = cell.cell_contents
    return {name: x for name, x in named.items() if _is_large(x)}


def _is_large(x: Any) -> bool:
    return type(x) in (np.ndarray, np.memmap) and _is_volatile(x)


def _same_items(items: Any, before: tuple[Any, ...]) -> bool:
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _is_volatile(x: Any) -> bool:
    """Whether `x` can change in ways that are too dear to watch for, or cannot be seen."""
    if isinstance(x, _IMMUTABLE):
        return False
    if isinstance(x, np.ndarray):
        return x.nbytes > _WATCHED_BYTES or x.dtype.hasobject or isinstance(x, np.ma.MaskedArray)
    if isinstance(x, list | set | deque | dict):
        return len(x) > _MAX_OBJECTS
    if isinstance(x, _OPAQUE + _BUFFERS) or any(
        hasattr(type(x), name) for name in _ARRAY_PROTOCOLS
    ):
        return True
    if isinstance(x, types.ModuleType):
        return _is_volatile_module(x.__name__)
    if is_array(x):
        return hasattr(x, "__array__")
    return _is_volatile_module(getattr(x, "__module__", None) or type(x).__module__)


def _is_volatile_module(name: str) -> bool:
    return f"{name}.".startswith(_VOLATILE_MODULES)
