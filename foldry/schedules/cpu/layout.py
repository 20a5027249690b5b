"""Where the lanes lie and which loops are written out: the CPU layout of least estimated cost."""

import math
from dataclasses import replace

from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Role
from foldry.compiler.ir.kernel import Kernel
from foldry.schedules.cpu.fit import fit, is_small_enough
from foldry.schedules.cpu.preset import (
    DENSE_STRIDE,
    CpuSchedule,
    block_loop,
    group_loop,
    vector_loop,
)
from foldry.schedules.flattening import Loops, flattened_loops, loops_named, power_of_two
from foldry.schedules.profile import Profile, profile

# Under this much work a general kernel takes less than 0.1 ms, which does not repay a compile.
SPECIALISE_FROM = 2**17
VECTORISE_FROM = 2**13  # the same, where the general kernel would be scalar
CACHED_BYTES = 2**25  # what the last level may hold
ENOUGH_TASKS = 16
BLOCK = 16  # rows: distances in 16 dimensions are 2.3 times as fast, and more would evict results


def elements_of(geometry: Geometry) -> int:
    nested = max(map(geometry.count, geometry.roles[2:]), default=1)
    return math.prod(map(geometry.count, geometry.roles[:2])) * nested


def layout(kernel: Kernel, geometry: Geometry, full: int) -> CpuSchedule:
    """Sets `vector`, `lanes`, `flatten`, `abreast` and `block`. A register has `full` lanes."""
    about = profile(kernel)
    work, abreast = elements_of(geometry) * about.cost, _abreast(about, geometry, full)

    def options(
        layouts: list[tuple[Loops, tuple[Loops, ...]]], block: int = 1
    ) -> list[CpuSchedule]:
        wanted = (
            CpuSchedule(name, full, flatten=flat, abreast=abreast, block=block)
            for name, flat in layouts
        )
        return [fit(each, kernel, geometry) for each in wanted]

    def cheapest(schedules: list[CpuSchedule]) -> CpuSchedule:
        return min(dict.fromkeys(schedules), key=lambda each: _cost(each, about, geometry))

    names: tuple[Loops, ...] = ("reduced", "kept", "nested")
    general = options([(name, ()) for name in names[: max(len(geometry.roles), 2)]])
    if work < SPECIALISE_FROM:  # narrower vectors too would be more kernels
        best = cheapest([x if x.lanes == full else replace(x, lanes=1, abreast=1) for x in general])
        if best.lanes > 1 or work < VECTORISE_FROM:
            return best
    block = BLOCK if _rows_share_vectors(geometry) else 1
    return cheapest(general + options(_flat_layouts(about, geometry), block))


def bytes_of(about: Profile, geometry: Geometry) -> int:
    """Of all the operands, roughly."""
    return sum(map(geometry.footprint, range(len(geometry.offsets)))) * about.lane_bytes


def _rows_share_vectors(geometry: Geometry) -> bool:
    """As in all the distances between points. Blocks would break up an operand that streams."""
    *outer, lane = (geometry.loops[n].strides for n in geometry.of(Role.KEPT))
    if not outer or not (reduced := geometry.of(Role.REDUCED)):
        return False
    paces = zip(outer[-1], lane, geometry.loops[reduced[-1]].strides, strict=True)
    matrices = [(down, abs(across)) for down, across, along in paces if across and along]
    shared = any(down == 0 for down, _ in matrices)
    return shared and not any(down and across == 1 for down, across in matrices)


