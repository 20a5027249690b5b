"""A CPU as a target."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.compiler.graph import Graph
from foldry.compiler.kernel import Kernel
from foldry.runtime.cpu import Host
from foldry.runtime.geometry import Geometry
from foldry.runtime.plan import Plan
from foldry.runtime.program import Program
from foldry.runtime.variant import Binary, Facts
from foldry.schedules import cpu as schedules
from foldry.schedules import cpu_fit, cpu_rule, cpu_space
from foldry.schedules.cpu import CpuSchedule
from foldry.schedules.machines import CPUS, Cpu
from foldry.sizes import Size
from foldry.targets.cpu import portable, timing


@dataclass(frozen=True)
class CpuTarget:
    cpu: Cpu
    schedule_type = CpuSchedule

    @property
    def device(self) -> Host:
        return Host(self.cpu.name, self.cpu.triple, self.cpu.features)

    def adapted(self, graph: Graph) -> Graph:
        return graph

    def schedule(
        self, kernel: Kernel, geometry: Geometry, pinned: CpuSchedule | None
    ) -> CpuSchedule:
        if pinned is None:
            return cpu_rule.default(kernel, geometry, self.cpu)
        return cpu_fit.fit(pinned, kernel, geometry)

    def facts(self, kernel: Kernel, geometry: Geometry, schedule: CpuSchedule) -> Facts:
        return schedules.facts(geometry, schedule)

    def build(self, name: str, kernel: Kernel, facts: Facts, schedule: CpuSchedule) -> Binary:
        from foldry.targets.cpu import build  # imports TVM

        return build.binary(name, kernel, facts, schedule, self.cpu)

    def source(self, name: str, kernel: Kernel, facts: Facts, schedule: CpuSchedule) -> str:
        from foldry.targets.cpu import build

        return build.assembly(name, kernel, facts, schedule, self.cpu)

    def llvm_ir(
        self, name: str, kernel: Kernel, facts: Facts, schedule: CpuSchedule
    ) -> tuple[str, Binary]:
        """For linking with other code. The binary describes the passes, and holds no code."""
        from foldry.targets.cpu import build

        module, described = build.generate(name, kernel, facts, schedule, self.cpu)
        return str(module.inspect_source("ll")), described

    def needs(self, kernel: Kernel, facts: Facts, schedule: CpuSchedule) -> Iterable[Size]:
        return portable.needs(kernel, facts, schedule)

    def general(self, kernel: Kernel, facts: Facts) -> CpuSchedule:
        return portable.GENERAL

    def neighbours(
        self, kernel: Kernel, geometry: Geometry, schedule: CpuSchedule
    ) -> Iterable[CpuSchedule]:
        return cpu_space.neighbours(kernel, geometry, schedule, self.cpu)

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
    return next((target for target in family if not target.device.lacking()), family[-1])
