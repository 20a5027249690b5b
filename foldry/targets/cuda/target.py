"""An NVIDIA GPU as a target."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.abi.geometry import Geometry
from foldry.abi.program import Program
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel
from foldry.core.sizes import Size
from foldry.runtime.cuda import device as cuda
from foldry.runtime.cuda import driver as cuda_driver
from foldry.runtime.plan import Plan
from foldry.schedules.cuda import lowering, rule
from foldry.schedules.cuda.preset import GENERAL, CudaSchedule
from foldry.schedules.fitting import Fitted, Steps
from foldry.schedules.passes import Passes
from foldry.targets.scheduling import TreeTarget

OLDEST = 80


@dataclass(frozen=True)
class CudaTarget(TreeTarget):
    arch: str
    preset = CudaSchedule
    for_any_loops = GENERAL
    limits = lowering.LIMITS

    @property
    def device(self) -> cuda.Gpu:
        return cuda.Gpu(f"cuda:{self.arch}")

    def adapted(self, graph: Graph) -> Graph:
        return graph

    def candidates(self, kernel: Kernel, geometry: Geometry) -> Iterator[CudaSchedule]:
        return rule.candidates(kernel, geometry)

    def fit(self, kernel: Kernel, geometry: Geometry, wanted: Steps) -> Fitted[Any]:
        schedule, changes = super().fit(kernel, geometry, wanted)
        if isinstance(schedule, CudaSchedule):
            schedule = rule.with_widths(schedule, kernel, geometry)
        return Fitted(schedule, changes)

    def specialisation(self, kernel: Kernel, geometry: Geometry, schedule: Steps) -> Specialisation:
        return lowering.specialisation(kernel, geometry, self.loops(kernel, geometry, schedule))

    def passes(self, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Passes:
        return lowering.passes(kernel, assumed, self.compiled_loops(kernel, assumed, schedule))

    def build(self, name: str, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Binary:
        from foldry.targets.cuda import build  # It imports TVM.

        return build.binary(name, self.passes(kernel, assumed, schedule), assumed.widths, self.arch)

    def source(self, name: str, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> str:
        from foldry.targets.cuda import build

        return build.generate(name, self.passes(kernel, assumed, schedule), assumed.widths)[0]

    def needs(self, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Iterator[Size]:
        yield from super().needs(kernel, assumed, schedule)
        yield from lowering.alignment_needs(
            kernel, assumed, self.compiled_loops(kernel, assumed, schedule)
        )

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
