"""Kernels without a compiler: a list of variants, of which a launch takes the best that fits."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foldry.abi import variant
from foldry.abi.geometry import Geometry, Loop
from foldry.abi.program import Role, Step
from foldry.abi.variant import COMPACT_REACH, Binary, Derived, LoopSpecialisation, Specialisation
from foldry.core import sizes
from foldry.core.sizes import Size


class PortableVariant(NamedTuple):
    specialisation: Specialisation
    needs: tuple[Size, ...]  # none of these may be negative
    # The `magnitudes` of the loops that it was scheduled for. The general variant has none.
    chosen_for: tuple[tuple[int, ...], ...]
    schedule: str  # only to show
    binary: Binary


def magnitudes(geometry: Geometry) -> tuple[int, ...]:
    return tuple(loop.extent.bit_length() for loop in geometry.loops)


def general_specialisation(step: Step) -> Specialisation:
    """What holds for every launch: a loop for each axis, and the operands it can never move."""
    roles = [int(axis.role) for axis in step.axes]
    moving = [
        {roles[counter] for index in access.indices for counter, _ in index.steps if counter >= 0}
        for access in step.accesses
    ]
    loops = tuple(
        LoopSpecialisation(role, None, tuple(None if role in each else 0 for each in moving))
        for role in sorted(roles if Role.KEPT in roles else [int(Role.KEPT), *roles])
    )
    return Specialisation(loops, step.gathered, compact=False, split=None)


@dataclass
class PortableKernel:
    summary: str
    variants: tuple[PortableVariant, ...]  # the last is the general one
    schedule: str | None = None

    def select(self, geometry: Geometry) -> tuple[Binary, str]:
        """Of the variants that fit, the one scheduled for the most similar sizes."""
        fitting = [
            (_distance(each, padded), number, places)
            for number, each in enumerate(self.variants[:-1])
            if (places := _places(geometry, each.specialisation)) is not None
            and _fits(each, padded := _padded(geometry, each.specialisation, places))
        ]
        _, number, places = min(
            fitting, default=(0, -1, _places(geometry, self.variants[-1].specialisation))
        )
        assert places is not None
        chosen = self.variants[number]
        derived = (*_renumbering(places, len(geometry.offsets)), *chosen.binary.derived)
        self.schedule = chosen.schedule
        return dataclasses.replace(chosen.binary, derived=derived), chosen.schedule

    @property
    def source(self) -> str:
        raise ValueError("a saved module holds compiled code, but not its source")

    def explain(self) -> str:
        lines = [self.summary, f"saved variants: {len(self.variants)}"]
        return "\n  ".join(lines + [f"schedule: {self.schedule}"] * (self.schedule is not None))

    def portable(self, step: Step, samples: Sequence[Geometry]) -> "PortableKernel":
        return self


def _places(geometry: Geometry, specialisation: Specialisation) -> list[int | None] | None:
    """For each compiled loop, the actual loop that it runs. The spare ones come outermost."""
    places: list[int | None] = []
    for role, compiled in itertools.groupby(loop.role for loop in specialisation.loops):
        actual = geometry.of(role)
        if (spare := len(list(compiled)) - len(actual)) < 0:
            return None
        places += [None] * spare + [*actual]
    return places


def _padded(
    geometry: Geometry, specialisation: Specialisation, places: list[int | None]
) -> Geometry:
    still = (0,) * len(geometry.offsets)
    loops = (
        Loop(compiled.role, 1, still) if place is None else geometry.loops[place]
        for compiled, place in zip(specialisation.loops, places, strict=True)
    )
    return dataclasses.replace(geometry, loops=tuple(loops))


def _fits(candidate: PortableVariant, geometry: Geometry) -> bool:
    for compiled, actual in zip(candidate.specialisation.loops, geometry.loops, strict=True):
        pairs = zip(
            (compiled.extent, *compiled.strides), (actual.extent, *actual.strides), strict=True
        )
        if actual.extent == 0 or any(fixed not in (None, given) for fixed, given in pairs):
            return False
    if candidate.specialisation.compact and geometry.reach >= COMPACT_REACH:
        return False
    words = variant.loop_words(geometry)
    words.update((variant.alignment_name(n), bound) for n, bound in enumerate(geometry.alignments))
    return all(sizes.evaluate(need, words) >= 0 for need in candidate.needs)


def _distance(candidate: PortableVariant, geometry: Geometry) -> tuple[int, ...]:
    """Short of a match in size, reading whole vectors matters most. Ties go to known strides."""
    actual = magnitudes(geometry)
    apart = min(
        sum(abs(a - b) for a, b in zip(sample, actual, strict=True))
        for sample in candidate.chosen_for
    )
    main = max(range(len(geometry.offsets)), key=geometry.footprint)
    is_contiguous = any(loop.strides[main] in (1, -1) for loop in candidate.specialisation.loops)
    return apart > 0, not is_contiguous, apart, _unknown_strides(candidate.specialisation)


@functools.lru_cache(maxsize=1024)
def _unknown_strides(specialisation: Specialisation) -> int:
    return sum(loop.strides.count(None) for loop in specialisation.loops)


def _renumbering(places: list[int | None], operands: int) -> Derived:
    """Gives the compiled loops their words. From the last back, so none is lost before its use."""

    def names(loop: int) -> list[str]:
        strides = (variant.stride_name(loop, operand) for operand in range(operands))
        return [variant.extent_name(loop), *strides]

    derived: list[tuple[str, Size]] = []
    for loop, place in reversed(list(enumerate(places))):
        if place is None:
            derived += zip(names(loop), [1] + [0] * operands, strict=True)
        elif place != loop:
            derived += zip(names(loop), map(sizes.symbol, names(place)), strict=True)
    return tuple(derived)
