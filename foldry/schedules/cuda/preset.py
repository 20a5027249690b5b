"""`CudaSchedule`: the steps that most kernels want on a GPU, as a record of a few numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foldry.abi.geometry import Geometry, loop_names
from foldry.abi.program import Role
from foldry.schedules import presets, steps
from foldry.schedules.fitting import with_field
from foldry.schedules.presets import RoleName
from foldry.schedules.steps import WARP, Illegal, Step


@dataclass(frozen=True)
class CudaSchedule:
    """How one kernel runs on a GPU. Whatever does not fit the actual arrays is scaled back."""

    vector: Literal["kept", "reduced"] = "reduced"  # the loop along which neighbouring threads lie
    lanes: int = 4  # consecutive steps of that loop in one thread
    threads: int = 256  # in a block
    team: int = 32  # the threads that share one reduction
    unroll: int = 4  # vectors that a thread loads before it folds any
    outer: bool = False  # Those lie along the second reduced loop, as the innermost is short.
    flatten: tuple[RoleName, ...] = ()  # innermost loops, of 32 steps at most, to unroll in full
    split: int = 0  # It cuts a reduced loop, so as to make about this many blocks.
    grain: int = 1  # the least number of elements in such a chunk, for one kept index
    rows: Literal["streamed", "resident", "merged"] = "streamed"  # between dependent stages
    widths: tuple[int, ...] = ()  # the elements of each operand in one access; set by alignment
    nested_unroll: int = 4  # steps of a nested reduction that are folded as one tile

    def __post_init__(self) -> None:
        limits = {"lanes": (1, 16), "threads": (WARP, 1024), "team": (1, 1024)}
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            if value.bit_count() != 1 or not least <= value <= most:
                raise ValueError(
                    f"{name} must be a power of two from {least} to {most}, not {value}"
                )
        if self.vector not in ("kept", "reduced"):
            raise ValueError(f"vector is 'kept' or 'reduced', not {self.vector!r}")
        presets.check_role_names(*self.flatten)
        if self.rows not in ("streamed", "resident", "merged"):
            raise ValueError(f"rows are 'streamed', 'resident' or 'merged', not {self.rows!r}")
        if not all(1 <= factor <= 16 for factor in (self.unroll, self.nested_unroll)):
            raise ValueError("unroll and nested_unroll must be from 1 to 16")
        if min(self.grain, self.split + 1) < 1:
            raise ValueError("grain must be at least 1, and split at least 0")

    def rolled(self, roles: Sequence[int]) -> tuple[list[int], list[int]]:
        """The kept and the reduced loops, from the outermost in."""
        flat = presets.flattened_loops(roles, self.flatten)
        kept, reduced = (
            [n for n, x in enumerate(roles) if x == role and n not in flat] for role in Role
        )
        return kept, reduced

    def expand(self, roles: Sequence[int], split: int | None) -> Iterator[tuple[Any, Step]]:
        yield "threads", steps.Parallel("i", threads=int(self.threads))
        yield from presets.flattening(roles, self.flatten)
        names = loop_names(roles)
        kept, reduced = ([names[n] for n in loops] for loops in self.rolled(roles))
        if not (along := kept if self.vector == "kept" else reduced):
            yield "vector", Illegal(f"the kernel has no rolled {self.vector} loop")
            return
        if self.outer and not reduced[1:]:
            yield "outer", Illegal("the kernel has no second rolled reduced loop")
            return
        if self.outer:
            yield "outer", steps.Reorder((reduced[-1], reduced[-2]))
        yield "lanes", steps.Vectorize(along[-1], int(self.lanes))
        tiled = reduced[-2 if self.outer else -1] if reduced else None
        for part, count in {"team": self.team, "unroll": self.unroll}.items():
            if count > 1 and tiled is None:
                yield part, Illegal("the kernel has no rolled reduced loop")
        if tiled and self.team > 1:
            shared = tiled if self.vector == "kept" else along[-1]
            yield "team", steps.Parallel(shared, threads=int(self.team))
        if tiled and self.unroll > 1:
            yield "unroll", steps.Unroll(tiled, int(self.unroll))
        flat = presets.flattened_loops(roles, self.flatten)
        for role, loop in presets.innermost_rolled(roles, flat).items():
            if role > Role.REDUCED and self.nested_unroll > 1:
                yield "nested_unroll", steps.Unroll(names[loop], int(self.nested_unroll))
        if self.split and split is None:
            yield "split", Illegal("the kernel has no rolled reduced loop")
        elif self.split and split is not None:
            yield "split", steps.Parallel(names[split], int(self.split), int(self.grain))
        if self.rows != "streamed":
            yield "rows", steps.Cache() if self.rows == "resident" else steps.OnePass()

    def loop_to_split(self, geometry: Geometry) -> int | None:
        if not self.split:
            return None
        blocks = geometry.count(Role.KEPT) * self.team / self.threads
        blocks /= self.lanes if self.vector == "kept" else 1
        return presets.loop_to_split(geometry, self.flatten, self.split / max(blocks, 1))

    def weaker(self, part: Any) -> tuple["CudaSchedule", str, str]:
        if isinstance(part, int):
            return with_field(self, "flatten", self.flatten[:part] + self.flatten[part + 1 :])
        other = "reduced" if self.vector == "kept" else "kept"
        least = {"vector": other, "outer": False, "split": 0, "rows": "streamed"}
        return with_field(self, part, least[part] if part in least else getattr(self, part) // 2)


# It is right for any sizes, strides and alignment.
GENERAL = CudaSchedule("kept", lanes=1, team=1, unroll=1, nested_unroll=1)
