"""The strides that torch expects of a region's result. Later operators were traced for just those.

Even the stride of an axis of size 1 counts: by it a convolution tells channels_last from NCHW.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from foldry.frontend.torch import values


class Layout(NamedTuple):
    order: tuple[int, ...]  # the axes, outermost first
    # Each axis's stride is a number times the sizes of the axes from some place in that order on.
    strides: tuple[tuple[int, int], ...]

    def geometry(self, stored: Sequence[int]) -> tuple[list[int], list[int]]:
        """The shape and strides of a result, given its sizes in memory order."""
        shape = [stored[self.order.index(axis)] for axis in range(len(stored))]
        return shape, [number * math.prod(stored[place:]) for number, place in self.strides]


def layout_of(x: Any) -> Layout | None:
    """For a fake tensor; None if it has gaps, or strides that do not follow from its sizes."""
    shape, typical = (list(map(values.typical, each)) for each in (x.shape, x.stride()))
    long = [axis for axis in range(x.ndim) if shape[axis] > 1]
    moved = iter(sorted(long, key=lambda axis: -typical[axis]))
    order = tuple(next(moved) if axis in long else axis for axis in range(x.ndim))
    steps = [math.prod(shape[axis] for axis in order[place:]) for place in range(x.ndim + 1)]
    strides = []
    for axis, stride in enumerate(x.stride()):
        if axis in long and typical[axis] == steps[place := order.index(axis) + 1]:
            strides.append((1, place))
        elif axis not in long and isinstance(stride, int):
            strides.append((stride, x.ndim))
        elif axis not in long and typical[axis] in steps:
            strides.append((1, steps.index(typical[axis])))
        else:
            return None
    return Layout(order, tuple(strides))
