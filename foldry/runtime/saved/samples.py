"""The sizes for which code is made ahead of time, to stand for all that a program may meet."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Program
from foldry.abi.variant import Binary
from foldry.core import sizes
from foldry.runtime.plan import Layout, make_plan

# An axis that is dropped, one under a vector, a few vectors, a cached row, one worth splitting.
_LADDER = (1, 3, 64, 2**11, 2**20)
_MOST_ELEMENTS = 2**27
_HUGE = 2**31  # needs 64-bit indices
_VIEW_SIZE = 512  # views get far fewer sizes, since each may cost a compile
_ODD_STEP = 67  # no target compiles in a stride this long, so its code then takes any
# Further names repeat the values of these. One kernel rarely sees more, and the grid stays small.
_INDEPENDENT = 4

_Steps: TypeAlias = Callable[[Sequence[int]], list[int]]  # from a shape to strides, in elements


def size_names(program: Program) -> list[str]:
    shapes = (each.spec.shape for each in program.interface.inputs)
    return list(dict.fromkeys(str(n) for shape in shapes for n in shape if not isinstance(n, int)))


def named_sizes(program: Program) -> Iterator[dict[str, int]]:
    """Values that the program accepts for its named sizes: a grid, then each name at 2^31."""
    names = size_names(program)
    count = min(len(names), _INDEPENDENT)
    grid = (p for p in itertools.product(_LADDER, repeat=count) if math.prod(p) <= _MOST_ELEMENTS)
    huge = (
        tuple(_HUGE if n == which else rest for n in range(count))
        for which in range(count)
        for rest in (1, 64)
    )
    for point in dict.fromkeys([*grid, *huge]):
        named = dict(zip(names, itertools.cycle(point)))
        if _accepts(program, named):
            yield named


def _accepts(program: Program, named: Mapping[str, int]) -> bool:
    return all(sizes.evaluate(margin, named) >= 0 for margin, _ in program.requirements)


def dense_inputs(program: Program, named: Mapping[str, int]) -> list[Layout]:
    return _inputs(program, named, in_c_order)


def _inputs(program: Program, named: Mapping[str, int], steps: _Steps) -> list[Layout]:
    layouts = []
    for _, spec, _ in program.interface.inputs:
        shape = tuple(sizes.evaluate(size, named) for size in spec.shape)
        strides = tuple(step * spec.dtype.itemsize for step in steps(shape))
        layouts.append(Layout(shape, strides, spec.dtype))
    return layouts


def in_c_order(shape: Sequence[Any]) -> list[Any]:
    """Give the strides of a dense array, whose sizes may be formulas."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _transposed(shape: Sequence[int]) -> list[int]:
    return in_c_order(shape[::-1])[::-1]


def _cropped(shape: Sequence[int]) -> list[int]:
    """No two loops merge."""
    return in_c_order([size + _ODD_STEP for size in shape])


def _stepped(shape: Sequence[int]) -> list[int]:
    """Nor is any loop contiguous."""
    return [step * _ODD_STEP for step in _cropped(shape)]


def _reversed(shape: Sequence[int]) -> list[int]:
    steps = _cropped(shape)
    return steps[:-1] + [-step for step in steps[-1:]]


def sample_geometries(program: Program) -> list[list[Geometry]]:
    """For each kernel, its loops at all the sample sizes in C order, and at a few in views."""
    inputs = [dense_inputs(program, named) for named in named_sizes(program)]
    for named, steps in _views(size_names(program)):
        if _accepts(program, named):
            inputs.append(_inputs(program, named, steps))
    return geometries(program, inputs)


def _views(names: Sequence[str]) -> Iterator[tuple[dict[str, int], _Steps]]:
    views = (_transposed, _cropped, _stepped, _reversed)
    for steps in views:
        yield dict.fromkeys(names, _VIEW_SIZE), steps
    # With a short axis the lanes must run along another. Beside many elements, the rules write the
    # short one out. Beside few they do not, and that code serves every length that is too short.
    shorts = [*((steps, 3, 2**20) for steps in views), (_stepped, 5, 2**8)]
    for name in (names[0], names[-1]) if len(names) > 1 else ():
        for steps, short, elements in shorts:
            others = max(round(elements ** (1 / (len(names) - 1))), SHORT + 1)
            yield dict.fromkeys(names, others) | {name: short}, steps


def geometries(program: Program, inputs: Sequence[Sequence[Layout]]) -> list[list[Geometry]]:
    """For each kernel, the loops that these calls give it. Compiles nothing."""
    observers = [_Observer() for _ in program.steps]
    for layouts in inputs:
        make_plan(program, observers, layouts, checked=False)
    return [list(observer.seen) for observer in observers]


class _Observer:
    def __init__(self) -> None:
        self.seen: dict[Geometry, None] = {}

    def select(self, geometry: Geometry) -> tuple[Binary, None]:
        self.seen[geometry] = None
        return Binary(b"", ()), None
