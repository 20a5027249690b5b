"""Kernels without a compiler: a list of variants, of which a launch takes the best that fits."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foldry.abi import selection, variant
from foldry.abi.geometry import Geometry, Loop
from foldry.abi.program import Step
from foldry.abi.selection import Magnitudes
from foldry.abi.variant import Binary, Derived, Specialisation
from foldry.core import sizes
from foldry.core.sizes import Size


class PortableVariant(NamedTuple):
    specialisation: Specialisation
    needs: tuple[Size, ...]  # none of these may be negative
    chosen_for: tuple[Magnitudes, ...]  # what it was scheduled for; the general variant has none
    schedule: str  # only to show
    binary: Binary


@dataclass
class PortableKernel:
    summary: str
    variants: tuple[PortableVariant, ...]  # the last is the general one
    schedule: str | None = None

    def select(self, geometry: Geometry) -> tuple[Binary, str]:
        """Take the best variant that is right for these loops, or else the general one."""
        main = geometry.main
        fitting = [
            (rank, number, places)
            for number, each in enumerate(self.variants[:-1])
            if (places := _places(geometry, each.specialisation)) is not None
            and (rank := _rank(each, _padded(geometry, each.specialisation, places), main))
            is not None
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
    return Geometry(tuple(loops), geometry.offsets, geometry.gathered, geometry.alignments)


def _rank(candidate: PortableVariant, geometry: Geometry, main: int) -> int | None:
    """A variant that is not right for these loops has no rank."""
    specialisation = candidate.specialisation
    for margin in selection.margins(specialisation, candidate.needs, geometry):
        if not isinstance(margin, int) or margin < 0:
            return None
    actual = selection.magnitudes(geometry)
    return int(selection.rank(specialisation, candidate.chosen_for, actual, main))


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
