"""When a CPU variant is right for other sizes than those it was scheduled for."""

from collections.abc import Iterator

from foldry.abi.variant import Specialisation, extent_name
from foldry.compiler.ir.kernel import Kernel
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.schedules.cpu.fit import longest_resident_row
from foldry.schedules.cpu.preset import CpuSchedule, group_loop, resident_columns
from foldry.schedules.flattening import Loops, loops_named

GENERAL = CpuSchedule("kept", lanes=1, unroll=1)


def needs(kernel: Kernel, specialisation: Specialisation, schedule: CpuSchedule) -> Iterator[Size]:
    """The limits that `cpu_fit.fit` enforces."""

    def innermost(loops: Loops) -> Size:
        rolled = [
            n for n in loops_named(loops, specialisation) if specialisation.loops[n].extent is None
        ]
        return sizes.symbol(extent_name(rolled[-1]))

    yield innermost(schedule.vector) - schedule.lanes
    if schedule.abreast > 1:
        rows = group_loop(specialisation, loops_named(schedule.vector, specialisation)[-1])
        yield sizes.symbol(extent_name(rows)) - schedule.abreast
    if schedule.rows == "resident":
        longest = longest_resident_row(kernel, schedule.scratch, schedule.abreast)
        yield longest - innermost("reduced") * resident_columns(schedule.strip, schedule.lanes)
