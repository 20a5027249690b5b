"""The sizes for which code is made ahead of time, to stand for all that a program may meet."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from foldry import sizes
from foldry.runtime.geometry import Geometry
from foldry.runtime.plan import Layout, make_plan
from foldry.runtime.program import Program
from foldry.runtime.variant import Binary

# An axis that is dropped, one under a vector, a few vectors, a cached row, one worth splitting.
_LADDER = (1, 3, 64, 2**11, 2**20)
_MOST_ELEMENTS = 2**27
_HUGE = 2**31  # needs 64-bit indices
_TRANSPOSED = 512
# Further names repeat the values of these. One kernel rarely sees more, and the grid stays small.
_INDEPENDENT = 4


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
        if all(sizes.evaluate(margin, named) >= 0 for margin, _ in program.requirements):
            yield named


def dense_inputs(program: Program, named: Mapping[str, int], order: str = "C") -> list[Layout]:
    layouts = []
    for each in program.interface.inputs:
        shape = tuple(sizes.evaluate(size, named) for size in each.spec.shape)
        inner = (shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape)))
        strides = tuple(math.prod(axes) * each.spec.dtype.itemsize for axes in inner)
        layouts.append(Layout(shape, strides, each.spec.dtype))
    return layouts


def sample_geometries(program: Program) -> list[list[Geometry]]:
    """For each kernel, its loops at all the sample sizes, and at one size in Fortran order."""
    inputs = [dense_inputs(program, named) for named in named_sizes(program)]
    inputs.append(dense_inputs(program, dict.fromkeys(size_names(program), _TRANSPOSED), "F"))
    return geometries(program, inputs)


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
