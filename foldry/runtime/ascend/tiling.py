"""The host's part of a launch: the shape of the tiles, and which core takes which of them.

The kept loops are flattened into one run of positions, which is cut into `ranges` at multiples of
`quantum`. No two cores may write one block at once. Where the outputs allow no cut that achieves
that and keeps the cores busy, neighbouring ranges go to successive launches, or `waves`.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foldry import sizes
from foldry.runtime.ascend.products import BLOCK_BYTES
from foldry.runtime.ascend.program import Work, Written

# A row of this many elements is a whole number of blocks in every type.
LEAST_STEPS = 32
WAVE = "wave"
BUSY_CORES = 0.9  # the share of the cores that a launch should use
_MOST_WAVES = 8
_GLANCE = 2**12  # elements at the start of an output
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


class Cut(NamedTuple):
    """A division of the kept positions among the cores."""

    positions: int
    quantum: int
    ranges: int
    waves: int

    @property
    def busy(self) -> int:
        """The cores at work in the emptiest wave."""
        return self.ranges // self.waves

    @property
    def span(self) -> int:
        """The positions of each wave's busiest core, added up."""
        lengths = np.diff(self.ends, prepend=0)
        return sum(int(lengths[wave :: self.waves].max()) for wave in range(self.waves))

    @property
    def ends(self) -> np.ndarray:
        units = np.arange(1, self.ranges + 1) * _ceil(self.positions, self.quantum) // self.ranges
        return np.minimum(units * self.quantum, self.positions)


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


def tile(work: Work, words: Mapping[str, int], starts: Mapping[str, int], cores: int) -> Tiling:
    """`starts` has each pointer's distance in bytes from the start of its allocation."""
    kept, reduced = ([sizes.evaluate(n, words) for n in ns] for ns in (work.kept, work.reduced))
    positions = math.prod(kept)
    _, step, ranges, waves = partition(positions, work.written, words, starts, cores)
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


def partition(
    positions: int,
    written: Sequence[Written],
    words: Mapping[str, int],
    starts: Mapping[str, int],
    cores: int,
) -> Cut:
    """The safe cut that keeps the cores busy in the fewest waves, or else that ends soonest."""
    stores = [(starts[each.pointer], each.itemsize, _sweeps(each, words)) for each in written]
    stores = [store for store in stores if all(sweep.extent for sweep in store[2])]
    aligned = max((quantum(_pace(sweeps)) for *_, sweeps in stores), default=1)
    steps = [aligned, 1]
    for sweep in (sweep for *_, sweeps in stores for sweep in sweeps if sweep.weight > 1):
        steps += [sweep.weight * quantum(sweep.stride * sweep.divisor), sweep.weight]
    blocks = functools.cache(lambda number: _blocks(*stores[number]))

    def is_safe(cut: Cut) -> bool:
        return all(
            _is_dense(start, sweeps, cut.quantum)
            or not any(_clashes(*part, cut) for part in blocks(number))
            for number, (start, _, sweeps) in enumerate(stores)
        )

    cuts = list(dict.fromkeys(_cuts(positions, steps, cores)))
    busy = [cut for cut in cuts if cut.busy >= BUSY_CORES * cores]
    if found := next(filter(is_safe, busy), None):
        return found
    others = sorted((cut for cut in cuts if cut not in busy), key=lambda cut: cut.span)
    return next(filter(is_safe, others))


def _cuts(positions: int, steps: list[int], cores: int) -> Iterator[Cut]:
    """By their waves. The first is always safe."""
    yield Cut(positions, 1, 1, 1)
    for waves in range(1, _MOST_WAVES + 1):
        for step in steps:
            most = min(_ceil(positions, step), cores * waves)
            # A row's end meets the next one's start, so the last range's wave matters too.
            for ranges in range(most, max(most - waves, waves - 1), -1):
                yield Cut(positions, step, ranges, waves)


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


def _blocks(start: int, itemsize: int, sweeps: list[_Sweep]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The blocks that a store may share, with the kept position that writes each.

    Samples of them come first, which refute most bad cuts cheaply.
    """
    address, position = np.array(start), np.array(0)
    for number, sweep in enumerate(sorted(sweeps, key=lambda sweep: -abs(sweep.stride))):
        repeats = number == 0 and not sweep.weight  # the pattern of blocks, along the outermost
        counter = np.arange(min(sweep.extent, BLOCK_BYTES + 1) if repeats else sweep.extent)
        run = sweep.divisor if sweep.weight else len(counter)
        if abs(sweep.stride) == itemsize and run > 2:  # it can share only the blocks at its ends
            counter = np.r_[counter[::run], counter[run - 1 :: run], counter[-1]]
        address = address[..., None] + counter * sweep.stride
        position = position[..., None] + counter // sweep.divisor * sweep.weight
    block, position = address.ravel() // BLOCK_BYTES, position.ravel()
    block -= block.min()
    seams = np.flatnonzero((np.diff(position) != 1) & (np.diff(block) == 0))
    parts = slice(_GLANCE), np.r_[seams, seams + 1], slice(None)
    return [(block[part], position[part]) for part in parts]


def _clashes(block: np.ndarray, position: np.ndarray, cut: Cut) -> bool:
    """Whether two ranges of one wave write the same block."""
    writer = np.searchsorted(cut.ends, position, side="right")
    slot = block * cut.waves + writer % cut.waves
    last = np.empty(slot.max(initial=0) + 1, np.int16)
    last[slot] = writer
    return bool((last[slot] != writer).any())


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power_above(n: int) -> int:
    """The least power of two that is n or more."""
    return 1 << max(n - 1, 0).bit_length()
