"""The simulator's counts without its data: all the trips of a loop are counted at once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldry.abi import tile_program as tiles
from foldry.abi.tile_program import CORE, Op, Pointer, Region, Span, TileProgram
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.runtime.ascend.counts import Charge, Counts, charge
from foldry.runtime.ascend.products import Product

# The counts are exact while no loop runs more often than this in a launch. Past it, evenly spaced
# trips stand in for their neighbours, so that the cost of counting stops growing.
EXACT_TRIPS = 2**13


def launch(
    program: TileProgram,
    product: Product,
    cores: int,
    arguments: Mapping[str, Any],
    arrays: Mapping[str, int],
) -> Counts:
    """`arrays` numbers the array of each pointer."""
    counts = Counts(product, program, dict(arguments), work=[0] * cores)
    trips = _Trips({**arguments, CORE: np.arange(cores)}, np.ones(cores, np.int64))
    _count(program.body, trips, counts, arrays)
    return counts


class _Trips:
    """The times that a block runs: the names' values in each, and how many it stands for."""

    def __init__(self, names: dict[str, Any], times: NDArray[np.int64]) -> None:
        self.names, self.times = names, times

    def value(self, size: Size) -> NDArray[np.int64]:
        return np.broadcast_to(sizes.evaluate(size, self.names, np.maximum), self.times.shape)

    def picked(self, which: NDArray[Any], times: Any = 1, **more: Any) -> "_Trips":
        names = {n: x[which] if isinstance(x, np.ndarray) else x for n, x in self.names.items()}
        return _Trips(names | more, self.times[which] * times)

    def inside(self, statement: tiles.For | tiles.ForBits | tiles.When) -> "_Trips":
        if isinstance(statement, tiles.When):
            return self.picked(self.value(statement.positive) > 0)
        if isinstance(statement, tiles.For):
            return self._looped(statement)
        bits = self.value(statement.number) & ~self.value(statement.without)
        which, place = np.nonzero(bits[:, None] >> np.arange(self.names["levels"]) & 1)
        return self.picked(which, 1, **{statement.place: place, statement.weight: 1 << place})

    def _looped(self, loop: tiles.For) -> "_Trips":
        start, stop, step = map(self.value, (loop.start, loop.stop, loop.step))
        trips = np.maximum(-((start - stop) // step), 0)
        taken = trips
        if trips.sum() > EXACT_TRIPS:
            taken = np.minimum(trips, max(EXACT_TRIPS // len(trips), 3))
        which = np.repeat(np.arange(len(trips)), taken)
        sample = np.arange(len(which)) - (taken.cumsum() - taken)[which]
        # The first trip and the last are unlike the rest, so each stands only for itself.
        total, between = trips[which], np.maximum(taken[which] - 2, 1)
        this, following = (
            np.clip(1 + (n - 1) * np.maximum(total - 2, 1) // between, 0, total)
            for n in (sample, sample + 1)
        )
        following[sample + 1 == taken[which]] = trips[trips > 0]
        counter = start[which] + (this + following - 1) // 2 * step[which]
        return self.picked(which, following - this, **{loop.counter: counter})


def _count(
    body: Sequence[tiles.Statement], trips: _Trips, counts: Counts, arrays: Mapping[str, int]
) -> None:
    runs = int(trips.times.sum())
    if not runs:
        return
    charges: Counter[tuple[Charge, Size, Size]] = Counter()
    for statement in body:
        if isinstance(statement, tiles.Let):
            trips.names[statement.name] = trips.value(statement.size)
        elif isinstance(statement, Op):
            counts.instructions[statement.instruction] += runs
            cost = charge(statement, counts.program.buffers)
            rows, columns = _shape((*statement.ins, statement.out)[cost.operand])
            charges[cost, rows, columns] += 1
            for moved, place in (counts.loaded, statement.ins[0]), (counts.stored, statement.out):
                if isinstance(place, Region | Pointer):
                    elements = int(trips.value(rows) * trips.value(columns) @ trips.times)
                    moved[arrays[place[0]]] += elements * place.dtype.itemsize
        elif not isinstance(statement, tiles.Alloc):
            _count(statement.body, trips.inside(statement), counts, arrays)
    work = np.array(counts.work)
    for (cost, rows, columns), ops in charges.items():
        each = cost.work(trips.value(rows), trips.value(columns))
        np.add.at(work, trips.names[CORE], each * ops * trips.times)
    counts.work = work.tolist()


def _shape(operand: Any) -> tuple[Size, Size]:
    return (1, operand.length) if isinstance(operand, Span) else (operand.rows, operand.columns)
