"""Strided boxes within an array, and what can be proved of them whatever the named sizes are."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from foldry.compiler.ir.graph import Source
from foldry.core.sizes import Shape, Size, is_natural

# A region is compared with this many others at most, so that the work stays linear.
_MOST_COMPARED = 16


class Span(NamedTuple):
    """The indices `start + step * i` along one axis, for each i under `length`."""

    start: Size
    length: Size
    step: int = 1  # It is over 0.

    @property
    def stop(self) -> Size:
        return self.start + (self.length - 1) * self.step + 1


Region: TypeAlias = tuple[Span, ...]


def whole(shape: Shape) -> Region:
    return tuple(Span(0, size) for size in shape)


def shape_of(region: Region) -> Shape:
    return tuple(span.length for span in region)


def partial_axes(region: Region, shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if region[axis] != Span(0, size)]


def sources(region: Region) -> tuple[Source, ...]:
    """A view with these sources reads the region."""
    return tuple(Source(axis, start, step) for axis, (start, _, step) in enumerate(region))


def read_by(shape: Shape, view: Sequence[Source]) -> Region:
    """The region that holds all that a view of this shape reads."""
    spans = []
    for axis, start, step in view:
        length = 1 if axis is None else shape[axis]
        spans.append(Span(start + min(step, 0) * (length - 1), length, abs(step) or 1))
    return tuple(spans)


def nested(outer: Region, inner: Region) -> Region:
    """Where `inner`, which counts within `outer`, lies in the whole array."""
    return tuple(
        Span(a.start + a.step * b.start, b.length, a.step * b.step)
        for a, b in zip(outer, inner, strict=True)
    )


def contains(outer: Region, inner: Region, shape: Shape) -> bool:
    return all(_contains(outer[axis], inner[axis]) for axis in partial_axes(outer, shape))


def _contains(outer: Span, inner: Span) -> bool:
    offset = inner.start - outer.start
    on_grid = isinstance(offset, int) and offset % outer.step == 0
    in_step = outer.step == 1 or (on_grid and (inner.length == 1 or inner.step % outer.step == 0))
    return in_step and is_natural(offset) and is_natural(outer.stop - inner.stop)


def are_disjoint(a: Region, b: Region) -> bool:
    return any(x != y and (_side(x, y) or _interleave(x, y)) for x, y in zip(a, b, strict=True))


def _side(a: Span, b: Span) -> int:
    """The result is 1 if `b` lies wholly after `a`, -1 if it lies before, and otherwise 0."""
    return 1 if is_natural(b.start - a.stop) else -is_natural(a.start - b.stop)


def _interleave(a: Span, b: Span) -> bool:
    offset = b.start - a.start
    return isinstance(offset, int) and offset % math.gcd(a.step, b.step) != 0


def hull(a: Region, b: Region, shape: Shape) -> Region:
    """A region that holds both. It takes the whole of an axis whose bounds are named."""
    spans = []
    for x, y, size in zip(a, b, shape, strict=True):
        bounds = [] if x == y else [x.start, y.start, x.stop, y.stop]
        numbers = [bound for bound in bounds if isinstance(bound, int)]
        if len(numbers) == 4:
            spans.append(Span(min(numbers), max(numbers) - min(numbers)))
        else:
            spans.append(x if x == y else Span(0, size))
    return tuple(spans)


def layers(regions: Iterable[Region]) -> list[list[int]]:
    """The regions' numbers, in runs within which no two overlap."""
    runs: list[list[int]] = []
    run: list[Region] = []
    marching: set[tuple[int, int]] = set()  # Along these axes and ways, each lies past the last.
    for number, region in enumerate(regions):
        marching = {(a, way) for a, way in marching if _side(run[-1][a], region[a]) == way}
        is_short = 0 < len(run) < _MOST_COMPARED
        if not marching and not (is_short and all(are_disjoint(x, region) for x in run)):
            runs.append([])
            run, marching = [], {(axis, way) for axis in range(len(region)) for way in (1, -1)}
        run.append(region)
        runs[-1].append(number)
    return runs


def gaps(regions: Sequence[Region], shape: Shape) -> list[Region] | None:
    """What the regions leave of the array, if they are slabs with known bounds along one axis."""
    axes = {axis for region in regions for axis in partial_axes(region, shape)}
    if len(axes) != 1:
        return None if axes else []
    (axis,) = axes
    spans = [*(region[axis] for region in regions), Span(shape[axis], 0)]
    bounds = [
        (a, a + n)
        for a, n, step in spans
        if isinstance(a, int) and isinstance(n, int) and step == 1
    ]
    if len(bounds) < len(spans):
        return None
    found, reached, everything = [], 0, whole(shape)
    for start, stop in sorted(bounds):
        if start > reached:
            found.append(
                (*everything[:axis], Span(reached, start - reached), *everything[axis + 1 :])
            )
        reached = max(reached, stop)
    return found
