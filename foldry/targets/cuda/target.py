"""An NVIDIA GPU as a target."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.abi import variant
from foldry.abi.geometry import Geometry
from foldry.abi.program import Program
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel
from foldry.core.sizes import Size, symbol
from foldry.runtime.cuda import device as cuda
from foldry.runtime.cuda import driver as cuda_driver
from foldry.runtime.plan import Plan
from foldry.schedules.cuda import preset as schedules
from foldry.schedules.cuda import rule as cuda_rule
from foldry.schedules.cuda.preset import CudaSchedule

OLDEST = 80


@dataclass(frozen=True)
class CudaTarget:
    arch: str
    schedule_type = CudaSchedule

    @property
    def device(self) -> cuda.Gpu:
        return cuda.Gpu(f"cuda:{self.arch}")

    def adapted(self, graph: Graph) -> Graph:
        return graph

    def schedule(
        self, kernel: Kernel, geometry: Geometry, pinned: CudaSchedule | None
    ) -> CudaSchedule:
        if pinned is None:
            return cuda_rule.default(kernel, geometry)
        return cuda_rule.fit(pinned, kernel, geometry)

    def specialisation(
        self, kernel: Kernel, geometry: Geometry, schedule: CudaSchedule
    ) -> Specialisation:
        return schedules.specialisation(geometry, schedule)

    def build(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: CudaSchedule
    ) -> Binary:
        from foldry.targets.cuda import build  # imports TVM

        return build.binary(name, kernel, specialisation, schedule, self.arch)

    def source(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: CudaSchedule
    ) -> str:
        from foldry.targets.cuda import build

        return build.generate(name, kernel, specialisation, schedule)[0]

    def needs(
        self, kernel: Kernel, specialisation: Specialisation, schedule: CudaSchedule
    ) -> Iterator[Size]:
        """The limits that `cuda_rule.fit` enforces."""

        def multiple(size: Size, of: int) -> Size:
            """0 if it is one, and else negative."""
            return size // of * of - size

        lane = schedules.assign_specialisation(specialisation, schedule).lane
        extent = symbol(variant.extent_name(lane))
        if schedule.lanes > 1:
            yield extent - schedule.lanes
        if schedule.rows == "resident":
            yield schedule.lanes * schedule.team * schedule.unroll - extent
        if schedule.rows == "resident" or (schedule.outer and schedule.vector == "reduced"):
            yield multiple(extent, schedule.lanes)
        for operand, width in enumerate(schedule.widths):
            if width > 1:
                alignment = symbol(variant.alignment_name(operand))
                yield alignment - width * kernel.operands[operand].itemsize
                steps = schedules.steps_to_align(specialisation.loops, operand, lane, schedule)
                yield from (multiple(step, width) for step in steps)

    def general(self, kernel: Kernel, specialisation: Specialisation) -> CudaSchedule:
        return cuda_rule.GENERAL

    def neighbours(
        self, kernel: Kernel, geometry: Geometry, schedule: CudaSchedule
    ) -> Iterable[CudaSchedule]:
        return cuda_rule.neighbours(schedule)

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        return self.device.timer(program, plan, examples)

    def machine(self) -> str:
        return cuda_driver.device(0).name if cuda_driver.count() else self.device.name

    def bandwidth(self, nbytes: int) -> float:
        return cuda_driver.device(0).bandwidth


def named(name: str) -> CudaTarget:
    """Plain "cuda" is the first GPU's architecture, or the oldest supported if there is no GPU."""
    if name == "cuda":
        name = f"cuda:{cuda_driver.device(0).arch if cuda_driver.count() else f'sm_{OLDEST}'}"
    match = re.fullmatch(r"cuda:(sm_(\d{2,3}))", name)
    if not match or int(match[2]) < OLDEST:
        raise ValueError(f"unknown target {name!r}: GPUs go from 'cuda:sm_{OLDEST}' up")
    return CudaTarget(match[1])
