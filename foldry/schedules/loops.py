"""A kernel's loops as the steps so far have left them, and the invariants that all steps keep.

Nothing here knows an extent. What the steps need of the extents is collected as formulas, which
`fitting.py` checks for a call and a saved module checks for each of its variants.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from foldry.abi.geometry import loop_names
from foldry.abi.program import Role
from foldry.abi.variant import extent_name
from foldry.compiler.ir.tree import Buffer, Kind, Level, find, trips
from foldry.core import sizes
from foldry.core.errors import ScheduleError
from foldry.core.sizes import Size
from foldry.schedules.profile import Profile

COPIES = Kind.STREAM, Kind.UNROLLED
_DEFAULT_THREADS = 256
_LONGEST_STEP = 2**40  # Arithmetic on longer ones could overflow.


class Applicable(Protocol):
    """A step, as far as this module has to know one."""

    def apply(self, loops: Loops, about: Profile, limits: Limits) -> Loops: ...


@dataclass(frozen=True)
class Limits:
    """What a target's emitter can do, and how much of it."""

    name: str  # such as "a CPU"
    lanes: int
    tile: int  # Up to this many unrolled copies may be added to a state at once.
    instructions: int  # A loop body that is written out beyond this compiles slowly and spills.
    threads: int = 1
    state_bytes: int = 0  # This much of the stack may hold the states of one task.
    stack_bytes: int = 0  # They share this with the cached rows.

    @property
    def is_gpu(self) -> bool:
        return self.threads > 1

    def after(self, step: Applicable, loops: Loops, about: Profile) -> Loops:
        """A target whose code is no general loop nest overrides this and `finish`."""
        return step.apply(loops, about, self).checked(about, self)

    def finish(self, loops: Loops) -> Loops:
        """Adds what the target does whether or not a step asks for it."""
        return loops.finished(self)


class Need(NamedTuple):
    margin: Size  # It must not be negative.
    reason: str


class Chunks(NamedTuple):
    """A reduced axis that several tasks share. Their loop is a kept axis, after all the others."""

    axis: int
    tasks: int
    grain: int