def _abreast(about: Profile, geometry: Geometry, full: int) -> int:
    """As many rows as leave their states in registers, if the rows are short enough to gain."""
    if nested := loops_named("nested", geometry):
        row, around = (geometry.loops[n] for n in (nested[-1], group_loop(geometry, nested[-1])))
        encloses = any(a and b for a, b in zip(row.strides, around.strides, strict=True))
        if row.extent <= SHORT or not encloses:  # a short one is better written out
            return 1
        return 8 if row.extent <= 32 * full else 4
    vectors, rows = geometry.loops[-1].extent // full, geometry.count(Role.KEPT)
    if not about.stages or rows < ENOUGH_TASKS:
        return 1
    plain = about.stages + about.maps + about.streams == 2 and not about.chained
    if vectors <= 16:
        wanted = 8 if elements_of(geometry) >= SPECIALISE_FROM else 4
    elif vectors <= 96:  # from memory, such neighbours defeat the hardware's prefetcher
        wanted = 1 if bytes_of(about, geometry) > CACHED_BYTES else 4 if plain else 2
    else:  # four long streams read 15% faster than one
        wanted = 4 if plain and rows >= 256 else 1
    return min(wanted, power_of_two(8 // about.fields))


def _flat_layouts(about: Profile, geometry: Geometry) -> list[tuple[Loops, tuple[Loops, ...]]]:
    shorts: list[tuple[Loops, ...]] = [("reduced",), ("reduced", "reduced"), ("kept",)]
    kept = geometry.of(Role.KEPT)
    if len(geometry.roles) > 2:
        shorts = [("nested", *more) for more in [(), *shorts]]
    elif not _is_innermost_in_memory(geometry, kept[-1]):
        shorts.pop()  # whole rows written out would only make one task of several
    if len(kept) > 1 and geometry.loops[kept[-1]].extent < 8:  # points times a small matrix
        shorts.append(("reduced", "kept"))
    names: tuple[Loops, ...] = ("kept", "reduced")
    return [
        (name, flatten)
        for flatten in shorts
        if is_small_enough(flattened_loops(geometry, flatten), about, geometry)
        for name in names
    ]


def _is_innermost_in_memory(geometry: Geometry, loop: int) -> bool:
    """For some operand that all the loops move."""
    paces = [
        [abs(each.strides[n]) for each in geometry.loops] for n in range(len(geometry.offsets))
    ]
    return any(0 < min(pace) == pace[loop] for pace in paces)


def _cost(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> float:
    """Instructions, roughly: the arithmetic, what the accesses take, and starting each loop."""
    lane, flattened = vector_loop(geometry, schedule), flattened_loops(geometry, schedule.flatten)
    trips = [loop.extent for loop in geometry.loops]
    trips[lane] = math.ceil(trips[lane] / schedule.lanes)
    rolled = [number for number in range(len(trips)) if number not in flattened]
    cost = float(math.prod(trips) * about.instructions)
    for operand in range(len(geometry.offsets)):
        paces = [abs(loop.strides[operand]) for loop in geometry.loops]
        moving = [number for number in rolled if paces[number]]
        visits = math.prod(trips[n] for n in rolled if n <= max(moving, default=-1))
        visits *= math.prod(trips[number] for number in flattened if paces[number])
        if schedule.block > 1 and not paces[block_loop(geometry, lane)]:
            visits //= min(schedule.block, trips[block_loop(geometry, lane)])
        in_runs = any(paces[number] == 1 for number in flattened)
        cost += visits * _access_cost(paces[lane], schedule.lanes, in_runs)
        # Going down a matrix a column at a time pulls in each cache line once for every column.
        finest = min(moving, key=paces.__getitem__, default=lane)
        column_by_column = finest not in (lane, *moving[-1:]) and finest in geometry.of(Role.KEPT)
        if column_by_column and (footprint := geometry.footprint(operand)) >= VECTORISE_FROM:
            cost += 2 * footprint
    for role in geometry.roles:
        if loops := [number for number in geometry.of(role) if number not in flattened]:
            starts = math.prod(trips[: loops[-1]])
            across = role != Role.KEPT and loops[-1] == lane
            cost += starts * max(about.stages, 1) * (6 + 34 / schedule.abreast if across else 10)
    return cost * (1 + len(flattened) / 8)  # a specialised kernel must be clearly better


def _access_cost(pace: int, lanes: int, in_runs: bool) -> int:
    """Of one vector: whole, shuffled out of a block, transposed from runs, or lane by lane."""
    if pace <= DENSE_STRIDE:
        return 1 if pace <= 1 else 3 if in_runs else 2 * pace - 1
    return max(3, lanes // 2) if in_runs else 2 * lanes
