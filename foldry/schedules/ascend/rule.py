"""Chooses an Ascend schedule by the simulator's counts: busy cores, bytes moved, then work."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from foldry.abi import variant
from foldry.abi.geometry import Geometry
from foldry.abi.program import Role
from foldry.abi.variant import Specialisation
from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.compiler.ir.kernel import Kernel, stages
from foldry.compiler.ir.nest import Nest
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.runtime.ascend.counts import Counts
from foldry.runtime.ascend.products import Product
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules.ascend import preset as ascend
from foldry.schedules.ascend import residency as ascend_residency
from foldry.schedules.ascend.preset import LEAST_CHUNK, LEVELS, TILES, AscendSchedule, tiled_loops

# Smaller inputs are a tile or so a core. They all get the first candidate, and so share its code.
LARGE = 2**18  # elements
LARGE_IF_LONG, LONG = 2**16, 2048  # the same, for a reduction of that length
LEAST_BALANCE = 2 / 3  # which two or more units a core always reach
MOST_WASTE = 1 / 16  # of the inputs' bytes, moved again before a cache is tried
LONG_MAP_ROW = 1024  # a map's rows of this length fill a tile on their own


class Merit(NamedTuple):
    """Of a schedule's launches. Less is better, and earlier fields matter more."""

    idle: bool  # some launch reads the largest operand with too few of the cores
    # Bytes over the size of the largest operand, which decide nothing between idle schedules.
    reads: int  # of the operand that moves the most, up to 3
    traffic: int  # of them all, in quarters
    work: int  # of each launch's busiest core


def default(
    kernel: Kernel,
    geometry: Geometry,
    product: Product,
    count: Callable[[AscendSchedule], list[Counts]],
) -> AscendSchedule:
    """`count` gives the counts of a schedule's launches, with operands in place of arrays."""
    main = _main_operand(kernel, geometry)
    first = AscendSchedule("reduced" if _along_reduced(geometry, main) else "kept", rows="resident")
    first = fit(first, kernel, geometry, product)
    length = geometry.count(Role.REDUCED)
    if geometry.count(Role.KEPT) * length < (LARGE_IF_LONG if length >= LONG else LARGE):
        return first
    candidates = [first]
    strided = _has_strided_tiles(kernel, geometry, first)
    if strided or not geometry.of(Role.REDUCED):
        candidates.append(_turned(first))
    if length >= 2 * LEAST_CHUNK:
        candidates += [dataclasses.replace(each, split=True, rows="merged") for each in candidates]
    nbytes = {
        n: geometry.footprint(n) * kernel.operands[n].itemsize for n in _read(kernel) | {main}
    }
    has_broadcast = any(x.extent > 1 and not x.strides[n] for x in geometry.loops for n in nbytes)
    merits: dict[AscendSchedule, Merit] = {}
    while candidates:
        schedule = fit(candidates.pop(0), kernel, geometry, product)
        if schedule in merits:
            continue
        launches = count(schedule)
        reading = [launch for launch in launches if launch.loaded[main]]
        idle = any(launch.busy_cores < product.enough_cores for launch in reading)
        even = not idle and all(launch.balance >= LEAST_BALANCE for launch in reading)
        loaded = {n: sum(launch.loaded[n] for launch in launches) for n in nbytes}
        most, total = (f(loaded.values()) / nbytes[main] * (not idle) for f in (max, sum))
        work = sum(max(launch.work) for launch in launches)
        merits[schedule] = Merit(idle, min(round(most), 3), round(4 * total), work)
        wasteful = sum(loaded.values()) > (1 + MOST_WASTE) * sum(nbytes.values())
        if schedule == first and even and not (wasteful or strided):
            break  # the others have nothing to gain
        if not even:
            candidates.append(dataclasses.replace(schedule, spread=True))
        if wasteful and has_broadcast:
            candidates += [
                dataclasses.replace(schedule, broadcasts=x) for x in ("cached", "blocked")
            ]
    return min(merits, key=merits.__getitem__)


