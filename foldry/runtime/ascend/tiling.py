"""The host's part of a pass: its launches, with the shape of their tiles and their cut."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from foldry.abi.tile_program import Sweep, Work, Written
from foldry.core import sizes
from foldry.runtime.ascend import cuts
from foldry.runtime.ascend.cuts import ceil_divide
from foldry.runtime.ascend.products import BLOCK_BYTES, Product

# A row of this many elements is a whole number of blocks in every type.
LEAST_STEPS = 32
WIDTH = "width"
_ROWS_TOGETHER = 8  # long rows that share each load of their weights
_TILES_A_CORE = 4  # where ranges are cut between whole tiles, so that the cores are even


class Tiling(NamedTuple):
    """Of one launch. The fields are its arguments of those names."""

    lanes: int
    steps: int  # a power of two
    quantum: int
    ranges: int
    waves: int
    wave: int
    levels: int  # enough bits to count any reduction's tiles, or a tile's steps
    band: int  # where the launch starts along the tiled kept loop
    width: int

    @property
    def cores(self) -> int:
        return self.ranges // self.waves


def launches(
    work: Work,
    words: Mapping[str, int],
    starts: Mapping[str, int],
    product: Product,
    arrays: Mapping[str, int] | None = None,
) -> list[Tiling]:
    """`starts` has each pointer's distance in bytes from the start of its allocation.

    `arrays` numbers those allocations, which otherwise all count as different.
    """
    width = sizes.evaluate(work.kept[-1] if work.whole_width is None else work.whole_width, words)
    if arrays is not None:
        neighbours = _neighbours(work, {**words, WIDTH: width}, starts, arrays)
        if any(a.sweeps != b.sweeps for a, b in neighbours):
            product = product._replace(cores=1)
        else:
            work = work._replace(written=(*work.written, *_as_one(neighbours, starts)))
    on_block = {pointer: start % BLOCK_BYTES == 0 for pointer, start in starts.items()}
    whole = _waves(work, {**words, WIDTH: width}, 0, on_block, product)
    if work.whole_width is None or width < 2 or whole[0].cores >= product.enough_cores:
        return whole
    # A row's end shares a block with the next row's start, which two bands put in other launches.
    banded = [
        each
        for band, stop in ((0, width // 2), (width // 2, width))
        for each in _waves(work, {**words, WIDTH: stop - band}, band, {}, product)
    ]
    return banded if min(each.cores for each in banded) >= product.enough_cores else whole


def _neighbours(
    work: Work, words: Mapping[str, int], starts: Mapping[str, int], arrays: Mapping[str, int]
) -> list[tuple[Written, Written]]:
    """The pairs of stores that may share a block, as two pieces of one array do."""
    stores, blocks = [], {}
    for pointer, itemsize, sweeps in work.written:
        known = [(sizes.evaluate(x.extent, words), sizes.evaluate(x.stride, words)) for x in sweeps]
        moves = [(extent - 1) * stride * itemsize for extent, stride in known]
        ends = (sum(min(move, 0) for move in moves), sum(max(move, 0) for move in moves))
        blocks[pointer] = [(starts[pointer] + end) // BLOCK_BYTES for end in ends]
        strided = (x._replace(stride=stride) for x, (_, stride) in zip(sweeps, known, strict=True))
        stores.append(Written(pointer, itemsize, tuple(strided)))
    return [
        (a, b)
        for a, b in itertools.permutations(stores, 2)
        if arrays[a.pointer] == arrays[b.pointer]
        and starts[a.pointer] < starts[b.pointer]
        and blocks[b.pointer][0] <= blocks[a.pointer][1]
        and blocks[a.pointer][0] <= blocks[b.pointer][1]
    ]


def _as_one(pairs: list[tuple[Written, Written]], starts: Mapping[str, int]) -> list[Written]:
    """Each pair as one store, with an axis from the first to the second that no core divides."""
    stores = {}
    for a, b in pairs:
        between = Sweep(2, (starts[b.pointer] - starts[a.pointer]) // a.itemsize, 0)
        sweeps = (*a.sweeps, between)
        stores[starts[a.pointer] % BLOCK_BYTES == 0, a.itemsize, sweeps] = a._replace(sweeps=sweeps)
    return list(stores.values())


def _waves(
    work: Work, words: Mapping[str, int], band: int, on_block: Mapping[str, bool], product: Product
) -> list[Tiling]:
    def positions(lanes: int) -> int:
        return math.prod(sizes.evaluate(n, {**words, "lanes": lanes}) for n in work.kept)

    def cut(lanes: int) -> cuts.Cut:
        known = {**words, "lanes": lanes}
        outputs = (_output(x, known, on_block.get(x.pointer, False)) for x in work.written)
        written = [output for output in outputs if all(axis.extent for axis in output.axes)]
        return cuts.choose(positions(lanes), written, product)

    reduced = [sizes.evaluate(n, words) for n in work.reduced]
    if work.blocked:
        share = ceil_divide(positions(1), _TILES_A_CORE * product.cores)
        lanes, steps = _fitted_shape(work, share, reduced, words)
        quantum, cores, waves = cut(lanes)
    else:
        quantum, cores, waves = cut(1)
        share = ceil_divide(ceil_divide(positions(1), quantum), cores * waves) * quantum
        lanes, steps = _fitted_shape(work, share, reduced, words)
    levels = max(math.prod(reduced), sizes.evaluate(work.nested, words), steps).bit_length()
    return [
        Tiling(lanes, steps, quantum, cores * waves, waves, wave, levels, band, words[WIDTH])
        for wave in range(waves)
    ]


def _output(written: Written, words: Mapping[str, int], on_block: bool) -> cuts.Output:
    axes = (cuts.Axis(*(sizes.evaluate(n, words) for n in sweep)) for sweep in written.sweeps)
    moving = [x._replace(stride=x.stride * written.itemsize) for x in axes if x.extent != 1]
    return cuts.Output(on_block, written.itemsize, sorted(moving, key=lambda x: abs(x.stride)))


def _fitted_shape(
    work: Work, share: int, reduced: list[int], words: Mapping[str, int]
) -> tuple[int, int]:
    """Lanes and steps for a core's share of the lanes, such that cached operands fit if any can."""

    def most(steps: int) -> int:
        return int(sizes.evaluate(work.most_lanes or 0, {**words, "steps": steps}))

    share = min(share, words[WIDTH])
    if not most(LEAST_STEPS):
        return _shape(work, share, reduced)
    lanes, steps = _shape(work, _even_tiles(share, most(LEAST_STEPS), 1), reduced)
    while steps > LEAST_STEPS and most(steps) < lanes:
        steps //= 2
    return lanes, steps


