"""The default CPU schedule: a pure function of the kernel, its loops and the machine.

The number of threads plays no part, so it cannot change a result.
"""

import math
from dataclasses import replace

from foldry.abi.geometry import Geometry
from foldry.abi.program import Role
from foldry.compiler.ir.kernel import Kernel
from foldry.schedules.cpu.fit import can_search, fit
from foldry.schedules.cpu.layout import CACHED_BYTES, ENOUGH_TASKS, bytes_of, elements_of, layout
from foldry.schedules.cpu.machines import Cpu
from foldry.schedules.cpu.preset import LINE_BYTES, SCRATCH_BYTES, CpuSchedule, vector_loop
from foldry.schedules.flattening import flattened_loops, power_of_two, steps
from foldry.schedules.profile import Profile, profile

SEARCH_FROM = 1024  # elements in a row; under it, the second look costs what the first saves
TASKS = 64  # what a split aims at
SEARCHERS = 8  # the same where it may stop early, since even a skipped chunk costs 0.1 us
ROW_GRAIN = 2**15  # elements in a chunk of a row: a few microseconds
COLUMN_GRAIN = 256  # rows in a chunk of a strip, so that its states are a small part of the traffic
# A strip's states may spill to the L2 cache: the variance of 4,000 columns took 13 ms in strips of
# 1 KB, which the hardware's prefetcher cannot follow, and 6 ms in strips of 16 KB.
STRIP_STATE_BYTES = 2**17
CACHED_STRIP, NARROW_STRIP, WIDE_STRIP = 32, 128, 512  # in vectors
RESIDENT_STRIP_BYTES = 256  # across a strip whose costly values stay on the stack
FEW_COLUMNS = 128
LONG_ROW = 2048  # from here, prefetching from the cache slows a layer norm by a fifth
SURELY_CACHED_BYTES = CACHED_BYTES // 2  # even while other programs share the last level
FIRST_LEVEL_BYTES = 2**15
CACHED_ROW_BYTES = 2**18  # a longer row is gone from the L2 cache when the next stage wants it


def default(kernel: Kernel, geometry: Geometry, cpu: Cpu) -> CpuSchedule:
    about = profile(kernel)
    full = cpu.vector_bytes // about.lane_bytes
    schedule = layout(kernel, geometry, full)
    if set(geometry.of(Role.REDUCED)) - set(flattened_loops(geometry, schedule.flatten)):
        schedule = _with_tiles(schedule, about, geometry)
        schedule = _with_strips(schedule, about, geometry)
        schedule = _with_split(schedule, about, geometry)
        schedule = _with_rows(schedule, about, geometry)
        uncached = elements_of(geometry) * about.lane_bytes >= 2 * CACHED_BYTES
        schedule = replace(schedule, bypass=uncached and _lane_extent(schedule, geometry) >= 512)
    else:
        schedule = _widened(schedule, about, geometry)
    return fit(schedule, kernel, geometry)


