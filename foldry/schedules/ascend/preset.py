"""Ascend's schedule record, and what it makes of a kernel's loops."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple

from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Role
from foldry.abi.tile_program import Arrangement
from foldry.abi.variant import COMPACT_REACH, LoopSpecialisation, Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.nest import Nest, specialise
from foldry.compiler.passes import one_pass
from foldry.compiler.passes.accumulation import narrow_positions
from foldry.runtime.ascend.products import BLOCK_BYTES, PRODUCTS
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules.cpu.preset import CpuSchedule

TILES = (8192, 4096, 2048, 1024, 512, 256)
LEVELS = (8, 12, 32)  # a tree with n of them keeps n partial states, and merges under 2 ** n
STATES_A_BLOCK = BLOCK_BYTES // 4
_STATES_FOR_ANY_PRODUCT = STATES_A_BLOCK * max(product.cores for product in PRODUCTS)
LEAST_CHUNK = 64  # reduced elements: the states in the workspace then add a few per cent of traffic


@dataclass(frozen=True)
class AscendSchedule:
    """How one kernel runs on the vector cores. Whatever does not fit is scaled back."""

    vector: Literal["kept", "reduced"] = "reduced"  # the loop that runs along a tile's rows
    tile: int = TILES[0]  # the most elements in a tile; each launch chooses its shape
    split: bool = False  # share a reduced loop among the cores, through a workspace
    rows: Literal["recomputed", "resident", "merged"] = "recomputed"  # between dependent stages
    scalar: tuple[int, ...] = ()  # operands whose rows overlap or run backwards, which DMA cannot
    long_rows: bool = False  # resident rows get more of the buffer, and their weights none
    nested: bool = True  # the operands of nested reductions stay in the buffer, as far as they fit
    nested_levels: int = LEVELS[-1]  # of the tree that sums a nested reduction
    spread: bool = False  # a split also shares out each step of the reduced loops around its own
    # Operands that the kernel visits many times. "blocked" also moves a kept loop inside the lanes.
    broadcasts: Literal["reloaded", "cached", "blocked"] = "reloaded"

    def __post_init__(self) -> None:
        if self.vector not in ("kept", "reduced"):
            raise ValueError(f"vector is 'kept' or 'reduced', not {self.vector!r}")
        if self.tile not in TILES:
            raise ValueError(f"tile must be one of {TILES}, not {self.tile!r}")
        if self.rows not in ("recomputed", "resident", "merged"):
            raise ValueError(f"rows are 'recomputed', 'resident' or 'merged', not {self.rows!r}")
        if self.broadcasts not in ("reloaded", "cached", "blocked"):
            raise ValueError(
                f"broadcasts are 'reloaded', 'cached' or 'blocked', not {self.broadcasts!r}"
            )


@dataclass(frozen=True)
class OnCpu:
    """The schedule of a kernel that the vector cores cannot run."""

    reason: str
    schedule: CpuSchedule

    def __str__(self) -> str:
        return f"runs on the CPU target, since {self.reason}; {self.schedule}"


class Tiled(NamedTuple):
    """The loops that a tile spans. A map has no reduced one, unless a kept one stands in."""

    lane: int
    step: int | None
    arrangement: Arrangement
    inner: int | None = None  # a kept loop that runs inside the loop over tiles of lanes

    @property
    def row(self) -> int | None:
        return self.lane if self.arrangement == "rows" else self.step

    @property
    def column(self) -> int:
        return self.step if self.arrangement == "rows" and self.step is not None else self.lane


def tiled_loops(form: Geometry | Specialisation, schedule: AscendSchedule) -> Tiled:
    kept, reduced = ([n for n, x in enumerate(form.loops) if x[0] == role] for role in Role)
    if reduced:
        return Tiled(kept[-1], reduced[-1], "rows" if schedule.vector == "reduced" else "columns")
    if schedule.vector == "reduced" and len(kept) > 1:
        return Tiled(kept[-2], kept[-1], "rows")
    return Tiled(kept[-1], None, "flat")


def specialisation(geometry: Geometry, schedule: AscendSchedule) -> Specialisation:
    """Compile in only which operands stand still, and which are contiguous along a tile."""
    tiled = tiled_loops(geometry, schedule)
    empty = any(loop.extent == 0 for loop in geometry.loops)
    loops = []
    for number, (role, extent, strides) in enumerate(geometry.loops):
        known = {0, 1} if number in (tiled.lane, tiled.step) else {0}
        if empty or extent == 1:
            known = set()
        short = role > Role.REDUCED and extent <= SHORT
        fixed = tuple(stride if stride in known else None for stride in strides)
        loops.append(LoopSpecialisation(int(role), extent if short else None, fixed))
    cut = None
    if schedule.split:
        cut = _loop_to_spread_to(geometry) if schedule.spread else _loop_to_split(geometry, tiled)
    return Specialisation(tuple(loops), len(geometry.gathered), geometry.reach < COMPACT_REACH, cut)


def _loop_to_spread_to(geometry: Geometry) -> int:
    """The first inner reduced loop that has states enough, together with those around it."""
    outermost, *inner = geometry.of(Role.REDUCED)
    states = geometry.count(Role.KEPT) * geometry.loops[outermost].extent
    for loop in inner:
        states *= geometry.loops[loop].extent
        if states >= _STATES_FOR_ANY_PRODUCT:
            return loop
    return inner[-1]


def _loop_to_split(geometry: Geometry, tiled: Tiled) -> int:
    """The one with the most chunks, unless one that lies outside the kept loops has enough.

    Chunks of that one follow each other through memory, so a map can be cut almost anywhere.
    """
    reduced, lane = geometry.of(Role.REDUCED), geometry.loops[tiled.lane]
    outermost = geometry.loops[reduced[0]]
    pairs = zip(outermost.strides, lane.strides, strict=True)
    outside = all(abs(down) > abs(along) for down, along in pairs if down and along)
    states = outermost.extent * geometry.count(Role.KEPT)
    if outside and tiled.column == reduced[-1] != reduced[0] and states >= _STATES_FOR_ANY_PRODUCT:
        return reduced[0]
    return max(reduced, key=lambda n: geometry.loops[n].extent / chunk_multiple(n, tiled))


def chunk_multiple(loop: int, tiled: Tiled) -> int:
    return LEAST_STEPS if loop == tiled.column else 1


def lane_multiple(nest: Nest) -> int:
    """Lanes in such multiples keep each row of a tile of columns on a block."""
    return BLOCK_BYTES // min(4, *(x.dtype.itemsize for x in nest.used_operands.values()))


def tiled_nest(
    kernel: Kernel, assumed: Specialisation, schedule: AscendSchedule
) -> tuple[Nest, Tiled]:
    nest, tiled = narrow_positions(specialise(kernel, assumed)), tiled_loops(assumed, schedule)
    if tiled.step is not None and not nest.of(Role.REDUCED):
        loops = list(nest.loops)
        loops[tiled.step] = loops[tiled.step]._replace(role=Role.REDUCED)
        stores = tuple(store._replace(per_element=True) for store in nest.stores)
        nest = dataclasses.replace(nest, loops=tuple(loops), stores=stores)
    if schedule.rows == "merged":
        nest = nest.with_values(one_pass.merge_stages(nest.values))
    return nest, tiled


def kept_order(nest: Nest, tiled: Tiled) -> list[int]:
    """The kept loops as a core walks them, from the outermost in.

    Those that a split adds come first, as in the workspace.
    """
    return sorted(nest.of(Role.KEPT), key=lambda n: (n == tiled.inner, n <= tiled.lane))
