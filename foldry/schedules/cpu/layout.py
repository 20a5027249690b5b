"""Where the lanes lie and which loops are unrolled in full, by an estimate of the cost."""

import math
from dataclasses import replace

from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Role
from foldry.compiler.ir.kernel import Kernel
from foldry.schedules import fitting
from foldry.schedules.cpu.lowering import DENSE_STRIDE
from foldry.schedules.cpu.machines import Cpu
from foldry.schedules.cpu.preset import CpuSchedule
from foldry.schedules.presets import (
    ROLE_NAMES,
    RoleName,
    flattened_loops,
    loops_named,
    power_of_two,
    roles_of,
    steps,
)
from foldry.schedules.profile import Profile, profile

# Under this much work a general kernel takes less than 0.1 ms, which does not repay a compile.
SPECIALISE_FROM = 2**17
VECTORISE_FROM = 2**13  # It is the same, where the general kernel would be scalar.
ENOUGH_TASKS = 16
BLOCK = 16  # Distances in 16 dimensions are then 2.3 times as fast, and more would evict results.
MOST_JAMMED = 8  # rows
SHORT_ROW_VECTORS = 16  # Starting and merging such a row costs as much as its vectors do.
SHORT_NESTED_VECTORS = 32
NEIGHBOURS_IN_CACHE = 8  # Rows are near each other if this many fit the first level.
MANY_ROWS = 256  # Four of them to a task still leave tasks for every core.
SMALL_MATRIX_COLUMNS = 8

# These are in instructions.
_START, _START_OF_LANES, _MERGE_OF_LANES = 10, 6, 34
_SPECIALISING_PENALTY = 1 / 8  # A kernel must gain this much for each extent that it compiles in.


def elements_of(geometry: Geometry) -> int:
    nested = max(map(geometry.count, geometry.roles[2:]), default=1)
    return math.prod(map(geometry.count, geometry.roles[:2])) * nested


def bytes_of(about: Profile, geometry: Geometry) -> int:
    """Of all the operands, roughly."""
    return sum(map(geometry.footprint, range(len(geometry.offsets)))) * about.lane_bytes


def flat_loops(geometry: Geometry, schedule: CpuSchedule) -> list[int]:
    return flattened_loops(roles_of(geometry), schedule.flatten)


def vector_loop(geometry: Geometry, schedule: CpuSchedule) -> int:
    flat = flat_loops(geometry, schedule)
    return [n for n in loops_named(schedule.vector, roles_of(geometry)) if n not in flat][-1]


def layouts(kernel: Kernel, geometry: Geometry, cpu: Cpu) -> list[CpuSchedule]:
    """The cheapest comes first. Each sets `vector`, `lanes`, `flatten`, `abreast` and `block`."""
    about = profile(kernel)
    full, work = cpu.vector_bytes // about.lane_bytes, elements_of(geometry) * about.cost
    jammed = _rows_to_jam(about, geometry, cpu)
    rows_are = "nested" if geometry.roles[2:] else "reduced"

    def fitted(name: RoleName, flatten: tuple[RoleName, ...] = (), block: int = 1) -> CpuSchedule:
        abreast = jammed if name == rows_are and not flatten else 1
        block = 1 if "kept" in flatten else block
        wanted = CpuSchedule(name, full, 1, flatten=flatten, abreast=abreast, block=block)
        return fitting.fit(wanted, kernel, geometry, cpu.limits).schedule

    def ranked(schedules: list[CpuSchedule]) -> list[CpuSchedule]:
        return sorted(dict.fromkeys(schedules), key=lambda each: _cost(each, about, geometry))

    general = [
        fitted("reduced"),
        fitted("kept"),
        *([fitted("nested")] if geometry.roles[2:] else []),
    ]
    if work < SPECIALISE_FROM:  # Narrower vectors too would be more kernels.
        best = ranked([x if x.lanes == full else replace(x, lanes=1, abreast=1) for x in general])
        if best[0].lanes > 1 or work < VECTORISE_FROM:
            return best
    block = BLOCK if _rows_share_vectors(geometry) else 1
    flat = [fitted(name, x, block) for x in _flattenings(geometry) for name in ROLE_NAMES[:2]]
    return ranked(general + flat)


def _rows_share_vectors(geometry: Geometry) -> bool:
    """As in all the distances between points. Blocks would break up an operand that streams."""
    *outer, lane = (geometry.loops[n].strides for n in geometry.of(Role.KEPT))
    if not outer or not (reduced := geometry.of(Role.REDUCED)):
        return False
    paces = zip(outer[-1], lane, geometry.loops[reduced[-1]].strides, strict=True)
    matrices = [(down, abs(across)) for down, across, along in paces if across and along]
    shared = any(down == 0 for down, _ in matrices)
    return shared and not any(down and across == 1 for down, across in matrices)


