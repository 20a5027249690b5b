"""Chooses an Ascend schedule by the simulator's counts: busy cores, bytes moved, then work."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from foldry.abi.geometry import Geometry
from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.compiler.ir.kernel import Kernel
from foldry.runtime.ascend.counts import Counts
from foldry.runtime.ascend.products import Product
from foldry.schedules.ascend.fitting import fit, loops_for
from foldry.schedules.ascend.preset import AscendSchedule
from foldry.schedules.ascend.tiles import LEAST_CHUNK, Tiled

# Smaller inputs are a tile or so a core. They all get the first candidate, and so share its code.
LARGE = 2**18  # elements
LARGE_IF_LONG, LONG = 2**16, 2048  # the same, for a reduction of that length
LEAST_BALANCE = 2 / 3  # which two or more units a core always reach
MOST_WASTE = 1 / 16  # of the inputs' bytes, moved again before a cache is tried
LONG_MAP_ROW = 1024  # a map's rows of this length fill a tile on their own
LEAST_SPLIT = 2 * LEAST_CHUNK  # A shorter reduction would be a single chunk.
MOST_READS = 3  # Schedules that read an operand this often or more are ranked by their traffic.
TRAFFIC_GRAIN = 1 / 4  # Traffic that differs by less of the largest operand leaves it to the work.


class Merit(NamedTuple):
    """Of a schedule's launches. Less is better, and earlier fields matter more."""

    idle: bool  # some launch reads the largest operand with too few of the cores
    # Bytes over the size of the largest operand, which decide nothing between idle schedules.
    reads: int  # of the operand that moves the most, up to MOST_READS
    traffic: int  # of them all, in units of TRAFFIC_GRAIN
    work: int  # of each launch's busiest core


def default(
    kernel: Kernel,
    geometry: Geometry,
    product: Product,
    count: Callable[[AscendSchedule], list[Counts]],
) -> AscendSchedule:
    """`count` gives the counts of a schedule's launches, with operands in place of arrays."""
    main = _main_operand(kernel, geometry)
    rows = AscendSchedule("reduced" if _along_reduced(geometry, main) else "kept", rows="resident")
    first: AscendSchedule = fit(rows, kernel, geometry, product).schedule
    length = geometry.count(Role.REDUCED)
    if geometry.count(Role.KEPT) * length < (LARGE_IF_LONG if length >= LONG else LARGE):
        return first
    candidates = [first]
    strided = _has_strided_tiles(kernel, geometry, first)
    if strided or not geometry.of(Role.REDUCED):
        candidates.append(turned(first))
    if length >= LEAST_SPLIT:
        candidates += [dataclasses.replace(each, split=True, rows="merged") for each in candidates]
    nbytes = {
        n: geometry.footprint(n) * kernel.operands[n].itemsize for n in _read(kernel) | {main}
    }
    has_broadcast = any(x.extent > 1 and not x.strides[n] for x in geometry.loops for n in nbytes)
    merits: dict[AscendSchedule, Merit] = {}
    while candidates:
        schedule = fit(candidates.pop(0), kernel, geometry, product).schedule
        if schedule in merits:
            continue
        launches = count(schedule)
        reading = [launch for launch in launches if launch.loaded[main]]
        idle = any(launch.busy_cores < product.enough_cores for launch in reading)
        even = not idle and all(launch.balance >= LEAST_BALANCE for launch in reading)
        loaded = {n: sum(launch.loaded[n] for launch in launches) for n in nbytes}
        most, total = (f(loaded.values()) / nbytes[main] * (not idle) for f in (max, sum))
        work = sum(max(launch.work) for launch in launches)
        reads, traffic = min(round(most), MOST_READS), round(total / TRAFFIC_GRAIN)
        merits[schedule] = Merit(idle, reads, traffic, work)
        wasteful = sum(loaded.values()) > (1 + MOST_WASTE) * sum(nbytes.values())
        if schedule == first and even and not (wasteful or strided):
            break  # The others have nothing to gain.
        if not even:
            candidates.append(dataclasses.replace(schedule, spread=True))
        if wasteful and has_broadcast:
            candidates += [
                dataclasses.replace(schedule, broadcasts=x) for x in ("cached", "blocked")
            ]
    return min(merits, key=merits.__getitem__)


def turned(schedule: AscendSchedule) -> AscendSchedule:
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
    tiled = Tiled.read(loops_for(schedule, kernel, geometry))
    if tiled.row is None:
        return False
    rows, columns = geometry.loops[tiled.row], geometry.loops[tiled.column]
    stored = {store.place.operand for store in kernel.stores}
    return any(
        rows.strides[n] == 1 and columns.strides[n] not in (0, 1) for n in _read(kernel) | stored
    )


def _read(kernel: Kernel) -> set[int]:
    return {node.place.operand for node in ir.walk(kernel.values) if node.op is Op.LOAD}
