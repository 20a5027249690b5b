"""An Ascend product as a target, with the CPU standing in for its AI CPU."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from foldry.abi import tile_program as tiles
from foldry.abi import variant
from foldry.abi.geometry import Geometry
from foldry.abi.program import Program
from foldry.abi.tile_program import TileProgram
from foldry.abi.variant import Binary, Pass, Specialisation
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.tree import Note, Tree
from foldry.core import sizes
from foldry.core.dtypes import INT8, UINT8
from foldry.core.sizes import Size
from foldry.runtime.ascend import Counts, counting, estimate, tiling
from foldry.runtime.ascend.device import Simulated, for_host
from foldry.runtime.ascend.products import BLOCK_BYTES, Product, product_named
from foldry.runtime.plan import Plan
from foldry.schedules.ascend import fitting, placing, rule, space
from foldry.schedules.ascend.fitting import OnTiles
from foldry.schedules.ascend.passes import Passes
from foldry.schedules.ascend.preset import AscendSchedule, OnCpu
from foldry.schedules.ascend.single import single
from foldry.schedules.fitting import Change, Fitted
from foldry.schedules.loops import Loops
from foldry.schedules.schedule import Schedule
from foldry.targets.ascend import export, shrinking
from foldry.targets.ascend.legalising import Lacking, legalise
from foldry.targets.ascend.transfers import operand_of
from foldry.targets.cpu import target as cpu

Chosen: TypeAlias = OnTiles | OnCpu

# Turns the simulator's work into the seconds that the tuner ranks by. It is a unit, not a clock.
NOMINAL_WORK_RATE = 1e9


@dataclass(frozen=True)
class AscendTarget:
    product: Product
    host: cpu.CpuTarget
    preset = AscendSchedule

    @property
    def device(self) -> Simulated:
        return Simulated(self.product)

    def adapted(self, graph: Graph) -> Graph:
        return single(graph)

    def default(self, kernel: Kernel, geometry: Geometry) -> Chosen:
        try:
            _check_types(kernel)
            count = functools.partial(self.counts, kernel, geometry)
            wanted = rule.default(kernel, geometry, self.product, count)
            fitted: Fitted[OnTiles] = shrinking.fit(wanted, kernel, geometry, self.product)
            return fitted.schedule
        except Lacking as reason:
            return OnCpu(str(reason), self.host.default(kernel, geometry))

    def fit(self, kernel: Kernel, geometry: Geometry, wanted: Schedule | Chosen) -> Fitted[Any]:
        if isinstance(wanted, OnCpu):  # The tuner pins what the rule has chosen.
            return Fitted(self.default(kernel, geometry))
        try:
            _check_types(kernel)
            return shrinking.fit(wanted, kernel, geometry, self.product)
        except Lacking as reason:
            on_cpu: Any = OnCpu(str(reason), self.host.default(kernel, geometry))
            change = Change("the schedule", "the CPU's default", str(reason), is_illegal=False)
            return Fitted(on_cpu, (change,))

    def loops(self, kernel: Kernel, geometry: Geometry, schedule: Schedule | Chosen) -> Loops:
        if isinstance(schedule, OnCpu):
            return self.host.loops(kernel, geometry, schedule.schedule)
        return fitting.loops_for(schedule, kernel, geometry)

    def steps(self, kernel: Kernel, geometry: Geometry, schedule: Chosen) -> Schedule:
        if isinstance(schedule, OnCpu):
            return self.host.steps(kernel, geometry, schedule.schedule)
        assumed = self.specialisation(kernel, geometry, schedule)
        only, *more = shrinking.programs(kernel, assumed, schedule, self.product)[1].passes
        loops = self.loops(kernel, geometry, schedule) if more else only.loops
        return space.canonical(loops, [loop.role for loop in geometry.loops])

    def trees(self, kernel: Kernel, assumed: Specialisation, schedule: Chosen) -> list[Tree]:
        if isinstance(schedule, OnCpu):
            notes = (Note(f"on the CPU, since {schedule.reason}"),)
            trees = self.host.trees(kernel, assumed, schedule.schedule)
            return [each._replace(notes=notes) for each in trees]
        _, planned = shrinking.programs(kernel, assumed, schedule, self.product)
        return [placing.build(each, self.product) for each in planned.passes]

    def tunable(self, kernel: Kernel, geometry: Geometry, schedule: Schedule | Chosen) -> Any:
        fitted = self.fit(kernel, geometry, schedule).schedule
        return fitted if isinstance(fitted, OnCpu) else self.steps(kernel, geometry, fitted)

    def counts(self, kernel: Kernel, geometry: Geometry, wanted: OnTiles) -> list[Counts]:
        """What the simulator would count, by operand, if every array starts on a block."""
        schedule = shrinking.fit(wanted, kernel, geometry, self.product).schedule
        specialisation = self.specialisation(kernel, geometry, schedule)
        programs, planned = shrinking.programs(kernel, specialisation, schedule, self.product)
        words = variant.loop_words(geometry)
        for name, size in planned.derived:
            words[name] = sizes.evaluate(size, words)
        launches = []
        for program in programs:
            operands = {name: operand_of(name) for name, _ in program.pointers}
            starts = dict.fromkeys(operands, 0)
            launches += [
                estimate.launch(program, self.product, each.cores, words | each._asdict(), operands)
                for each in tiling.launches(program.work, words, starts, self.product)
            ]
        return launches

    def general(self, kernel: Kernel, specialisation: Specialisation) -> Chosen:
        try:
            _check_types(kernel)
            return shrinking.general(kernel, specialisation, self.product)
        except Lacking as reason:
            return OnCpu(str(reason), self.host.general(kernel, specialisation))

    def specialisation(
        self, kernel: Kernel, geometry: Geometry, schedule: Chosen
    ) -> Specialisation:
        if isinstance(schedule, OnCpu):
            return self.host.specialisation(kernel, geometry, schedule.schedule)
        return fitting.specialisation(geometry, self.loops(kernel, geometry, schedule))

    def build(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: Chosen
    ) -> Binary:
        if isinstance(schedule, OnCpu):
            binary = self.host.build(name, kernel, specialisation, schedule.schedule)
            return for_host(binary, self.host.device)
        programs, planned = _named_programs(name, kernel, specialisation, schedule, self.product)
        functions = tuple(
            Pass(each.symbol, _words(each), self.product.cores, 0) for each in programs
        )
        return Binary(tiles.encode(programs), functions, planned.workspace, planned.derived)

    def source(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: Chosen
    ) -> str:
        if isinstance(schedule, OnCpu):
            return f"// {name} {schedule}\n"
        programs, _ = _named_programs(name, kernel, specialisation, schedule, self.product)
        return "\n".join(export.source(each, self.product) for each in programs)

    def needs(
        self, kernel: Kernel, specialisation: Specialisation, schedule: Chosen
    ) -> Iterable[Size]:
        if isinstance(schedule, OnCpu):
            return self.host.needs(kernel, specialisation, schedule.schedule)
        return fitting.needs(kernel, specialisation, schedule, self.product)

    def neighbours(
        self, kernel: Kernel, geometry: Geometry, schedule: Schedule | Chosen
    ) -> Iterable[Schedule | AscendSchedule]:
        if isinstance(schedule, OnCpu):
            return ()
        roles = [loop.role for loop in geometry.loops]
        return space.neighbours(self.loops(kernel, geometry, schedule), roles)

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        """An estimate: the work of each launch's busiest core. Kernels on the CPU add nothing."""
        with counting() as launches:
            self.device.launcher(program, plan, examples)(*examples)
        work = sum(max(launch.work) for launch in launches)
        return lambda: max(work, 1) / NOMINAL_WORK_RATE

    def machine(self) -> str:
        return f"simulated {self.product.name}"

    def bandwidth(self, nbytes: int) -> float:
        return self.product.cores * BLOCK_BYTES * NOMINAL_WORK_RATE


def named(name: str) -> AscendTarget:
    return AscendTarget(product_named(name), cpu.named("cpu"))


@functools.lru_cache(maxsize=1024)
def _check_types(kernel: Kernel) -> None:
    if kernel.has_complex:
        raise Lacking("the vector cores have no complex arithmetic")
    for dtype in kernel.operands:
        if dtype in (INT8, UINT8):
            raise Lacking(f"the vector cores have no {dtype.name} arithmetic")
    legalise(kernel.values)


def _named_programs(
    name: str,
    kernel: Kernel,
    specialisation: Specialisation,
    schedule: OnTiles,
    product: Product,
) -> tuple[list[TileProgram], Passes]:
    programs, planned = shrinking.programs(kernel, specialisation, schedule, product)
    return [each._replace(symbol=f"{name}_{n}") for n, each in enumerate(programs)], planned


def _words(program: TileProgram) -> tuple[str, ...]:
    """The plan's words that its pointers start from."""
    return tuple(sorted({name for address in program.addresses for name in sizes.names(address)}))
