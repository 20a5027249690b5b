"""What the presets share. They name loops by their roles, so that one suits many kernels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, get_args

from foldry.abi.geometry import Geometry, loop_names
from foldry.abi.program import Role
from foldry.schedules.loops import depth
from foldry.schedules.steps import Illegal, Step, Unroll

RoleName: TypeAlias = Literal["kept", "reduced", "nested"]
ROLE_NAMES = get_args(RoleName)


def check_role_names(*names: str) -> None:
    if unknown := set(names).difference(ROLE_NAMES):
        raise ValueError(f"loops are 'kept', 'reduced' or 'nested', not {unknown.pop()!r}")


def roles_of(geometry: Geometry) -> list[int]:
    return [loop.role for loop in geometry.loops]


def loops_named(name: RoleName, roles: Sequence[int]) -> list[int]:
    """From the outermost in."""
    wanted = ROLE_NAMES.index(name)
    named = (number for number, role in enumerate(roles) if depth(role)[0] == wanted)
    return sorted(named, key=lambda number: depth(roles[number]))


def flattened_loops(roles: Sequence[int], flatten: tuple[RoleName, ...]) -> list[int]:
    """Each mention takes one more kept or reduced loop; "nested" takes all of those."""
    chosen: list[int] = []
    for name in flatten:
        left = [loop for loop in loops_named(name, roles) if loop not in chosen]
        chosen += left[::-1] if name == "nested" else left[-1:]
    return chosen


def flattening(roles: Sequence[int], flatten: tuple[RoleName, ...]) -> Iterator[tuple[Any, Step]]:
    """The steps for each mention, after its place in `flatten`."""
    names = loop_names(roles)
    for place, name in enumerate(flatten):
        before, after = (flattened_loops(roles, flatten[:end]) for end in (place, place + 1))
        if before == after:
            yield place, Illegal(f"no {name} loop is left")
        elif all(n in after for n, role in enumerate(roles) if role <= Role.REDUCED):
            yield place, Illegal("one loop must be left for the lanes")
        for loop in after[len(before) :]:
            yield place, Unroll(names[loop])


def innermost_rolled(roles: Sequence[int], flat: Sequence[int]) -> dict[int, int]:
    """For each role that has one."""
    return {role: loop for loop, role in enumerate(roles) if loop not in flat}


def steps(geometry: Geometry, loops: Iterable[int]) -> int:
    return math.prod([geometry.loops[loop].extent for loop in loops])


def loop_to_split(geometry: Geometry, flatten: tuple[RoleName, ...], chunks: float) -> int | None:
    """An outer reduced loop keeps the inner ones whole, so it wins if it has steps enough."""
    flat = flattened_loops(roles_of(geometry), flatten)
    loops = [n for n in geometry.of(Role.REDUCED) if n not in flat]
    return max(loops, key=lambda n: min(geometry.loops[n].extent, chunks), default=None)


def power_of_two(limit: float) -> int:
    """The largest one within the limit, but 1 at least."""
    return 1 << max(int(limit), 1).bit_length() - 1