def _body_size(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> int:
    return about.instructions * steps(geometry, flattened_loops(geometry, schedule.flatten))


def _lane_extent(schedule: CpuSchedule, geometry: Geometry) -> int:
    return geometry.loops[vector_loop(geometry, schedule)].extent


def _widened(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> CpuSchedule:
    """With no reduced loop left there are no tiles, and a vector of several registers stands in."""
    if schedule.block > 1:  # each of its rows should get a whole cache line
        line = LINE_BYTES // about.lane_bytes
        is_long = _lane_extent(schedule, geometry) >= 4 * line
        return replace(schedule, lanes=max(schedule.lanes, line * is_long))
    many_streams = _streams_rows(geometry, schedule)  # each should take whole cache lines
    one_chain = about.chained and not schedule.flatten
    if (many_streams or one_chain) and _lane_extent(schedule, geometry) >= 32 * schedule.lanes > 32:
        registers = 4 if _body_size(schedule, about, geometry) <= 200 else 2
        return replace(schedule, lanes=min(schedule.lanes * registers, 64))
    return schedule


def _with_tiles(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> CpuSchedule:
    """Enough independent work in each step to hide latencies, but not so much that it spills."""
    size = _body_size(schedule, about, geometry)
    is_long = _lane_extent(schedule, geometry) >= SEARCH_FROM
    if is_long and size <= 24 and can_search(schedule.vector, about, geometry):
        lanes = schedule.lanes * about.lane_bytes // about.search_bytes
        return replace(schedule, lanes=lanes, unroll=8, search=True, abreast=1)
    if schedule.lanes == 1:
        unroll = 1 if size > 48 else 2
    elif _streams_nested_rows(schedule, geometry):  # each step of a tile would add as many
        unroll = 1
    elif about.chained and size <= 128:  # the emitter interleaves four calls of a function
        unroll = max(4 // schedule.abreast, 1)
    elif schedule.abreast > 1:
        unroll = 2 if schedule.abreast * about.fields > 2 else 4
    else:
        unroll = 1 if size > 48 else 2 if size > 32 else 4 if size > 10 or about.streams > 1 else 8
    return replace(schedule, unroll=unroll)


def _streams_nested_rows(schedule: CpuSchedule, geometry: Geometry) -> bool:
    """Whether each step of a nested loop reads a row of its own, as in `x.max(0).sum(0)`."""
    lane, innermost = vector_loop(geometry, schedule), len(geometry.loops) - 1
    if len(geometry.roles) < 3 or schedule.vector != "kept":
        return False
    steps = (geometry.loops[n].strides for n in (lane, geometry.of(Role.REDUCED)[-1], innermost))
    return any(
        0 < abs(across) < abs(down) < abs(nested)
        for across, down, nested in zip(*steps, strict=True)
    )


def _with_strips(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> CpuSchedule:
    if schedule.vector != "kept" or not _streams_rows(geometry, schedule):
        return schedule
    if about.fields > 1 and _shares_its_matrices(schedule, about, geometry):
        return schedule  # with its states in registers, a Viterbi step is 2.6 times as fast
    length = geometry.count(Role.REDUCED)
    vectors = _rolled_rows(schedule, geometry) // schedule.lanes * max(length // COLUMN_GRAIN, 1)
    widest = WIDE_STRIP if vectors >= WIDE_STRIP * ENOUGH_TASKS // 2 else NARROW_STRIP
    cached_bytes = CACHED_STRIP * schedule.lanes * about.lane_bytes * length
    if about.stages + about.maps > 1 and cached_bytes <= CACHED_ROW_BYTES:
        widest = CACHED_STRIP  # so that later stages find it in the cache
    if _keeps_columns(about, geometry):
        widest = RESIDENT_STRIP_BYTES // (schedule.lanes * about.kept_itemsize)
    strip = power_of_two(STRIP_STATE_BYTES // (about.state_bytes * schedule.lanes or 1))
    return replace(schedule, strip=max(min(strip, widest), 2))


def _shares_its_matrices(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> bool:
    """Whether all that the lanes read down the rows is small, and used again by an outer loop."""
    lane, rows = geometry.loops[vector_loop(geometry, schedule)], geometry.of(Role.REDUCED)
    *outer, _ = geometry.of(Role.KEPT)
    return bool(outer) and all(
        not geometry.loops[outer[-1]].strides[n]
        and geometry.footprint(n) * about.lane_bytes <= FIRST_LEVEL_BYTES
        for n, across in enumerate(lane.strides)
        if across and any(geometry.loops[loop].strides[n] for loop in rows)
    )


def _keeps_columns(about: Profile, geometry: Geometry) -> bool:
    room = RESIDENT_STRIP_BYTES * about.kept_rows * geometry.count(Role.REDUCED)
    return 0 < room <= SCRATCH_BYTES and len(geometry.of(Role.REDUCED)) == 1


def _with_split(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> CpuSchedule:
    tasks, grain = _rolled_rows(schedule, geometry), ROW_GRAIN // about.cost
    if schedule.vector == "kept":
        columns, width = _lane_extent(schedule, geometry) or 1, _task_width(schedule, geometry)
        tasks = tasks // columns * math.ceil(columns / width)
        grain = COLUMN_GRAIN * (16 // about.cost if width < FEW_COLUMNS else 1)
    if len(geometry.roles) > 2:
        grain //= 16
    is_worth_it = elements_of(geometry) * about.cost >= 2 * ROW_GRAIN
    if tasks >= ENOUGH_TASKS or geometry.count(Role.REDUCED) < 2 * grain or not is_worth_it:
        return schedule
    is_long = schedule.vector == "reduced" and _lane_extent(schedule, geometry) >= ROW_GRAIN
    return replace(
        schedule,
        split=SEARCHERS if schedule.search and about.stops_early else TASKS,
        grain=grain,
        streams=power_of_two(4 // (about.streams or 1)) if is_long else 1,
    )


def _with_rows(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> CpuSchedule:
    """What passes from stage to stage."""
    width, in_columns = _task_width(schedule, geometry), schedule.vector == "kept"
    row_bytes = geometry.count(Role.REDUCED) * width * about.lane_bytes
    row_is_cached = not schedule.split and row_bytes <= CACHED_ROW_BYTES
    if in_columns:  # merging slows a strip by more than a second pass over the cache takes
        repays = bytes_of(about, geometry) > SURELY_CACHED_BYTES
    else:  # it computes a kept value again in the map, which only a split makes up for
        repays = bool(schedule.split or not about.kept_rows)
    if about.merged_stages < about.stages and not row_is_cached and repays:
        # Each tile then pays for one rescaling, so longer ones are cheaper.
        longer = 8 if _body_size(schedule, about, geometry) <= 48 else 4 if about.chained else 1
        zigzags = in_columns and width < FEW_COLUMNS
        return replace(
            schedule, rows="merged", unroll=max(schedule.unroll, longer), prefetch=zigzags
        )
    if in_columns:
        prefetch = _keeps_columns(about, geometry)
    else:
        prefetch = row_is_cached and _waits_for_rows(schedule, about, geometry)
    return replace(
        schedule, rows="resident" if about.kept_rows else "recomputed", prefetch=prefetch
    )


def _waits_for_rows(schedule: CpuSchedule, about: Profile, geometry: Geometry) -> bool:
    """Whether later stages leave the memory idle. Light ones over long, cached rows do not."""
    if schedule.vector != "reduced" or about.stages + about.maps < 2:
        return False
    is_short = _lane_extent(schedule, geometry) < LONG_ROW
    return about.chained or is_short or bytes_of(about, geometry) > SURELY_CACHED_BYTES


def _rolled_rows(schedule: CpuSchedule, geometry: Geometry) -> int:
    flattened = flattened_loops(geometry, schedule.flatten)
    return steps(geometry, set(geometry.of(Role.KEPT)) - set(flattened))


def _task_width(schedule: CpuSchedule, geometry: Geometry) -> int:
    """The columns that a task carries down the rows."""
    columns = _lane_extent(schedule, geometry) if schedule.vector == "kept" else 1
    return max(min(schedule.strip * schedule.lanes, columns), 1)


def _streams_rows(geometry: Geometry, schedule: CpuSchedule) -> bool:
    """Whether some operand is a matrix whose rows are best read along their length."""
    lane = geometry.loops[vector_loop(geometry, schedule)]
    return any(
        0 < abs(across) < abs(down)
        for number in geometry.of(Role.REDUCED)
        for across, down in zip(lane.strides, geometry.loops[number].strides, strict=True)
    )