def _rows_to_jam(about: Profile, geometry: Geometry, cpu: Cpu) -> int:
    """As many as leave their states in registers, if the rows are short enough to gain."""
    full, roles = cpu.vector_bytes // about.lane_bytes, roles_of(geometry)
    if nested := loops_named("nested", roles):
        outer = [
            n
            for role in ROLE_NAMES
            for n in loops_named(role, roles)
            if roles[n] != roles[nested[-1]]
        ]
        row, around = geometry.loops[nested[-1]], geometry.loops[outer[-1]]
        encloses = any(a and b for a, b in zip(row.strides, around.strides, strict=True))
        if row.extent <= SHORT or not encloses:  # A short one is better unrolled in full.
            return 1
        return MOST_JAMMED if row.extent <= SHORT_NESTED_VECTORS * full else MOST_JAMMED // 2
    vectors, rows = geometry.loops[-1].extent // full, geometry.count(Role.KEPT)
    if not about.stages or rows < ENOUGH_TASKS:
        return 1
    plain = about.stages + about.maps + about.streams == 2 and not about.chained
    if vectors <= SHORT_ROW_VECTORS:
        wanted = MOST_JAMMED if elements_of(geometry) >= SPECIALISE_FROM else MOST_JAMMED // 2
    elif vectors * cpu.vector_bytes * NEIGHBOURS_IN_CACHE <= cpu.caches.first:
        # From memory, streams that lie so near each other defeat the hardware's prefetcher.
        wanted = 1 if bytes_of(about, geometry) > cpu.caches.last else 4 if plain else 2
    else:  # Four long streams read 15% faster than one.
        wanted = 4 if plain and rows >= MANY_ROWS else 1
    return min(wanted, power_of_two(cpu.registers // 2 // about.fields))


def _flattenings(geometry: Geometry) -> list[tuple[RoleName, ...]]:
    shorts: list[tuple[RoleName, ...]] = [("reduced",), ("reduced", "reduced"), ("kept",)]
    kept, nested = geometry.of(Role.KEPT), loops_named("nested", roles_of(geometry))
    if nested and steps(geometry, nested) <= SHORT:
        shorts = [("nested", *more) for more in [(), *shorts]]
    elif not nested and not _is_innermost_in_memory(geometry, kept[-1]):
        shorts.pop()  # Whole rows written out would only make one task of several.
    if len(kept) > 1 and geometry.loops[kept[-1]].extent < SMALL_MATRIX_COLUMNS:
        shorts.append(("reduced", "kept"))  # These are points times a small matrix.
    return [x for x in shorts if _are_short(geometry, flattened_loops(roles_of(geometry), x))]


def _are_short(geometry: Geometry, loops: list[int]) -> bool:
    return all(geometry.loops[loop].extent <= SHORT for loop in loops)


def _is_innermost_in_memory(geometry: Geometry, loop: int) -> bool:
    """For some operand that all the loops move."""
    paces = [
        [abs(each.strides[n]) for each in geometry.loops] for n in range(len(geometry.offsets))
    ]
    return any(0 < min(pace) == pace[loop] for pace in paces)


def _cost(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> float:
    """Instructions, roughly: the arithmetic, what the accesses take, and starting each loop."""
    lane, flattened = vector_loop(geometry, schedule), flat_loops(geometry, schedule)
    trips = [loop.extent for loop in geometry.loops]
    trips[lane] = math.ceil(trips[lane] / schedule.lanes)
    rolled = [number for number in range(len(trips)) if number not in flattened]
    cost = float(math.prod(trips) * about.instructions)
    for operand in range(len(geometry.offsets)):
        paces = [abs(loop.strides[operand]) for loop in geometry.loops]
        moving = [number for number in rolled if paces[number]]
        visits = math.prod(trips[n] for n in rolled if n <= max(moving, default=-1))
        visits *= math.prod(trips[number] for number in flattened if paces[number])
        if schedule.block > 1 and not paces[lane - 1]:
            visits //= min(schedule.block, trips[lane - 1])
        gathers = paces[lane] > 1 and schedule.lanes > 1
        if gathers and not set(moving).isdisjoint(geometry.of(Role.REDUCED)):
            visits *= about.stages + about.maps  # Each stage gathers again, unless it is unrolled.
        in_runs = any(paces[number] == 1 for number in flattened)
        cost += visits * _access_cost(paces[lane], schedule.lanes, in_runs)
        # The index of a gathered row changes along the loops that do not move its operand.
        if any(paces) and not paces[lane] and any(each[operand] for each in geometry.gathered):
            cost += math.prod(trips) * 2 * schedule.lanes
        # Going down a matrix a column at a time pulls in each cache line once for every column.
        finest = min(moving, key=paces.__getitem__, default=lane)
        column_by_column = finest not in (lane, *moving[-1:]) and finest in geometry.of(Role.KEPT)
        if column_by_column and (footprint := geometry.footprint(operand)) >= VECTORISE_FROM:
            cost += 2 * footprint
    for role in geometry.roles:
        if loops := [number for number in geometry.of(role) if number not in flattened]:
            across = role != Role.KEPT and loops[-1] == lane
            each = _START_OF_LANES + _MERGE_OF_LANES / schedule.abreast if across else _START
            cost += math.prod(trips[: loops[-1]]) * max(about.stages, 1) * each
    return cost * (1 + len(flattened) * _SPECIALISING_PENALTY)


def _access_cost(pace: int, lanes: int, in_runs: bool) -> int:
    """Of one vector: whole, shuffled out of a block, transposed from runs, or lane by lane."""
    if pace <= DENSE_STRIDE:
        return 1 if pace <= 1 else 3 if in_runs else 2 * pace - 1
    return max(3, lanes // 2) if in_runs else 2 * lanes
