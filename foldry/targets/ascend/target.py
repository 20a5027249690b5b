"""An Ascend product as a target, with the CPU standing in for its AI CPU."""

import dataclasses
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
from foldry.core import sizes
from foldry.core.dtypes import INT8, UINT8
from foldry.core.sizes import Size
from foldry.runtime.ascend import Counts, counting, estimate, tiling
from foldry.runtime.ascend.device import Simulated, for_host
from foldry.runtime.ascend.products import BLOCK_BYTES, Product, product_named
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.runtime.plan import Plan
from foldry.schedules.ascend import preset as schedules
from foldry.schedules.ascend import rule as ascend_rule
from foldry.schedules.ascend.passes import Passes, passes
from foldry.schedules.ascend.preset import TILES, AscendSchedule, OnCpu
from foldry.schedules.ascend.single import single
from foldry.schedules.fitting import Fitted
from foldry.targets.ascend import export
from foldry.targets.ascend.legalising import Lacking, legalise
from foldry.targets.ascend.lowering import lower
from foldry.targets.ascend.transfers import operand_of
from foldry.targets.cpu import target as cpu

Schedule: TypeAlias = AscendSchedule | OnCpu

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

    def default(self, kernel: Kernel, geometry: Geometry) -> Schedule:
        return self._schedule(kernel, geometry, None)

    def fit(self, kernel: Kernel, geometry: Geometry, wanted: Any) -> Fitted[Any]:
        return Fitted(self._schedule(kernel, geometry, wanted))

    def tunable(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Schedule:
        return self._schedule(kernel, geometry, schedule)

    def steps(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Any:
        raise NotImplementedError

    def trees(self, kernel: Kernel, assumed: Specialisation, schedule: Any) -> Any:
        raise NotImplementedError

    def _schedule(self, kernel: Kernel, geometry: Geometry, pinned: Schedule | None) -> Schedule:
        try:
            _check_types(kernel)
            if isinstance(pinned, AscendSchedule):
                wanted = ascend_rule.fit(pinned, kernel, geometry, self.product)
            else:
                count = functools.partial(self.counts, kernel, geometry)
                wanted = ascend_rule.default(kernel, geometry, self.product, count)
            return _shrunk(kernel, schedules.specialisation(geometry, wanted), wanted, self.product)
        except Lacking as reason:
            return OnCpu(str(reason), self.host.default(kernel, geometry))

    def counts(self, kernel: Kernel, geometry: Geometry, wanted: AscendSchedule) -> list[Counts]:
        """What the simulator would count, by operand, if every array starts on a block."""
        specialisation = schedules.specialisation(geometry, wanted)
        schedule = _shrunk(kernel, specialisation, wanted, self.product)
        programs, planned = _programs(kernel, specialisation, schedule, self.product)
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

    def general(self, kernel: Kernel, specialisation: Specialisation) -> Schedule:
        try:
            _check_types(kernel)
            return _shrunk(kernel, specialisation, AscendSchedule(), self.product)
        except Lacking as reason:
            return OnCpu(str(reason), self.host.general(kernel, specialisation))

    def specialisation(
        self, kernel: Kernel, geometry: Geometry, schedule: Schedule
    ) -> Specialisation:
        if isinstance(schedule, OnCpu):
            return self.host.specialisation(kernel, geometry, schedule.schedule)
        return schedules.specialisation(geometry, schedule)

    def build(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: Schedule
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
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: Schedule
    ) -> str:
        if isinstance(schedule, OnCpu):
            return f"// {name} {schedule}\n"
        programs, _ = _named_programs(name, kernel, specialisation, schedule, self.product)
        return "\n".join(export.source(each, self.product) for each in programs)

    def needs(
        self, kernel: Kernel, specialisation: Specialisation, schedule: Schedule
    ) -> Iterable[Size]:
        if isinstance(schedule, OnCpu):
            return self.host.needs(kernel, specialisation, schedule.schedule)
        return ascend_rule.needs(kernel, specialisation, schedule, self.product)

    def neighbours(
        self, kernel: Kernel, geometry: Geometry, schedule: Schedule
    ) -> Iterable[AscendSchedule]:
        return () if isinstance(schedule, OnCpu) else ascend_rule.neighbours(schedule)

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


@functools.lru_cache(maxsize=1024)
def _shrunk(
    kernel: Kernel, specialisation: Specialisation, wanted: AscendSchedule, product: Product
) -> AscendSchedule:
    """With the largest tile that the buffer can hold."""
    for tile in TILES[TILES.index(wanted.tile) :]:
        schedule = dataclasses.replace(wanted, tile=tile)
        programs, _ = _programs(kernel, specialisation, schedule, product)
        tiled = [each.work for each in programs if each.work.arrangement != "flat"]
        if any(tile < LEAST_STEPS * work.lane_multiple for work in tiled):
            if tile == wanted.tile:
                return _shrunk(
                    kernel, specialisation, dataclasses.replace(wanted, tile=2 * tile), product
                )
            break
        if max(each.buffer_bytes for each in programs) <= product.buffer_bytes:
            return schedule
    if wanted.broadcasts != "reloaded":
        return _shrunk(
            kernel, specialisation, dataclasses.replace(wanted, broadcasts="reloaded"), product
        )
    if wanted.rows == "resident":
        streamed = dataclasses.replace(wanted, rows="merged", long_rows=False)
        return _shrunk(kernel, specialisation, streamed, product)
    if wanted.nested:
        return _shrunk(kernel, specialisation, dataclasses.replace(wanted, nested=False), product)
    raise Lacking("even its smallest tiles overflow the Unified Buffer")


@functools.lru_cache(maxsize=256)
def _programs(
    kernel: Kernel, specialisation: Specialisation, schedule: AscendSchedule, product: Product
) -> tuple[list[TileProgram], Passes]:
    planned = passes(kernel, specialisation, schedule, product)
    return [lower("", nest, tiled, schedule, product) for nest, tiled in planned.nests], planned


def _named_programs(
    name: str,
    kernel: Kernel,
    specialisation: Specialisation,
    schedule: AscendSchedule,
    product: Product,
) -> tuple[list[TileProgram], Passes]:
    programs, planned = _programs(kernel, specialisation, schedule, product)
    return [each._replace(symbol=f"{name}_{n}") for n, each in enumerate(programs)], planned


def _words(program: TileProgram) -> tuple[str, ...]:
    """The plan's words that its pointers start from."""
    return tuple(sorted({name for address in program.addresses for name in sizes.names(address)}))
