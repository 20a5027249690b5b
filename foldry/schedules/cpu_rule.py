"""The default CPU schedule: a pure function of the kernel, its loops and the machine.

The number of threads plays no part, so it cannot change a result.
"""

import math
from dataclasses import replace

from foldry.compiler.kernel import Kernel
from foldry.compiler.residency import row_room
from foldry.runtime.geometry import Geometry
from foldry.runtime.program import Role
from foldry.schedules.cpu import SCRATCH_BYTES, CpuSchedule, vector_loop
from foldry.schedules.flattening import (
    Loops,
    fit_flatten,
    flattened_loops,
    loops_named,
    power_of_two,
    steps,
)
from foldry.schedules.machines import Cpu
from foldry.schedules.profile import Profile, profile

# Under this many elements a general kernel takes less than 0.1 ms, which does not repay a compile.
SPECIALISE_FROM = 2**17
# Flattened code beyond this many instructions compiles slowly and spills.
MOST_FLATTENED = 1200
TASKS = 64  # what a split aims at
ENOUGH_TASKS = 16
ROW_GRAIN = 2**15  # elements in a chunk of a row: a few microseconds
COLUMN_GRAIN = 256  # rows in a chunk of a strip, so that its states are a small part of the traffic
STRIP_STATE_BYTES = 2**14  # half an L1 cache
MOST_STRIP_BYTES = 2**19
CACHED_ROW_BYTES = 2**18  # a longer row is gone from the L2 cache when the next stage wants it