def _shape(work: Work, share: int, reduced: list[int]) -> tuple[int, int]:
    if work.arrangement == "flat":
        return _even_tiles(share, work.capacity, 1), 1
    *outer, length = reduced
    multiple = work.lane_multiple if work.arrangement == "columns" else 1
    lanes = _even_tiles(share, work.capacity // LEAST_STEPS, multiple)
    wanted = lanes if work.arrangement == "columns" or work.blocked else min(lanes, _ROWS_TOGETHER)
    steps = min(_power_above(length), _power_above(work.capacity // wanted + 1) // 2)
    steps = max(steps, LEAST_STEPS)
    most = work.capacity // steps
    if work.resident:

        def room(steps: int) -> int:
            return work.resident // max(math.prod(outer) * ceil_divide(length, steps) * steps, 1)

        if work.arrangement == "rows":  # fewer rows fit, so each may fill more of the tile
            while steps < length and 2 * steps * max(room(2 * steps), 1) <= work.capacity:
                steps *= 2
        while steps > LEAST_STEPS and room(steps) < multiple:
            steps //= 2
        most = max(min(work.capacity // steps, room(steps)), multiple)
    return _even_tiles(share, min(lanes, most), multiple), steps


def _even_tiles(count: int, most: int, multiple: int) -> int:
    """The least size that covers the count in as few tiles as `most` does."""
    tiles = ceil_divide(count, most // multiple * multiple)
    return ceil_divide(ceil_divide(count, tiles), multiple) * multiple


def _power_above(n: int) -> int:
    """The least power of two that is n or more."""
    return 1 << max(n - 1, 0).bit_length()
