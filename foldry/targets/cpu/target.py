"""A CPU as a target."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.abi.geometry import Geometry
from foldry.abi.program import Program
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel
from foldry.core.sizes import Size
from foldry.runtime.cpu.device import Host
from foldry.runtime.plan import Plan
from foldry.schedules.cpu import fit as cpu_fit
from foldry.schedules.cpu import preset as schedules
from foldry.schedules.cpu import rule as cpu_rule
from foldry.schedules.cpu import space as cpu_space
from foldry.schedules.cpu.machines import CPUS, Cpu
from foldry.schedules.cpu.preset import CpuSchedule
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

    def specialisation(
        self, kernel: Kernel, geometry: Geometry, schedule: CpuSchedule
    ) -> Specialisation:
        return schedules.specialisation(geometry, schedule)

    def build(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: CpuSchedule
    ) -> Binary:
        from foldry.targets.cpu import build  # imports TVM

        return build.binary(name, kernel, specialisation, schedule, self.cpu)

    def source(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: CpuSchedule
    ) -> str:
        from foldry.targets.cpu import build

        return build.assembly(name, kernel, specialisation, schedule, self.cpu)

    def llvm_ir(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: CpuSchedule
    ) -> tuple[str, Binary]:
        """For linking with other code. The binary describes the passes, and holds no code."""
        from foldry.targets.cpu import build

        module, described = build.generate(name, kernel, specialisation, schedule, self.cpu)
        return str(module.inspect_source("ll")), described

    def needs(
        self, kernel: Kernel, specialisation: Specialisation, schedule: CpuSchedule
    ) -> Iterable[Size]:
        return portable.needs(kernel, specialisation, schedule)

    def general(self, kernel: Kernel, specialisation: Specialisation) -> CpuSchedule:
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
