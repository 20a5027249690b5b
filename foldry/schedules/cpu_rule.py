"""The default CPU schedule: a pure function of the kernel, its loops and the machine.

The number of threads plays no part, so it cannot change a result.
"""

import math
from dataclasses import replace

from foldry.compiler.kernel import Kernel
from foldry.compiler.residency import row_room
from foldry.runtime.geometry import Geometry
from foldry.runtime.program import Role
from foldry.schedules.cpu import CpuSchedule, group_loop, vector_loop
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
SEARCH_FROM = 1024  # elements in a row; under it, the second look costs what the first saves
TASKS = 64  # what a split aims at
ENOUGH_TASKS = 16
ROW_GRAIN = 2**15  # elements in a chunk of a row: a few microseconds
COLUMN_GRAIN = 256  # rows in a chunk of a strip, so that its states are a small part of the traffic
# A strip's states may spill to the L2 cache: the variance of 4,000 columns took 13 ms in strips of
# 1 KB, which the hardware's prefetcher cannot follow, and 6 ms in strips of 16 KB.
STRIP_STATE_BYTES = 2**17
NARROW_STRIP, WIDE_STRIP = 128, 512  # in vectors; wide ones only if they leave tasks enough
LEAST_CACHED_STRIP = 32  # of short columns, so that later stages find them in the cache
MOST_STRIP_BYTES = 2**19
CACHED_BYTES = 2**25  # what the last level may hold
CACHED_ROW_BYTES = 2**18  # a longer row is gone from the L2 cache when the next stage wants it


def default(kernel: Kernel, geometry: Geometry, cpu: Cpu) -> CpuSchedule:
    about = profile(kernel)
    elements = math.prod(map(geometry.count, geometry.roles[:2])) * max(
        map(geometry.count, geometry.roles[2:]), default=1
    )
    large = elements * _dearness(about) >= SPECIALISE_FROM
    full = cpu.vector_bytes // about.lane_bytes
    abreast = _abreast(about, geometry, full, elements)
    options = [
        fit(CpuSchedule(vector, full, flatten=flat, abreast=abreast), kernel, geometry)
        for vector, flat in _layouts(geometry, about, large)
    ]
    if not large:  # no narrower vectors either: they too would be more kernels
        options = [x if x.lanes == full else replace(x, lanes=1, abreast=1) for x in options]
    schedule = min(dict.fromkeys(options), key=lambda option: _cost(option, about, geometry))
    schedule = _tiled(schedule, about, geometry, full)
    if set(geometry.of(Role.REDUCED)) - set(flattened_loops(geometry, schedule.flatten)):
        schedule = _shared_out(schedule, about, geometry, elements)
    return fit(schedule, kernel, geometry)


