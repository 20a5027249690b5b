"""Proves a function closed, so that its graph may be replayed in its place.

The function is traced in a sandbox. Whatever it reads from outside is admitted in one of four ways,
each of which adds to the guards that every later call checks:

    a constant, or a function known to be pure     as itself, guarded by identity
    an array                                       as a tracer, guarded by its layout
    a tuple, a list or a dict                      as a copy, guarded item by item
    anything else                                  as a `_Foreign`, which has only attributes

So the sandbox holds nothing with which to have an effect, and a proof that fails leaves no trace.
"""

import abc
import builtins
import dataclasses
import dis
import enum
import functools
import itertools
import keyword
import operator
import weakref
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.core import trees
from foldry.core.errors import UnsupportedError, raise_if_signalled, unsupported
from foldry.core.trees import Structure
from foldry.frontend.tracing.capturing import Captured, capture
from foldry.frontend.tracing.hazards import (
    error_state,
    is_default,
    is_plain_attribute,
    raises_on_errors,
)
from foldry.frontend.tracing.operands import lift_out_of_reach, stored
from foldry.frontend.tracing.purity import is_constant, is_plain_namedtuple
from foldry.frontend.tracing.routing import Proxy, Thunk, Tracing, name_of, unbound
from foldry.frontend.tracing.tracer import Tracer

# Past these, a Python loop has been unrolled into more than is worth compiling or checking.
MOST_STEPS, MOST_GUARDS = 20_000, 4_000
MOST_TRACERS, TRACERS_PER_INPUT, MOST_DEPENDENT_REDUCTIONS = 1_000, 60, 24

_EFFECTS = {
    "STORE_GLOBAL": "writing to a global", "DELETE_GLOBAL": "writing to a global",
    "IMPORT_NAME": "an import", "LOAD_BUILD_CLASS": "a class statement",
}  # fmt: skip
_SAFE_PRIVATE = {"__class__", "__name__", "__array_namespace__", "_replace", "_fields", "_asdict"}
_CALLING_BACK = (map, filter, iter, sorted, max, min, functools.reduce, itertools.accumulate)
_WAYS_OUT = {"tofile", "dump", "ctypes", "data", "base", "gi_frame", "mro"}


class OpenError(UnsupportedError):
    """The function may well be traced, but it must run on every call."""

    is_final = True  # whatever the sizes are


def not_closed(cause: str, place: str | None = None) -> UnsupportedError:
    return unsupported(cause, place=place, kind=OpenError)


