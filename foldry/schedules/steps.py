"""The steps of a schedule. Each changes the loops, and states what it needs in order to be right.

`require` is for what holds or fails whatever the sizes, and `Loops.needing` for the rest.
"""

from __future__ import annotations

import dataclasses
import keyword
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from foldry.abi.geometry import SHORT
from foldry.abi.program import Role
from foldry.compiler.ir.tree import Buffer, Kind, Level, find, trips
from foldry.compiler.passes.residency import row_room
from foldry.core import sizes
from foldry.core.errors import ScheduleError
from foldry.schedules.loops import COPIES, Chunks, Limits, Loops, multiple, require
from foldry.schedules.profile import Profile

WARP = 32
CACHE_BYTES = 2**18


@dataclass(frozen=True)
class Step(ABC):
    method: ClassVar[str]  # the one of `Schedule` that makes it
    is_last: ClassVar[bool] = False  # It sees the loops as all the other steps leave them.

    def __post_init__(self) -> None:
        names = getattr(self, "loops", (getattr(self, "loop", ""),))
        require(all(type(name) is str for name in names), f"loops go by their names, not {names!r}")
        for name, value in self.arguments.items():
            if isinstance(value, np.integer):
                object.__setattr__(self, name, int(value))
        self.check()

    def check(self) -> None:  # noqa: B027
        """Raises for arguments that suit no kernel."""

    @abstractmethod
    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops: ...

    def weaker(self) -> Step | None:
        """What to try if the step does not fit. None leaves it out."""
        return None

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        fields = dataclasses.fields(self)
        return {x.name: getattr(self, x.name) for x in fields if getattr(self, x.name) != x.default}

    def __repr__(self) -> str:
        shown: list[str] = []
        for name, value in self.arguments.items():
            is_keyword = name not in ("loop", "loops", "factor", "lanes", "name")
            values = value if name == "loops" else [value]
            shown += [f"{name}={value!r}"] if is_keyword else map(repr, values)
        return f"{self.method}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Split(Step):
    """`loop` takes `factor` of its steps at a time, and the new loop `name` walks through those."""

    loop: str
    factor: int
    name: str
    method = "split"

    def check(self) -> None:
        _check_count("the factor", self.factor)
        require(self.factor > 1, "a split needs a factor of 2 or more")
        is_name = type(self.name) is str and self.name.isidentifier()
        require(
            is_name and not keyword.iskeyword(self.name),
            f"{self.name!r} cannot be the name of a loop",
        )

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        require(not limits.is_gpu, "a GPU splits loops only by vectorize, unroll and parallel")
        level = loops.named(self.loop)
        require(not loops.is_chunks(level), "the number of chunks is known only at launch")
        rolled = _divided(loops, level, self.factor)
        rolled.insert(
            loops.rolled.index(level) + 1, Level(self.name, level.axis, trips=self.factor)
        )
        return loops.with_levels(rolled)

    def weaker(self) -> Step | None:
        return replace(self, factor=self.factor // 2) if self.factor > 3 else None


@dataclass(frozen=True, repr=False)
class Reorder(Step):
    """The named loops change places, so that they come in this order, outermost first."""

    loops: tuple[str, ...]
    method = "reorder"

    def check(self) -> None:
        require(1 < len(set(self.loops)) == len(self.loops), "name two or more loops, once each")

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        moved = [loops.named(name) for name in self.loops]
        roles = {max(loops.role(level), Role.REDUCED) for level in moved}
        require(
            len(roles) == 1, "a nested reduction's loops can only change places with each other"
        )
        pending = iter(moved)
        new = loops.with_levels([next(pending) if x in moved else x for x in loops.rolled])
        for level in moved:
            before, after = ([x.name for x in each.on(level.axis)] for each in (loops, new))
            require(before == after, f"{before[0]} and its splits must keep their order")
        for level in new.state:
            require(level.trips, f"split {level.name} first: a state needs a fixed length along it")
        return new


@dataclass(frozen=True, repr=False)
class Vectorize(Step):
    """`lanes` neighbouring steps of `loop` go as one vector, or by default all of a split's."""

    loop: str
    lanes: int | None = None
    method = "vectorize"

    def check(self) -> None:
        if self.lanes is not None:
            _check_count("the number of lanes", self.lanes, power_of_two=True)

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        level = loops.named(self.loop)
        lanes, role = self.lanes or level.trips, loops.role(level)
        require(lanes, f"{self.loop} has no fixed length, so say how many lanes")
        _check_count("the number of lanes", lanes, power_of_two=True)
        require(lanes <= limits.lanes, f"{limits.name} has at most {limits.lanes} lanes")
        require(not loops.of(role, loops.lanes), "a loop of that role is vectorized already")
        if limits.is_gpu:
            require(
                role <= Role.REDUCED and not loops.lanes, "a GPU vectorizes one loop, not nested"
            )
        new = _jam(loops, level, Kind.LANE, lanes)
        if len(new.lanes) > 1:
            outer, *inner = new.lanes
            require(len(inner) == 1, "at most two loops can be vectorized")
            require(
                outer.trips <= inner[0].trips, "the outer vector cannot be the wider of the two"
            )
            reason = f"the copies of the rows would have over {limits.instructions} instructions"
            new = new.needing(limits.instructions - outer.trips * about.size, reason)
        # A ragged last vector steps back, and so overlaps the one before it.
        margin = new.extent(level) - lanes if lanes > 1 else 0
        return new.needing(margin, f"{self.loop} is shorter than a vector")

    def weaker(self) -> Step | None:
        return (
            replace(self, lanes=self.lanes // 2) if (self.lanes or 0) > 2 and self.lanes else None
        )


@dataclass(frozen=True, repr=False)
class Unroll(Step):
    """`factor` steps of `loop` are written out, or by default all of them.

    The copies of a kept loop share the reduced loops inside it, which is unroll-and-jam. Those of a
    reduced loop are added to the state as one tile. `streams` each read their own part of the row.
    """

    loop: str
    factor: int | None = None
    streams: bool = False
    method = "unroll"

    def check(self) -> None:
        if self.factor is not None:
            _check_count("the factor", self.factor)

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        level = loops.named(self.loop)
        if self.streams:
            require(loops.role(level) != Role.KEPT, "only a reduced loop can be read in streams")
            require(self.factor and not limits.is_gpu, "streams need a factor, and a CPU")
        if not (factor := self.factor or level.trips):
            return self._in_full(loops, level)
        return _jam(loops, level, Kind.STREAM if self.streams else Kind.UNROLLED, factor)

    def _in_full(self, loops: Loops, level: Level) -> Loops:
        is_shared = loops.chunks is not None and loops.chunks.axis == level.axis
        is_whole = loops.on(level.axis) == [level] and not (is_shared or loops.is_chunks(level))
        require(is_whole, f"another step has divided {self.loop} already")
        loops = replace(loops, flat=(*loops.flat, level._replace(kind=Kind.UNROLLED)))
        loops = loops.with_levels([each for each in loops.rolled if each != level])
        return loops.needing(SHORT - loops.extent(level), f"{self.loop} has over {SHORT} steps")

    def weaker(self) -> Step | None:
        return replace(self, factor=self.factor // 2) if self.factor and self.factor > 3 else None


@dataclass(frozen=True, repr=False)
class Parallel(Step):
    """Shares `loop` out among cores, or among a GPU's blocks or threads.

    A kept loop becomes tasks, with all the loops outside it, and a block has `threads` of them. A
    reduced loop is shared by a team of `threads`, or cut into chunks of `grain` elements or more so
    as to make about that many `tasks`, whose states a second pass merges in order.
    """

    loop: str
    tasks: int | None = None
    grain: int = 1
    threads: int | None = None
    method = "parallel"

    def check(self) -> None:
        _check_count("the grain", self.grain)
        require(self.tasks or self.grain == 1, "a grain needs a number of tasks")
        if self.tasks is not None:
            _check_count("the number of tasks", self.tasks)
        if self.threads is not None:
            _check_count("the number of threads", self.threads, power_of_two=True)

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        level = loops.named(self.loop)
        require(loops.role(level) <= Role.REDUCED, "a nested reduction stays within one thread")
        require(not level.trips, f"{self.loop} is a split's inner loop; share out the outer one")
        if self.threads:
            require(limits.is_gpu, "only a GPU's threads are set by a schedule")
            require(self.threads <= limits.threads, f"a block has at most {limits.threads} threads")
        if loops.role(level) == Role.KEPT:
            return self._as_tasks(loops, level)
        require(self.tasks or self.threads, "say how many tasks or threads share a reduced loop")
        if self.threads:
            require(not loops.team, "a team of threads shares one loop only")
            loops = _jam(loops, level, Kind.THREAD, self.threads)
        return self._in_chunks(loops, level, about) if self.tasks else loops

    def _as_tasks(self, loops: Loops, level: Level) -> Loops:
        require(not self.tasks, "each step of a kept loop is a task; split it to have fewer")
        require((self.threads or WARP) >= WARP, f"a block has at least {WARP} threads")
        count = loops.rolled.index(level) + 1
        for outer in loops.rolled[:count]:
            require(not outer.trips, f"{outer.name} is outside it, and is a split's inner loop")
        tasks = [each._replace(kind=Kind.TASK) for each in loops.rolled[:count]]
        loops = replace(loops, threads=self.threads or loops.threads)
        return loops.with_levels([*tasks, *loops.rolled[count:]])

    def _in_chunks(self, loops: Loops, level: Level, about: Profile) -> Loops:
        assert self.tasks is not None
        require(about.stages, "the kernel has no reduction over that loop")
        require(not loops.chunks, "only one loop can be cut into chunks")
        rolled, count = list(loops.rolled), sum(each.kind is Kind.TASK for each in loops.rolled)
        rolled.insert(count, Level(f"{self.loop}_chunk", len(loops.roles), Kind.TASK))
        chunks = Chunks(level.axis, self.tasks, self.grain)
        return replace(loops, roles=(*loops.roles, Role.KEPT), chunks=chunks).with_levels(rolled)

    def weaker(self) -> Step | None:
        return (
            replace(self, threads=self.threads // 2) if self.threads and self.threads > 2 else None
        )


@dataclass(frozen=True, repr=False)
class Cache(Step):
    """Keeps costly values between stages in `nbytes` of stack, or a row in a GPU's registers.

    Ascend keeps rows in its Unified Buffer, and can also keep the operands that a core meets again.
    """

    nbytes: int = CACHE_BYTES
    of: str = "rows"
    blocked: bool = False
    method, is_last = "cache", True

    def check(self) -> None:
        _check_count("the number of bytes", self.nbytes)
        is_known = self.of in ("rows", "broadcasts", "nested")
        require(is_known, f"a cache is of 'rows', 'broadcasts' or 'nested', not {self.of!r}")
        require(self.of == "broadcasts" or not self.blocked, "only broadcasts can be blocked")

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        require(self.of == "rows", f"{limits.name} leaves operands to its hardware's caches")
        reduced = loops.of(Role.REDUCED)
        axes = {level.axis for level in (*reduced, *loops.of(Role.REDUCED, loops.flat))}
        require(reduced and len(reduced if limits.is_gpu else axes) == 1, "a row must be one loop")
        require(not loops.chunks, "a row that is cut into chunks is in no one task")
        length = loops.extent(reduced[0])
        if limits.is_gpu:
            lanes = loops.of(Role.REDUCED, loops.lanes)
            require(lanes, "a team holds a row only with its lanes along it")
            loops = loops.needing(
                multiple(length, lanes[0].trips), "the row ends in part of a vector"
            )
            loops = loops.needing(reduced[0].step - length, "the row is longer than one tile")
            return replace(loops, buffer=Buffer("registers"))
        require(about.kept_rows, "no stage needs a costly value of an earlier one again")
        states = loops.state_bytes(about)
        require(not loops.of(Role.KEPT, loops.flat), "a kept loop is unrolled in full")
        assert isinstance(states, int)
        nbytes = min(self.nbytes, CACHE_BYTES, limits.stack_bytes - states)
        widths = loops.widths()
        columns = widths.pop(loops.lanes[-1].axis, 1) if loops.lanes else 1
        rows = about.kept_rows * sizes.product(widths.values())
        assert isinstance(rows, int)
        room = row_room(nbytes, rows) // about.kept_itemsize
        loops = loops.needing(room - length * columns, f"the rows do not fit {nbytes} bytes")
        return replace(loops, buffer=Buffer("stack", nbytes))


@dataclass(frozen=True, repr=False)
class OnePass(Step):
    """Merges dependent stages into one, as online softmax does."""

    method, is_last = "one_pass", True

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        require(about.merged_stages < about.stages, "the kernel has no stages that can merge")
        return replace(loops, one_pass=True)


@dataclass(frozen=True, repr=False)
class Search(Step):
    """An arg-reduction finds its tile first, and a fold of bools stops once it is settled."""

    method, is_last = "search", True

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        require(not limits.is_gpu, "a GPU does not search")
        require(about.searches, "the kernel has no arg-reduction and no lone fold of bools")
        # Only along a single loop do the indices rise as the elements come.
        reduced = loops.of(Role.REDUCED)
        is_whole = len(reduced) == 1 == loops.roles.count(Role.REDUCED) and not loops.state
        require(
            is_whole and not find(loops.jammed, Kind.STREAM), "a row must be one loop, in order"
        )
        axes = [level.axis for level in loops.lanes]
        require(axes == [reduced[0].axis], "the reduced loop must be vectorized, and no other")
        return replace(loops, search=True)


@dataclass(frozen=True, repr=False)
class Prefetch(Step):
    """Asks memory for the next rows: during a row's later stages, or ahead of a tile of columns."""

    method, is_last = "prefetch", True

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        require(not limits.is_gpu, "a GPU does not prefetch")
        require(loops.of(Role.REDUCED), "the kernel has no rolled reduced loop")
        is_direct = loops.lanes and loops.role(loops.lanes[-1]) <= Role.REDUCED
        require(is_direct, "a kept or a reduced loop must have the lanes")
        return replace(loops, prefetch=True)


@dataclass(frozen=True, repr=False)
class NonTemporal(Step):
    """Writes a mapped row past the cache, where it is contiguous."""

    method, is_last = "non_temporal", True

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        require(not limits.is_gpu, "a GPU has no such stores")
        require(about.mapped == 1, "the kernel must store exactly one value for each element")
        # Only a lone row can be walked from the start of a cache line.
        reduced, lanes = loops.of(Role.REDUCED), [level.axis for level in loops.lanes]
        require(reduced and lanes == [reduced[-1].axis], "only the row's own loop may have lanes")
        others = [level for level in loops.jammed if level.axis != reduced[-1].axis]
        copies = trips(loops.of(Role.REDUCED, others), *COPIES) * max(
            loops.widths().values(), default=1
        )
        is_flat = any(loops.role(level) <= Role.REDUCED for level in loops.flat)
        require(copies == 1 and not is_flat, "several rows are written side by side")
        return replace(loops, non_temporal=True)


@dataclass(frozen=True, repr=False)
class Illegal(Step):
    """Stands for a preset's field that has no meaning for a kernel's loops."""

    reason: str
    method = "illegal"

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops:
        raise ScheduleError(self.reason)


def _check_count(what: str, count: Any, *, power_of_two: bool = False) -> None:
    is_count = type(count) is int and count >= 1 and (count.bit_count() == 1 or not power_of_two)
    kind = "a power of two" if power_of_two else "a whole number from 1 up"
    require(is_count, f"{what} must be {kind}, not {count!r}")


def _divided(loops: Loops, level: Level, factor: int) -> list[Level]:
    """The rolled levels, once that one has handed `factor` of its steps to a loop inside it."""
    require(
        level.trips % factor == 0,
        f"{factor} does not divide the {level.trips} steps of {level.name}",
    )
    return [x._replace(trips=x.trips // factor) if x == level else x for x in loops.rolled]


def _jam(loops: Loops, level: Level, kind: Kind, count: int) -> Loops:
    require(not loops.is_chunks(level), "each chunk is a task of its own")
    require(not level.inner_step, f"{level.name} has been split; take the innermost of its loops")
    require(not find(loops.on(level.axis), kind), f"{level.name} has had that step already")
    # One lane still says along which loop a GPU's neighbouring threads lie.
    jammed = [Level("", level.axis, kind, count)] if count > 1 or kind is Kind.LANE else []
    new = loops.with_levels(_divided(loops, level, count), jammed)
    width = trips(x for x in new.jammed if x.axis == level.axis)
    if loops.role(level) != Role.KEPT or width == 1:
        return new
    what = "a vector" if width == count and kind is Kind.LANE else "its copies together"
    # The last copies step back to end with the loop, and so compute some results twice.
    return new.needing(new.extent(level) - width, f"{level.name} is shorter than {what}")
