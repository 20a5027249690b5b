"""When a CPU variant is right for other sizes than those it was scheduled for."""

from collections.abc import Iterator

from foldry import sizes
from foldry.compiler.kernel import Kernel
from foldry.runtime.program import Role
from foldry.runtime.variant import Facts, extent_name
from foldry.schedules.cpu import CpuSchedule
from foldry.schedules.cpu_fit import longest_resident_row
from foldry.sizes import Size

GENERAL = CpuSchedule("kept", lanes=1, unroll=1)


def needs(kernel: Kernel, facts: Facts, schedule: CpuSchedule) -> Iterator[Size]:
    """The limits that `cpu_fit.fit` enforces."""
    rolled = {n: loop.role for n, loop in enumerate(facts.loops) if loop.extent is None}
    kind = ("kept", "reduced", "nested").index(schedule.vector)
    lane = max(n for n, role in rolled.items() if min(role, 2) == kind)
    yield sizes.symbol(extent_name(lane)) - schedule.lanes
    if schedule.abreast > 1:
        rows = max(n for n, role in rolled.items() if role == Role.KEPT)
        yield sizes.symbol(extent_name(rows)) - schedule.abreast
    if schedule.rows == "resident":
        (row,) = (n for n, role in rolled.items() if role == Role.REDUCED)
        longest = longest_resident_row(kernel, schedule.scratch, schedule.abreast)
        yield longest - sizes.symbol(extent_name(row))