@dataclass(frozen=True)
class Loops:
    roles: tuple[int, ...]  # of the axes
    rolled: tuple[Level, ...]  # from the outermost in
    jammed: tuple[Level, ...] = ()
    flat: tuple[Level, ...] = ()  # These axes are unrolled in full, before the tree is built.
    chunks: Chunks | None = None
    threads: int = 0  # in a block of a GPU
    buffer: Buffer | None = None
    one_pass: bool = False
    search: bool = False
    prefetch: bool = False
    non_temporal: bool = False
    # Only a tile program has the next four.
    tile: int = 0  # It is the capacity of a tile, in elements.
    spread: tuple[int, ...] = ()  # These axes were reduced, and now each step has its own chunks.
    cached: frozenset[str] = frozenset()  # It holds the `of` of each cache of operands.
    blocked: bool = False  # Each pass has yet to move a kept loop inside its tiles of lanes.
    needs: tuple[Need, ...] = field(default=(), compare=False)

    @staticmethod
    def naive(roles: Sequence[int]) -> Loops:
        """One serial loop for each axis. Those of a negative role are left out."""
        axes = [axis for axis, role in enumerate(roles) if role >= 0]
        names = dict(zip(axes, loop_names([roles[axis] for axis in axes]), strict=True))
        axes.sort(key=lambda axis: depth(roles[axis]))
        return Loops(tuple(roles), tuple(Level(names[axis], axis) for axis in axes))

    @property
    def levels(self) -> tuple[Level, ...]:
        return *self.rolled, *self.flat, *self.jammed

    def role(self, level: Level) -> int:
        return self.roles[level.axis]

    def of(self, role: int, levels: Iterable[Level] | None = None) -> list[Level]:
        """Those of a role among the levels, which by default are the rolled ones."""
        return [x for x in (self.rolled if levels is None else levels) if self.role(x) == role]

    def on(self, axis: int) -> list[Level]:
        return [level for level in self.levels if level.axis == axis]

    def named(self, name: str) -> Level:
        for level in self.rolled:
            if level.name == name:
                return level
        known = ", ".join(level.name for level in self.rolled) or "none"
        raise ScheduleError(f"there is no rolled loop {name}; the kernel has {known}")

    @property
    def lanes(self) -> list[Level]:
        """The vectorized loops, from the outermost in."""
        found = (level for level in self.jammed if level.kind is Kind.LANE)
        return sorted(found, key=lambda level: depth(self.role(level)))

    @property
    def team(self) -> Level | None:
        return find(self.jammed, Kind.THREAD)

    @property
    def state(self) -> list[Level]:
        """The kept loops inside the reduced ones, with those that are jammed into them."""
        return [level for level in self.levels if level.in_state]

    def is_chunks(self, level: Level) -> bool:
        return self.chunks is not None and level.axis == len(self.roles) - 1

    def extent(self, level: Level) -> Size:
        return sizes.symbol(extent_name(level.axis))

    def widths(self) -> dict[int, int]:
        """How many steps of each kept axis are on their way through a reduction together."""
        outer = [level for level in self.of(Role.KEPT) if not level.in_state]
        return {level.axis: level.step for level in outer}

    def state_bytes(self, about: Profile) -> Size:
        """Each fold has a wide state, and may have a narrow one that is no larger."""
        flat = sizes.product(map(self.extent, self.of(Role.KEPT, self.flat)))
        states = flat * sizes.product(self.widths().values())
        lanes = trips(self.of(Role.REDUCED, self.lanes))
        return 2 * about.unmerged_state_bytes * states * (lanes + (lanes > 1))

    def needing(self, margin: Size, reason: str) -> Loops:
        """What no extent could satisfy is illegal at once."""
        if isinstance(margin, int):
            require(margin >= 0, reason)
            return self
        if any(margin == need.margin for need in self.needs):
            return self
        return replace(self, needs=(*self.needs, Need(margin, reason)))

    def with_levels(self, rolled: Sequence[Level], jammed: Sequence[Level] = ()) -> Loops:
        """With these rolled levels and these further jammed ones, and every step worked out."""
        rolled = [level for level in rolled if level.trips != 1]
        jammed = sorted((*self.jammed, *jammed), key=lambda x: (list(Kind).index(x.kind), x.axis))
        reduced = [n for n, level in enumerate(rolled) if self.role(level) == Role.REDUCED]
        inside = [
            x for x in rolled[min(reduced, default=len(rolled)) :] if self.role(x) == Role.KEPT
        ]
        axes = {level.axis for level in inside}
        steps: dict[int, int] = {}
        inner_steps: dict[int, int] = {}
        done = []
        for level in reversed((*rolled, *jammed)):
            step, is_rolled = steps.get(level.axis, 1), level.kind in (Kind.TASK, Kind.SERIAL)
            in_state = level in inside if is_rolled else level.axis in axes
            inner_step = inner_steps.get(level.axis, 0)
            done.append(level._replace(step=step, inner_step=inner_step, in_state=in_state))
            steps[level.axis], inner_steps[level.axis] = step * level.trips, step * is_rolled
        done.reverse()
        return replace(self, rolled=tuple(done[: len(rolled)]), jammed=tuple(done[len(rolled) :]))

    def checked(self, about: Profile, limits: Limits) -> Loops:
        """The invariants that more than one kind of step could break."""
        require(all(x.step <= _LONGEST_STEP for x in self.levels), "a loop's step is too long")
        names = [level.name for level in self.levels if level.name]
        require(len(set(names)) == len(names), "two loops would have one name")
        tasks = [level.kind is Kind.TASK for level in self.rolled]
        require(tasks == sorted(tasks, reverse=True), "parallel loops must stay outermost")
        most = limits.tile // (2 if len(self.lanes) > 1 else 1)
        tiles = [trips(self.of(role, self.jammed), *COPIES) for role in {*self.roles} - {Role.KEPT}]
        tile = max(tiles, default=1)
        require(
            tile <= most, f"a tile has at most {most} copies, as more would cost a sum its accuracy"
        )
        require(
            not (self.state and self.lanes[1:]),
            "two loops can be vectorized only while no kept loop is inside a reduced one",
        )
        loops = self.needing(
            0 if limits.is_gpu else limits.state_bytes - self.state_bytes(about),
            f"the states must fit {limits.state_bytes} bytes",
        )
        kept = self.of(Role.KEPT, self.flat)
        rows = sizes.product(map(self.extent, kept)) * trips(
            self.of(Role.KEPT, self.jammed), *COPIES
        )
        flat = sizes.product(self.extent(level) for level in self.flat if level not in kept)
        elements = rows * flat * tile * trips(self.lanes[:-1])
        too_long = f"the unrolled code would have over {limits.instructions} instructions"
        if elements != 1:
            loops = loops.needing(limits.instructions - elements * about.instructions, too_long)
        if rows != 1:  # A kept loop also copies the code that runs once a row.
            loops = loops.needing(2 * limits.instructions - rows * about.size, too_long)
        return loops._checked_for_a_gpu() if limits.is_gpu else loops

    def _checked_for_a_gpu(self) -> Loops:
        team = trips(self.jammed, Kind.THREAD)
        require(team <= (self.threads or team), f"a block has only {self.threads} threads")
        for lane in self.of(Role.REDUCED, self.lanes):
            if lane.axis != self.of(Role.REDUCED)[-1].axis:
                reason = "only the innermost reduced loop may end in part of a vector"
                return self.needing(multiple(self.extent(lane), lane.trips), reason)
        return self

    def finished(self, limits: Limits) -> Loops:
        """A GPU shares out every kept loop, and its neighbouring threads lie along some loop."""
        if not limits.is_gpu:
            return self
        kept = [level._replace(kind=Kind.TASK) for level in self.of(Role.KEPT)]
        kept.sort(key=lambda level: not self.is_chunks(level))
        along = self.team or next(reversed(kept), None)
        along = (
            along
            if along and not self.is_chunks(along)
            else next(iter(self.of(Role.REDUCED)), None)
        )
        lanes = [Level("", along.axis, Kind.LANE, 1)] if along and not self.lanes else []
        loops = self.with_levels([*kept, *self.rolled[len(kept) :]], lanes)
        team = trips(self.jammed, Kind.THREAD)
        return replace(loops, threads=self.threads or max(_DEFAULT_THREADS, team))


def depth(role: int) -> tuple[int, int]:
    """Sorts roles from the outermost in. Of two nested reductions, the inner has the lower role."""
    return min(role, Role.REDUCED + 1), -role


def require(holds: object, reason: str) -> None:
    if not holds:
        raise ScheduleError(reason)


def multiple(size: Size, of: int) -> Size:
    """A margin that is 0 if the size is a multiple, and else negative."""
    return size // of * of - size


naive = functools.lru_cache(maxsize=256)(Loops.naive)
