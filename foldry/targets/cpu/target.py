"""A CPU as a target."""

from dataclasses import dataclass

from foldry.compiler.kernel import Kernel
from foldry.runtime.cpu import Host
from foldry.runtime.geometry import Geometry
from foldry.runtime.variant import Binary, Facts
from foldry.schedules import cpu as schedules
from foldry.schedules import cpu_rule
from foldry.schedules.cpu import CpuSchedule
from foldry.schedules.machines import CPUS, Cpu


@dataclass(frozen=True)
class CpuTarget:
    cpu: Cpu
    schedule_type = CpuSchedule

    @property
    def device(self) -> Host:
        return Host(self.cpu.name, self.cpu.triple, self.cpu.features)

    def schedule(
        self, kernel: Kernel, geometry: Geometry, pinned: CpuSchedule | None
    ) -> CpuSchedule:
        if pinned is None:
            return cpu_rule.default(kernel, geometry, self.cpu)
        return cpu_rule.fit(pinned, kernel, geometry)

    def facts(self, kernel: Kernel, geometry: Geometry, schedule: CpuSchedule) -> Facts:
        return schedules.facts(geometry, schedule)

    def build(self, name: str, kernel: Kernel, facts: Facts, schedule: CpuSchedule) -> Binary:
        from foldry.targets.cpu import build  # imports TVM

        return build.binary(name, kernel, facts, schedule, self.cpu)

    def source(self, name: str, kernel: Kernel, facts: Facts, schedule: CpuSchedule) -> str:
        from foldry.targets.cpu import build

        return build.assembly(name, kernel, facts, schedule, self.cpu)


def named(name: str) -> CpuTarget:
    """A family's name ("x86", or "cpu" for any) stands for the best of it that the host can run."""
    family = [CpuTarget(cpu) for cpu in CPUS if name in ("cpu", cpu.name, cpu.name.split(":")[0])]
    if not family:
        known = ", ".join(["cpu", "x86", *(cpu.name for cpu in CPUS)])
        raise ValueError(f"unknown target {name!r}; the CPU targets are {known}")
    return next((target for target in family if not target.device.lacking()), family[-1])
