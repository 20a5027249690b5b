"""The one loop form: a kernel's loops for actual arrays, without unit axes, sorted, merged.

The C export has no actual arrays, so its loops hold formulas of the named sizes for the numbers.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foldry.abi.program import Role
from foldry.core.sizes import Size

# Loops up to this long may be compiled for their exact extent.
SHORT = 32


class Loop(NamedTuple):
    role: int
    extent: int
    strides: tuple[int, ...]  # of each operand, in elements


@dataclass(frozen=True)
class Geometry:
    """Loops come by role, and within a role from the outermost in. Every role has at least one."""

    loops: tuple[Loop, ...]
    offsets: tuple[int, ...]  # of each operand's first element, in elements
    gathered: tuple[tuple[int, ...], ...]  # for each index read from data, each operand's stride
    alignments: tuple[int, ...] = ()  # of each operand's first element, in bytes
    # The step's axes that `loop_form` merged into each loop. No schedule depends on them.
    axes: tuple[tuple[int, ...], ...] = field(default=(), compare=False, repr=False)

    def of(self, role: int) -> list[int]:
        return [number for number, loop in enumerate(self.loops) if loop.role == role]

    def count(self, role: int) -> int:
        return math.prod([extent for each, extent, _ in self.loops if each == role])

    def footprint(self, operand: int) -> int:
        """How many of the operand's elements the kernel visits."""
        return math.prod([extent for _, extent, strides in self.loops if strides[operand]])

    # Not cached properties: before Python 3.12 those take a lock that a fork could leave held.
    @property
    def roles(self) -> list[int]:
        return list({loop.role: None for loop in self.loops})

    @property
    def main(self) -> int:
        """The operand of which the kernel visits the most elements."""
        return max(range(len(self.offsets)), key=self.footprint)

    @property
    def reach(self) -> int:
        """A bound on every counter, and on how far any operand moves."""
        moves = list(map(abs, self.offsets))
        counts: dict[int, int] = {}
        for role, extent, strides in self.loops:
            counts[role] = counts.get(role, 1) * extent
            moves = [move + extent * abs(step) for move, step in zip(moves, strides, strict=True)]
        return max(*moves, *counts.values())

    def describe(self, formulas: Sequence[Size]) -> str:
        """List the loops as they lie in memory, such as "i = rows (1024), r = 768".

        `formulas` gives each loop's extent in the named sizes.
        """
        main, names = self.main, loop_names([loop.role for loop in self.loops])

        def outer_first(number: int) -> float:
            return -abs(self.loops[number].strides[main]) or -math.inf

        texts = []
        for number in sorted(range(len(names)), key=outer_first):
            if (extent := self.loops[number].extent) != 1:
                planned = "" if formulas[number] == extent else f" ({extent})"
                texts.append(f"{names[number]} = {formulas[number]}{planned}")
        return ", ".join(texts) or "none"

    def __str__(self) -> str:
        return self.describe([loop.extent for loop in self.loops])


def loop_names(roles: Sequence[int]) -> tuple[str, ...]:
    """Name the loops that have these roles: i if kept, r if reduced and n if nested.

    The innermost of each kind has the bare letter, and those around it count outwards: i, i1, i2.
    Of two nested reductions, the inner one has the lower role.
    """
    names = [""] * len(roles)
    named = {"i": 0, "r": 0, "n": 0}
    for number in sorted(range(len(roles)), key=lambda n: (roles[n], -n)):
        letter = "irn"[min(roles[number], 2)]
        names[number] = f"{letter}{named[letter] or ''}"
        named[letter] += 1
    return tuple(names)


def loop_form(raw: Geometry, itemsizes: Sequence[int], sample: Geometry | None = None) -> Geometry:
    """Order the loops for the operands that move the most bytes. Positions have item size 0.

    Formulas have no order, so they need a `sample`: the same loops, evaluated at typical sizes. It
    decides only the order and direction of the loops, so the result is right for all sizes.
    """
    numbers = sample or raw
    by_weight = sorted(range(len(itemsizes)), key=lambda n: -numbers.footprint(n) * itemsizes[n])
    loops, offsets = list(raw.loops), list(raw.offsets)
    axes = [axis for axis, loop in enumerate(loops) if loop.extent != 1]
    for axis in axes:
        role, extent, strides = loops[axis]
        _, count, steps = numbers.loops[axis]
        # Arg-reductions count on positions that rise, so a loop that has any keeps its direction.
        if (
            min(steps) < 0 < count
            and next(steps[n] for n in by_weight if steps[n]) < 0
            and not any(step and not size for step, size in zip(strides, itemsizes, strict=True))
        ):
            offsets = [at + (extent - 1) * step for at, step in zip(offsets, strides, strict=True)]
            loops[axis] = Loop(role, extent, tuple(-stride for stride in strides))

    def outer_first(first: int, second: int) -> int:
        a, b = numbers.loops[first], numbers.loops[second]
        if a.role != b.role:
            return a.role - b.role
        moved = (n for n in by_weight if a.strides[n] and b.strides[n])
        return next((abs(b.strides[n]) - abs(a.strides[n]) for n in moved), 0)

    axes.sort(key=functools.cmp_to_key(outer_first))
    merged: list[Loop] = []
    runs: list[tuple[int, ...]] = []
    run: tuple[int, ...]
    for role in sorted({int(Role.KEPT), *[loop.role for loop in loops]}):
        extent, strides, run = 1, (0,) * len(offsets), ()
        for axis in axes:
            if (inner := loops[axis]).role != role:
                continue
            if run and strides != tuple([stride * inner.extent for stride in inner.strides]):
                merged.append(Loop(role, extent, strides))
                runs.append(run)
                extent, run = 1, ()
            extent, strides, run = extent * inner.extent, inner.strides, (*run, axis)
        merged.append(Loop(role, extent, strides))
        runs.append(run)
    return Geometry(tuple(merged), tuple(offsets), raw.gathered, (), tuple(runs))
