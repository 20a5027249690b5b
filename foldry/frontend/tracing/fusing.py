"""Traces, compiles and launches a pure function the first time it meets each kind of call."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from foldry import pipeline
from foldry.abi.geometry import SHORT
from foldry.compiler.ir.graph import Graph
from foldry.core import sizes, trees
from foldry.core.errors import raise_if_signalled, unsupported
from foldry.core.trees import Branch, Structure
from foldry.frontend.tracing.capturing import Captured, capture
from foldry.frontend.tracing.layouts import Kind, order_of
from foldry.frontend.tracing.recording import ACTIVE, Handover, is_tracing
from foldry.runtime import arrays
from foldry.runtime.cpu.device import Host
from foldry.runtime.dispatch import Dispatcher, Memo, Prepared, forget_launches, sort_leaves
from foldry.runtime.module import Module
from foldry.targets.names import resolve
from foldry.targets.target import Target


class Traced(NamedTuple):
    """All that later calls need of a trace. It holds nothing of the user's."""

    graph: Graph
    inputs: tuple[int, ...]  # which of the call's leaves the graph takes
    fixed: tuple[int, ...]  # and which it has the values of
    captured: Sequence[Any]
    holds: Callable[[], bool] | None
    handovers: Sequence[Handover]
    rehearsals: Sequence[Callable[[Sequence[Any]], Any]]
    conversions: Sequence[Callable[[Any], Any] | None]


@dataclasses.dataclass(unsafe_hash=True)
class Pinned:
    """What the user has chosen for a function's kernels."""

    target: str | None = None
    schedule: Any = None
    is_accepted: bool = dataclasses.field(default=False, compare=False)

    def check(self, module: Module) -> None:
        """Only a function's first kernels refuse an illegal step, so no later call fails for it."""
        if self.schedule is not None and not self.is_accepted:
            pipeline.refuse_illegal_steps(module)
            self.is_accepted = True


_watched: ContextVar[list[pipeline.Call] | None] = ContextVar("watched", default=None)


@contextlib.contextmanager
def watching() -> Iterator[list[pipeline.Call]]:
    """Collects each kind of call that runs kernels within this."""
    forget_launches()
    token = _watched.set(calls := list[pipeline.Call]())
    try:
        yield calls
    finally:
        _watched.reset(token)


