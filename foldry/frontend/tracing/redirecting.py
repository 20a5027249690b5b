"""Lets traced code call what no protocol hands to a tracer.

Those are SciPy's softmax family, `numpy.asarray` and its kin, and the stand-ins. What is traced is
a copy of the user's function in which their names lead to foldry's. Neither the libraries nor the
original change, and a call that the copy does not cover fails with the tracer's advice.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from foldry.errors import is_library_file
from foldry.frontend.numpy_ops import converting, normalisers, stand_ins
from foldry.frontend.tracing import bytecode
from foldry.frontend.tracing.operands import holds_tracer
from foldry.frontend.tracing.recording import ACTIVE

_NAMES = ("logsumexp", "softmax", "log_softmax")
_STAND_INS = {*stand_ins.CONSTRUCTORS, *stand_ins.REDUCTIONS, *stand_ins.BUILTINS}


def redirected(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` itself, unless it or a function that it names can reach those by name."""
    call = inspect.getattr_static(type(fn), "__call__", None)
    target = MethodType(call, fn) if isinstance(call, FunctionType) else fn
    copy: Callable[..., Any] = _Redirector(getattr(target, "__globals__", None)).visit(target)
    return fn if copy is target else copy


class _Redirector:
    def __init__(self, home: dict[str, Any] | None) -> None:
        self.home = home  # the traced function's module is followed even if it is installed
        self.copies: dict[FunctionType, Any] = {}
        self.numpy, self.builtins = converting.FUNCTIONS, {}
        if (recording := ACTIVE.get()) and recording.has_stand_ins:
            self.numpy = self.numpy | stand_ins.CONSTRUCTORS | stand_ins.REDUCTIONS
            self.builtins = stand_ins.BUILTINS

    def visit(self, x: Any) -> Any:
        if isinstance(x, ModuleType) and x.__name__ in ("scipy", "scipy.special"):
            return _Package(x)
        if isinstance(x, MethodType) and (fn := self.visit(x.__func__)) is not x.__func__:
            return MethodType(fn, x.__self__)
        if type(x) is functools.partial and (fn := self.visit(x.func)) is not x.func:
            return functools.partial(fn, *x.args, **x.keywords)
        if not isinstance(x, FunctionType):
            return x
        if x.__name__ in _NAMES and str(x.__module__).startswith("scipy.special"):
            return _either(x)
        if x not in self.copies:
            self.copies[x] = x  # ends recursion
            if x.__globals__ is self.home or not is_library_file(x.__code__.co_filename):
                self.copies[x] = self._copy(x)
        return self.copies[x]

    def _copy(self, fn: FunctionType) -> FunctionType:
        uses = set(bytecode.global_uses(fn.__code__))
        if any(opname != "LOAD_GLOBAL" for opname, _ in uses):
            return fn  # the copy's writes would not reach the module
        named = {name: fn.__globals__.get(name) for _, name in uses}
        changed = {
            name: new
            for name, x in named.items()
            if (new := self._for_global(fn, name, x)) is not x
        }
        if (recording := ACTIVE.get()) and not _STAND_INS.isdisjoint(bytecode.names(fn.__code__)):
            recording.names_stand_ins = True
        old_cells = fn.__closure__ or ()
        cells = tuple(map(self._cell, old_cells))
        if not changed and all(new is old for new, old in zip(cells, old_cells, strict=True)):
            return fn
        scope = _Overlay(fn.__globals__, changed)
        copy = FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = fn.__kwdefaults__, fn.__dict__
        return copy

    def _for_global(self, fn: FunctionType, name: str, x: Any) -> Any:
        """NumPy and the built-ins are replaced only where the code cannot tell by looking."""
        if x is np:
            attributes = set(bytecode.attributes_read(fn.__code__, name))
            is_wanted = None not in attributes and not attributes.isdisjoint(self.numpy)
            # A reduction that is held may be compared, as in `how is np.max`.
            held = stand_ins.REDUCTIONS.keys() & bytecode.attributes_held(fn.__code__, name)
            functions = {key: new for key, new in self.numpy.items() if key not in held}
            return _NumPy(functions) if is_wanted else x
        if name not in fn.__globals__:
            stand_in = self.builtins.get(name)
        else:
            stand_in = self.numpy.get(name) if x is vars(np).get(name) else None
        return (
            stand_in if stand_in and all(bytecode.is_called(fn.__code__, name)) else self.visit(x)
        )

    def _cell(self, cell: CellType) -> CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # not bound yet
            return cell
        new = self.visit(value)
        return cell if new is value else CellType(new)


class _Overlay(dict[str, Any]):
    """Globals that differ from a module's in a few names, and read the rest from it as it is."""

    def __init__(self, module: dict[str, Any], changed: dict[str, Any]) -> None:
        # The interpreter reads the likes of __package__ without asking __missing__.
        super().__init__({name: x for name, x in module.items() if name.startswith("__")} | changed)
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


class _Package:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _Redirector(None).visit(getattr(self._module, name))


class _NumPy:
    def __init__(self, functions: dict[str, Callable[..., Any]]) -> None:
        self._functions = functions

    def __getattr__(self, name: str) -> Any:
        return self._functions.get(name) or getattr(np, name)


def _either(original: FunctionType) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        traced = holds_tracer([*args, *kwargs.values()])
        return (getattr(normalisers, original.__name__) if traced else original)(*args, **kwargs)

    return call
