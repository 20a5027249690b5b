"""Scales a schedule back until its tile programs fit the Unified Buffer.

Only a lowered program knows how much of the buffer it takes, so no step can state this need.
"""

import dataclasses
import functools
from typing import Any

from foldry.abi.geometry import Geometry
from foldry.abi.tile_program import TileProgram
from foldry.abi.variant import Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.runtime.ascend.products import Product
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules.ascend import fitting
from foldry.schedules.ascend.fitting import OnTiles
from foldry.schedules.ascend.passes import Passes, passes
from foldry.schedules.ascend.preset import AscendSchedule
from foldry.schedules.ascend.tiles import TILES
from foldry.schedules.fitting import Change, Fitted
from foldry.schedules.loops import Loops
from foldry.schedules.steps import Vectorize
from foldry.targets.ascend.legalising import Lacking
from foldry.targets.ascend.lowering import lower

_OVERFLOW = "even its smallest tiles overflow the Unified Buffer"
_CACHES = "broadcasts", "rows", "nested"  # They give up their room in this order.


def fit(wanted: OnTiles, kernel: Kernel, geometry: Geometry, product: Product) -> Fitted[Any]:
    """Raises `Lacking` if the kernel overflows the buffer whatever it gives up."""
    changes: list[Change] = []
    while True:
        wanted, more = fitting.fit(wanted, kernel, geometry, product)
        changes += more
        loops = fitting.loops_for(wanted, kernel, geometry)
        assumed = fitting.specialisation(geometry, loops)
        if resized := _resized(kernel, assumed, wanted, product):
            return Fitted(resized.schedule, (*changes, *resized.changes))
        held = [of for of in _CACHES if of in loops.cached or (of == "rows" and loops.buffer)]
        if not held:
            raise Lacking(_OVERFLOW)
        reason = "it leaves the Unified Buffer no room for the smallest tiles"
        wanted, change = fitting.without_cache(wanted, held[0], assumed, reason)
        changes.append(change)


def general(kernel: Kernel, assumed: Specialisation, product: Product) -> OnTiles:
    """A schedule that is right for any sizes."""
    for nested in (True, False):
        if resized := _resized(kernel, assumed, AscendSchedule(nested=nested), product):
            return resized.schedule
    raise Lacking(_OVERFLOW)


@functools.lru_cache(maxsize=256)
def programs(
    kernel: Kernel, assumed: Specialisation, schedule: OnTiles, product: Product
) -> tuple[list[TileProgram], Passes]:
    loops = fitting.compiled_loops(schedule, kernel, assumed)
    planned = passes(kernel, assumed, loops, fitting.from_sizes(schedule), product)
    return [lower("", each, product) for each in planned.passes], planned


@functools.lru_cache(maxsize=1024)
def _resized(
    kernel: Kernel, assumed: Specialisation, wanted: OnTiles, product: Product
) -> Fitted[OnTiles] | None:
    """With the nearest tile that holds whole blocks and that the buffer can hold, if any does."""
    loops = fitting.compiled_loops(wanted, kernel, assumed)
    works = [each.work for each in programs(kernel, assumed, wanted, product)[0]]
    least = LEAST_STEPS * max(x.lane_multiple * (x.arrangement != "flat") for x in works)
    for tile in (n for n in TILES if least <= n <= max(loops.tile, least)):
        schedule = wanted if tile == loops.tile else _with_tile(wanted, loops, tile)
        lowered, _ = programs(kernel, assumed, schedule, product)
        if max(each.buffer_bytes for each in lowered) > product.buffer_bytes:
            continue
        is_pinned = isinstance(wanted, AscendSchedule) or any(
            isinstance(step, Vectorize) and step.lanes for step in wanted.steps
        )
        if tile == loops.tile or not is_pinned:
            return Fitted(schedule)
        reason = "a larger one overflows the Unified Buffer"
        if tile > loops.tile:
            reason = f"a tile has {LEAST_STEPS} steps or more of a whole block of lanes"
        change = Change(f"a tile of {loops.tile}", f"one of {tile}", reason, is_illegal=False)
        return Fitted(schedule, (change,))
    return None


def _with_tile(schedule: OnTiles, loops: Loops, tile: int) -> OnTiles:
    if isinstance(schedule, AscendSchedule):
        return dataclasses.replace(schedule, tile=tile)
    steps = [Vectorize(x.loop) if isinstance(x, Vectorize) else x for x in schedule.steps]
    along = Vectorize(loops.on(loops.lanes[0].axis)[0].name)
    steps += [along] * (along not in steps)
    steps[steps.index(along)] = Vectorize(along.loop, tile)
    return dataclasses.replace(schedule, steps=tuple(steps))