class Fused(Dispatcher):
    """A function of tracers that runs as kernels, on the device that its arrays are on."""

    _bypass = ACTIVE
    is_pure = True
    is_exact = False  # whether results are Python's numbers and 0-d arrays, where Python has those

    def __init__(
        self, fn: Callable[..., Any], pinned: Pinned | None = None, strict: bool = True
    ) -> None:
        """Unless it is `strict`, a call that NumPy would do better raises `UnsupportedError`."""
        super().__init__()
        self._fn, self.pinned, self._strict = fn, pinned or Pinned(), strict
        self._for_any_size = Memo[Traced | bool]()  # False if it looks at its sizes
        self.plans = 0

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments fuses, and how it is scheduled."""
        leaves, structure = trees.flatten((args, kwargs), arrays.is_leaf)
        return self._explain(structure, leaves)

    def _explain(self, structure: Structure, leaves: list[Any]) -> str:
        kinds = list(_kinds(list(map(arrays.adopt, leaves)), None))
        return self._explained(self._capture(structure, kinds, hides_sizes=False), leaves)

    def _explained(self, traced: Traced, leaves: list[Any]) -> str:
        adopted = list(map(arrays.adopt, leaves))
        target = self._target_for(adopted, traced, {})
        module = pipeline.lazy_module(traced.graph, target, self.pinned.schedule)
        module.plan([*map(adopted.__getitem__, traced.inputs), *map(arrays.adopt, traced.captured)])
        self.pinned.check(module)
        return module.explain()

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._fn(*args, **kwargs) if is_tracing() else super()._dispatch(args, kwargs)

    def _capture(self, structure: Structure, kinds: list[Any], *, hides_sizes: bool) -> Traced:
        mode = {"hides_sizes": hides_sizes, "is_exact": self.is_exact}
        return kept(capture(self._fn, self._fn, structure, kinds, **mode), structure, kinds)

    def _prepare(self, structure: Structure, leaves: list[Any], adopted: list[Any]) -> Prepared:
        self.plans += 1
        names: dict[int, str] = {}
        kinds = list(_kinds(adopted, names))
        key = (structure, *(arrays.signature(x) if arrays.is_number(x) else x for x in kinds))
        traced = self._for_any_size.get(key, leaves)
        if traced is None or (isinstance(traced, Traced) and traced.holds and not traced.holds()):
            try:
                traced = self._capture(structure, kinds, hides_sizes=bool(names))
            except Exception as error:  # a real one comes up again, without the hidden names
                raise_if_signalled(error)
                if not names or getattr(error, "is_final", False):
                    raise
                traced = False
            self._for_any_size.put(key, traced, leaves, getattr(traced, "fixed", ()))
        if not isinstance(traced, Traced):
            traced = self._capture(structure, list(_kinds(adopted, None)), hides_sizes=False)
        return self._bound(traced, leaves, adopted, {name: n for n, name in names.items()})

    def _bound(
        self, traced: Traced, leaves: list[Any], adopted: list[Any], named: dict[str, int]
    ) -> Prepared:
        target = self._target_for(adopted, traced, named)
        module = _module(traced.graph, target, self.pinned.schedule)
        inputs = [leaves[number] for number in traced.inputs]
        if (calls := _watched.get()) is not None:
            calls.append((traced.graph, target, [*map(arrays.adopt, (*inputs, *traced.captured))]))
        launch = module.bind(inputs, traced.captured)
        self.pinned.check(module)
        gives_numpy = not any(
            arrays.is_tensor(x) or type(y) is arrays.DeviceArray
            for x, y in zip(leaves, adopted, strict=True)
        )
        conversions = traced.conversions if gives_numpy and any(traced.conversions) else ()
        if conversions or traced.rehearsals:
            launch = functools.partial(_as_python, launch, traced.rehearsals, conversions)
        return Prepared(launch, traced.inputs, traced.fixed, traced.holds)

    def _target_for(self, adopted: list[Any], traced: Traced, named: dict[str, int]) -> Target:
        inputs = (*adopted, *map(arrays.adopt, traced.captured))
        on_gpu = any(type(x) is arrays.DeviceArray for x in inputs)
        target = resolve(self.pinned.target or ("cuda" if on_gpu else "cpu"))
        if not self._strict and isinstance(target.device, Host):
            for cause, place, excess in traced.handovers:
                if sizes.evaluate(excess, named) > 0:
                    raise unsupported(cause, place=place)
        return target


def kept(captured: Captured, structure: Structure, leaves: list[Any]) -> Traced:
    graph, recording, conversions = captured
    sorted_leaves = sort_leaves(graph.interface.arguments, structure, leaves)
    assert sorted_leaves is not None
    inputs, fixed = sorted_leaves
    notes = recording.handovers, recording.rehearsals, conversions * recording.is_exact
    return Traced(_anonymous(graph), inputs, fixed, graph.captured, None, *notes)


def shared_module(graph: Graph, target: Target) -> Module:
    """Tracing again mostly gives a graph that has been seen, which need not be fused again."""
    return _module(_anonymous(graph), target)


def _anonymous(graph: Graph) -> Graph:
    """Without the user's objects and arrays, which a cache would keep alive."""
    passed = Branch(tuple, (), (None,) * len(graph.interface.passed(len(graph.captured))))
    arguments = Branch(tuple, (), (passed, Branch(dict, (), ())))
    return Graph(dataclasses.replace(graph.interface, arguments=arguments), graph.outputs)


_module = functools.lru_cache(maxsize=256)(pipeline.lazy_module)


def _as_python(
    launch: Any, rehearsals: Sequence[Any], conversions: Sequence[Any], *inputs: Any
) -> Any:
    for rehearse in rehearsals:
        rehearse(inputs)
    result = launch(*inputs)
    if not conversions:
        return result
    if not isinstance(result, tuple | list | dict):
        return conversions[0](result)
    results, structure = trees.flatten(result, lambda x: hasattr(x, "ndim"))
    pairs = zip(conversions, results, strict=True)
    return trees.unflatten(structure, (convert(x) if convert else x for convert, x in pairs))


def _kinds(adopted: list[Any], names: dict[int, str] | None) -> Iterator[Any]:
    """With `names`, each long size gets one, so that one trace serves many."""
    for x in adopted:
        if arrays.is_number(x):
            yield x
        else:
            layout = arrays.layout_of(x)
            shape = tuple(_hidden(size, names) for size in layout.shape)
            yield Kind(shape, layout.dtype, order_of(layout))


def _hidden(size: int, names: dict[int, str] | None) -> sizes.Size:
    if names is None or size <= SHORT:
        return size
    return sizes.symbol(names.setdefault(size, f"n{len(names)}"))
