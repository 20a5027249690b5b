"""The whole way from a graph to a module, and from a kernel's loops to its code."""

import functools
import math
import os
import threading
from collections import Counter
from typing import Any

from foldry.compiler import ir
from foldry.compiler.fusion import Fused, fuse
from foldry.compiler.graph import Graph
from foldry.compiler.kernel import Kernel, stages
from foldry.runtime import cache
from foldry.runtime.geometry import Geometry
from foldry.runtime.module import Module
from foldry.runtime.plan import Layout, make_plan
from foldry.runtime.program import Program
from foldry.runtime.variant import Binary, Facts
from foldry.targets.names import resolve
from foldry.targets.target import Target

TYPICAL_SIZE = 1024  # stands in for a named size until a call gives the real one

# One compile at a time: threads that want the same kernel then make it once, and a fork cannot
# leave the child with TVM half way through one.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def compile(graph: Graph, target: str = "cpu", schedule: Any = None) -> Module:
    """Compile a traced graph for contiguous inputs. Other layouts compile when they first come.

    `schedule` pins one schedule for every kernel, or a list gives one (or None) for each.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"compile takes a graph from foldry.trace, not a {type(graph).__name__}")
    module = lazy_module(graph, resolve(target), schedule)
    make_plan(module.program, module.kernels, typical_inputs(module.program), checked=False)
    return module


def lazy_module(graph: Graph, target: Target, schedule: Any = None) -> Module:
    """A module that has compiled nothing yet."""
    program, fused = fuse(graph)
    pinned = schedule if isinstance(schedule, list | tuple) else [schedule] * len(fused)
    if len(pinned) != len(fused):
        raise ValueError(
            f"the graph has {len(fused)} kernels, but {len(pinned)} schedules were given"
        )
    for each in pinned:
        if each is not None and not isinstance(each, target.schedule_type):
            raise TypeError(
                f"{target.device.name} takes a {target.schedule_type.__name__}, not {each!r}"
            )
    kernels = [FusedKernel(group, target, each) for group, each in zip(fused, pinned, strict=True)]
    return Module(program, kernels, target.device, graph.captured)


def typical_inputs(program: Program) -> list[Layout]:
    layouts = []
    for _, spec, _ in program.interface.inputs:
        shape = tuple(size if isinstance(size, int) else TYPICAL_SIZE for size in spec.shape)
        strides = (math.prod(shape[axis + 1 :]) * spec.dtype.itemsize for axis in range(len(shape)))
        layouts.append(Layout(shape, tuple(strides), spec.dtype))
    return layouts


class FusedKernel:
    """One fused group, which compiles a variant for each kind of layout that it meets."""

    def __init__(self, fused: Fused, target: Target, pinned: Any) -> None:
        self.kernel, self.notes = fused
        self.target, self.pinned = target, pinned
        self.variants: dict[tuple[Facts, Any], Binary] = {}
        self.schedule: Any = None
        self.geometry: Geometry | None = None

    def select(self, geometry: Geometry) -> tuple[Binary, Any]:
        schedule = self.target.schedule(self.kernel, geometry, self.pinned)
        facts = self.target.facts(self.kernel, geometry, schedule)
        if (facts, schedule) not in self.variants:
            with _compiling:
                self.variants[facts, schedule] = _binary(self.target, self.kernel, facts, schedule)
        self.geometry, self.schedule = geometry, schedule
        return self.variants[facts, schedule], schedule

    @property
    def source(self) -> str:
        with _compiling:
            keys = [(self.kernel, facts, schedule) for facts, schedule in self.variants]
            return "\n".join(self.target.source(_symbol(self.target, *key), *key) for key in keys)

    def explain(self) -> str:
        kernel = self.kernel
        nodes = ir.walk(kernel.values)
        outermost = stages(kernel.values)
        steps = [" + ".join(_counted([fold.attr[0].name for fold in folds])) for folds in outermost]
        steps += ["map"] * (any(store.per_element for store in kernel.stores) or not steps)
        nested = [n.attr[0].name for n in nodes if n.op == "reduce" and n.attr[1] > 1]
        lines = [", then ".join(steps) + "".join(f", over a nested {n}" for n in _counted(nested))]
        if self.geometry is not None:
            lines += [f"loops: {self.geometry}", f"schedule: {self.schedule}"]
        return "\n  ".join([*lines, *self.notes])


def _counted(names: list[str]) -> list[str]:
    return [name if count == 1 else f"{count} x {name}" for name, count in Counter(names).items()]


def _symbol(target: Target, kernel: Kernel, facts: Facts, schedule: Any) -> str:
    """Made of the code's key alone, so that none of the user's text reaches generated code."""
    return "foldry_" + cache.digest(target, kernel.text, facts, schedule)


@functools.lru_cache(maxsize=4096)
def _binary(target: Target, kernel: Kernel, facts: Facts, schedule: Any) -> Binary:
    symbol = _symbol(target, kernel, facts, schedule)
    data, built = cache.fetch(
        symbol.removeprefix("foldry_"),
        lambda: target.build(symbol, kernel, facts, schedule).encode(),
    )
    cache.counts["compiles" if built else "disk_hits"] += 1
    return Binary.decode(data)
