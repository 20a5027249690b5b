"""`CpuSchedule`: the steps that most kernels want on a CPU, as a record of a few numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foldry.abi.geometry import Geometry, loop_names
from foldry.abi.program import Role
from foldry.schedules import presets, steps
from foldry.schedules.fitting import with_field
from foldry.schedules.presets import RoleName
from foldry.schedules.steps import CACHE_BYTES, Illegal, Step


@dataclass(frozen=True)
class CpuSchedule:
    """How one kernel runs on a CPU. Whatever does not fit the actual arrays is scaled back."""

    vector: RoleName = "reduced"  # Lanes run along the innermost such loop that is not flat.
    lanes: int = 8
    unroll: int = 4  # vectors (or rows, with lanes along a kept loop) folded as one tile
    strip: int = 1  # vectors of kept columns that a task carries through the rows together
    flatten: tuple[RoleName, ...] = ()  # innermost loops, of 32 steps at most, to unroll in full
    split: int = 0  # It cuts the longest reduced loop, so as to make about this many tasks.
    grain: int = 1  # the least number of elements in such a chunk, for one kept index
    rows: Literal["recomputed", "resident", "merged"] = "recomputed"  # between dependent stages
    prefetch: bool = False
    search: bool = False
    abreast: int = 1  # rows that are unrolled and jammed, with lanes along them; nested ones too
    streams: int = 1  # parts of one row that a tile reads side by side, to keep the memory busier
    bypass: bool = False  # non-temporal stores
    scratch: int = CACHE_BYTES  # the stack that resident rows share
    block: int = 1  # steps of an outer kept loop that use each vector of lanes before the next
    kept_unroll: int = 1  # copies of the innermost kept loop, which share the loops inside it

    def __post_init__(self) -> None:
        few = (1, 2, 4, 8)
        limits = dict.fromkeys(("unroll", "abreast", "streams", "kept_unroll"), few)
        for name, allowed in {"lanes": (*few, 16, 32, 64), **limits}.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        presets.check_role_names(self.vector, *self.flatten)
        if self.rows not in ("recomputed", "resident", "merged"):
            raise ValueError(f"rows are 'recomputed', 'resident' or 'merged', not {self.rows!r}")
        if not 2**12 <= self.scratch <= CACHE_BYTES:
            raise ValueError(f"scratch must be from 4096 to {CACHE_BYTES}, not {self.scratch}")
        if min(self.strip, self.grain, self.block, self.split + 1) < 1:
            raise ValueError("strip, grain and block must be at least 1, and split at least 0")

    def expand(self, roles: Sequence[int], split: int | None) -> Iterator[tuple[Any, Step]]:
        yield from presets.flattening(roles, self.flatten)
        flat, names = presets.flattened_loops(roles, self.flatten), loop_names(roles)
        kept, reduced, nested = (
            [names[n] for n in presets.loops_named(role, roles) if n not in flat]
            for role in presets.ROLE_NAMES
        )
        if not (along := {"kept": kept, "reduced": reduced, "nested": nested}[self.vector]):
            yield "vector", Illegal(f"the kernel has no rolled {self.vector} loop")
            return
        yield "lanes", steps.Vectorize(along[-1], int(self.lanes))
        yield from self._unrolling(roles, flat, [*kept, *reduced, *nested], along[-1])
        if self.kept_unroll > 1:
            none = Illegal("the kernel has no rolled kept loop")
            yield "kept_unroll", steps.Unroll(kept[-1], int(self.kept_unroll)) if kept else none
        yield from self._tiling(kept, reduced)
        if kept:
            yield "vector", steps.Parallel(kept[-1])
        if self.split and split is None:
            yield "split", Illegal("the kernel has no rolled reduced loop")
        elif self.split and split is not None:
            yield "split", steps.Parallel(names[split], int(self.split), int(self.grain))
            if self.vector == "kept":  # Neighbouring tasks then read neighbouring memory.
                yield "split", steps.Reorder((f"{names[split]}_chunk", kept[-1]))
        rows = {"resident": steps.Cache(int(self.scratch)), "merged": steps.OnePass()}
        if self.rows in rows:
            yield "rows", rows[self.rows]
        flags = {
            "search": steps.Search(),
            "prefetch": steps.Prefetch(),
            "bypass": steps.NonTemporal(),
        }
        yield from ((name, step) for name, step in flags.items() if getattr(self, name))

    def _unrolling(
        self, roles: Sequence[int], flat: Sequence[int], rolled: list[str], lane: str
    ) -> Iterator[tuple[str, Step]]:
        names = loop_names(roles)
        innermost = {role: names[n] for role, n in presets.innermost_rolled(roles, flat).items()}
        own_role = roles[names.index(lane)]
        if self.abreast > 1:
            around = [x for x in rolled[: rolled.index(lane)] if roles[names.index(x)] != own_role]
            if not around:
                yield "abreast", Illegal("no rolled loop lies around the reduction with the lanes")
                return
            # A search goes back into each row, and so cannot merge the rows' lanes together.
            jam = steps.Unroll if self.search else steps.Vectorize
            yield "abreast", jam(around[-1], int(self.abreast))
        if self.streams > 1:
            fits = self.vector == "reduced" and self.streams <= self.unroll and not self.search
            reason = "streams divide the tile of a vectorized reduced loop, without a search"
            yield (
                "streams",
                steps.Unroll(lane, int(self.streams), True) if fits else Illegal(reason),
            )
        for role, loop in innermost.items():
            factor = self.unroll // (self.streams if loop == lane else 1)
            # Rows side by side fill the registers, so the loops around them are not unrolled.
            if role != Role.KEPT and factor > 1 and (self.abreast == 1 or loop == lane):
                yield "unroll", steps.Unroll(loop, int(factor))

    def _tiling(self, kept: list[str], reduced: list[str]) -> Iterator[tuple[str, Step]]:
        if self.strip > 1 and self.vector == "kept" and reduced:
            yield "strip", steps.Split(kept[-1], int(self.strip), "strip")
            yield "strip", steps.Reorder((*reduced, "strip"))
        elif self.strip > 1:
            yield "strip", Illegal("a strip needs lanes along a kept loop, and a reduced loop")
        if self.block > 1 and self.vector == "kept" and kept[1:] and not reduced:
            yield "block", steps.Split(kept[-2], int(self.block), "block")
            yield "block", steps.Reorder((kept[-1], "block"))
        elif self.block > 1:
            yield (
                "block",
                Illegal("a block needs two kept loops, lanes along one, and no other loop"),
            )

    def loop_to_split(self, geometry: Geometry) -> int | None:
        return presets.loop_to_split(geometry, self.flatten, self.split) if self.split else None

    def weaker(self, part: Any) -> tuple["CpuSchedule", str, str]:
        if isinstance(part, int):
            return with_field(self, "flatten", self.flatten[:part] + self.flatten[part + 1 :])
        other = "reduced" if self.vector == "kept" else "kept"
        least = {"vector": other, "split": 0, "rows": "recomputed"}
        if part in least or part in ("search", "prefetch", "bypass"):
            return with_field(self, part, least.get(part, False))
        return with_field(self, part, getattr(self, part) // 2)


# It is right for any sizes and strides.
GENERAL = CpuSchedule("kept", lanes=1, unroll=1)