def _dearness(about: Profile) -> int:
    """How many elements of a float32 sum one element is worth."""
    return min(power_of_two(about.instructions // 8), 4) * max(about.lane_bytes // 4, 1)


def _tiled(schedule: CpuSchedule, about: Profile, geometry: Geometry, full: int) -> CpuSchedule:
    """Enough independent work in each step to hide latencies, but not so much that it spills."""
    flattened = flattened_loops(geometry, schedule.flatten)
    size = about.instructions * steps(geometry, flattened)
    extent = geometry.loops[vector_loop(geometry, schedule)].extent
    if extent >= SEARCH_FROM and size <= 24 and _can_search(schedule.vector, about, geometry):
        lanes = full * about.lane_bytes // about.search_bytes
        return replace(schedule, lanes=lanes, unroll=8, search=True, abreast=1)
    if schedule.vector == "kept" and _has_only_flat_rows(geometry, schedule):
        # Each of many streams takes whole cache lines, which may not outlast the step.
        schedule = replace(schedule, lanes=min(full * (4 if size <= 200 else 2), 64))
    unroll = 1 if size > 48 else 2 if size > 32 else 4 if size > 10 or about.streams > 1 else 8
    if about.chained and size <= 128:
        if len(flattened) < len(geometry.loops) - len(geometry.of(Role.KEPT)):
            unroll = 4  # the emitter interleaves that many calls of a function
        elif extent >= 16 * full and not flattened:  # there is no tile, so a wide vector stands in
            return replace(schedule, lanes=min(full * 4, 64))
    if schedule.abreast > 1:
        together = schedule.abreast * about.fields
        unroll = max(4 // schedule.abreast, 1) if about.chained else 2 if together > 2 else 4
    return replace(schedule, unroll=min(unroll, 2) if schedule.lanes == 1 else unroll)


def _abreast(about: Profile, geometry: Geometry, full: int, elements: int) -> int:
    """As many rows as leave their states in registers, if the rows are short enough to gain."""
    vectors, rows = geometry.loops[-1].extent // full, geometry.count(Role.KEPT)
    plain = about.stages + about.maps + about.streams == 2 and not about.chained
    if vectors <= 16:
        wanted = 8 if elements >= SPECIALISE_FROM else 4
    elif vectors <= 96:  # from memory, such neighbours defeat the hardware's prefetcher
        cached = elements * about.lane_bytes * about.streams <= CACHED_BYTES
        wanted = 1 if not cached else 4 if plain else 2
    else:  # four long streams read 15% faster than one
        wanted = 4 if plain and rows >= 256 else 1
    if not about.stages or rows < ENOUGH_TASKS:
        return 1
    return min(wanted, power_of_two(8 // about.fields))


def _shared_out(
    schedule: CpuSchedule, about: Profile, geometry: Geometry, elements: int
) -> CpuSchedule:
    """Strips, the split, and what passes from stage to stage."""
    flattened = flattened_loops(geometry, schedule.flatten)
    rows = steps(geometry, set(geometry.of(Role.KEPT)) - set(flattened))
    length = geometry.count(Role.REDUCED)
    width, grain, dearness = 1, ROW_GRAIN, _dearness(about)
    if schedule.vector == "kept":
        columns = geometry.loops[vector_loop(geometry, schedule)].extent or 1
        if _streams_rows(geometry, schedule):
            strip = power_of_two(STRIP_STATE_BYTES // (about.state_bytes * schedule.lanes or 1))
            vectors = rows // schedule.lanes * max(length // COLUMN_GRAIN, 1)
            widest = WIDE_STRIP if vectors >= WIDE_STRIP * ENOUGH_TASKS // 2 else NARROW_STRIP
            cached = CACHED_ROW_BYTES // (length * schedule.lanes * about.lane_bytes or 1)
            if about.stages + about.maps > 1 and cached >= LEAST_CACHED_STRIP:
                widest = min(widest, power_of_two(cached // 2), NARROW_STRIP // 2)
            schedule = replace(schedule, strip=max(min(strip, widest), 2))
        width = min(schedule.strip * schedule.lanes, columns)
        rows = rows // columns * math.ceil(columns / width)
        grain = COLUMN_GRAIN * (16 if width < 128 else dearness)
    if len(geometry.roles) > 2:
        grain //= 16
    grain //= dearness
    if rows < ENOUGH_TASKS and length >= 2 * grain and elements * dearness >= 2 * ROW_GRAIN:
        long = schedule.vector == "reduced" and geometry.loops[-1].extent >= ROW_GRAIN
        streams = power_of_two(4 // (about.streams or 1)) if long else 1
        schedule = replace(schedule, split=TASKS, grain=grain, streams=streams)

    cached = not schedule.split and length * width * about.lane_bytes <= CACHED_ROW_BYTES
    # Merging computes a kept value again in the map, which only a split or a strip makes up for.
    repays = schedule.split or schedule.vector == "kept" or not about.kept_rows
    if about.merged_stages < about.stages and not cached and repays:
        short = about.instructions * steps(geometry, flattened) <= 48
        narrow = schedule.vector == "kept" and width < 128  # its tiles zigzag through few pages
        unroll = 8 if short else schedule.unroll
        return replace(schedule, rows="merged", unroll=unroll, prefetch=narrow)
    prefetch = cached and schedule.vector == "reduced" and about.stages + about.maps > 1
    return replace(
        schedule, rows="resident" if about.kept_rows else "recomputed", prefetch=prefetch
    )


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
    search = schedule.search and _can_search(vector, about, geometry)
    abreast = 1
    if vector == "reduced" and len(geometry.roles) == 2 and not (flatten or split or search):
        most_rows = min(lanes, geometry.loops[group_loop(geometry)].extent)
        most_rows = min(most_rows, MOST_FLATTENED // (about.size or 1))
        abreast = min(schedule.abreast, power_of_two(most_rows))
    if abreast > 1:  # the merge of the lanes counts among a float32 block's roundings
        unroll = min(unroll, 4, power_of_two(MOST_FLATTENED // (abreast * about.instructions or 1)))
    rows = schedule.rows
    if rows == "resident" and not (
        about.kept_rows
        and vector == "reduced"
        and not split
        and len(geometry.of(Role.REDUCED)) == 1
        and "kept" not in flatten
        and geometry.count(Role.REDUCED) <= longest_resident_row(kernel, schedule.scratch, abreast)
    ):
        rows = "recomputed"
    in_one_row = vector == "reduced" and len(geometry.roles) == 2 and not search
    streams = min(schedule.streams, unroll) if in_one_row else 1
    fitted = (lanes, unroll, strip, flatten, split, schedule.grain, rows, schedule.prefetch)
    return CpuSchedule(vector, *fitted, search, abreast, streams, schedule.scratch)


def _can_search(vector: Loops, about: Profile, geometry: Geometry) -> bool:
    """Only along a single loop do the indices rise as the elements come."""
    return about.searches and vector == "reduced" and len(geometry.of(Role.REDUCED)) == 1


def _is_small_enough(flattened: list[int], about: Profile, geometry: Geometry) -> bool:
    """A kept loop also copies the code that runs once a row."""
    rows = steps(geometry, set(flattened) & set(geometry.of(Role.KEPT)))
    elements = steps(geometry, flattened)
    return (
        elements * about.instructions <= MOST_FLATTENED and rows * about.size <= 2 * MOST_FLATTENED
    )


def longest_resident_row(kernel: Kernel, scratch: int, abreast: int) -> int:
    about = profile(kernel)
    return row_room(scratch, about.kept_rows * abreast) // about.kept_itemsize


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
            shuffled = 3 if abs(strides[lane]) <= 4 else max(3, schedule.lanes // 2)
            visits *= shuffled if columns or strides[lane] == 2 else 2 * schedule.lanes
        cost += visits + _lines_read_again(schedule, geometry, operand)
    for role in geometry.roles:
        if loops := [number for number in geometry.of(role) if number not in flattened]:
            starts = math.prod(trips[: loops[-1]])
            across = role != Role.KEPT and loops[-1] == lane
            cost += starts * max(about.stages, 1) * (6 + 34 / schedule.abreast if across else 10)
    return cost * (1 + len(flattened) / 8)  # a specialised kernel must be clearly better


def _lines_read_again(schedule: CpuSchedule, geometry: Geometry, operand: int) -> int:
    """Lanes down the long columns of a matrix pull in each cache line once for every column."""
    flat = flattened_loops(geometry, schedule.flatten)
    paces = {
        n: abs(loop.strides[operand]) for n, loop in enumerate(geometry.loops) if n not in flat
    }
    lane = vector_loop(geometry, schedule)
    crossed = lane in geometry.of(Role.REDUCED) and any(
        0 < paces.get(n, 0) < paces[lane] for n in geometry.of(Role.KEPT)
    )
    footprint = geometry.footprint(operand)
    return 2 * footprint if crossed and footprint >= 2**13 else 0


def _has_only_flat_rows(geometry: Geometry, schedule: CpuSchedule) -> bool:
    """Whether a matrix with long rows has so few of them that they are all written out."""
    flat = flattened_loops(geometry, schedule.flatten)
    long = geometry.loops[vector_loop(geometry, schedule)].extent >= 256
    return (
        long and set(geometry.of(Role.REDUCED)) <= set(flat) and _streams_rows(geometry, schedule)
    )


def _streams_rows(geometry: Geometry, schedule: CpuSchedule) -> bool:
    """Whether some operand is a matrix whose rows are best read along their length."""
    lane = geometry.loops[vector_loop(geometry, schedule)]
    return any(
        0 < abs(across) < abs(down)
        for number in geometry.of(Role.REDUCED)
        for across, down in zip(lane.strides, geometry.loops[number].strides, strict=True)
    )
