"""`jit`: traces, compiles and launches a function the first time it meets each kind of call."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, overload

import numpy as np

from foldry import pipeline, trees
from foldry.compiler.graph import Graph
from foldry.errors import unsupported
from foldry.frontend.api.trace import trace, trace_from, trace_hiding_sizes
from foldry.frontend.tracing.guards import Guards, writable_by
from foldry.frontend.tracing.recording import ACTIVE, ChangedArrayError, is_tracing
from foldry.frontend.tracing.redirecting import redirected
from foldry.frontend.tracing.undoing import Start
from foldry.runtime import arrays
from foldry.runtime.dispatch import Dispatcher, Memo, Prepared, sort_leaves
from foldry.runtime.geometry import SHORT
from foldry.runtime.module import Module
from foldry.spec import Spec
from foldry.targets.names import resolve
from foldry.targets.target import Target
from foldry.trees import Fixed, Outline

# Numbers are arguments of the kernels up to this many. More, as in a list of data, are constants.
MOST_NUMBERS = 512


class _Traced(NamedTuple):
    graph: Graph
    inputs: tuple[int, ...]  # which of the call's leaves the graph takes
    fixed: tuple[int, ...]  # and which it has the values of
    guards: Guards
    modules: dict[Target, Module]


class Jit(Dispatcher):
    """A function that runs as fused kernels, on the device that its arrays are on."""

    _bypass = ACTIVE

    def __init__(self, fn: Callable[..., Any], target: str | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"jit takes a function, not a {type(fn).__name__}")
        super().__init__()
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._target = fn, target
        self._for_any_size = Memo[_Traced | Guards]()  # Guards alone if it looks at its sizes
        if target is not None:
            resolve(target)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name where the decorator has taken the function's, since pickle finds functions so."""
        name: str = getattr(self, "__qualname__", "<locals>")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self._fn, self._target))

    def __repr__(self) -> str:
        return f"<foldry.jit of {self._fn!r}>"

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments fuses, and how it is scheduled."""
        leaves, outline = trees.flatten((args, kwargs), arrays.is_leaf)
        traced = _traced(trace(self._fn, *args, **kwargs), outline, leaves, Guards(self._fn))
        inputs = (*map(leaves.__getitem__, traced.inputs), *traced.graph.captured)
        adopted = list(map(arrays.adopt, inputs))
        module = pipeline.lazy_module(traced.graph, self._target_for(adopted, traced.graph))
        module.plan(adopted)
        return module.explain()

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return redirected(self._fn)(*args, **kwargs)
        return super()._dispatch(args, kwargs)

    def _resolve(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, outline = trees.flatten((args, kwargs), arrays.is_leaf)
        if any(map(arrays.is_lazy, leaves)):
            from foldry.frontend.dask import lazy_call  # here, since Dask is optional

            return lazy_call(self._fn, self._target or "cpu", args, kwargs)
        if not str(getattr(self._fn, "__module__", "")).startswith("foldry."):
            _refuse_other_arithmetic(leaves)
        if sum(map(arrays.is_number, leaves)) <= MOST_NUMBERS:
            return self._launch(args, kwargs, leaves, outline)
        marks = (Fixed(x) if arrays.is_number(x) else None for x in leaves)
        given = [x for x in leaves if not arrays.is_number(x)]
        return self._call_once(trees.with_leaves(outline, marks), given)

    def _call_once(self, arguments: Outline, given: list[Any]) -> Any:
        """Trace and launch without remembering, for arguments that are unlikely to come again."""

        def fn(*tracers: Any) -> Any:
            args, kwargs = trees.unflatten(arguments, iter(tracers))
            return redirected(self._fn)(*args, **kwargs)

        start = Start(writable_by(self._fn, *trees.fixed_values(arguments)))
        graph = trace_from(start, fn, tuple(given), {})
        adopted = list(map(arrays.adopt, given))
        module = shared_module(graph, self._target_for(adopted, graph))
        return module.bind(given, graph.captured)(*adopted)

    def _prepare(self, outline: Outline, leaves: list[Any], adopted: list[Any]) -> Prepared:
        graph, inputs, fixed, guards, modules = self._trace(outline, leaves, adopted)
        target = self._target_for(adopted, graph)
        if target not in modules:
            modules[target] = shared_module(graph, target)
        call = modules[target].bind([leaves[number] for number in inputs], graph.captured)
        return Prepared(call, inputs, fixed, None if guards.trivial else guards.holds)

    def _trace(self, outline: Outline, leaves: list[Any], adopted: list[Any]) -> _Traced:
        """The graph for any sizes if there is one, and else that for these."""
        kinds = list(_with_hidden_sizes(adopted))
        key = (outline, *kinds)
        known = self._for_any_size.get(key, leaves)
        guards = known.guards if isinstance(known, _Traced) else known
        if isinstance(known, _Traced) and known.guards.holds():
            return known
        if guards is None or not (guards.volatile or guards.holds()):
            guards = Guards(self._fn, *trees.fixed_values(outline), lifts=True)
        start = Start(guards.writable)
        graph = None
        if not isinstance(known, Guards):
            specs = (
                x if arrays.is_number(x) else Spec(*kind)
                for x, kind in zip(leaves, kinds, strict=True)
            )
            args, kwargs = trees.unflatten(outline, specs)
            graph = trace_hiding_sizes(start, guards.lifting(self._fn), args, kwargs)
        serves_any_size = graph is not None
        if graph is None:
            graph, guards = self._trace_sizes(start, guards, outline, leaves)
        guards.expire_if_broken()
        traced = _traced(graph, outline, leaves, guards)
        self._for_any_size.put(key, traced if serves_any_size else guards, leaves, traced.fixed)
        return traced

    def _trace_sizes(
        self, start: Start, guards: Guards, outline: Outline, leaves: list[Any]
    ) -> tuple[Graph, Guards]:
        """The graph for just these sizes, and the guards that it needs."""
        args, kwargs = trees.unflatten(outline, iter(leaves))
        if (lifted := guards.lifting(self._fn)) is not self._fn:
            try:
                return trace_from(start, lifted, args, kwargs), guards
            except ChangedArrayError:
                raise
            except Exception:  # it does with the large arrays what only NumPy can
                guards = Guards(self._fn, *trees.fixed_values(outline))
        return trace_from(start, self._fn, args, kwargs), guards

    def _target_for(self, adopted: list[Any], graph: Graph) -> Target:
        inputs = (*adopted, *map(arrays.adopt, graph.captured))
        on_gpu = any(type(x) is arrays.DeviceArray for x in inputs)
        return resolve(self._target or ("cuda" if on_gpu else "cpu"))


@overload
def jit(fn: Callable[..., Any], /, *, target: str | None = None) -> Jit: ...
@overload
def jit(*, target: str | None = None) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(fn: Callable[..., Any] | None = None, /, *, target: str | None = None) -> Any:
    """Decorate NumPy code to run it as fused kernels. `target` defaults to where the arrays are."""
    return functools.partial(Jit, target=target) if fn is None else Jit(fn, target)


def shared_module(graph: Graph, target: Target) -> Module:
    """Tracing again mostly gives a graph that has been seen, which need not be fused again."""
    return _module(dataclasses.replace(graph, captured=()), target)


@functools.lru_cache(maxsize=256)
def _module(graph: Graph, target: Target) -> Module:
    return pipeline.lazy_module(graph, target)


def _refuse_other_arithmetic(leaves: list[Any]) -> None:
    """On the likes of a pandas Series, the same code aligns labels, skips NaN or carries units."""
    for x in leaves:
        is_foreign = not isinstance(x, np.ndarray) and getattr(type(x), "__array_ufunc__", None)
        if is_foreign and not hasattr(x, "__cuda_array_interface__"):
            raise unsupported(f"a {type(x).__name__} as an argument", "pass `np.asarray` of it")


def _traced(graph: Graph, outline: Outline, leaves: list[Any], guards: Guards) -> _Traced:
    sorted_leaves = sort_leaves(graph.interface.arguments, outline, leaves)
    assert sorted_leaves is not None
    return _Traced(graph, *sorted_leaves, guards, {})


def _with_hidden_sizes(adopted: list[Any]) -> Iterator[Any]:
    """Arrays as shape and type, with a name for each long size so that one trace serves many."""
    names: dict[int, str] = {}
    for x in adopted:
        if arrays.is_number(x):
            yield arrays.signature(x)
        else:
            shape, _, dtype, _ = arrays.layout_of(x)
            hidden = [n if n <= SHORT else names.setdefault(n, f"n{len(names)}") for n in shape]
            yield tuple(hidden), dtype
