"""The whole way from a graph to a module, and from a kernel's loops to its code."""

import contextlib
import functools
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from foldry.abi.geometry import Geometry
from foldry.abi.indexing import extent_formulas
from foldry.abi.program import Step
from foldry.abi.selection import any_layout, general_specialisation, magnitudes
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler import ir
from foldry.compiler.fusion.grouping import Fused, fuse
from foldry.compiler.ir import Op
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel, stages
from foldry.core.errors import unsupported
from foldry.runtime import cache, debug
from foldry.runtime.module import Module
from foldry.runtime.plan import make_plan
from foldry.runtime.saved import samples
from foldry.runtime.saved.portable import PortableKernel, PortableVariant
from foldry.schedules import records
from foldry.targets.names import resolve
from foldry.targets.target import Target

TYPICAL_SIZE = 1024  # stands in for a named size until a call gives the real one

Choice: TypeAlias = tuple[
    Specialisation, Any
]  # with the schedule, all that one variant is compiled from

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
    module = lazy_module(graph, resolve(target), schedule)
    plan_typical_call(module)
    return module


def plan_typical_call(module: Module) -> None:
    """Has each kernel choose its schedule, and compile it."""
    program = module.program
    typical = dict.fromkeys(samples.size_names(program), TYPICAL_SIZE)
    make_plan(program, module.kernels, samples.dense_inputs(program, typical), checked=False)


def lazy_module(graph: Graph, target: Target, schedule: Any = None) -> Module:
    """A module that has compiled nothing yet."""
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a graph from foldry.trace, not a {type(graph).__name__}")
    program, fused = fuse(target.adapted(graph))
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
    kernels = [
        FusedKernel(group, step, target, each)
        for group, step, each in zip(fused, program.steps, pinned, strict=True)
    ]
    return Module(program, kernels, target.device, graph.captured)


class FusedKernel:
    """One fused group, which compiles a variant for each kind of layout that it meets."""

    def __init__(self, fused: Fused, step: Step, target: Target, pinned: Any) -> None:
        self.kernel, self.notes = fused
        self.step, self.target, self.pinned = step, target, pinned
        self.variants: dict[Choice, Binary] = {}
        self.met: dict[Choice, Geometry] = {}  # the latest loops that each variant was taken for
        self.schedule: Any = None
        self.geometry: Geometry | None = None

    def select(self, geometry: Geometry) -> tuple[Binary, Any]:
        choice = self.choose(geometry)
        if choice not in self.variants:
            self.variants[choice] = self._binary(choice)
        self.geometry, self.schedule = geometry, choice[1]
        self.met[choice] = geometry
        return self.variants[choice], choice[1]

    def choose(self, geometry: Geometry) -> Choice:
        """By the pinned schedule, or else the tuned one, or else the target's rule."""
        wanted = self.pinned
        if wanted is None and os.path.isdir(records.folder()):
            wanted = records.find(self.record_key(geometry), self.target.schedule_type)
        schedule = self.target.schedule(self.kernel, geometry, wanted)
        return self.target.specialisation(self.kernel, geometry, schedule), schedule

    def record_key(self, geometry: Geometry) -> records.Key:
        return records.key(self.target.device.name, self.target.machine(), self.kernel, geometry)

    def portable(self, step: Step, samples: Sequence[Geometry]) -> PortableKernel:
        """Variants for the loops that it has met and for the samples, and a general one."""
        chosen: defaultdict[Choice, set[tuple[int, ...]]] = defaultdict(set)
        for geometry in (*self.met.values(), *samples):
            if all(loop.extent for loop in geometry.loops):
                chosen[self.choose(geometry)].add(magnitudes(geometry))
        variants = [
            PortableVariant(
                choice[0],
                tuple(self.target.needs(self.kernel, *choice)),
                tuple(sorted(sizes)),
                str(choice[1]),
                self._binary(choice),
            )
            for choice, sizes in chosen.items()
        ]
        specialisation = general_specialisation(any_layout(step))
        schedule = self.target.general(self.kernel, specialisation)
        general = PortableVariant(
            specialisation, (), (), str(schedule), self._binary((specialisation, schedule))
        )
        return PortableKernel("\n  ".join([self.summary, *self.notes]), (*variants, general))

    @property
    def source(self) -> str:
        keys = [
            (self.kernel, specialisation, schedule) for specialisation, schedule in self.variants
        ]
        with compiling(self.target):
            return "\n".join(self.target.source(_symbol(self.target, *key), *key) for key in keys)

    @property
    def summary(self) -> str:
        """Such as "max, then sum, then map"."""
        kernel = self.kernel
        nodes = ir.walk(kernel.values)
        outermost = stages(kernel.values)
        steps = [" + ".join(_counted([fold.reducer.name for fold in folds])) for folds in outermost]
        steps += ["map"] * (any(store.per_element for store in kernel.stores) or not steps)
        nested = [n.reducer.name for n in nodes if n.op is Op.REDUCE and n.role > 1]
        return ", then ".join(steps) + "".join(f", over a nested {n}" for n in _counted(nested))

    def explain(self) -> str:
        lines = [self.summary]
        if self.geometry is not None:
            loops = self.geometry.describe(extent_formulas(self.step, self.geometry))
            lines += [f"loops: {loops}", f"schedule: {self.schedule}"]
        return "\n  ".join([*lines, *self.notes])

    def _binary(self, choice: Choice) -> Binary:
        with compiling(self.target):
            return _binary(self.target, self.kernel, *choice)


@contextlib.contextmanager
def compiling(target: Target) -> Iterator[None]:
    """Holds the lock, and turns a failure inside TVM into an error that users can read."""
    with _compiling:
        try:
            yield
        except Exception as error:
            if debug.enabled() or not _arose_in_tvm(error):
                raise
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise unsupported(
                f"this kernel on {target.device.name}",
                f"code generation failed ({reason[:200]}); FOLDRY_DEBUG=1 shows the details",
            ) from None


def _arose_in_tvm(error: Exception) -> bool:
    """TVM raises built-in types too, so only the traceback can tell."""
    packages, step = {type(error).__module__}, error.__traceback__
    while step is not None:
        packages.add(step.tb_frame.f_globals.get("__name__", ""))
        step = step.tb_next
    return any(name.partition(".")[0] in ("tvm", "tvm_ffi") for name in packages)


def _counted(names: list[str]) -> list[str]:
    return [name if count == 1 else f"{count} x {name}" for name, count in Counter(names).items()]


def _symbol(target: Target, kernel: Kernel, specialisation: Specialisation, schedule: Any) -> str:
    """Made of the code's key alone, so that none of the user's text reaches generated code."""
    return "foldry_" + cache.digest(target, kernel.text, specialisation, schedule)


@functools.lru_cache(maxsize=4096)
def _binary(
    target: Target, kernel: Kernel, specialisation: Specialisation, schedule: Any
) -> Binary:
    symbol = _symbol(target, kernel, specialisation, schedule)
    data, built = cache.fetch(
        symbol.removeprefix("foldry_"),
        lambda: target.build(symbol, kernel, specialisation, schedule).encode(),
    )
    cache.counts["compiles" if built else "disk_hits"] += 1
    return Binary.decode(data)
