"""`jit`: traces, compiles and launches a function the first time it meets each kind of call."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, overload

from foldry import pipeline, trees
from foldry.compiler.graph import Graph
from foldry.frontend.guards import Guards
from foldry.frontend.recording import is_tracing
from foldry.frontend.trace import trace, trace_hiding_sizes
from foldry.runtime import arrays
from foldry.runtime.dispatch import Dispatcher, Memo, Prepared, fixed_leaves
from foldry.runtime.geometry import SHORT
from foldry.runtime.module import Module
from foldry.spec import Spec
from foldry.targets.names import resolve
from foldry.targets.target import Target
from foldry.trees import Branch, Fixed, Outline


class _Traced(NamedTuple):
    graph: Graph | None  # None if the function looks at its sizes
    fixed: tuple[int, ...]
    guards: Guards


class Jit(Dispatcher):
    """A function that runs as fused kernels, on the device that its arrays are on."""

    def __init__(self, fn: Callable[..., Any], target: str | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"jit takes a function, not a {type(fn).__name__}")
        super().__init__()
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._target = fn, target
        self._for_any_size = Memo[_Traced]()
        if target is not None:
            resolve(target)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name where the decorator has taken the function's, since pickle finds functions so."""
        name: str = getattr(self, "__qualname__", "<locals>")
        module = sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module)
            is self
        ):
            return name
        return type(self), (self._fn, self._target)

    def __repr__(self) -> str:
        return f"<foldry.jit of {self._fn!r}>"

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments fuses, and how it is scheduled."""
        leaves, outline = trees.flatten((args, kwargs), arrays.is_leaf)
        adopted = list(map(arrays.adopt, leaves))
        graph = trace(self._fn, *args, **kwargs)
        module = pipeline.lazy_module(graph, self._target_for(adopted))
        module._prepare(outline, leaves, adopted)
        return module.explain()

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return self._fn(*args, **kwargs)
        if "dask.array" in sys.modules and any(
            map(arrays.is_lazy, trees.flatten((args, kwargs), arrays.is_leaf)[0])
        ):
            from foldry.frontend.dask import lazy_call  # here, since Dask is optional

            return lazy_call(self._fn, self._target or "cpu", args, kwargs)
        return super()._dispatch(args, kwargs)

    def _prepare(self, outline: Outline, leaves: list[Any], adopted: list[Any]) -> Prepared:
        general = list(_with_hidden_sizes(leaves))
        key = (outline, *(x if isinstance(x, Spec) else type(x) for x in general))
        traced = self._for_any_size.get(key, leaves)
        stale = traced is None or (traced.graph and not traced.guards.holds())
        if stale or not all(map(_fits_a_word, leaves)):
            traced = self._trace(outline, general, trace_hiding_sizes, traced)
            self._for_any_size.put(key, leaves, traced.fixed, traced)
        assert traced is not None
        if traced.graph is None:
            traced = self._trace(
                outline, leaves, lambda fn, args, kwargs: trace(fn, *args, **kwargs), traced
            )
        graph, fixed, guards = traced
        assert graph is not None
        target = self._target_for([*adopted, *map(arrays.adopt, graph.captured)])
        module = _shared_module(dataclasses.replace(graph, captured=()), target)
        inputs = [x for number, x in enumerate(leaves) if number not in fixed]
        return Prepared(
            module.bind(inputs, graph.captured), fixed, None if guards.trivial else guards.holds
        )

    def _trace(
        self,
        outline: Outline,
        leaves: list[Any],
        tracer: Callable[..., Graph | None],
        last: _Traced | None,
    ) -> _Traced:
        reusable = last is not None and (last.guards.volatile or last.guards.holds())
        guards = last.guards if last and reusable else Guards(self._fn, *_fixed_values(outline))
        graph = tracer(self._fn, *trees.unflatten(outline, iter(leaves)))
        fixed = graph and fixed_leaves(graph.interface.arguments, outline, leaves)
        return _Traced(graph, fixed or (), guards)

    def _target_for(self, adopted: list[Any]) -> Target:
        on_gpu = any(type(x) is arrays.DeviceArray for x in adopted)
        return resolve(self._target or ("cuda" if on_gpu else "cpu"))


@overload
def jit(fn: Callable[..., Any], /, *, target: str | None = None) -> Jit: ...
@overload
def jit(*, target: str | None = None) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(fn: Callable[..., Any] | None = None, /, *, target: str | None = None) -> Any:
    """Decorate NumPy code to run it as fused kernels. `target` defaults to where the arrays are."""
    return functools.partial(Jit, target=target) if fn is None else Jit(fn, target)


@functools.lru_cache(maxsize=256)
def _shared_module(graph: Graph, target: Target) -> Module:
    """Tracing again mostly gives a graph that has been seen, which need not be fused again."""
    return pipeline.lazy_module(graph, target)


def _with_hidden_sizes(leaves: list[Any]) -> Iterator[Any]:
    """Arrays as specs with a name for each long size, so that one trace serves many shapes."""
    names: dict[int, str] = {}
    for x in leaves:
        if not arrays.is_number(x):
            spec = arrays.spec_of(x)
            x = Spec(
                (n if n <= SHORT else names.setdefault(n, f"n{len(names)}") for n in x.shape),
                spec.dtype,
            )
        yield x


def _fits_a_word(x: Any) -> bool:
    return type(x) is not int or x.bit_length() < 64


def _fixed_values(outline: Outline) -> Iterator[Any]:
    if isinstance(outline, Fixed):
        yield outline.value
    elif isinstance(outline, Branch):
        for child in outline.children:
            yield from _fixed_values(child)