class Guards:
    """Code that follows the paths to what a function read, and so keeps none of it alive."""

    def __init__(self, *, watches_errors: bool) -> None:
        self._scope: dict[str, Any] = {"raises": raises_on_errors, "state": error_state.get}
        self._variables: dict[str, str] = {}  # by the expression that each has
        self._lines: dict[str, None] = {}
        self.has_constructors = False  # whether the likes of numpy.zeros had to give tracers
        self.paths: dict[int, str] = {}  # of the captured arrays, by id
        if watches_errors:
            self.expect(f"state() is {self.name(error_state.get())} or not raises()")

    def __len__(self) -> int:
        return len(self._lines)

    def name(self, x: Any) -> str:
        self._scope[f"_{id(x)}"] = x
        return f"_{id(x)}"

    def weakly(self, x: Any) -> str:
        return f"{self.name(weakref.ref(x))}()" if trees.is_held_weakly(x) else self.name(x)

    def read(self, expression: str) -> str:
        variable = self._variables.setdefault(expression, f"v{len(self._variables)}")
        self._lines[f"{variable} = {expression}"] = None
        return variable

    def expect(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return False"] = None

    def compiled(self, captured: tuple[Any, ...]) -> tuple[Callable[[], bool], Any]:
        """Whether all is as it was, and a sequence of what now stands where those arrays did."""
        arrays = "".join(f"{self.paths.get(id(x)) or self.name(x)}, " for x in captured)
        reads = [f"{variable} = {path}" for path, variable in self._variables.items()]
        ending = "return True\n except Exception: return False"
        holds = "\n  ".join(["def holds():\n try:", *self._lines, ending])
        fetch = "\n  ".join(["def fetch(self):", *reads, f"return iter(({arrays}))"])
        exec(f"{holds}\n{fetch}", self._scope)
        count = len(captured)  # the sequence must not hold the arrays themselves
        methods = {"__iter__": self._scope["fetch"], "__len__": lambda _: count}
        return self._scope["holds"], type("Captured", (), methods)() if captured else ()


def prove(
    fn: Callable[..., Any], structure: Structure, leaves: list[Any], *, strict: bool, **mode: bool
) -> tuple[Captured, Guards]:
    """The graph of a closed function, and what it relies on. Closed or not, this has no effect."""
    proofs: list[Proof] = []
    has_constructors = False

    def run(*args: Any, **kwargs: Any) -> Any:
        proofs.append(Proof(has_constructors=has_constructors, strict=strict))
        return proofs[-1].run(fn, *args, **kwargs)

    try:
        try:
            return capture(fn, run, structure, leaves, **mode), proofs[-1].guards
        except Exception as error:
            raise_if_signalled(error)
            if not (proofs and proofs[-1].constructs and proofs[-1].recording.needs_constructors):
                raise
        has_constructors = True
        return capture(fn, run, structure, leaves, **mode), proofs[-1].guards
    finally:
        for proof in proofs:  # its cycles would keep the user's objects until the next collection
            vars(proof).clear()


class Proof(Tracing):
    """One run in the sandbox. It raises `OpenError` unless the function is closed."""

    def __init__(self, *, has_constructors: bool, strict: bool) -> None:
        super().__init__(lambda: has_constructors)
        self.guards, self._strict, self._steps = Guards(watches_errors=not strict), strict, 0
        self.guards.has_constructors = has_constructors
        self._admitted: dict[int, tuple[Any, str, Any]] = {}  # by id: it, its path, its stand-in
        self._copies: list[tuple[Any, list[Any]]] = []  # each with what it held at first
        self._functions: dict[int, Any] = {}

    def run(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        root = self.admit(fn, self.guards.name(fn), is_root=True)
        result = super().run(root, *self._argument(args), **self._argument(kwargs))
        if any(not _are_same(_contents(copy), before) for copy, before in self._copies):
            self.fail("writing to a list or a dict from outside", "")
        self._check_result(result, [id(copy) for copy, _ in self._copies])
        return result

    def fail(self, cause: str, place: str | None = None) -> NoReturn:
        self.refusal = self.refusal or not_closed(cause, place)
        raise self.refusal

    def _argument(self, x: Any) -> Any:
        """The call's containers are copies already, and its signature vouches for the rest."""
        if type(x) is tuple or is_plain_namedtuple(type(x)):
            return getattr(type(x), "_make", tuple)(map(self._argument, x))
        if type(x) is list or (isinstance(x, dict) and all(map(is_constant, x))):
            for key in range(len(x)) if type(x) is list else x:
                x[key] = self._argument(x[key])
            self._copies.append((x, _contents(x)))
            return x
        if isinstance(x, tuple | list | dict):
            self.fail(f"a {type(x).__name__} as an argument", "")
        if isinstance(x, Tracer) or is_constant(x):
            return x
        fields = vars(x).values() if dataclasses.is_dataclass(x) and hasattr(x, "__dict__") else [x]
        if not (self._strict or trees.is_held_weakly(x) or all(map(is_constant, fields))):
            self.fail(f"a {type(x).__name__} as an argument, which a replay would keep alive", "")
        return self.admit(x, self.guards.weakly(x))

    def admit(self, x: Any, path: str, *, is_root: bool = False) -> Any:
        """What the sandbox may have of the value that this expression gives."""
        guards, kind = self.guards, type(x)
        if len(guards) > MOST_GUARDS:
            self.fail("reading so many values from outside")
        if is_constant(x) or id(x) in self._admitted:
            _, first, stand_in = self._admitted.get(id(x)) or (x, guards.name(x), x)
            if path != first:
                guards.expect(f"{path} is {first}")
            return stand_in
        if is_root or kind is ModuleType or isinstance(x, type):
            if path != (name := guards.name(x)):
                guards.expect(f"{path} is {name}")
            path = name
        else:
            path = guards.read(path)
            guards.expect(f"type({path}) is {guards.name(kind)}")
        stand_in = _Foreign(self, x, path)
        self._admitted[id(x)] = x, path, stand_in  # so that a cycle ends
        if kind in (np.ndarray, np.memmap):
            layout = guards.name((x.shape, x.strides, x.dtype))
            guards.expect(f"({path}.shape, {path}.strides, {path}.dtype) == {layout}")
            guards.paths[id(x)], stand_in = path, lift_out_of_reach(x)
        elif kind in (tuple, list) or is_plain_namedtuple(kind):
            guards.expect(f"len({path}) == {len(x)}")
            items = [self.admit(item, f"{path}[{number}]") for number, item in enumerate(x)]
            stand_in = getattr(kind, "_make", kind)(items)
        elif kind is dict and all(map(is_constant, x)):
            has_keys = f"{guards.name(_are_same)}({path}, {guards.name(tuple(x))})"
            guards.expect(has_keys if x else f"not {path}")
            stand_in = {key: self.admit(x[key], f"{path}[{guards.name(key)}]") for key in x}
        if type(stand_in) in (list, dict):
            self._copies.append((stand_in, _contents(stand_in)))
        self._admitted[id(x)] = x, path, stand_in
        return stand_in

    def attribute(self, owner: Any, path: str, name: str) -> Any:
        text = self.guards.name(name)
        found = None if isinstance(owner, type) else getattr(type(owner), name, None)
        if type(found) is property and is_default(type(owner), "__getattribute__"):
            getter = self.admit(found.fget, f"getattr(type({path}), {text}).fget")
            return self.call(getter, self._admitted[id(owner)][2])()
        if not is_plain_attribute(owner, name) or name.startswith(("__array", "__cuda", "__dict")):
            self.fail(f"reading {type(owner).__name__}.{name}")
        if not hasattr(owner, name):
            self.guards.expect(f"not hasattr({path}, {text})")
        is_name = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        where = f"{path}.{name}" if is_name else f"getattr({path}, {text})"
        return self.admit(getattr(owner, name), where)

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Thunk:
        self._count_step()
        fn, args, kwargs = unbound(fn, args, kwargs)
        if type(fn) is _Foreign:
            if type(_inside(fn)[1]) is not FunctionType:
                self.fail(name_of(_inside(fn)[1]))
            return functools.partial(self._sandboxed(*_inside(fn)[1:]), *args, **kwargs)
        if fn is operator.is_ and not self._is_decided(*args):
            self.fail("`is`, between values that another call may not share")
        if fn in (type, callable) and len(args) == 1 and type(args[0]) is _Foreign:
            x, path = _inside(args[0])[1:]
            return lambda: self.admit(fn(x), f"{fn.__name__}({path})")
        if fn in (getattr, setattr, delattr) and type(args[0]) is not _Foreign:
            is_private = args[1].startswith("_") and args[1] not in _SAFE_PRIVATE
            if fn is not getattr or is_private or args[1] in _WAYS_OUT:
                self.fail(f"the attribute {args[1]}")
        if fn is np.errstate and not {None, "ignore", "warn"}.issuperset(kwargs.values()):
            self.fail("numpy.errstate, to catch errors")
        is_own = any(type(x) is FunctionType for x in (*args, *kwargs.values()))
        if any(fn is x for x in _CALLING_BACK) or (is_own and type(fn) is not FunctionType):
            args = tuple(map(self._as_callback, args))
            kwargs = {name: self._as_callback(x) for name, x in kwargs.items()}
        thunk = super().call(fn, *args, **kwargs)
        return lambda: self.admit(np, self.guards.name(np)) if (x := thunk()) is np else x

    def use(self, cause: str, *values: Any) -> tuple[Any, ...]:
        self._count_step()
        for x in values:
            if type(x) is _Foreign:
                _refuse(x)
        return super().use(cause, *values)

    def routed(self, fn: Any, *scope: Any) -> Any:
        return super().routed(fn, *scope) or self.fail(f"the bytecode of {fn.__name__}")

    def _apply(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return super()._apply(fn, args, kwargs)
        except UnsupportedError as error:  # even if a library's C code drops it
            self.refusal = self.refusal or error
            raise

    def _with_values(self, x: Any, found: list[Any]) -> Any:
        return x  # since the whole function can run again

    def _as_callback(self, x: Any) -> Any:
        return (lambda *args, **kwargs: self.call(x, *args, **kwargs)()) if callable(x) else x

    def _is_decided(self, a: Any, b: Any) -> bool:
        """Whether `a is b` has one answer for all the calls that the guards let through."""
        if type(a) is type(b) is _Foreign:
            self.guards.expect(f"({_inside(a)[2]} is {_inside(b)[2]}) == {a is b}")
            return True
        kinds = [isinstance(x, int | float | np.generic) and type(x) is not bool for x in (a, b)]
        return a is b or (not all(kinds) and (is_constant(a) or is_constant(b)))

    def _count_step(self) -> None:
        self._steps += 1
        most = MOST_TRACERS + TRACERS_PER_INPUT * len(self.recording.inputs)
        if not self._strict and (self._steps > MOST_STEPS or len(self.recording.tracers) > most):
            self.fail("a long Python loop")

    def _sandboxed(self, fn: FunctionType, path: str) -> Any:
        if id(fn) not in self._functions:
            code = self.admit(fn.__code__, f"{path}.__code__")
            for cause, line in _effects(code, code.co_freevars):
                self.fail(cause, f'\n  File "{code.co_filename}", line {line}')
            cells = tuple(
                CellType(self.admit(cell.cell_contents, f"{path}.__closure__[{n}].cell_contents"))
                for n, cell in enumerate(fn.__closure__ or ())
            )
            defaults = [
                getattr(fn, name) and self.admit(getattr(fn, name), f"{path}.{name}")
                for name in ("__defaults__", "__kwdefaults__")
            ]
            names = _Globals(self, fn, f"{path}.__globals__")
            self._functions[id(fn)] = self.routed(fn, names, *defaults, cells)
        return self._functions[id(fn)]

    def _check_result(self, result: Any, outside: list[int]) -> None:
        """A kernel's results are new arrays, which share no memory and are nobody else's."""
        seen, depths = set(outside), dict[ir.Node, int]()

        def is_leaf(x: Any) -> bool:
            shares = x.memory if isinstance(x, Tracer) else None
            key = id(shares.aliases if shares else x)
            if type(x) is _Foreign:
                self.fail("returning an object", "")
            if isinstance(x, list | dict | np.ndarray):
                if key in seen or (shares and not shares.writable):
                    self.recording.hand_over("returning a view, or a value that others hold")
                seen.add(key)
            return isinstance(x, Tracer)

        returned, _ = trees.flatten(result, is_leaf)
        for node in ir.walk(part for x in returned for part in stored(x, x.dtype)):
            below = max((depths[arg] for arg in node.args), default=0)
            depths[node] = below + (node.op is Op.REDUCE)
        excess = max(depths.values(), default=0) - MOST_DEPENDENT_REDUCTIONS
        self.recording.hand_over("a long Python loop", excess)


class _Globals(dict[str, Any]):
    def __init__(self, proof: Proof, fn: FunctionType, path: str) -> None:
        super().__init__(__name__=fn.__globals__.get("__name__"))
        self.proof, self.names, self.path = proof, fn.__globals__, path

    def __missing__(self, name: str) -> Any:
        guards = self.proof.guards
        names, text = guards.read(self.path), guards.name(name)
        if name in self.names:
            return self.proof.admit(self.names[name], f"{names}[{text}]")
        guards.expect(f"{text} not in {names}")
        return self.proof.admit(vars(builtins)[name], f"{guards.name(vars(builtins))}[{text}]")


def _inside(x: Any) -> tuple[Proof, Any, str]:
    return object.__getattribute__(x, "inside")  # type: ignore[no-any-return]


def _refuse(x: Any, *args: Any) -> NoReturn:
    proof, value, _ = _inside(x)
    proof.fail(f"this use of a {type(value).__name__} from outside")


class _Foreign(Proxy):
    """An object from outside the sandbox. None of its own code runs but through the proof."""

    def __init__(self, *inside: Any) -> None:
        object.__setattr__(self, "inside", inside)

    def __getattribute__(self, name: str) -> Any:
        proof, x, path = _inside(self)
        return type(x) if name == "__class__" else proof.attribute(x, path, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _inside(self)[0].call(self, *args, **kwargs)()

    def __instancecheck__(self, x: Any) -> bool:
        proof, kind, _ = _inside(self)
        if type(kind) is abc.ABCMeta:
            token = proof.guards.name(abc.get_cache_token)  # it changes with each `register`
            proof.guards.expect(f"{token}() == {abc.get_cache_token()}")
        elif type(kind) not in (type, enum.EnumType):
            _refuse(self)
        return issubclass(x.__class__, kind)

    def __eq__(self, other: Any) -> bool:
        proof, x, _ = _inside(self)
        is_own = any(
            getattr(type(x), name) is not vars(object)[name] for name in ("__eq__", "__ne__")
        )
        if is_own or not proof._is_decided(self, other):
            _refuse(self)
        return self is other

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        proof, x, _ = _inside(self)
        proof.fail(f"writing to {type(x).__name__}.{name}")

    __delattr__ = __setattr__
    __bool__ = __hash__ = __repr__ = __format__ = __iter__ = __len__ = __float__ = _refuse
    __getitem__ = __setitem__ = __contains__ = __next__ = _refuse


def _effects(code: CodeType, outer: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """The instructions that need no object to have an effect, or that could hide a failure."""
    steps = list(dis.get_instructions(code))
    for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        line = following.positions and following.positions.lineno
        if step.opname in _EFFECTS:
            yield _EFFECTS[step.opname], step.positions and step.positions.lineno
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer:
            yield "writing to a nonlocal variable", step.positions and step.positions.lineno
        elif step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            yield "a try statement", line
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _effects(inner, outer)


def _contents(x: Any) -> list[Any]:
    return [*x, *x.values()] if isinstance(x, dict) else list(x)


def _are_same(items: Any, before: Any) -> bool:
    return len(items) == len(before) and all(map(operator.is_, items, before))
