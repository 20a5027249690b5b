"""Array indices as affine functions of loop counters, and how views and reshapes change them."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from foldry.compiler.ir import Node
from foldry.compiler.ir.graph import Source
from foldry.core import sizes
from foldry.core.sizes import Shape, Size


class Counter(NamedTuple):
    """A loop that may still be split in two. Names sort in the order of the array's own axes."""

    depth: int  # It is 0 for the kernel's own axes, and 1 more inside each nested reduction.
    name: tuple[int, ...]
    extent: Size
    nest: Shape = ()  # Nested reductions over the same sizes share their counters.


class Affine(NamedTuple):
    """`offset + sum(step * counter)`. A counter that is a node is an index read from data."""

    steps: tuple[tuple[Counter | Node, Size], ...] = ()
    offset: Size = 0

    def scaled(self, factor: Size) -> "Affine":
        return Affine(tuple((c, step * factor) for c, step in self.steps), self.offset * factor)

    def plus(self, other: "Affine") -> "Affine":
        return Affine(self.steps + other.steps, self.offset + other.offset)


Indices: TypeAlias = tuple[Affine, ...]


class SplitNeeded(Exception):
    """The index would be affine if `counter` were two loops, the inner one of `inner` steps."""

    def __init__(self, counter: Counter, inner: Size) -> None:
        self.counter, self.inner = counter, inner


def counters(indices: Indices) -> set[Counter | Node]:
    return {counter for index in indices for counter, _ in index.steps}


def ravel(indices: Sequence[Affine], shape: Sequence[Size]) -> Affine:
    flat = Affine()
    for index, size in zip(indices, shape, strict=True):
        flat = flat.scaled(size).plus(index)
    return flat


def dense(loops: Sequence[Counter]) -> Affine:
    """The index that counts through these loops in C order."""
    return ravel([Affine(((loop, 1),)) for loop in loops], [loop.extent for loop in loops])


def unravel(flat: Affine, shape: Sequence[Size]) -> Indices | None:
    """The inverse of `ravel`, or None where that takes a division at run time."""
    if len(shape) <= 1:
        return (flat,)[: len(shape)]
    size = shape[-1]
    if not flat.steps:
        rest = unravel(Affine((), flat.offset // size), shape[:-1])
        return (
            None if rest is None else (*rest, Affine((), flat.offset - flat.offset // size * size))
        )
    loops = [counter for counter, _ in flat.steps if isinstance(counter, Counter)]
    if flat != dense(loops):
        return None
    inner: list[Counter] = []
    while size != 1 and loops:
        loop = loops.pop()
        if (remaining := sizes.exact_divide(size, loop.extent)) is not None:
            size = remaining
            inner.insert(0, loop)
        elif sizes.exact_divide(loop.extent, size) is not None:
            raise SplitNeeded(loop, size)
        else:
            return None
    rest = unravel(dense(loops), shape[:-1])
    return None if rest is None else (*rest, dense(inner))


def through_broadcast(indices: Indices, shape: Shape) -> Indices:
    """The element of an operand of `shape` that broadcasting pairs with `indices`."""
    if len(shape) == len(indices) and 1 not in shape:
        return indices
    aligned = zip(indices[len(indices) - len(shape) :], shape, strict=True)
    return tuple(Affine() if size == 1 else index for index, size in aligned)


def through_view(indices: Indices, sources: Sequence[Source]) -> Indices:
    return tuple(
        Affine((), start).plus(Affine() if axis is None else indices[axis].scaled(step))
        for axis, start, step in sources
    )


def through_reshape(indices: Indices, shape: Shape, source: Shape) -> Indices | None:
    """Works on the shortest runs of axes that hold the same elements before and after."""
    before = {total: n for n, total in enumerate(itertools.accumulate(source, operator.mul), 1)}
    after = {total: n for n, total in enumerate(itertools.accumulate(shape, operator.mul), 1)}
    boundaries = [
        (0, 0),
        *((before[t], after[t]) for t in before if t in after),
        (len(source), len(shape)),
    ]
    result: list[Affine] = []
    for (a, i), (b, j) in itertools.pairwise(boundaries):
        run = unravel(ravel(indices[i:j], shape[i:j]), [size for size in source[a:b] if size != 1])
        if run is None:
            return None
        pending = iter(run)
        result += [Affine() if size == 1 else next(pending) for size in source[a:b]]
    return tuple(result)
