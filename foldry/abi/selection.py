"""Says which of the variants made ahead of time are right for some loops, and which is the best.

A saved module asks with the numbers of a call. The C export asks with formulas, and the exported
code evaluates the answers.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from foldry.abi import variant
from foldry.abi.geometry import Geometry, Loop
from foldry.abi.program import Role, Step
from foldry.abi.variant import COMPACT_REACH, LoopSpecialisation, Specialisation
from foldry.core import sizes
from foldry.core.sizes import Size

Magnitudes: TypeAlias = tuple[int, ...]  # the bit length of each loop's extent

# A rank is one number, so that C can compare it. Each criterion is a digit in this base.
_BASE = 2**16
WORST_RANK = _BASE**3


def magnitudes(geometry: Geometry) -> Magnitudes:
    return tuple([loop.extent.bit_length() for loop in geometry.loops])


def any_layout(step: Step) -> Geometry:
    """Give the loops that stand for every launch of a step: one for each axis, none merged.

    The loops of a role may come in any order, so an operand that one of them moves gets a stride
    in them all.
    """
    roles = [int(axis.role) for axis in step.axes]
    moving = [
        {roles[counter] for index in access.indices for counter, _ in index.steps if counter >= 0}
        for access in step.accesses
    ]
    unknown: Any = sizes.symbol("unknown")
    loops = tuple(
        Loop(role, unknown, tuple(unknown if role in each else 0 for each in moving))
        for role in sorted(roles if Role.KEPT in roles else [int(Role.KEPT), *roles])
    )
    anywhere = (unknown,) * len(step.accesses)
    return Geometry(loops, anywhere, (anywhere,) * step.gathered)


def general_specialisation(form: Geometry) -> Specialisation:
    """Assume only which strides are 0, so that the variant is right for all sizes."""
    loops = tuple(
        LoopSpecialisation(int(role), None, tuple(0 if stride == 0 else None for stride in strides))
        for role, _, strides in form.loops
    )
    return Specialisation(loops, len(form.gathered), compact=False, split=None)


def margins(
    specialisation: Specialisation, needs: Iterable[Size], form: Geometry
) -> Iterator[Size]:
    """A variant is right for these loops where none of its margins is negative.

    Only loops of numbers can be held against a compact variant.
    """
    for compiled, actual in zip(specialisation.loops, form.loops, strict=True):
        pairs = zip(
            (compiled.extent, *compiled.strides), (actual.extent, *actual.strides), strict=True
        )
        for fixed, given in pairs:
            if fixed is not None and fixed != given:
                yield from (given - fixed, fixed - given)
        yield actual.extent - 1
    if specialisation.compact:
        yield COMPACT_REACH - 1 - form.reach
    words = variant.loop_words(form)
    words.update((variant.alignment_name(n), bound) for n, bound in enumerate(form.alignments))
    for need in needs:
        yield sizes.evaluate(need, words, sizes.maximum)


def rank(
    specialisation: Specialisation,
    chosen_for: Iterable[Magnitudes],
    actual: Sequence[Any],
    main: int,
    smaller: Callable[[Any, Any], Any] = min,
) -> Any:
    """Of the variants that are right, a launch takes the first with the lowest rank.

    A variant that was scheduled for the `actual` magnitudes is best. Short of that, it matters most
    that the `main` operand is read in whole vectors, and then that the sizes are near. Ties go to
    known strides. The magnitudes are ints, or anything that has their arithmetic.
    """
    gaps = (sum([abs(a - b) for a, b in zip(actual, each, strict=True)]) for each in chosen_for)
    apart = functools.reduce(smaller, gaps)
    is_strided = not any(loop.strides[main] in (1, -1) for loop in specialisation.loops)
    fit = smaller(apart, 1) * 2 + int(is_strided)
    return (fit * _BASE + apart) * _BASE + _unknown_strides(specialisation)


@functools.lru_cache(maxsize=1024)
def _unknown_strides(specialisation: Specialisation) -> int:
    return sum(loop.strides.count(None) for loop in specialisation.loops)
