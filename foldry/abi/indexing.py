"""Turns a step's indices into a loop for each axis, in numbers for a call or in formulas for C."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from foldry.abi.geometry import Geometry, Loop
from foldry.abi.program import Access, Step
from foldry.core import sizes
from foldry.core.sizes import Size

# An operand's first element, and its stride along each counter. Both count elements.
Walk: TypeAlias = tuple[Any, list[Any]]


def walk(step: Step, access: Access, units: Sequence[Size], value: Callable[[Size], Size]) -> Walk:
    """`units` are the strides of the operand's own axes, and `value` evaluates a size."""
    offset: Size = access.part
    strides: list[Size] = [0] * (len(step.axes) + step.gathered)
    for index, unit in zip(access.indices, units, strict=True):
        offset += value(index.offset) * unit
        for counter, size in index.steps:
            strides[counter] += value(size) * unit
    return offset, strides


def axis_loops(step: Step, extents: Sequence[Any], walks: Sequence[Walk]) -> Geometry:
    """Make a loop for each axis, from its extent and the walk of each operand."""
    offsets, strides = zip(*walks, strict=True)
    columns = tuple(zip(*strides, strict=True))
    loops = tuple(map(Loop, [axis.role for axis in step.axes], extents, columns))
    return Geometry(loops, offsets, columns[len(loops) :][::-1])


def item_sizes(step: Step) -> list[int]:
    """Give the bytes that each operand moves for one element. A position moves none."""
    return [0 if access.buffer is None else access.dtype.itemsize for access in step.accesses]


def extent_formulas(step: Step, geometry: Geometry) -> tuple[Size, ...]:
    """Give the extent of each loop that was planned for this step, in the program's named sizes."""
    return tuple(sizes.product(step.axes[axis].extent for axis in run) for run in geometry.axes)
