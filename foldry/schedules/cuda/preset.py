"""The GPU's schedule record, and the passes that it makes of a kernel."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Literal

from foldry.abi import variant
from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Role
from foldry.abi.variant import COMPACT_REACH, Derived, LoopSpecialisation, Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.nest import Nest, specialise
from foldry.compiler.passes import fallbacks, one_pass
from foldry.compiler.passes.accumulation import narrow_positions
from foldry.compiler.passes.splitting import chunking, split
from foldry.core import sizes
from foldry.core.sizes import Size, symbol
from foldry.schedules.flattening import (
    Loops,
    check_loop_names,
    flattened,
    flattened_loops,
    loop_to_split,
)

WARP = 32
ACCESS_BYTES = 16


@dataclass(frozen=True)
class CudaSchedule:
    """How one kernel runs on a GPU. Whatever does not fit the actual arrays is scaled back."""

    vector: Literal["kept", "reduced"] = "reduced"  # the loop along which neighbouring threads lie
    lanes: int = 4  # consecutive steps of that loop in one thread
    threads: int = 256  # in a block
    team: int = 32  # the threads that share one reduction
    unroll: int = 4  # vectors that a thread loads before it folds any
    outer: bool = False  # those lie along the second reduced loop, as the innermost is short
    flatten: tuple[Loops, ...] = ()  # innermost loops, of 32 steps at most, to write out in full
    split: int = 0  # cut a reduced loop, so as to make about this many blocks
    grain: int = 1  # the least number of elements in such a chunk, for one kept index
    rows: Literal["streamed", "resident", "merged"] = "streamed"  # between dependent stages
    widths: tuple[int, ...] = ()  # the elements of each operand in one access; set by alignment

    def __post_init__(self) -> None:
        limits = {"lanes": (1, 16), "threads": (WARP, 1024), "team": (1, 1024)}
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            if value.bit_count() != 1 or not least <= value <= most:
                raise ValueError(
                    f"{name} must be a power of two from {least} to {most}, not {value}"
                )
        if self.vector not in ("kept", "reduced"):
            raise ValueError(f"vector is 'kept' or 'reduced', not {self.vector!r}")
        check_loop_names(*self.flatten)
        if self.rows not in ("streamed", "resident", "merged"):
            raise ValueError(f"rows are 'streamed', 'resident' or 'merged', not {self.rows!r}")
        if not 1 <= self.unroll <= 16 or min(self.grain, self.split + 1) < 1:
            raise ValueError("unroll must be from 1 to 16, grain at least 1 and split at least 0")


@dataclass(frozen=True)
class Assignment:
    """What each rolled loop is for."""

    kept: tuple[int, ...]  # shared out among teams, in C order
    reduced: tuple[int, ...]
    lane: int
    spread: int | None  # the reduced loop that a team's members stride along
    tiled: int | None  # the one that a thread's unrolled vectors lie along


def assign(kept: list[int], reduced: list[int], schedule: CudaSchedule) -> Assignment:
    tiled = reduced[-1 - schedule.outer] if reduced else None
    if schedule.vector == "kept":
        return Assignment(tuple(kept), tuple(reduced), kept[-1], tiled, tiled)
    return Assignment(tuple(kept), tuple(reduced), reduced[-1], reduced[-1], tiled)


def assign_geometry(geometry: Geometry, schedule: CudaSchedule) -> Assignment:
    flat = flattened_loops(geometry, schedule.flatten)
    kept, reduced = ([n for n in geometry.of(role) if n not in flat] for role in Role)
    return assign(kept, reduced, schedule)


def assign_specialisation(assumed: Specialisation, schedule: CudaSchedule) -> Assignment:
    rolled = [(n, loop.role) for n, loop in enumerate(assumed.loops) if loop.extent is None]
    kept, reduced = ([n for n, its in rolled if its == role] for role in Role)
    return assign(kept, reduced, schedule)


def assign_nest(nest: Nest, schedule: CudaSchedule) -> Assignment:
    kept = [n for n in nest.of(Role.KEPT) if not (nest.window and n == nest.window.chunks)]
    return assign(kept, nest.of(Role.REDUCED), schedule)


def team_counts(nest: Nest, loops: Assignment, schedule: CudaSchedule) -> list[Size]:
    """How many teams lie along each kept loop."""
    return [
        sizes.ceil_divide(nest.loops[n].extent, schedule.lanes if n == loops.lane else 1)
        for n in loops.kept
    ]


def blocks_per_chunk(nest: Nest, loops: Assignment, schedule: CudaSchedule) -> Size:
    teams = sizes.product(team_counts(nest, loops, schedule))
    return sizes.ceil_divide(teams, schedule.threads // schedule.team)


def loop_specialisation(
    geometry: Geometry, schedule: CudaSchedule
) -> tuple[LoopSpecialisation, ...]:
    """Compile in only the strides that change the accesses, so that other sizes share the code."""
    lane = assign_geometry(geometry, schedule).lane
    flat = flattened_loops(geometry, schedule.flatten)
    loops = []
    for number, (role, extent, strides) in enumerate(geometry.loops):
        known: Container[int] = () if role == Role.KEPT else (0,)
        if flat and number == lane:  # it steps over the flattened loops
            known = range(SHORT + 1)
        elif number in flat or number == lane:
            known = (0, 1)
        fixed = tuple(stride if stride in known else None for stride in strides)
        loops.append(LoopSpecialisation(int(role), extent if number in flat else None, fixed))
    return tuple(loops)


def specialisation(geometry: Geometry, schedule: CudaSchedule) -> Specialisation:
    cut = None
    if schedule.split:
        blocks = geometry.count(Role.KEPT) * schedule.team / schedule.threads
        blocks /= schedule.lanes if schedule.vector == "kept" else 1
        cut = loop_to_split(geometry, schedule.flatten, schedule.split / max(blocks, 1))
    compact = geometry.reach < COMPACT_REACH
    return Specialisation(
        loop_specialisation(geometry, schedule), len(geometry.gathered), compact, cut
    )


def steps_to_align(
    loops: tuple[LoopSpecialisation, ...], operand: int, lane: int, schedule: CudaSchedule
) -> Iterator[Size]:
    """What an access width must divide for every vector of the operand to be aligned."""
    for number, loop in enumerate(loops):
        stride = loop.strides[operand]
        if stride is None:
            yield symbol(variant.stride_name(number, operand))
        elif number == lane:
            yield stride * schedule.lanes
            if schedule.vector == "kept":  # its last vector steps back to end with the loop
                yield stride * symbol(variant.extent_name(lane))


def access_widths(kernel: Kernel, geometry: Geometry, schedule: CudaSchedule) -> tuple[int, ...]:
    loops, lane = loop_specialisation(geometry, schedule), assign_geometry(geometry, schedule).lane
    words = variant.loop_words(geometry)
    widths = []
    for operand, (dtype, alignment) in enumerate(
        zip(kernel.operands, geometry.alignments, strict=True)
    ):
        steps = (
            sizes.evaluate(step, words) for step in steps_to_align(loops, operand, lane, schedule)
        )
        width = math.gcd(max(math.gcd(alignment, ACCESS_BYTES) // dtype.itemsize, 1), *steps)
        widths.append(width if any(loop.strides[operand] == 1 for loop in loops) else 1)
    return tuple(widths)


def passes(
    kernel: Kernel, assumed: Specialisation, schedule: CudaSchedule
) -> tuple[list[tuple[Nest, CudaSchedule]], Size, Derived]:
    """The nests to run in turn, their workspace, and the launch arguments of their chunks."""
    nest = narrow_positions(specialise(kernel, assumed))
    if assumed.split is not None:  # one thread would take seconds to redo so long a row
        nest = nest.with_values(fallbacks.always_careful(nest.values))
    if schedule.rows == "merged":
        nest = nest.with_values(one_pass.merge_stages(nest.values))
    nest = fallbacks.set_apart(nest)

    if assumed.split is None:
        return [(flattened(nest, assumed), schedule)], 0, ()
    nests, workspace = split(nest, assumed.split)
    loops = assign_specialisation(assumed, schedule)
    multiple = schedule.unroll if assumed.split == loops.tiled else 1
    if assumed.split == loops.spread:
        multiple *= schedule.team * (schedule.lanes if loops.spread == loops.lane else 1)
    derived = chunking(
        nest.loops[assumed.split].extent,
        wanted=sizes.ceil_divide(schedule.split, blocks_per_chunk(nest, loops, schedule)),
        most=sizes.product(nest.loops[n].extent for n in nest.of(Role.REDUCED)) // schedule.grain,
        multiple=multiple,
    )
    # Merge chunks across the columns if a whole warp lay that way, and else along the chunks.
    wide = schedule.vector == "kept" and schedule.threads >= schedule.team * WARP
    merge = CudaSchedule("kept", 1, team=32) if wide else CudaSchedule("reduced", 1, team=256)
    return (
        [(flattened(n, assumed), schedule) if n.window else (n, merge) for n in nests],
        workspace,
        derived,
    )
