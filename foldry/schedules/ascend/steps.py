"""What each step does to the loops of a tile program, and which steps one cannot express.

    Schedule().vectorize("i").vectorize("r").parallel("r")

    parallel for r_chunk in range(chunks):
      parallel for i in range(0, n, lanes), a step to each row:
        for r in range(r_chunk * chunk, (r_chunk + 1) * chunk, steps), vectorized:

The launch chooses `lanes`, `steps` and `chunks`, so the steps name loops and give no counts.
"""

from dataclasses import dataclass, replace

from foldry.abi.program import Role
from foldry.compiler.ir.tree import Buffer, Kind, Level, find
from foldry.core import sizes
from foldry.core.errors import ScheduleError
from foldry.schedules import steps
from foldry.schedules.ascend.tiles import TILES
from foldry.schedules.loops import Applicable, Limits, Loops, require
from foldry.schedules.profile import Profile

_LACKING: dict[type, str] = {
    steps.Split: "a tile program splits loops only by vectorize and parallel",
    steps.Unroll: "a tile program does not unroll, since each instruction covers a whole tile",
    steps.Search: "a tile program cannot branch on data, so it does not search",
    steps.Prefetch: "a tile program leaves double buffering to the vendor's compiler",
    steps.NonTemporal: "a tile program stores by DMA, which has no such form",
}


@dataclass(frozen=True)
class _TileLimits(Limits):
    def after(self, step: Applicable, loops: Loops, about: Profile) -> Loops:
        match step:
            case steps.Vectorize():
                loops = _vectorize(step, loops)
            case steps.Parallel():
                loops = _parallel(step, loops, about)
            case steps.Cache():
                loops = _cache(step, loops)
            case steps.Reorder():
                roles = {loops.role(loops.named(name)) for name in step.loops}
                require(len(roles) == 1, "a tile program reorders only loops of one role")
                loops = step.apply(loops, about, self)
            case steps.OnePass() | steps.Illegal():
                loops = step.apply(loops, about, self)
            case _:
                raise ScheduleError(_LACKING.get(type(step), f"{self.name} has no such step"))
        if (axis := _stepped(loops)) is not None:
            innermost = loops.of(loops.roles[axis])[-1]
            reason = f"a tile's steps come from the innermost loop, which is {innermost.name}"
            require(innermost.axis == axis, reason)
        # This comes last, or halving the lanes of a step would hide why it is illegal.
        reason = f"lanes is the capacity of a whole tile, from {TILES[-1]} to {TILES[0]} elements"
        require(loops.tile in (0, *TILES), reason)
        return loops

    def finish(self, loops: Loops) -> Loops:
        """The cores share every kept loop, and a tile spans the innermost loops by default."""
        kept = [x.axis for x in loops.of(Role.KEPT) if not _is_from_a_split(loops, x)]
        innermost = [kept[-1], *(level.axis for level in loops.of(Role.REDUCED)[-1:])]
        along = loops.lanes[0].axis if loops.lanes else innermost[-1]
        others = [axis for axis in innermost if loops.roles[axis] != loops.roles[along]]
        down = row.axis if (row := find(loops.jammed, Kind.ROW)) else next(iter(others), None)
        if down is not None and not others:  # A map walks its rows as a reduction would.
            loops = _with_role(loops, along, Role.REDUCED)
        return tiled_over(replace(loops, tile=loops.tile or TILES[0]), down, along)


LIMITS = _TileLimits("a tile program", lanes=TILES[0], tile=1, instructions=0)


def tiled_over(loops: Loops, down: int | None, along: int) -> Loops:
    """With all the kept loops as tasks, and with tiles whose rows lie `along` that axis."""
    spans = {down: Kind.ROW, along: Kind.LANE}
    jammed = [
        Level("lanes" if loops.roles[axis] == Role.KEPT else "steps", axis, kind)
        for axis, kind in spans.items()
        if axis is not None
    ]
    rolled = [x._replace(kind=Kind.TASK) if loops.role(x) == Role.KEPT else x for x in loops.rolled]
    return replace(loops, jammed=()).with_levels(rolled, jammed)


def _vectorize(step: steps.Vectorize, loops: Loops) -> Loops:
    """The loop lies along the tile's rows, and one that did so before now lies down the tile."""
    level = loops.named(step.loop)
    require(loops.role(level) <= Role.REDUCED, "a nested reduction takes one step at a time")
    require(not _is_from_a_split(loops, level), f"each step of {level.name} is a task of its own")
    require(len(loops.on(level.axis)) == 1, f"{level.name} has had that step already")
    require(len(loops.jammed) < 2, "a tile spans at most two loops")
    is_second = loops.of(loops.role(level), loops.jammed)
    reason = "a reduction's tile spans one kept loop and one reduced one"
    require(not (is_second and Role.REDUCED in loops.roles), reason)
    require(not (step.lanes and loops.tile), "the tile has its capacity already")
    rows = tuple(each._replace(kind=Kind.ROW) for each in loops.jammed)
    loops = replace(loops, jammed=rows, tile=step.lanes or loops.tile)
    return loops.with_levels(loops.rolled, [Level("", level.axis, Kind.LANE)])


def _parallel(step: steps.Parallel, loops: Loops, about: Profile) -> Loops:
    """The first reduced loop is cut into chunks. Each step of a further one has its own chunks."""
    level = loops.named(step.loop)
    require(
        step == steps.Parallel(step.loop), "the launch chooses the tasks, so name only the loop"
    )
    if loops.role(level) == Role.KEPT:
        return loops
    if not loops.chunks or loops.role(level) != Role.REDUCED:
        elements = sizes.product(map(loops.extent, loops.of(Role.REDUCED)))
        loops = replace(step, tasks=1).apply(loops, about, LIMITS)
        return loops.needing(elements - 1, "the reduction is empty")
    require(level.axis != loops.chunks.axis, f"{level.name} has had that step already")
    require(len(loops.on(level.axis)) == 1, f"a tile spans {level.name}, so no task is one step")
    rolled = [each for each in loops.rolled if each != level]
    rolled.insert(next(n for n, each in enumerate(rolled) if loops.is_chunks(each)), level)
    loops = replace(loops, spread=tuple(sorted((*loops.spread, level.axis))))
    return _with_role(loops, level.axis, Role.KEPT).with_levels(rolled)


def _cache(step: steps.Cache, loops: Loops) -> Loops:
    """What rows need in order to stay depends on the strides, so `fitting.py` states that."""
    require(step.nbytes == steps.CACHE_BYTES, "a cache has a fixed share of the Unified Buffer")
    if step.of == "rows":
        return replace(loops, buffer=Buffer("the Unified Buffer"))
    is_nested = max(loops.roles) > Role.REDUCED
    require(is_nested or step.of != "nested", "the kernel has no nested reduction")
    return replace(loops, cached=loops.cached | {step.of}, blocked=loops.blocked or step.blocked)


def _stepped(loops: Loops) -> int | None:
    """The axis of a tile's steps, if a step has named it. Of a map's two, it is the second."""
    levels = loops.of(Role.REDUCED, loops.jammed) or loops.jammed[1:]
    return levels[0].axis if levels else None


def _is_from_a_split(loops: Loops, level: Level) -> bool:
    return loops.is_chunks(level) or level.axis in loops.spread


def _with_role(loops: Loops, axis: int, role: int) -> Loops:
    return replace(loops, roles=(*loops.roles[:axis], role, *loops.roles[axis + 1 :]))