def default(kernel: Kernel, geometry: Geometry, cpu: Cpu) -> CpuSchedule:
    about = profile(kernel)
    elements = math.prod(map(geometry.count, geometry.roles[:2])) * max(
        map(geometry.count, geometry.roles[2:]), default=1
    )
    options = [
        fit(
            CpuSchedule(vector, cpu.vector_bytes // about.lane_bytes, flatten=flat),
            kernel,
            geometry,
        )
        for vector, flat in _layouts(geometry, about, large=elements >= SPECIALISE_FROM)
    ]
    if elements < SPECIALISE_FROM:  # no narrower vectors either: they too would be more kernels
        full = cpu.vector_bytes // about.lane_bytes
        options = [x if x.lanes == full else replace(x, lanes=1) for x in options]
    schedule = min(options, key=lambda option: _cost(option, about, geometry))

    flattened = flattened_loops(geometry, schedule.flatten)
    size = about.instructions * steps(geometry, flattened)
    unroll = 1 if size > 48 else 2 if size > 32 else 4 if size > 10 or about.streams > 1 else 8
    schedule = replace(schedule, unroll=unroll if schedule.lanes > 1 else min(unroll, 2))
    if set(geometry.of(Role.REDUCED)) <= set(flattened):
        return schedule

    lane = geometry.loops[vector_loop(geometry, schedule)]
    rows, length = geometry.count(Role.KEPT), geometry.count(Role.REDUCED)
    rows //= math.prod(geometry.loops[n].extent for n in geometry.of(Role.KEPT) if n in flattened)
    row_bytes = length * about.lane_bytes
    grain = ROW_GRAIN
    if schedule.vector == "kept":
        if _streams_rows(geometry, schedule):
            strip = STRIP_STATE_BYTES // (about.state_bytes * schedule.lanes or 1)
            schedule = replace(schedule, strip=max(2, power_of_two(strip)))
        width = min(schedule.strip * schedule.lanes, lane.extent) or 1
        rows = rows // (lane.extent or 1) * math.ceil(lane.extent / width)
        row_bytes *= width
        grain = COLUMN_GRAIN * (16 if width < 128 else 1)
    if len(geometry.roles) > 2:
        grain //= 16
    dearness = min(power_of_two(about.instructions // 8), 4) if schedule.vector == "reduced" else 1
    if rows < ENOUGH_TASKS and length >= 2 * grain and elements * dearness >= SPECIALISE_FROM:
        schedule = replace(schedule, split=TASKS, grain=grain // dearness)
    if about.merged_stages < about.stages and (schedule.split or row_bytes > CACHED_ROW_BYTES):
        if schedule.split or schedule.vector == "kept" or not about.kept_rows:
            schedule = replace(schedule, rows="merged", unroll=8 if size <= 48 else unroll)
    elif about.kept_rows:
        schedule = replace(schedule, rows="resident")
    return fit(schedule, kernel, geometry)


def fit(schedule: CpuSchedule, kernel: Kernel, geometry: Geometry) -> CpuSchedule:
    """The nearest schedule that is valid for these loops."""
    about = profile(kernel)
    flatten = fit_flatten(
        schedule.flatten, geometry, lambda loops: _is_small_enough(loops, about, geometry)
    )
    flattened = set(flattened_loops(geometry, flatten))
    choices: tuple[Loops, ...] = (schedule.vector, "kept", "reduced")
    vector = next(name for name in choices if set(loops_named(name, geometry)) - flattened)
    if (vector, flatten) != (schedule.vector, schedule.flatten):
        schedule = replace(schedule, vector=vector, flatten=flatten)
    extent = geometry.loops[vector_loop(geometry, schedule)].extent
    lanes = min(schedule.lanes, power_of_two(extent))
    if any(loop.extent == 0 for loop in geometry.loops):
        return CpuSchedule(vector, 1, 1)

    reduced = set(geometry.of(Role.REDUCED)) - flattened
    split = schedule.split if reduced and about.stages else 0
    copies = steps(geometry, flattened)
    unroll = min(
        schedule.unroll, power_of_two(MOST_FLATTENED // (copies * about.instructions or 1))
    )
    most_strip = MOST_STRIP_BYTES // (2 * about.state_bytes * lanes * copies or 1)
    strip = max(min(schedule.strip, most_strip), 1) if vector == "kept" and reduced else 1
    rows = schedule.rows
    if rows == "resident" and not (
        about.kept_rows
        and vector == "reduced"
        and not split
        and len(geometry.of(Role.REDUCED)) == 1
        and "kept" not in flatten
        and geometry.count(Role.REDUCED) <= longest_resident_row(kernel)
    ):
        rows = "recomputed"
    return replace(schedule, lanes=lanes, unroll=unroll, strip=strip, split=split, rows=rows)


def _is_small_enough(flattened: list[int], about: Profile, geometry: Geometry) -> bool:
    """A kept loop also copies the code that runs once a row."""
    rows = steps(geometry, set(flattened) & set(geometry.of(Role.KEPT)))
    elements = steps(geometry, flattened)
    return (
        elements * about.instructions <= MOST_FLATTENED and rows * about.size <= 2 * MOST_FLATTENED
    )


def longest_resident_row(kernel: Kernel) -> int:
    about = profile(kernel)
    return row_room(SCRATCH_BYTES, about.kept_rows) // about.kept_itemsize


def _layouts(
    geometry: Geometry, about: Profile, large: bool
) -> list[tuple[Loops, tuple[Loops, ...]]]:
    """The choices of vector loop and flattened loops that are worth costing."""
    layouts: list[tuple[Loops, tuple[Loops, ...]]] = [("reduced", ()), ("kept", ())]
    if len(geometry.roles) > 2:
        layouts.append(("nested", ()))
    if large:
        shorts: list[tuple[Loops, ...]] = [("reduced",), ("kept",), ("reduced", "reduced")]
        if len(geometry.roles) > 2:
            shorts = [("nested", *more) for more in [(), *shorts]]
        for flatten in shorts:
            if _is_small_enough(flattened_loops(geometry, flatten), about, geometry):
                layouts += [("kept", flatten), ("reduced", flatten)]
    return layouts


def _cost(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> float:
    """Instructions, roughly: what the accesses take, the arithmetic, and starting each loop."""
    lane, flattened = vector_loop(geometry, schedule), flattened_loops(geometry, schedule.flatten)
    trips = [loop.extent for loop in geometry.loops]
    trips[lane] = math.ceil(trips[lane] / schedule.lanes)
    rolled = [number for number in range(len(trips)) if number not in flattened]
    cost = float(math.prod(trips) * about.instructions)
    for operand in range(len(geometry.offsets)):
        strides = [loop.strides[operand] for loop in geometry.loops]
        innermost = max((number for number in rolled if strides[number]), default=-1)
        visits = math.prod(trips[number] for number in rolled if number <= innermost)
        visits *= math.prod(trips[number] for number in flattened if strides[number])
        if abs(strides[lane]) > 1:
            columns = any(abs(strides[number]) == 1 for number in flattened)
            visits *= 3 if columns or strides[lane] == 2 else 2 * schedule.lanes
        cost += visits
    for role in geometry.roles:
        if loops := [number for number in geometry.of(role) if number not in flattened]:
            starts = math.prod(trips[: loops[-1]])
            across = role != Role.KEPT and loops[-1] == lane
            cost += starts * max(about.stages, 1) * (40 if across else 10)
    return cost * (1 + len(flattened) / 8)  # a specialised kernel must be clearly better


def _streams_rows(geometry: Geometry, schedule: CpuSchedule) -> bool:
    """Whether some operand is a matrix whose rows are best read along their length."""
    lane = geometry.loops[vector_loop(geometry, schedule)]
    return any(
        0 < abs(across) < abs(down)
        for number in geometry.of(Role.REDUCED)
        for across, down in zip(lane.strides, geometry.loops[number].strides, strict=True)
    )
