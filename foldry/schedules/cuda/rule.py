"""The default GPU schedule: a pure function of the kernel and its loops, the same on every GPU."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from foldry.abi.geometry import SHORT, Geometry, Loop
from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.compiler.ir.kernel import Kernel
from foldry.schedules import fitting
from foldry.schedules.cuda.lowering import ACCESS_BYTES, LIMITS, specialisation
from foldry.schedules.cuda.preset import CudaSchedule
from foldry.schedules.presets import RoleName, flattened_loops, power_of_two, roles_of, steps
from foldry.schedules.profile import Profile, profile
from foldry.schedules.steps import WARP

SPECIALISE_FROM = 2**17  # elements; below, the launch takes longer than any kernel
ENOUGH_BLOCKS = 1024  # about what an H100 holds at once
BLOCKS = 4096  # what a split of rows aims at
COLUMN_BLOCKS = 1056  # one wave on an H100: with 4096, the states of a variance cost 10% more
RESIDENT_VALUES = 32  # of a row, in one thread's registers


def _round_up(at_least: float) -> int:
    """To a power of two."""
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


def _instructions(about: Profile) -> int:
    return max(about.instructions, 1)


def _is_nested(geometry: Geometry) -> bool:
    return len(geometry.roles) > 2


def _is_read_again(about: Profile) -> bool:
    return about.stages + about.maps > 1


def _copies(schedule: CudaSchedule, geometry: Geometry) -> int:
    return steps(geometry, flattened_loops(roles_of(geometry), schedule.flatten))


def candidates(kernel: Kernel, geometry: Geometry) -> Iterator[CudaSchedule]:
    """The default, and then what it would be with neighbouring threads along the other loop."""
    about = profile(kernel)
    main = max(_loaded(kernel), key=lambda n: geometry.footprint(n) * kernel.operands[n].itemsize)
    # Addresses decide only how wide the accesses are, so they cannot change a result.
    aligned = replace(geometry, alignments=(ACCESS_BYTES,) * len(kernel.operands))
    layout = _layout(kernel, aligned, main, about)
    for turned in (False, True):
        schedule = fit(layout.weaker("vector")[0], kernel, aligned) if turned else layout
        if schedule.rolled(roles_of(geometry))[1]:
            along = _along_rows if schedule.vector == "reduced" else _along_columns
            schedule = along(schedule, geometry, about, kernel.operands[main].itemsize)
            if schedule.rows != "resident" and about.merged_stages < about.stages:
                schedule = replace(schedule, rows="merged")
        yield fit(schedule, kernel, geometry)


@functools.lru_cache(maxsize=1024)
def _loaded(kernel: Kernel) -> list[int]:
    """The operands that are read; failing those, the first that is written."""
    loads = sorted({node.place.operand for node in ir.walk(kernel.values) if node.op is Op.LOAD})
    return loads or [kernel.stores[0].place.operand]


def _layout(kernel: Kernel, geometry: Geometry, main: int, about: Profile) -> CudaSchedule:
    """Neighbouring threads follow the main operand's memory, past any loop too short for them."""
    loops = geometry.loops
    large = math.prod(loop.extent for loop in loops) >= SPECIALISE_FROM
    moving = [loop for loop in loops if loop.strides[main] and loop.role <= Role.REDUCED]
    moving.sort(key=lambda loop: abs(loop.strides[main]))
    flatten: tuple[RoleName, ...] = ("nested",) if large and _is_nested(geometry) else ()
    if large and len(moving) > 1 and _is_worth_flattening(moving[0], about):
        flatten += ("kept" if moving.pop(0).role == Role.KEPT else "reduced",)
    columns = large and not flatten and _has_short_columns(geometry, moving, about)
    flatten = ("reduced",) if columns else flatten
    along_rows = bool(moving) and moving[0].role == Role.REDUCED
    schedule = CudaSchedule("reduced" if along_rows else "kept", flatten=flatten, unroll=1)
    if _is_nested(geometry) and geometry.count(Role.KEPT) >= 8 * WARP:
        schedule = replace(schedule, vector="kept")  # what only the rows change is then shared
    schedule = fit(replace(schedule, lanes=1), kernel, geometry)

    full = max(ACCESS_BYTES // kernel.operands[main].itemsize, 1)
    copies = _copies(schedule, geometry)
    lanes = full
    if columns:
        lanes = min(full, power_of_two(2 * RESIDENT_VALUES / copies))
    elif copies > 1:  # as few as make whole accesses, but enough to keep two in flight
        lanes = max(full // math.gcd(full, copies), _round_up(2 * full / copies))
    if _is_nested(geometry):
        lanes = 2 if copies == 1 or copies > 16 else 4 if copies > 4 else 8
        schedule = replace(schedule, threads=128)
    lanes = min(lanes, 16, power_of_two(LIMITS.instructions / copies / _instructions(about)))
    schedule = fit(replace(schedule, lanes=lanes), kernel, geometry)
    if copies == 1 and schedule.rolled(roles_of(geometry))[1] and not _is_nested(geometry):
        # Steps that cannot be one access are better given to neighbouring threads.
        schedule = replace(schedule, lanes=min(schedule.lanes, schedule.widths[main]))
    return schedule


def _is_worth_flattening(loop: Loop, about: Profile) -> bool:
    longest = 7 if loop.role == Role.KEPT else 16
    return loop.extent <= longest and loop.extent * _instructions(about) * 4 <= LIMITS.instructions


def _has_short_columns(geometry: Geometry, moving: list[Loop], about: Profile) -> bool:
    """Whether a thread could keep whole columns in registers, which several passes read."""
    short = len(geometry.of(Role.REDUCED)) == 1 and geometry.count(Role.REDUCED) <= SHORT
    return short and bool(moving) and moving[0].role == Role.KEPT and _is_read_again(about)


def _unroll(schedule: CudaSchedule, geometry: Geometry, about: Profile, itemsize: int) -> int:
    """Enough to keep the memory busy. Columns get fewer threads, so each must load more."""
    values = schedule.lanes * _copies(schedule, geometry)
    bytes_in_flight, most = (64, 8) if schedule.vector == "reduced" else (256, 16)
    wanted = bytes_in_flight / (values * itemsize)
    if _is_nested(geometry):  # arithmetic, not memory, is the limit
        wanted = 4
    affordable = LIMITS.instructions / (values * _instructions(about))
    return min(_round_up(wanted), power_of_two(min(most, affordable)))


def _along_rows(
    schedule: CudaSchedule, geometry: Geometry, about: Profile, itemsize: int
) -> CudaSchedule:
    kept, reduced = schedule.rolled(roles_of(geometry))
    rows = steps(geometry, kept)
    extent = geometry.loops[reduced[-1]].extent
    vectors = math.ceil(extent / schedule.lanes)
    if len(geometry.of(Role.REDUCED)) == 1 and not _is_nested(geometry) and not schedule.flatten:
        has_narrow_loads = schedule.lanes * itemsize < ACCESS_BYTES
        if has_narrow_loads and extent * itemsize <= 128 and not _is_read_again(about):
            return replace(schedule, threads=128, team=2, unroll=8)  # more would mostly merge
        if resident := _resident(schedule, rows, extent, about, itemsize):
            return resident

    unroll = _unroll(schedule, geometry, about, itemsize)
    outer = len(reduced) > 1 and vectors <= 256
    team = min(_round_up(vectors if outer else vectors / (4 * unroll)), 256)
    if not outer and rows < ENOUGH_BLOCKS:
        team = min(_round_up(vectors), 256)
    schedule = replace(schedule, team=team, unroll=unroll, outer=outer)
    blocks = rows * team / schedule.threads
    return _split_if_few(schedule, blocks, BLOCKS, geometry, team * schedule.lanes)


def _resident(
    schedule: CudaSchedule, rows: int, extent: int, about: Profile, itemsize: int
) -> CudaSchedule | None:
    """A team that holds its row in registers, a few vectors (slots) to each thread, if one can."""
    vectors, ragged = divmod(extent, schedule.lanes)
    if ragged:
        return None
    most = min(RESIDENT_VALUES // schedule.lanes, 16)
    slots = min(most, max(4, 32 // (schedule.lanes * itemsize)), _round_up(vectors / 4))
    slots = most if vectors > 256 * slots else slots
    team = _round_up(vectors / slots)
    if about.chained and slots >= 4 and 4 * vectors <= 3 * team * slots:
        slots = slots * 3 // 4  # an idle slot costs its arithmetic all the same
    largest_team = 1024 if _is_read_again(about) and rows >= 64 else 256
    if team > largest_team or slots * _instructions(about) > 800:
        return None
    return replace(schedule, threads=max(team, 128), team=team, unroll=slots, rows="resident")


def _along_columns(
    schedule: CudaSchedule, geometry: Geometry, about: Profile, itemsize: int
) -> CudaSchedule:
    kept, reduced = schedule.rolled(roles_of(geometry))
    teams = steps(geometry, kept) / schedule.lanes
    extents = [geometry.loops[n].extent for n in reduced]
    outer = len(extents) > 1 and extents[-2] > extents[-1] < SHORT
    unroll = _unroll(schedule, geometry, about, itemsize)
    across = min(_round_up(teams), schedule.threads)  # the teams side by side in a block
    length = extents[-2] if outer else extents[-1]
    while across > WARP and teams / across < BLOCKS and length * across >= 4096 * min(unroll, 4):
        across //= 2  # long columns in few blocks: more threads go down each
    while across > 2 and math.ceil(teams / across) * across > 1.25 * teams:  # too many would idle
        across //= 2
    threads = min(schedule.threads, across * WARP)
    if teams / across < ENOUGH_BLOCKS and across == WARP:
        if _is_nested(geometry) and teams / across >= ENOUGH_BLOCKS / 8:  # this avoids a split
            return replace(schedule, threads=512, team=512 // across, unroll=unroll, outer=outer)
        if about.state_bytes > 16:  # a split makes blocks enough, and such states merge slowly
            threads = 2 * WARP
    team = threads // across
    schedule = replace(schedule, threads=threads, team=team, unroll=unroll, outer=outer)
    wanted = COLUMN_BLOCKS * 3 // 2 if across < 8 else COLUMN_BLOCKS  # those blocks are small
    return _split_if_few(schedule, teams / across, wanted, geometry, team)


def _split_if_few(
    schedule: CudaSchedule, blocks: float, wanted: int, geometry: Geometry, sweep: int
) -> CudaSchedule:
    """`sweep` is the elements of a row that a team takes in one step."""
    grain = sweep * max(schedule.unroll * 4, 16)
    if blocks < ENOUGH_BLOCKS and geometry.count(Role.REDUCED) >= 2 * grain:
        return replace(schedule, split=wanted, grain=grain)
    return schedule


def fit(schedule: CudaSchedule, kernel: Kernel, geometry: Geometry) -> CudaSchedule:
    return with_widths(fitting.fit(schedule, kernel, geometry, LIMITS).schedule, kernel, geometry)


def with_widths(schedule: CudaSchedule, kernel: Kernel, geometry: Geometry) -> CudaSchedule:
    loops = fitting.loops_for(schedule, kernel, geometry, LIMITS)
    return replace(schedule, widths=specialisation(kernel, geometry, loops).widths)
