"""Applies a schedule or a preset to a kernel's loops, and scales back what does not fit them."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from foldry.abi import variant
from foldry.abi.geometry import Geometry
from foldry.abi.variant import Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.core import sizes
from foldry.core.errors import ScheduleError
from foldry.core.sizes import Size
from foldry.schedules.loops import Limits, Loops, Need, naive
from foldry.schedules.profile import profile
from foldry.schedules.steps import Step


class Steps(Protocol):
    """A `Schedule`, or a preset that stands for one."""

    def __hash__(self) -> int: ...

    def expand(self, roles: Sequence[int], split: int | None) -> Iterator[tuple[Any, Step]]:
        """Each step, after the part of the schedule that asks for it."""

    def loop_to_split(self, geometry: Geometry) -> int | None:
        """The `split` of `expand`. A preset lets the extents decide which loop has chunks."""

    def weaker(self, part: Any) -> tuple[Self, str, str]:
        """The schedule that asks less of that part, and the part before and after as text."""


S = TypeVar("S", bound=Steps)


class Change(NamedTuple):
    before: str
    after: str
    reason: str
    is_illegal: bool  # No sizes would have made it fit.

    def __str__(self) -> str:
        return f"{self.before} became {self.after}, since {self.reason}"


class Fitted(NamedTuple, Generic[S]):
    schedule: S
    changes: tuple[Change, ...] = ()


class Applied(NamedTuple):
    loops: Loops
    needs: tuple[tuple[Any, Need], ...]  # An illegal step ends these, with a margin of -1.


@functools.lru_cache(maxsize=8192)
def _applied(
    kernel: Kernel, roles: tuple[int, ...], schedule: Steps, split: int | None, limits: Limits
) -> Applied:
    loops, about = naive(roles), profile(kernel)
    needs: list[tuple[Any, Need]] = []
    for part, step in sorted(schedule.expand(roles, split), key=lambda each: each[1].is_last):
        try:
            loops = limits.after(step, loops, about)
        except ScheduleError as error:
            return Applied(loops, (*needs, (part, Need(-1, str(error)))))
        needs += [(part, need) for need in loops.needs[len(needs) :]]
    return Applied(limits.finish(loops), tuple(needs))


@functools.lru_cache(maxsize=8192)
def _weaker(schedule: S, part: Any) -> tuple[S, str, str]:
    return schedule.weaker(part)


def fit(wanted: S, kernel: Kernel, geometry: Geometry, limits: Limits) -> Fitted[S]:
    """The nearest schedule that is right for these loops, none of which may be empty."""
    roles = tuple([loop.role for loop in geometry.loops])
    extents = {variant.extent_name(n): loop.extent for n, loop in enumerate(geometry.loops)}
    changes: list[Change] = []
    illegal = None  # It is a step as the user wrote it, and not one that lost another's support.
    while True:
        applied = _applied(kernel, roles, wanted, wanted.loop_to_split(geometry), limits)
        if not changes and applied.needs and applied.needs[-1][1].margin == -1:
            illegal = _weaker(wanted, applied.needs[-1][0])[1]
        unmet = (each for each in applied.needs if sizes.evaluate(each[1].margin, extents) < 0)
        if (first := next(unmet, None)) is None:
            return Fitted(wanted, tuple(changes))
        part, (_, reason) = first
        wanted, before, after = _weaker(wanted, part)
        if changes and changes[-1].after == before:
            changes[-1] = changes[-1]._replace(after=after)
        else:
            changes.append(Change(before, after, reason, is_illegal=before == illegal))


def loops_for(schedule: Steps, kernel: Kernel, geometry: Geometry, limits: Limits) -> Loops:
    """Of a schedule that fits the geometry."""
    roles = tuple([loop.role for loop in geometry.loops])
    return _applied(kernel, roles, schedule, schedule.loop_to_split(geometry), limits).loops


def compiled_loops(
    schedule: Steps, kernel: Kernel, assumed: Specialisation, limits: Limits
) -> Loops:
    """The same, from no more than a variant is compiled from."""
    roles = tuple([loop.role for loop in assumed.loops])
    return _applied(kernel, roles, schedule, assumed.split, limits).loops


def needs(loops: Loops, assumed: Specialisation) -> Iterable[Size]:
    """What the steps need of the extents that are not compiled in."""
    names = map(variant.extent_name, range(len(assumed.loops)))
    pairs = zip(names, assumed.loops, strict=True)
    extents = {name: sizes.symbol(name) if x.extent is None else x.extent for name, x in pairs}
    margins = (sizes.evaluate(need.margin, extents, sizes.maximum) for need in loops.needs)
    return [margin for margin in margins if not isinstance(margin, int)]


def with_field(preset: Any, name: str, value: Any) -> tuple[Any, str, str]:
    """What a preset's `weaker` gives."""
    new = dataclasses.replace(preset, **{name: value})
    return new, f"{name}={getattr(preset, name)!r}", f"{name}={value!r}"
