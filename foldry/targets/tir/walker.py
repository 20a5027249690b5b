"""Walks a loop tree. What is here is the same on a CPU and on a GPU."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from foldry.compiler.ir import Node, tree
from foldry.compiler.ir.kernel import Store
from foldry.compiler.ir.reducers import State
from foldry.compiler.ir.tree import Body, Kind, Level, Tree
from foldry.core.dtypes import INT64, DType
from foldry.core.sizes import Size
from foldry.targets.tir.accumulator import Accumulator
from foldry.targets.tir.code import Code, Value
from foldry.targets.tir.emitter import Emitter

# For each axis, where the copies of its unrolled loops lie from its counter.
Offsets: TypeAlias = Mapping[int, Sequence[Size]]
Shift: TypeAlias = Mapping[int, Size]  # It is one of their combinations.


class Walker(Emitter):
    """A statement is emitted once for all the `offsets`, so that its copies share instructions."""

    def __init__(
        self, loops: Tree, code: Code, words: Mapping[str, Value], index_type: DType = INT64
    ) -> None:
        super().__init__(loops.nest, code, words, index_type)
        self.jammed = [x for x in loops.levels if x.kind not in (Kind.TASK, Kind.SERIAL)]
        self.offsets: Offsets = {}
        self.accumulators: Sequence[Accumulator] = ()  # of the innermost fold

    def walk(self, body: Body) -> None:
        emitters: dict[type, Callable[[Any], None]] = {
            tree.Let: self.let,
            tree.Tasks: self.tasks,
            tree.For: self.loop,
            tree.Fold: self.fold,
            tree.Update: self.update,
            tree.Map: self.map,
            tree.Write: self.write,
            tree.Prefetch: self.prefetch,
        }
        for statement in body:
            emitters[type(statement)](statement)

    def let(self, statement: tree.Let) -> None:
        self.evaluate(self.copies(statement.values))

    @abstractmethod
    def tasks(self, statement: tree.Tasks) -> None: ...

    @abstractmethod
    def loop(self, statement: tree.For) -> None: ...

    @abstractmethod
    def fold(self, statement: tree.Fold) -> None:
        """Runs the copies of the folds, and must `finish` each."""

    @abstractmethod
    def update(self, statement: tree.Update) -> None: ...

    @abstractmethod
    def map(self, statement: tree.Map) -> None: ...

    @abstractmethod
    def write(self, statement: tree.Write) -> None: ...

    def prefetch(self, statement: tree.Prefetch) -> None:
        """It is a hint, which a target need not pass on."""

    @contextlib.contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        yield
        vars(self).update(before)

    def unrolled(self, levels: Iterable[Level], *kinds: Kind) -> Offsets:
        """The offsets within those of the levels that are of these kinds."""
        offsets = self.offsets
        for level in levels:
            if level.kind in kinds:
                offsets = spread(offsets, level.axis, [n * level.step for n in range(level.trips)])
        return offsets

    def copies(self, roots: Sequence[Node], offsets: Offsets | None = None) -> list[Node]:
        """The distinct ones."""
        each = (
            self.shifted(roots, x) for x in shifts(self.offsets if offsets is None else offsets)
        )
        return list(dict.fromkeys(itertools.chain(*each)))

    def shifted(self, roots: Sequence[Node], shift: Shift) -> State:
        for axis, steps in shift.items():
            roots = self.nest.shifted(roots, axis, steps)
        return tuple(roots)

    def shifted_stores(self, stores: Sequence[Store], offsets: Offsets) -> list[Store]:
        copies: list[Store] = []
        for shift in shifts(offsets):
            moved = stores
            for axis, steps in shift.items():
                moved = self.nest.shifted_stores(moved, axis, steps)
            copies += moved
        return copies

    def of_role(self, role: int, wanted: bool = True) -> Offsets:
        """The offsets along the axes of that role, or along all the others."""
        loops = self.nest.loops
        return {n: steps for n, steps in self.offsets.items() if (loops[n].role == role) == wanted}

    def tile(self, accumulator: Accumulator) -> list[State]:
        """The states of the elements that one update adds."""
        reducer, offsets = accumulator.reducer, self.of_role(accumulator.fold.role)
        states = [self.shifted(accumulator.element, shift) for shift in shifts(offsets)]
        lengths = [len(steps) for steps in offsets.values() if len(steps) > 1]
        if len(lengths) > 1 and reducer.selects:  # Its `tile` may count on indices that rise.
            starts = range(0, len(states), lengths[-1])
            return [reducer.tile(states[start : start + lengths[-1]]) for start in starts]
        return states


def spread(offsets: Offsets, axis: int, steps: Sequence[Size]) -> Offsets:
    """With a copy at each of those steps for every one that there was. That axis varies fastest."""
    others = {n: each for n, each in offsets.items() if n != axis}
    return others | {axis: [start + step for start in offsets.get(axis, [0]) for step in steps]}


def shifts(offsets: Offsets) -> list[Shift]:
    return [
        dict(zip(offsets, steps, strict=True)) for steps in itertools.product(*offsets.values())
    ]
