"""Divides the kept positions among the cores, so that no two write one block at once.

The kept loops are flattened into one run of positions, which is cut into `ranges` at multiples of
`quantum`. Where no cut falls between the blocks of every output, neighbouring ranges go to
successive launches, or `waves`. All of it follows from the strides, at a cost that no size changes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from foldry.runtime.ascend.products import BLOCK_BYTES, Product

_MOST_WAVES = 8
_Ints = TypeVar("_Ints", int, NDArray[np.int64])


class Axis(NamedTuple):
    """Step i of it belongs to kept position `i // divisor * weight`, plus those of the others."""

    extent: int
    stride: int  # in bytes
    weight: int
    divisor: int


class Output(NamedTuple):
    on_block: bool  # whether its first element starts one
    itemsize: int
    axes: list[Axis]  # those of two steps or more, from the shortest stride up


class Cut(NamedTuple):
    quantum: int
    cores: int  # in each wave
    waves: int


def choose(positions: int, outputs: Sequence[Output], product: Product) -> Cut:
    """The safe cut that keeps the cores busy in the fewest waves, or else that ends soonest."""

    def rank(cut: Cut) -> tuple[float, int]:
        units = ceil_divide(ceil_divide(positions, cut.quantum), cut.cores * cut.waves)
        span = min(units * cut.quantum * cut.waves, positions)
        return (cut.waves if cut.cores >= product.enough_cores else math.inf), span

    best = Cut(1, 1, 1)
    for cut in _safe_cuts(positions, outputs, product.cores):
        if rank(best)[0] < cut.waves:
            break
        best = min(best, cut, key=rank)
    return best


def ceil_divide(a: _Ints, b: int) -> _Ints:
    return -(-a // b)


class _Sharing(NamedTuple):
    """Position p may share a block with p + distance, if p % period is from `first` to `last`."""

    distance: Any  # ints, or a column of them for each of several
    period: Any
    first: Any
    last: Any


def _safe_cuts(positions: int, outputs: Sequence[Output], cores: int) -> Iterator[Cut]:
    """Those with the fewest waves come first."""
    sharings = [_sharings(output) for output in outputs]
    quanta = {1}
    for output in itertools.compress(outputs, sharings):
        quanta = {math.lcm(own, other) for own in _quanta(output) for other in quanta}
    for quantum in sorted(quanta):
        yield Cut(quantum, min(ceil_divide(positions, quantum), cores), 1)
    if not any(sharings):
        return
    sharing = _Sharing(*np.array(list(set().union(*sharings)), np.int64).T[..., None])
    for waves in range(2, _MOST_WAVES + 1):
        most_first = (Cut(1, n, waves) for n in range(min(cores, positions // waves), 1, -1))
        yield from itertools.islice((x for x in most_first if _parts(x, positions, sharing)), 1)


def _parts(cut: Cut, positions: int, sharing: _Sharing) -> bool:
    """Whether positions that share a block are never in two ranges of one wave."""
    ranges, (distance, period, first, last) = cut.cores * cut.waves, sharing
    own, starts = np.arange(ranges), np.arange(ranges + 1) * positions // ranges
    # Of each range, the lowest and the highest position that shares.
    low, high = starts[:-1], np.minimum(starts[1:], positions - distance) - 1
    low = np.maximum(low, ceil_divide(low - last, period) * period + first)
    high = np.minimum(high, (high - first) // period * period + last)
    nearest, farthest = (
        np.searchsorted(starts[1:-1], each + distance, "right") - own for each in (low, high)
    )
    next_in_wave = np.maximum(ceil_divide(nearest, cut.waves), 1) * cut.waves
    return not ((low <= high) & (next_in_wave <= farthest)).any()


def _quanta(output: Output) -> Iterator[int]:
    """Numbers of positions whose multiples all fall between blocks."""
    reached = output.itemsize
    for axis in output.axes:
        if not output.on_block or axis.stride < reached:
            return
        reached += (axis.extent - 1) * axis.stride
    for number, axis in enumerate(output.axes):
        inner, outer = output.axes[:number], output.axes[number + 1 :]
        if not axis.weight or any(each.weight >= axis.weight for each in inner):
            continue
        steps = BLOCK_BYTES // math.gcd(BLOCK_BYTES, axis.stride * axis.divisor)
        quantum = steps * axis.weight if steps > 1 or any(x.weight for x in inner) else 1
        while outer and _continues(axis, outer[0]):
            outer.pop(0)
        if not any(each.stride % BLOCK_BYTES or each.weight % quantum for each in outer):
            yield quantum


def _continues(axis: Axis, outer: Axis) -> bool:
    """Whether memory and the positions run on together from one axis to the other."""
    in_step = outer.stride * axis.weight == axis.stride * outer.weight
    return in_step and axis.divisor == outer.divisor == 1


def _sharings(output: Output) -> set[_Sharing]:
    """How the positions of two elements of one block can lie."""
    slack = BLOCK_BYTES - output.itemsize + sum((x.extent - 1) * abs(x.stride) for x in output.axes)
    period = max([1, *(ceil_divide(x.extent, x.divisor) for x in output.axes if x.weight == 1)])
    gaps = {(0, 0, 0)}  # between two elements: in bytes, in positions, and within a period
    for extent, stride, weight, divisor in reversed(output.axes):
        pace, last = max(abs(stride), 1), (extent - 1) // divisor
        slack -= (extent - 1) * abs(stride)
        sign = 1 if stride > 0 else -1
        gaps = {
            (
                nbytes + steps * abs(stride),
                apart + sign * moves * weight,
                within + sign * moves * (weight == 1),
            )
            for nbytes, apart, within in gaps
            for steps in range(
                max(ceil_divide(-slack - nbytes, pace), 1 - extent),
                min((slack - nbytes) // pace, extent - 1) + 1,
            )
            for moves in (steps // divisor, ceil_divide(steps, divisor))
            if abs(moves) <= last
        }
    # Each pair of elements is there both ways round.
    return {
        _Sharing(apart, period, max(-within, 0), period - 1 - max(within, 0))
        for _, apart, within in gaps
        if apart > 0
    }
