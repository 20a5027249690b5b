"""The default CPU schedule: a pure function of the kernel, its loops and the machine.

The number of threads plays no part, so it cannot change a result.
"""

import math
from dataclasses import dataclass, replace

from foldry.abi.geometry import Geometry
from foldry.abi.program import Role
from foldry.compiler.ir.kernel import Kernel
from foldry.schedules import fitting
from foldry.schedules.cpu.layout import (
    ENOUGH_TASKS,
    MOST_JAMMED,
    bytes_of,
    elements_of,
    flat_loops,
    vector_loop,
)
from foldry.schedules.cpu.lowering import DENSE_STRIDE
from foldry.schedules.cpu.machines import Cpu
from foldry.schedules.cpu.preset import CpuSchedule
from foldry.schedules.prefetching import LINE_BYTES
from foldry.schedules.presets import power_of_two, steps
from foldry.schedules.profile import Profile, profile
from foldry.schedules.steps import CACHE_BYTES

# These count the instructions for one element. A larger body needs fewer copies to hide latencies.
TINY_BODY, SEARCHED_BODY, SMALL_BODY, MEDIUM_BODY, LARGE_BODY, HUGE_BODY = 10, 24, 32, 48, 128, 200
LONGEST_TILE = 8
CALLS_IN_FLIGHT = 4  # The emitter interleaves this many calls of a function.
SEARCH_FROM = 1024  # In a shorter row, the second look costs what the first saves.
TASKS = 64  # A split aims at this many.
SEARCHERS = 8  # It is the same where a fold may stop early, since a skipped chunk costs 0.1 us.
ROW_GRAIN = 2**15  # This many elements of a row take a few microseconds.
COLUMN_GRAIN = 256  # With this many rows in a chunk, its states are a small part of the traffic.
NESTED_WORK = 16  # An element with a nested reduction is worth about this many without.
STREAMS = 4  # The hardware's prefetcher follows this many well.
CACHED_STRIP, NARROW_STRIP, WIDE_STRIP = 32, 128, 512  # These are in vectors.
RESIDENT_STRIP_BYTES = 4 * LINE_BYTES  # A strip whose costly values stay on the stack is this wide.
FEW_COLUMNS = 128
LONG_ROW = 2048  # From here, prefetching from the cache slows a layer norm by a fifth.
NON_TEMPORAL_ROW = 512  # In a shorter row, too much lies before the first whole cache line.
SCATTERED_BYTES = 8  # Gathered one by one, a longer vector of them is 1.3 to 2.6 times as slow.
SLABS_IN_CACHE = 4  # A matrix needs no strip if this many of its size fit the first level.
MANY_VECTORS = 32  # A loop must have these before a vector of several registers repays its tail.


def completed(layout: CpuSchedule, kernel: Kernel, geometry: Geometry, cpu: Cpu) -> CpuSchedule:
    """Chooses the fields that a layout leaves open."""
    lane, flat = vector_loop(geometry, layout), flat_loops(geometry, layout)
    rule = _Rule(profile(kernel), geometry, cpu, lane, flat)
    if set(geometry.of(Role.REDUCED)) - set(flat):
        schedule = rule.with_split(rule.with_strips(rule.with_tiles(layout)))
        schedule = rule.with_rows(rule.with_register_tile(schedule))
    else:
        schedule = rule.widened(replace(layout, unroll=CpuSchedule.unroll))
    return fitting.fit(schedule, kernel, geometry, cpu.limits).schedule


