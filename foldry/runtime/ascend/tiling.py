"""The host's part of a launch: the shape of the tiles, and which core takes which of them.

The kept loops are flattened into one run of positions, which is cut into `ranges` at multiples of
`quantum`. No two cores may write one block at once. Where the outputs allow no cut that achieves
that, neighbouring ranges go to successive launches, or `waves`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foldry import sizes
from foldry.runtime.ascend.products import BLOCK_BYTES
from foldry.runtime.ascend.program import Work, Written

# A row of this many elements is a whole number of blocks in every type.
LEAST_STEPS = 32
WAVE = "wave"
_MOST_WAVES = 5
_ROWS_TOGETHER = 8  # long rows that share each load of their weights


class Tiling(NamedTuple):
    """The fields are the launch arguments of those names."""

    lanes: int
    steps: int  # a power of two
    quantum: int
    ranges: int
    waves: int
    levels: int  # enough bits to count any reduction's tiles, or a tile's steps

    def cores(self, wave: int) -> int:
        return len(range(wave, self.ranges, self.waves))


class _Sweep(NamedTuple):
    extent: int
    stride: int  # in bytes
    weight: int
    divisor: int


def quantum(stride_bytes: int) -> int:
    """How many steps of this stride make a whole number of blocks."""
    return BLOCK_BYTES // math.gcd(BLOCK_BYTES, stride_bytes)


def balance(work: Sequence[float]) -> float:
    """The mean of the cores' work over the most that any has: 1 if none waits for another."""
    return sum(work) / (len(work) * max(work)) if any(work) else 1.0


def shares(units: int, ranges: int) -> list[int]:
    """How many of the units each range gets."""
    return [(r + 1) * units // ranges - r * units // ranges for r in range(ranges)]


def tile(work: Work, words: Mapping[str, int], starts: Mapping[str, int], cores: int) -> Tiling:
    """`starts` has each pointer's distance in bytes from the start of its allocation."""
    kept, reduced = ([sizes.evaluate(n, words) for n in ns] for ns in (work.kept, work.reduced))
    positions = math.prod(kept)
    stores = [(starts[each.pointer], _sweeps(each, words)) for each in work.written]
    step, ranges, waves = _partition(positions, stores, cores)
    share = min(_ceil(_ceil(positions, step), ranges) * step, kept[-1])
    lanes, steps = _shape(work, share, reduced)
    longest = max(math.prod(reduced), sizes.evaluate(work.nested, words), steps)
    return Tiling(lanes, steps, step, ranges, waves, longest.bit_length())


def _shape(work: Work, share: int, reduced: list[int]) -> tuple[int, int]:
    if work.arrangement == "flat":
        return _even_tiles(share, work.capacity, 1), 1
    *outer, length = reduced
    multiple = work.lane_multiple if work.arrangement == "columns" else 1
    lanes = _even_tiles(share, work.capacity // LEAST_STEPS, multiple)
    wanted = lanes if work.arrangement == "columns" else min(lanes, _ROWS_TOGETHER)
    steps = min(_power_above(length), _power_above(work.capacity // wanted + 1) // 2)
    steps = max(steps, LEAST_STEPS)
    most = work.capacity // steps
    if work.resident:

        def room(steps: int) -> int:
            return work.resident // max(math.prod(outer) * _ceil(length, steps) * steps, 1)

        if work.arrangement == "rows":  # fewer rows fit, so each may fill more of the tile
            while steps < length and 2 * steps * max(room(2 * steps), 1) <= work.capacity:
                steps *= 2
        while steps > LEAST_STEPS and room(steps) < multiple:
            steps //= 2
        most = max(min(work.capacity // steps, room(steps)), multiple)
    return _even_tiles(share, min(lanes, most), multiple), steps


def _even_tiles(count: int, most: int, multiple: int) -> int:
    """The least size that covers the count in as few tiles as `most` does."""
    tiles = _ceil(count, most // multiple * multiple)
    return _ceil(_ceil(count, tiles), multiple) * multiple


def _sweeps(written: Written, words: Mapping[str, int]) -> list[_Sweep]:
    sweeps = (_Sweep(*(sizes.evaluate(n, words) for n in sweep)) for sweep in written.sweeps)
    return [s._replace(stride=s.stride * written.itemsize) for s in sweeps if s.extent != 1]


def _partition(
    positions: int, stores: list[tuple[int, list[_Sweep]]], cores: int
) -> tuple[int, int, int]:
    """The quantum, the ranges and the waves."""
    stores = [(start, sweeps) for start, sweeps in stores if all(s.extent for s in sweeps)]
    aligned = max((quantum(_pace(sweeps)) for _, sweeps in stores), default=1)
    trials = [(aligned, 1)]
    trials += [
        (step, waves) for waves in range(2, _MOST_WAVES + 1) for step in sorted({1, aligned})
    ]
    for step, waves in trials:
        ranges = min(_ceil(positions, step), cores * waves)
        ends = np.cumsum(shares(_ceil(positions, step), ranges)) * step
        if not any(
            not _is_dense(start, sweeps, step) and _clashes(start, sweeps, ends, waves)
            for start, sweeps in stores
        ):
            return step, ranges, min(waves, ranges)
    return 1, 1, 1


def _pace(sweeps: list[_Sweep]) -> int:
    """The bytes from one kept position to the next."""
    kept = [sweep for sweep in sweeps if sweep.weight]
    innermost = min(kept, key=lambda sweep: sweep.weight, default=_Sweep(1, 0, 1, 1))
    return innermost.stride * innermost.divisor


def _is_dense(start: int, sweeps: list[_Sweep], step: int) -> bool:
    """Whether the store follows the kept positions through memory, in whole blocks."""
    pace = _pace(sweeps)
    within = sum((s.extent - 1) * s.stride for s in sweeps if not s.weight)
    return (
        start % BLOCK_BYTES == pace * step % BLOCK_BYTES == 0
        and within < pace
        and all(s.stride > 0 for s in sweeps)
        and all(s.stride * s.divisor == s.weight * pace for s in sweeps if s.weight)
        and not (within and any(s.divisor > 1 for s in sweeps))
    )


def _clashes(
    start: int, sweeps: list[_Sweep], ends: Sequence[int] | np.ndarray, waves: int
) -> bool:
    """Whether two ranges of one wave write the same block."""
    address, position = np.array(start), np.array(0)
    for number, sweep in enumerate(sorted(sweeps, key=lambda sweep: -abs(sweep.stride))):
        repeats = number == 0 and not sweep.weight  # the pattern of blocks, along the outermost
        counter = np.arange(min(sweep.extent, BLOCK_BYTES + 1) if repeats else sweep.extent)
        address = address[..., None] + counter * sweep.stride
        position = position[..., None] + counter // sweep.divisor * sweep.weight
    writer = np.searchsorted(ends, position.ravel(), side="right")
    slot = address.ravel() // BLOCK_BYTES * waves + writer % waves
    slot -= slot.min()
    last = np.empty(slot.max() + 1, np.int16)
    last[slot] = writer
    return bool((last[slot] != writer).any())


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power_above(n: int) -> int:
    """The least power of two that is n or more."""
    return 1 << max(n - 1, 0).bit_length()
