"""What the routers of rewritten code share, and the one that leads its operations to tracers."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Op, reference
from foldry.core.errors import UnsupportedError, is_library, package_of
from foldry.frontend.numpy_ops.stand_ins import CONSTRUCTORS, has_traced_form, traced_form
from foldry.frontend.numpy_ops.ufuncs import full_name
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.capturing import PATIENT_RUNS, conversion
from foldry.frontend.tracing.recording import Retrace
from foldry.frontend.tracing.rewriting import ROUTER, UNPACKING, rewritten
from foldry.frontend.tracing.scalars import Extent, Number
from foldry.frontend.tracing.tracer import Ragged, Tracer

Thunk: TypeAlias = Callable[[], Any]
Call: TypeAlias = tuple[Any, tuple[Any, ...], dict[str, Any]]

_NUMPYS = (np.ndarray, np.memmap, np.ufunc)
_PLACEHOLDER = getattr(functools, "Placeholder", object())


class Router:
    """The hooks of rewritten code. As they stand here, they change nothing."""

    # No hook is asked about operands of these types, or about attributes of those.
    plain_types: frozenset[type] = frozenset()
    plain_owners: frozenset[type] = frozenset()

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Thunk:
        return functools.partial(fn, *args, **kwargs)

    def spread(self, _: Any, fn: Any, args: Any, kwargs: Any = None) -> Thunk:
        given = args if isinstance(args, tuple) else self.use(UNPACKING, args)[0]
        return self.call(fn, *given, **kwargs or {})

    def use(self, cause: str, *values: Any) -> tuple[Any, ...]:
        """Python is about to look into the values. Like `keep`, this gives them in reverse."""
        return values[::-1]

    def keep(self, *values: Any) -> tuple[Any, ...]:
        """The values are about to go where other code can find them."""
        return values[::-1]

    def pack(self, new: Any) -> Any:
        """Python has made this tuple, empty list, or dict of keyword arguments."""
        return new

    def turn(self, _: None) -> bool:
        """A loop starts a turn. True leaves the rest of this frame unrouted."""
        return False

    def routed(self, fn: Any, *scope: Any) -> Any:
        """A copy of the function that this routes, or None. `scope` has its globals and so on."""
        if (code := rewritten(fn.__code__)) is None:
            return None
        names, defaults, keywords, cells = scope or (
            fn.__globals__, fn.__defaults__, fn.__kwdefaults__, fn.__closure__)  # fmt: skip
        copy = FunctionType(code, names, None, defaults, cells)
        copy.__kwdefaults__ = {**(keywords or {}), ROUTER: self}
        return copy


class Inlined:
    """Base of the callables that do what their `__wrapped__` does, and may be replaced by it."""


class Proxy:
    """Base of the objects that stand for one of their `__class__`, and have its attributes."""


def unbound(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, inlines: bool = True
) -> Call:
    """The function that a call comes down to, and all its arguments."""
    while type(fn) is not FunctionType:
        kind = fn.__class__ if (is_proxy := issubclass(type(fn), Proxy)) else type(fn)
        if fn is operator.call and args:
            fn, args = args[0], args[1:]
        elif kind is MethodType:
            fn, args = fn.__func__, (fn.__self__, *args)
        elif kind is BuiltinMethodType and not is_proxy and type(fn.__self__) in _NUMPYS:
            return getattr(type(fn.__self__), fn.__name__), (fn.__self__, *args), kwargs
        elif kind is functools.partial and not any(x is _PLACEHOLDER for x in fn.args):
            fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
        elif inlines and issubclass(kind, Inlined):
            fn = fn.__wrapped__
        elif type(getattr(kind, "__call__", None)) is FunctionType:  # noqa: B004
            if is_proxy and issubclass(kind, type):
                break
            fn = fn.__call__ if is_proxy else inspect.getattr_static(kind, "__call__").__get__(fn)
        else:
            break
    return fn, args, kwargs


def name_of(fn: Any) -> str:
    """Such as `numpy.linalg.inv` and `ndarray.sort`."""
    if type(fn) is np.ufunc:
        return full_name(fn)
    module = getattr(fn, "__module__", None)
    name = getattr(fn, "__qualname__", getattr(fn, "__name__", type(fn).__name__))
    return (
        f"{module.lstrip('_')}.{name}" if isinstance(module, str) and module != "builtins" else name
    )


class Tracing(Router):
    """Runs code once and for real, with stand-ins for the functions that a tracer cannot take."""

    def __init__(self, wants_constructors: Callable[[], bool]) -> None:
        self.recording, self.wants_constructors = recording.current(), wants_constructors
        self.constructs = False  # whether the code has called the likes of numpy.zeros
        self.refusal: BaseException | None = None  # one that the code has caught

    def run(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.call(fn, *args, **kwargs)()
        if self.refusal:
            raise self.refusal
        return result

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Thunk:
        if recording.ACTIVE.get() is not self.recording:  # a generator has outlived the trace
            return super().call(fn, *args, **kwargs)
        fn, given, kwargs = unbound(fn, args, kwargs)
        is_users = type(fn) is FunctionType and not is_library(fn) and not has_traced_form(fn)
        if is_users and (copy := self.routed(fn)):
            return functools.partial(copy, *given, **kwargs)
        values = (*given, *kwargs.values())
        if (
            (fn is type or fn is hasattr or fn is getattr)
            and given
            and isinstance(x := given[0], Tracer | Ragged)
        ):
            kind: Any = x.__class__
            sample = np.empty((0,) * given[0].ndim) if kind is np.ndarray else kind(0)
            if fn is not getattr or not hasattr(sample, given[1]):
                return functools.partial(fn, sample, *given[1:])
        if type(fn) in (type(np.zeros), FunctionType) and fn in CONSTRUCTORS:
            self.constructs = True
            fn = CONSTRUCTORS[fn] if self.wants_constructors() else fn
        if not any(map(_is_traced, values)) and package_of(fn) != "foldry":
            return functools.partial(fn, *given, **kwargs)
        return functools.partial(self._apply, fn, given, kwargs)

    def use(self, cause: str, *values: Any) -> tuple[Any, ...]:
        if isinstance(values[0], UnsupportedError):
            self.refusal = values[0]
        if any(isinstance(x, Number) and not isinstance(x, Extent) for x in values):
            values = self._apply(lambda *xs: [_demanded(x, cause) for x in xs], values, {})
        return tuple(values[::-1])

    def _apply(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls again if it needs the value of a number, which the graph then has as a constant."""
        state, is_known = self.recording, has_traced_form(fn) or package_of(fn) == "foldry"
        attempt = 0
        while True:
            attempt += 1
            outer, state.callee = state.callee, "" if is_known else name_of(fn)
            try:
                result = traced_form(fn, args, kwargs)(*args, **kwargs)
                if not state.needs_values:
                    return result
            except (Retrace, Exception):
                if not state.needs_values:
                    raise
            finally:
                state.callee = outer
            state.needed_inputs.update(state.numbers if attempt >= PATIENT_RUNS else ())
            found: list[Any] = []
            args, kwargs = self._with_values((tuple(args), dict(kwargs)), found)
            if not found or any(isinstance(x, Iterator) for x in args):
                raise Retrace
            state.needs_values = None

    def _with_values(self, x: Any, found: list[Any]) -> Any:
        if type(x) in (list, dict):
            for key in range(len(x)) if type(x) is list else x:
                x[key] = self._with_values(x[key], found)
        elif type(x) in (tuple, slice):
            items = x if type(x) is tuple else (x.start, x.stop, x.step)
            new = [self._with_values(item, found) for item in items]
            return tuple(new) if type(x) is tuple else slice(*new)
        elif isinstance(x, Tracer) and all(map(self._is_known, ir.walk(x.parts))):
            found.append(x)
            numbers: Any = self.recording.numbers
            parts = reference.Evaluator(numbers, {}, wide=False).evaluate(x.parts, {})
            value = np.asarray(parts[0] + 1j * parts[1] if parts[1:] else parts[0], x.dtype)
            value.flags.writeable = False  # a write would not reach the tracer
            return (conversion(x) or (lambda y: y))(value[()])
        return x

    def _is_known(self, node: ir.Node) -> bool:
        if node.op is Op.SCALAR:
            return node.number in self.recording.needed_inputs
        named = (*node.shape, node.size) if node.op is Op.SIZE else node.shape
        return node.op is not Op.INPUT and all(isinstance(size, int) for size in named)


def _is_traced(x: Any) -> bool:
    if type(x) in (tuple, list, slice):
        return any(map(_is_traced, (x.start, x.stop, x.step) if type(x) is slice else x))
    return type(x) is not ModuleType and issubclass(type(x), Tracer | Ragged)


def _demanded(x: Any, cause: str) -> Any:
    return x.demand_value(cause) if isinstance(x, Number) else x
