"""Chooses an Ascend schedule by what the simulator would count: bytes moved and core balance."""

import dataclasses
import math
from collections.abc import Iterator

from foldry import sizes
from foldry.compiler.kernel import Kernel, stages
from foldry.compiler.nest import Nest
from foldry.runtime import variant
from foldry.runtime.ascend import tiling
from foldry.runtime.ascend.products import BLOCK_BYTES, Product
from foldry.runtime.ascend.program import Sweep, Written
from foldry.runtime.ascend.tiling import BUSY_CORES, LEAST_STEPS
from foldry.runtime.geometry import Geometry
from foldry.runtime.program import Role
from foldry.runtime.variant import Facts
from foldry.schedules import ascend
from foldry.schedules.ascend import LEAST_CHUNK, TILES, AscendSchedule, tiled_loops
from foldry.sizes import Size

LEAST_SPLIT = 2**16  # elements: a smaller input is a tile or so a core, not worth a second launch
LEAST_SPLIT_LENGTH = 2048  # chunks of a shorter reduction would be much less than a tile
LARGE = 2**18  # elements: from here idle cores cost more than short chunks do
LEAST_BALANCE = 2 / 3  # which two or more units a core always reach
SPLIT_MAP_COST = 2.25  # the simulator's work for a split softmax, over that for a resident one
LONG_MAP_ROW = 1024  # a map's rows of this length fill a tile on their own


def default(kernel: Kernel, geometry: Geometry, product: Product) -> AscendSchedule:
    schedule = AscendSchedule("reduced" if _along_reduced(kernel, geometry) else "kept")
    schedule = fit(dataclasses.replace(schedule, rows="resident"), kernel, geometry, product)
    if _worth_splitting(kernel, geometry, schedule, product):
        schedule = fit(dataclasses.replace(schedule, split=True), kernel, geometry, product)
    return schedule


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
    schedule = dataclasses.replace(wanted, split=split, scalar=tuple(scalar))
    if schedule.rows == "resident":
        nest, _ = ascend.tiled_nest(kernel, ascend.facts(geometry, schedule), schedule)
        margin = sizes.evaluate(_spare_room(nest, schedule, product), variant.loop_words(geometry))
        if split or margin < 0:
            schedule = dataclasses.replace(schedule, rows="merged")
    if schedule.rows == "merged" and folds < 2:
        schedule = dataclasses.replace(schedule, rows="recomputed")
    return schedule


def needs(
    kernel: Kernel, assumed: Facts, schedule: AscendSchedule, product: Product
) -> Iterator[Size]:
    nest, tiled = ascend.tiled_nest(kernel, assumed, schedule)
    if schedule.rows == "resident":
        yield _spare_room(nest, schedule, product)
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
    yield dataclasses.replace(
        schedule, vector="kept" if schedule.vector == "reduced" else "reduced"
    )


def lane_multiple(nest: Nest) -> int:
    return BLOCK_BYTES // min(4, *(x.dtype.itemsize for x in nest.used_operands.values()))


def _spare_room(nest: Nest, schedule: AscendSchedule, product: Product) -> Size:
    """In elements, once the fewest lanes that a tile can have are resident."""
    loads = ascend.resident_loads(nest.values, nest)
    if not loads:
        return -1
    *outer, length = (nest.loops[n].extent for n in nest.of(Role.REDUCED))
    padded = sizes.product(outer) * sizes.ceil_divide(length, LEAST_STEPS) * LEAST_STEPS
    lanes = lane_multiple(nest) if schedule.vector == "kept" else 1
    return ascend.resident_elements(loads, product) - padded * lanes


def _along_reduced(kernel: Kernel, geometry: Geometry) -> bool:
    kept, reduced = ([geometry.loops[n] for n in geometry.of(role)] for role in Role)
    if not reduced:
        return len(kept) > 1 and kept[-1].extent < LONG_MAP_ROW
    main = max(
        range(len(kernel.operands)),
        key=lambda n: (geometry.footprint(n), 1 in (kept[-1].strides[n], reduced[-1].strides[n])),
    )
    across, along = (abs(loops[-1].strides[main]) or math.inf for loops in (kept, reduced))
    return along <= across


def _worth_splitting(
    kernel: Kernel, geometry: Geometry, schedule: AscendSchedule, product: Product
) -> bool:
    positions, length = geometry.count(Role.KEPT), geometry.count(Role.REDUCED)
    is_short = length < LEAST_SPLIT_LENGTH
    if positions * length < (LARGE if is_short else LEAST_SPLIT) or length < 2 * LEAST_CHUNK:
        return False
    cut = _unsplit(kernel, geometry, product)
    is_busy = cut.busy >= BUSY_CORES * product.cores
    even_share = positions / product.cores
    if schedule.rows == "resident" and any(store.per_element for store in kernel.stores):
        return not is_busy and cut.span > SPLIT_MAP_COST * even_share
    return not is_busy or (not is_short and even_share < LEAST_BALANCE * cut.span)


def _unsplit(kernel: Kernel, geometry: Geometry, product: Product) -> tiling.Cut:
    """How a launch would share out the kept positions, if the outputs start on blocks."""
    weights, positions = dict.fromkeys(geometry.of(Role.REDUCED), 0), 1
    for loop in reversed(geometry.of(Role.KEPT)):
        weights[loop] = positions
        positions *= geometry.loops[loop].extent
    written = []
    for store in kernel.stores:
        operand = store.place.operand
        sweeps = tuple(
            Sweep(geometry.loops[loop].extent, geometry.loops[loop].strides[operand], weight)
            for loop, weight in weights.items()
            if weight or store.per_element
        )
        written.append(Written("output", kernel.operands[operand].itemsize, sweeps))
    return tiling.partition(positions, written, {}, {"output": 0}, product.cores)