@dataclass
class _Rule:
    about: Profile
    geometry: Geometry
    cpu: Cpu
    lane: int
    flat: list[int]

    def __post_init__(self) -> None:
        geometry = self.geometry
        self.body = self.about.instructions * steps(geometry, self.flat)
        self.lane_extent, self.length = (
            geometry.loops[self.lane].extent,
            geometry.count(Role.REDUCED),
        )
        self.rolled_rows = steps(geometry, set(geometry.of(Role.KEPT)) - set(self.flat))
        self.is_nested = len(geometry.roles) > 2
        # A longer row is gone from the second level when the next stage wants it.
        self.cached_row_bytes = self.cpu.caches.second // 2

    def widened(self, schedule: CpuSchedule) -> CpuSchedule:
        """Without a reduced loop there are no tiles, so a vector of several registers stands in."""
        if schedule.block > 1:  # Each of its rows should get a whole cache line.
            line = LINE_BYTES // self.about.lane_bytes
            return replace(
                schedule, lanes=max(schedule.lanes, line * (self.lane_extent >= 4 * line))
            )
        pace = max(map(abs, self.geometry.loops[self.lane].strides))
        if self.about.lane_bytes == 1 and pace > DENSE_STRIDE and schedule.lanes > SCATTERED_BYTES:
            return replace(schedule, lanes=SCATTERED_BYTES, kept_unroll=CALLS_IN_FLIGHT)
        many_streams = pace == 1 and self._streams_rows()  # Each should take whole cache lines.
        one_chain = self.about.chained and not schedule.flatten
        is_long = schedule.lanes > 1 and self.lane_extent >= MANY_VECTORS * schedule.lanes
        if (many_streams or one_chain) and is_long:
            registers = CALLS_IN_FLIGHT if self.body <= HUGE_BODY else 2
            return replace(schedule, lanes=min(schedule.lanes * registers, self.cpu.limits.lanes))
        return schedule

    def with_tiles(self, schedule: CpuSchedule) -> CpuSchedule:
        """A step needs independent work enough to hide latencies, but must not spill."""
        about, body = self.about, self.body
        is_one_row = schedule.vector == "reduced" and len(self.geometry.of(Role.REDUCED)) == 1
        if (
            about.searches
            and is_one_row
            and self.lane_extent >= SEARCH_FROM
            and body <= SEARCHED_BODY
        ):
            lanes = schedule.lanes * about.lane_bytes // about.search_bytes
            return replace(schedule, lanes=lanes, unroll=LONGEST_TILE, search=True, abreast=1)
        if schedule.lanes == 1:
            unroll = 1 if body > MEDIUM_BODY else 2
        elif self._streams_nested_rows(schedule):  # Each step of a tile would add as many.
            unroll = 1
        elif about.chained and body <= LARGE_BODY:
            unroll = max(CALLS_IN_FLIGHT // schedule.abreast, 1)
        elif schedule.abreast > 1:
            unroll = 2 if schedule.abreast * about.fields > 2 else 4
        elif body > SMALL_BODY:
            unroll = 1 if body > MEDIUM_BODY else 2
        else:
            unroll = LONGEST_TILE // 2 if body > TINY_BODY or about.streams > 1 else LONGEST_TILE
        return replace(schedule, unroll=unroll)

    def with_strips(self, schedule: CpuSchedule) -> CpuSchedule:
        about = self.about
        if schedule.vector != "kept" or not self._streams_rows():
            return schedule
        if about.fields > 1 and self._shares_its_matrices():
            return schedule  # With its states in registers, a Viterbi step is 2.6 times as fast.
        slab_bytes = self.length * self.lane_extent * about.lane_bytes
        if slab_bytes <= self.cpu.caches.first // SLABS_IN_CACHE:
            return schedule  # It is cached after its first vector, and registers are 20% quicker.
        vectors = self.rolled_rows // schedule.lanes * max(self.length // COLUMN_GRAIN, 1)
        widest = WIDE_STRIP if vectors >= WIDE_STRIP * ENOUGH_TASKS // 2 else NARROW_STRIP
        if vectors < NARROW_STRIP * ENOUGH_TASKS // 4:  # Otherwise two cores would share unevenly.
            widest = NARROW_STRIP // 2
        cached_bytes = CACHED_STRIP * schedule.lanes * about.lane_bytes * self.length
        if about.stages + about.maps > 1 and cached_bytes <= self.cached_row_bytes:
            widest = CACHED_STRIP  # Later stages then find it in the cache.
        if self._keeps_columns():
            widest = RESIDENT_STRIP_BYTES // (schedule.lanes * about.kept_itemsize)
        # The states may spill to the second level: the variance of 4,000 columns took 13 ms in
        # strips of 1 KB, which the prefetcher cannot follow, and 6 ms in strips of 16 KB.
        strip = power_of_two(
            self.cpu.caches.second // 4 // (about.state_bytes * schedule.lanes or 1)
        )
        return replace(schedule, strip=max(min(strip, widest), 2))

    def with_split(self, schedule: CpuSchedule) -> CpuSchedule:
        about, tasks, grain = self.about, self.rolled_rows, ROW_GRAIN // self.about.cost
        if schedule.vector == "kept":
            width = self._task_width(schedule)
            tasks = tasks // self.lane_extent * math.ceil(self.lane_extent / width)
            grain = COLUMN_GRAIN * (16 // about.cost if width < FEW_COLUMNS else 1)
        grain //= NESTED_WORK if self.is_nested else 1
        is_worth_it = elements_of(self.geometry) * about.cost >= 2 * ROW_GRAIN
        if tasks >= ENOUGH_TASKS or self.length < 2 * grain or not (is_worth_it and about.stages):
            return schedule
        is_row = schedule.vector == "reduced"
        has_streams = (
            is_row and self.lane_extent >= ROW_GRAIN and not (schedule.search or self.is_nested)
        )
        return replace(
            schedule,
            split=SEARCHERS if schedule.search and about.stops_early else TASKS,
            grain=grain,
            streams=power_of_two(STREAMS // (about.streams or 1)) if has_streams else 1,
            abreast=1 if is_row else schedule.abreast,
        )

    def with_register_tile(self, schedule: CpuSchedule) -> CpuSchedule:
        """Copies of the kept loop fill half the registers with states, where that saves work."""
        loops, states, tasks = self.geometry.loops, schedule.abreast, self.rolled_rows
        if schedule.vector == "nested":  # Pairwise distances are then up to twice as fast.
            kept = loops[self.geometry.of(Role.KEPT)[-1]]
            pairs = zip(kept.strides, loops[self.lane].strides, strict=True)
            repays = any(along and not across for across, along in pairs)
        else:  # The merges of such short rows' lanes would otherwise wait for each other.
            repays = self.about.lane_bytes == 1 and self.lane_extent <= 2 * schedule.lanes
            states, tasks = states * self.about.fields, tasks // schedule.abreast
        if not repays or schedule.abreast < MOST_JAMMED // 2:
            return schedule
        copies = min(self.cpu.registers // 2 // states, tasks // ENOUGH_TASKS)
        return replace(schedule, kept_unroll=power_of_two(copies))

    def with_rows(self, schedule: CpuSchedule) -> CpuSchedule:
        """What passes from stage to stage, and how the results are written."""
        about, width, in_columns = self.about, self._task_width(schedule), schedule.vector == "kept"
        is_uncached = elements_of(self.geometry) * about.lane_bytes >= 2 * self.cpu.caches.last
        if is_uncached and about.maps and self.lane_extent >= NON_TEMPORAL_ROW:
            schedule = replace(schedule, bypass=True)
        row_bytes = self.length * width * about.lane_bytes
        row_is_cached = not schedule.split and row_bytes <= self.cached_row_bytes
        if in_columns:  # Merging slows a strip by more than a second pass over the cache takes.
            repays = not self._is_surely_cached()
        else:  # It computes a kept value again in the map, which only a split makes up for.
            repays = bool(schedule.split or not about.kept_rows)
        if about.merged_stages < about.stages and not row_is_cached and repays:
            # Each tile then pays for one rescaling, so longer ones are cheaper.
            longer = (
                LONGEST_TILE
                if self.body <= MEDIUM_BODY
                else CALLS_IN_FLIGHT
                if about.chained
                else 1
            )
            zigzags = in_columns and width < FEW_COLUMNS
            return replace(
                schedule, rows="merged", unroll=max(schedule.unroll, longer), prefetch=zigzags
            )
        prefetch = (
            self._keeps_columns()
            if in_columns
            else row_is_cached and self._waits_for_rows(schedule)
        )
        # A lone vector of columns caches nothing, so that its code serves rows of every length.
        caches = about.kept_rows and (not in_columns or schedule.strip > 1)
        return replace(schedule, rows="resident" if caches else "recomputed", prefetch=prefetch)

    def _is_surely_cached(self) -> bool:
        """Even while other programs share the last level."""
        return bytes_of(self.about, self.geometry) <= self.cpu.caches.last // 2

    def _waits_for_rows(self, schedule: CpuSchedule) -> bool:
        """Whether later stages leave the memory idle. Light ones over long, cached rows do not."""
        if schedule.vector != "reduced" or self.about.stages + self.about.maps < 2:
            return False
        return self.about.chained or self.lane_extent < LONG_ROW or not self._is_surely_cached()

    def _task_width(self, schedule: CpuSchedule) -> int:
        """The columns that a task carries down the rows."""
        return min(
            schedule.strip * schedule.lanes, self.lane_extent if schedule.vector == "kept" else 1
        )

    def _keeps_columns(self) -> bool:
        room = RESIDENT_STRIP_BYTES * self.about.kept_rows * self.length
        return 0 < room <= CACHE_BYTES and len(self.geometry.of(Role.REDUCED)) == 1

    def _streams_rows(self) -> bool:
        """Whether some operand is a matrix whose rows are best read along their length."""
        loops = self.geometry.loops
        return any(
            0 < abs(across) < abs(down)
            for number in self.geometry.of(Role.REDUCED)
            for across, down in zip(loops[self.lane].strides, loops[number].strides, strict=True)
        )

    def _streams_nested_rows(self, schedule: CpuSchedule) -> bool:
        """Whether each step of a nested loop reads a row of its own, as in `x.max(0).sum(0)`."""
        if not self.is_nested or schedule.vector != "kept":
            return False
        loops = (self.lane, self.geometry.of(Role.REDUCED)[-1], -1)
        paces = zip(*(self.geometry.loops[n].strides for n in loops), strict=True)
        return any(0 < abs(across) < abs(down) < abs(nested) for across, down, nested in paces)

    def _shares_its_matrices(self) -> bool:
        """Whether all that the lanes read down the rows is small, and an outer loop reuses it."""
        geometry, rows = self.geometry, self.geometry.of(Role.REDUCED)
        *outer, _ = geometry.of(Role.KEPT)
        return bool(outer) and all(
            not geometry.loops[outer[-1]].strides[n]
            and geometry.footprint(n) * self.about.lane_bytes <= self.cpu.caches.first
            for n, across in enumerate(geometry.loops[self.lane].strides)
            if across and any(geometry.loops[loop].strides[n] for loop in rows)
        )