def fit(
    wanted: AscendSchedule, kernel: Kernel, geometry: Geometry, product: Product
) -> AscendSchedule:
    """The nearest schedule that is right for these loops. The target then shrinks its tile."""
    folds = len(stages(kernel.values))
    split = bool(wanted.split and folds and geometry.count(Role.REDUCED))
    tiled, scalar = tiled_loops(geometry, wanted), []
    if tiled.row is not None and geometry.loops[tiled.row].extent > 1:
        rows, columns = geometry.loops[tiled.row], geometry.loops[tiled.column]
        pairs = enumerate(zip(rows.strides, columns.strides, strict=True))
        scalar = [n for n, (down, along) in pairs if along == 1 and 0 != down < columns.extent]
    trips = max((geometry.count(role) for role in geometry.roles if role > Role.REDUCED), default=0)
    levels = next((n for n in LEVELS if 0 < trips < 2**n), LEVELS[-1])
    schedule = dataclasses.replace(
        wanted, split=split, scalar=tuple(scalar), long_rows=False, nested_levels=levels
    )
    if not split or len(geometry.of(Role.REDUCED)) < 2:
        schedule = dataclasses.replace(schedule, spread=False)
    if schedule.rows == "resident":
        nest, _ = ascend.tiled_nest(kernel, ascend.specialisation(geometry, schedule), schedule)
        words = variant.loop_words(geometry)
        for long_rows in () if split else (False, True):
            roomy = dataclasses.replace(schedule, long_rows=long_rows)
            if sizes.evaluate(_spare_room(nest, roomy, product), words) >= 0:
                return roomy
        schedule = dataclasses.replace(schedule, rows="merged")
    if schedule.rows == "merged" and folds < 2:
        schedule = dataclasses.replace(schedule, rows="recomputed")
    return schedule


def needs(
    kernel: Kernel, assumed: Specialisation, schedule: AscendSchedule, product: Product
) -> Iterator[Size]:
    nest, tiled = ascend.tiled_nest(kernel, assumed, schedule)
    if schedule.rows == "resident":
        yield _spare_room(nest, schedule, product)
    for role in sorted({loop.role for loop in nest.loops if loop.role > Role.REDUCED}):
        trips = sizes.product(nest.loops[n].extent for n in nest.of(role))
        yield 2**schedule.nested_levels - 1 - trips
    for number, operand in enumerate(nest.operands):
        if tiled.row is not None and number not in schedule.scalar:
            down, along = operand.strides[tiled.row], operand.strides[tiled.column]
            if along == 1 and down != 0:
                rows, columns = nest.loops[tiled.row].extent, nest.loops[tiled.column].extent
                yield (down - columns) * (rows - 1)


def neighbours(schedule: AscendSchedule) -> Iterator[AscendSchedule]:
    yield dataclasses.replace(schedule, split=not schedule.split)
    for tile in TILES:
        if tile in (schedule.tile * 2, schedule.tile // 2):
            yield dataclasses.replace(schedule, tile=tile)
    yield dataclasses.replace(schedule, rows="resident")
    yield dataclasses.replace(schedule, rows="merged")
    yield dataclasses.replace(schedule, rows="recomputed")
    yield dataclasses.replace(schedule, spread=not schedule.spread)
    yield dataclasses.replace(schedule, broadcasts="reloaded")
    yield dataclasses.replace(schedule, broadcasts="cached")
    yield dataclasses.replace(schedule, broadcasts="blocked")
    yield _turned(schedule)


def _spare_room(nest: Nest, schedule: AscendSchedule, product: Product) -> Size:
    """In elements, once the fewest lanes that a tile can have are resident."""
    rows = ascend_residency.resident(nest, schedule, product)
    if not rows.loads:
        return -1
    *outer, length = (nest.loops[n].extent for n in nest.of(Role.REDUCED))
    padded = sizes.product(outer) * sizes.ceil_divide(length, LEAST_STEPS) * LEAST_STEPS
    lanes = ascend.lane_multiple(nest) if schedule.vector == "kept" else 1
    return rows.room - padded * lanes


def _turned(schedule: AscendSchedule) -> AscendSchedule:
    return dataclasses.replace(schedule, vector="reduced" if schedule.vector == "kept" else "kept")


def _main_operand(kernel: Kernel, geometry: Geometry) -> int:
    """The largest that is read, if any is; among equals, one that is contiguous."""
    read = _read(kernel)
    innermost = [geometry.loops[n] for role in Role for n in geometry.of(role)[-1:]]
    return max(
        range(len(kernel.operands)),
        key=lambda n: (n in read, geometry.footprint(n), any(x.strides[n] == 1 for x in innermost)),
    )


def _along_reduced(geometry: Geometry, main: int) -> bool:
    kept, reduced = ([geometry.loops[n] for n in geometry.of(role)] for role in Role)
    if not reduced:
        return len(kept) > 1 and kept[-1].extent < LONG_MAP_ROW
    across, along = (abs(loops[-1].strides[main]) or math.inf for loops in (kept, reduced))
    return along <= across


def _has_strided_tiles(kernel: Kernel, geometry: Geometry, schedule: AscendSchedule) -> bool:
    """Whether some operand has gaps along a tile's rows, but none down its columns."""
    tiled = tiled_loops(geometry, schedule)
    if tiled.row is None:
        return False
    rows, columns = geometry.loops[tiled.row], geometry.loops[tiled.column]
    stored = {store.place.operand for store in kernel.stores}
    return any(
        rows.strides[n] == 1 and columns.strides[n] not in (0, 1) for n in _read(kernel) | stored
    )


def _read(kernel: Kernel) -> set[int]:
    return {node.place.operand for node in ir.walk(kernel.values) if node.op is Op.LOAD}
