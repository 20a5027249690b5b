"""`AscendSchedule`: the steps that most kernels want on the vector cores, as a record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foldry.abi.geometry import Geometry, loop_names
from foldry.abi.program import Role
from foldry.runtime.ascend.products import PRODUCTS
from foldry.schedules import presets, steps
from foldry.schedules.ascend.tiles import LEVELS, STATES_A_BLOCK, TILES, chunk_multiple
from foldry.schedules.cpu.preset import CpuSchedule
from foldry.schedules.fitting import with_field
from foldry.schedules.steps import Illegal, Step

_STATES_FOR_ANY_PRODUCT = STATES_A_BLOCK * max(product.cores for product in PRODUCTS)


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

    def expand(self, roles: Sequence[int], split: int | None) -> Iterator[tuple[Any, Step]]:
        names = loop_names(roles)
        kept, reduced = (presets.loops_named(name, roles) for name in ("kept", "reduced"))
        along = reduced[-1] if reduced and self.vector == "reduced" else kept[-1]
        if self.vector == "reduced" and not reduced and kept[1:]:  # A map's rows are kept too.
            yield "vector", steps.Vectorize(names[kept[-2]])
        yield "vector", steps.Vectorize(names[along], int(self.tile))
        if split is not None:
            yield "split", steps.Parallel(names[split])
        elif self.split:
            yield "split", Illegal("the kernel has no reduced loop")
        if self.spread:
            if not (around := [n for n in reduced if split is not None and n < split]):
                yield "spread", Illegal("no reduced loop lies around one that is split")
            yield from (("spread", steps.Parallel(names[n])) for n in around)
        if self.rows != "recomputed":
            yield "rows", steps.Cache() if self.rows == "resident" else steps.OnePass()
        if self.broadcasts != "reloaded":
            yield "broadcasts", steps.Cache(of="broadcasts", blocked=self.broadcasts == "blocked")
        if self.nested and max(roles) > Role.REDUCED:
            yield "nested", steps.Cache(of="nested")

    def loop_to_split(self, geometry: Geometry) -> int | None:
        if not self.split or not (reduced := geometry.of(Role.REDUCED)):
            return None
        if self.spread and reduced[1:]:
            return _loop_to_spread_to(geometry)
        return _loop_to_split(geometry, reduced[-1] if self.vector == "reduced" else None)

    def weaker(self, part: Any) -> tuple["AscendSchedule", str, str]:
        rows = "merged" if self.rows == "resident" else "recomputed"
        return with_field(self, part, {"rows": rows, "broadcasts": "reloaded"}.get(part, False))


@dataclass(frozen=True)
class OnCpu:
    """The schedule of a kernel that the vector cores cannot run."""

    reason: str
    schedule: CpuSchedule

    def __str__(self) -> str:
        return f"runs on the CPU target, since {self.reason}; {self.schedule}"


def _loop_to_spread_to(geometry: Geometry) -> int:
    """The first inner reduced loop that has states enough, together with those around it."""
    outermost, *inner = geometry.of(Role.REDUCED)
    states = geometry.count(Role.KEPT) * geometry.loops[outermost].extent
    for loop in inner:
        states *= geometry.loops[loop].extent
        if states >= _STATES_FOR_ANY_PRODUCT:
            return loop
    return inner[-1]


def _loop_to_split(geometry: Geometry, along_rows: int | None) -> int:
    """The one with the most chunks, unless one that lies outside the kept loops has enough.

    Chunks of that one follow each other through memory, so a map can be cut almost anywhere.
    """
    reduced, lane = geometry.of(Role.REDUCED), geometry.loops[geometry.of(Role.KEPT)[-1]]
    outermost = geometry.loops[reduced[0]]
    pairs = zip(outermost.strides, lane.strides, strict=True)
    outside = all(abs(down) > abs(along) for down, along in pairs if down and along)
    states = outermost.extent * geometry.count(Role.KEPT)
    if outside and along_rows not in (None, reduced[0]) and states >= _STATES_FOR_ANY_PRODUCT:
        return reduced[0]
    return max(reduced, key=lambda n: geometry.loops[n].extent / chunk_multiple(n, along_rows))
