"""The steps that give a tile program's loops, and the schedules that the tuner may step to."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from foldry.abi.program import Role
from foldry.schedules.ascend.preset import AscendSchedule
from foldry.schedules.ascend.rule import turned
from foldry.schedules.ascend.tiles import TILES, Tiled
from foldry.schedules.loops import Loops
from foldry.schedules.schedule import Schedule


def canonical(loops: Loops, roles: Sequence[int]) -> Schedule:
    """Equal loops get equal steps. `roles` are those that the kernel's axes had before any step."""
    names, schedule = {level.axis: level.name for level in loops.rolled}, Schedule()
    from_split = [*loops.spread, len(roles)] if loops.chunks else []
    for axis in (loops.chunks.axis, *loops.spread) if loops.chunks else ():
        schedule = schedule.parallel(names[axis])
    for role in sorted(set(roles)):
        before = [axis for axis, own in enumerate(roles) if own == role and axis not in from_split]
        before = from_split * (role == Role.KEPT) + before
        if (after := [axis for axis in names if axis in before]) != before:
            schedule = schedule.reorder(*(names[axis] for axis in after))
    for level in loops.jammed:
        schedule = schedule.vectorize(
            names[level.axis], loops.tile if level in loops.lanes else None
        )
    for of in sorted(loops.cached | ({"rows"} if loops.buffer else set())):
        schedule = schedule.cache(of=of, blocked=loops.blocked and of == "broadcasts")
    return schedule.one_pass() if loops.one_pass else schedule


def neighbours(loops: Loops, roles: Sequence[int]) -> Iterator[Schedule | AscendSchedule]:
    """First come presets with one field changed, and then orders that no preset has."""
    preset = _nearest_preset(loops)
    yield replace(preset, split=not preset.split)
    yield from (replace(preset, tile=n) for n in TILES if n in (loops.tile * 2, loops.tile // 2))
    yield replace(preset, rows="resident")
    yield replace(preset, rows="merged")
    yield replace(preset, rows="recomputed")
    yield replace(preset, spread=not preset.spread)
    yield replace(preset, broadcasts="reloaded")
    yield replace(preset, broadcasts="cached")
    yield replace(preset, broadcasts="blocked")
    yield turned(preset)
    for outer, inner in itertools.pairwise(loops.of(Role.KEPT)):
        yield canonical(loops, roles).reorder(inner.name, outer.name)


def _nearest_preset(loops: Loops) -> AscendSchedule:
    tiled = Tiled.read(loops)
    preset = AscendSchedule(
        vector="reduced" if tiled.arrangement == "rows" else "kept",
        tile=loops.tile,
        split=bool(loops.chunks),
        rows="resident" if loops.buffer else "merged" if loops.one_pass else "recomputed",
        spread=bool(loops.spread),
    )
    if "broadcasts" not in loops.cached:
        return preset
    return replace(preset, broadcasts="blocked" if loops.blocked or tiled.is_blocked else "cached")
