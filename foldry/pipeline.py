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
from foldry.abi.program import Program, Step
from foldry.abi.selection import any_layout, general_specialisation, magnitudes
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler import ir
from foldry.compiler.fusion.grouping import Fused, fuse
from foldry.compiler.ir import Op
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel, stages
from foldry.core.errors import ScheduleError, unsupported
from foldry.runtime import cache, debug
from foldry.runtime.module import Module
from foldry.runtime.plan import make_plan
from foldry.runtime.saved import samples
from foldry.runtime.saved.portable import PortableKernel, PortableVariant
from foldry.schedules import printing, records
from foldry.schedules.schedule import Schedule
from foldry.targets.names import resolve
from foldry.targets.target import Target

TYPICAL_SIZE = 1024  # stands in for a named size until a call gives the real one

Choice: TypeAlias = tuple[Specialisation, Any]  # With its schedule, this is all that a variant is.
Call: TypeAlias = tuple[Graph, Target, Sequence[Any]]  # The last is all its inputs, adopted.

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
    refuse_illegal_steps(module)
    return module


def refuse_illegal_steps(module: Module) -> None:
    """For the first call's loops. Later ones may have merged, and then do without a step."""
    for kernel in module.kernels:
        assert isinstance(kernel, FusedKernel)
        kernel.refuse_illegal_steps()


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
        raise ScheduleError(
            f"the graph has {len(fused)} kernels, but {len(pinned)} schedules were given"
        )
    for each in pinned:
        if not isinstance(each, Schedule | target.preset | None):
            kinds = f"a {target.preset.__name__} or a Schedule"
            raise _NoScheduleError(f"{target.device.name} takes {kinds}, not {each!r}")
    kernels = [
        FusedKernel(group, program, number, target, each)
        for number, (group, each) in enumerate(zip(fused, pinned, strict=True))
    ]
    return Module(program, kernels, target.device, graph.captured)


class _NoScheduleError(ScheduleError, TypeError):
    """It is a `ScheduleError` too, so that `jit` does not answer it by running the function."""


class FusedKernel:
    """One fused group, which compiles a variant for each kind of layout that it meets."""

    def __init__(
        self, fused: Fused, program: Program, number: int, target: Target, pinned: Any
    ) -> None:
        self.kernel, self.notes = fused
        self.program, self.number, self.target, self.pinned = program, number, target, pinned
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

    def refuse_illegal_steps(self) -> None:
        if isinstance(self.pinned, Schedule) and (geometry := self.geometry):
            for change in self.target.fit(self.kernel, geometry, self.pinned).changes:
                if change.is_illegal:
                    where = f"kernel {self.number} ({self.summary}; {self._describe(geometry)})"
                    raise ScheduleError(f"{change.before} is illegal in {where}: {change.reason}")

    def choose(self, geometry: Geometry) -> Choice:
        """By the pinned schedule, or else the tuned one, or else the target's rule."""
        target, wanted = self.target, self.pinned
        if wanted is None and os.path.isdir(records.folder()):
            wanted = records.find(self.record_key(geometry), target.preset)
        if wanted is None:
            schedule = target.default(self.kernel, geometry)
        else:
            schedule = target.fit(self.kernel, geometry, wanted).schedule
        return target.specialisation(self.kernel, geometry, schedule), schedule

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
        keys = [(self.kernel, *choice) for choice in self.variants]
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

    @property
    def steps(self) -> Schedule:
        return self.target.steps(self.kernel, self._planned(), self.schedule)

    @property
    def loops(self) -> str:
        geometry, step = self._planned(), self.program.steps[self.number]
        assumed = self.target.specialisation(self.kernel, geometry, self.schedule)
        trees = self.target.trees(self.kernel, assumed, self.schedule)
        return printing.text(trees, printing.names_in(self.program, step, geometry))

    def explain(self) -> str:
        lines = [self.summary]
        if (geometry := self.geometry) is not None:
            lines += [f"loops: {self._describe(geometry)}", f"schedule: {self.schedule}"]
            if self.pinned is not None:
                lines += map(str, self.target.fit(self.kernel, geometry, self.pinned).changes)
        return "\n  ".join([*lines, *self.notes])

    def _planned(self) -> Geometry:
        if self.geometry is None:
            raise ValueError("the kernel has no loops yet, since no call has given it any elements")
        return self.geometry

    def _describe(self, geometry: Geometry) -> str:
        return geometry.describe(extent_formulas(self.program.steps[self.number], geometry))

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
