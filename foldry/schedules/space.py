"""The schedules that the tuner may step to: one step added, removed or changed."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from foldry.abi.program import Role
from foldry.compiler.ir.tree import Kind, Level, find
from foldry.schedules import steps
from foldry.schedules.loops import Loops, naive
from foldry.schedules.schedule import Schedule
from foldry.schedules.steps import Step

_FLAGS = steps.Cache(), steps.OnePass(), steps.Prefetch(), steps.NonTemporal(), steps.Search()
_TASKS, _GRAIN = 64, 256
_STRIP = 16


def canonical(loops: Loops) -> Schedule:
    """Steps that give these loops. Equal loops get equal steps, so that none is tried twice."""
    chunk = len(loops.roles) - 1 if loops.chunks else None
    roles = loops.roles[:chunk]
    names = {level.axis: level.name for level in naive(roles).rolled}
    schedule = Schedule().parallel("i", threads=loops.threads) if loops.threads else Schedule()
    for level in loops.flat:
        schedule = schedule.unroll(level.name)
    for level in sorted(loops.jammed, key=lambda x: (-list(Kind).index(x.kind), -x.axis)):
        if level.kind is Kind.LANE:
            schedule = schedule.vectorize(names[level.axis], level.trips)
        elif level.kind is Kind.THREAD:
            schedule = schedule.parallel(names[level.axis], threads=level.trips)
        else:
            schedule = schedule.unroll(
                names[level.axis], level.trips, streams=level.kind is Kind.STREAM
            )
    rolled = [level for level in loops.rolled if level.axis != chunk]
    for level in sorted((x for x in rolled if x.trips), key=lambda x: (x.axis, x.step)):
        schedule = schedule.split(names[level.axis], level.trips, level.name)
    before = sorted(rolled, key=lambda level: list(names).index(level.axis))
    for role in dict.fromkeys(max(role, Role.REDUCED) for role in roles):
        band = (
            [x for x in each if max(loops.role(x), Role.REDUCED) == role]
            for each in (before, rolled)
        )
        schedule = _reordered(schedule, *band)
    tasks = [level for level in rolled if level.kind is Kind.TASK]
    if tasks and not loops.threads:
        schedule = schedule.parallel(tasks[-1].name)
    if loops.chunks:
        axis, count, grain = loops.chunks
        schedule = schedule.parallel(names[axis], tasks=count, grain=grain)
        order = [level for level in loops.rolled if level.kind is Kind.TASK]
        if not loops.threads:
            schedule = _reordered(schedule, sorted(order, key=lambda x: x.axis == chunk), order)
    if loops.buffer:
        schedule = schedule.cache(nbytes=loops.buffer.nbytes or steps.CACHE_BYTES)
    return schedule.then(*(flag for flag in _FLAGS[1:] if getattr(loops, flag.method)))


def _reordered(schedule: Schedule, before: list[Level], after: list[Level]) -> Schedule:
    moved = [new.name for old, new in zip(before, after, strict=True) if old != new]
    return schedule.reorder(*moved) if moved else schedule


def neighbours(loops: Loops) -> Iterator[Schedule]:
    """They need not be legal. Changes of structure come first, since they gain or lose the most."""
    now = canonical(loops).steps

    def without(step: Step) -> tuple[Step, ...]:
        return tuple(each for each in now if each != step)

    def adding(*new: Step, before: tuple[type, ...] = (), to: tuple[Step, ...] = now) -> Schedule:
        later = (
            n for n, x in enumerate(to) if isinstance(x, before) and not getattr(x, "threads", 0)
        )
        place = next(later, len(to))
        return Schedule((*to[:place], *new, *to[place:]))

    jams_before = steps.Split, steps.Reorder, steps.Parallel
    roots = [x for x in loops.rolled if not x.trips and not loops.is_chunks(x)]
    kept, reduced = loops.of(Role.KEPT, roots), loops.of(Role.REDUCED, roots)
    for level, factor in itertools.product(kept[::-1], (4, 2)):
        if not find(loops.on(level.axis), Kind.UNROLLED):
            yield adding(steps.Unroll(level.name, factor), before=jams_before)
    for flag in _FLAGS:
        own = next((step for step in now if type(step) is type(flag)), None)
        yield Schedule(without(own)) if own else adding(flag)
    if not loops.chunks:
        yield from (adding(steps.Parallel(level.name, _TASKS, _GRAIN)) for level in reduced)
    for place, step in enumerate(now):
        for other in _resized(step):
            yield Schedule((*now[:place], other, *now[place + 1 :]))
    yield from (Schedule(without(step)) for step in now)
    for level in roots[::-1]:
        for step in (steps.Unroll(level.name, 2), steps.Vectorize(level.name, 4)):
            yield adding(step, before=jams_before)
        yield adding(steps.Unroll(level.name, 2, streams=True), before=jams_before)
        for step in now:
            if isinstance(step, steps.Vectorize) and step.loop != level.name:
                yield adding(replace(step, loop=level.name), before=jams_before, to=without(step))
    outer = [x for x in loops.rolled if loops.role(x) <= Role.REDUCED and not loops.is_chunks(x)]
    for level in kept:  # A strip of its steps moves inside all the other loops.
        name, inside = f"{level.name}_strip", [x.name for x in outer[outer.index(level) + 1 :]]
        if inside and not level.inner_step:
            strip = steps.Split(level.name, _STRIP, name), steps.Reorder((*inside, name))
            yield adding(*strip, before=(steps.Parallel,))
    for a, b in itertools.pairwise(loops.rolled):
        yield adding(steps.Reorder((b.name, a.name)))


def _resized(step: Step) -> Iterator[Step]:
    growths = {
        "lanes": 2,
        "factor": 4 if isinstance(step, steps.Split) else 2,
        "threads": 2,
        "tasks": 4,
    }
    for name, growth in growths.items():
        if size := getattr(step, name, None):
            for new in {size * growth, max(size // growth, 2)} - {size}:
                yield replace(step, **{name: new})
