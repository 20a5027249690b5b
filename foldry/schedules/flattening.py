"""Short loops that a schedule has written out in full, on any target."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias, get_args

from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Role
from foldry.abi.variant import Specialisation
from foldry.compiler.ir.nest import Nest
from foldry.compiler.passes.unrolling import unroll

Loops: TypeAlias = Literal["kept", "reduced", "nested"]
_NAMES = get_args(Loops)


def check_loop_names(*names: str) -> None:
    if unknown := set(names).difference(_NAMES):
        raise ValueError(f"loops are 'kept', 'reduced' or 'nested', not {unknown.pop()!r}")


def loops_named(loops: Loops, form: Nest | Geometry | Specialisation) -> list[int]:
    """From the outermost in. Of two nested reductions, the inner one has the lower role."""
    wanted, roles = _NAMES.index(loops), [loop[0] for loop in form.loops]
    named = (number for number, role in enumerate(roles) if min(role, 2) == wanted)
    return sorted(named, key=lambda number: -roles[number])


def flattened_loops(geometry: Geometry, flatten: tuple[Loops, ...]) -> list[int]:
    """Each mention takes one more kept or reduced loop; "nested" takes all of those."""
    chosen: list[int] = []
    for name in flatten:
        left = [loop for loop in loops_named(name, geometry) if loop not in chosen]
        chosen += left[::-1] if name == "nested" else left[-1:]
    return chosen


def steps(geometry: Geometry, loops: Iterable[int]) -> int:
    return math.prod(geometry.loops[loop].extent for loop in loops)


def fit_flatten(
    wanted: tuple[Loops, ...], geometry: Geometry, affordable: Callable[[list[int]], bool]
) -> tuple[Loops, ...]:
    """Those that are short, and leave a loop for the lanes."""
    flatten: tuple[Loops, ...] = ()
    for name in wanted:
        loops = flattened_loops(geometry, (*flatten, name))
        added = loops[len(flattened_loops(geometry, flatten)) :]
        left = {*geometry.of(Role.KEPT), *geometry.of(Role.REDUCED)} - {*loops}
        if added and left and 0 < steps(geometry, added) <= SHORT and affordable(loops):
            flatten += (name,)
    return flatten


def flattened(nest: Nest, assumed: Specialisation) -> Nest:
    """Every loop whose extent is compiled in, unrolled."""
    for loop in reversed(range(len(assumed.loops))):
        if assumed.loops[loop].extent is not None:
            nest = unroll(nest, loop)
    return nest


def loop_to_split(geometry: Geometry, flatten: tuple[Loops, ...], chunks: float) -> int:
    """An outer reduced loop keeps the inner ones whole, so it wins if it has steps enough."""
    flat = flattened_loops(geometry, flatten)
    loops = [n for n in geometry.of(Role.REDUCED) if n not in flat]
    return max(loops, key=lambda n: min(geometry.loops[n].extent, chunks))


def power_of_two(limit: float) -> int:
    """The largest one within the limit, but 1 at least."""
    return 1 << max(int(limit), 1).bit_length() - 1
