"""A CPU as a target."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.abi.geometry import Geometry
from foldry.abi.program import Program
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel
from foldry.runtime.cpu.device import Host
from foldry.runtime.plan import Plan
from foldry.schedules.cpu import lowering, rule
from foldry.schedules.cpu.layout import layouts
from foldry.schedules.cpu.machines import CPUS, Cpu, on_this_host
from foldry.schedules.cpu.preset import GENERAL, CpuSchedule
from foldry.schedules.fitting import Steps
from foldry.schedules.loops import Limits
from foldry.schedules.passes import Passes
from foldry.targets.cpu import timing
from foldry.targets.scheduling import TreeTarget


@dataclass(frozen=True)
class CpuTarget(TreeTarget):
    cpu: Cpu
    preset = CpuSchedule
    for_any_loops = GENERAL

    @property
    def device(self) -> Host:
        return Host(self.cpu.name, self.cpu.triple, self.cpu.features)

    @property
    def limits(self) -> Limits:
        return self.cpu.limits

    def adapted(self, graph: Graph) -> Graph:
        return graph

    def candidates(self, kernel: Kernel, geometry: Geometry) -> Iterator[CpuSchedule]:
        for layout in layouts(kernel, geometry, self.cpu):
            yield rule.completed(layout, kernel, geometry, self.cpu)

    def specialisation(self, kernel: Kernel, geometry: Geometry, schedule: Steps) -> Specialisation:
        return lowering.specialisation(geometry, self.loops(kernel, geometry, schedule))

    def passes(self, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Passes:
        loops = self.compiled_loops(kernel, assumed, schedule)
        return lowering.passes(kernel, assumed, loops, self.limits)

    def build(self, name: str, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Binary:
        from foldry.targets.cpu import build  # It imports TVM.

        return build.binary(name, self.passes(kernel, assumed, schedule), self.cpu)

    def source(self, name: str, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> str:
        from foldry.targets.cpu import build

        return build.assembly(name, self.passes(kernel, assumed, schedule), self.cpu)

    def llvm_ir(
        self, name: str, kernel: Kernel, assumed: Specialisation, schedule: Steps
    ) -> tuple[str, Binary]:
        """For linking with other code. The binary describes the passes, and holds no code."""
        from foldry.targets.cpu import build

        module, described = build.generate(name, self.passes(kernel, assumed, schedule), self.cpu)
        return str(module.inspect_source("ll")), described

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        launch = self.device.launcher(program, plan, examples)
        return timing.timer(functools.partial(launch, *examples))

    def machine(self) -> str:
        return timing.host_model()

    def bandwidth(self, nbytes: int) -> float:
        return timing.bandwidth(nbytes)


def named(name: str) -> CpuTarget:
    """A family's name ("x86", or "cpu" for any) stands for the best of it that the host can run."""
    family = [CpuTarget(cpu) for cpu in CPUS if name in ("cpu", cpu.name, cpu.name.split(":")[0])]
    if not family:
        known = ", ".join(["cpu", "x86", *(cpu.name for cpu in CPUS)])
        raise ValueError(f"unknown target {name!r}; the CPU targets are {known}")
    runnable = (CpuTarget(on_this_host(x.cpu)) for x in family if not x.device.lacking())
    return next(runnable, family[-1])
