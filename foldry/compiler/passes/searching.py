"""Folds that look for one element of a long row, and so need not treat all of the row alike.

for i: best = pick(best, (x[i], i))
for tile: near = pick(near, (max(x[tile]), tile.start));  for i in near.tile: best = pick(...)
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Store, stages
from foldry.compiler.ir.reducers import AND, MAX, MIN, OR, ArgExtreme, State
from foldry.core.dtypes import BOOL


@dataclass(frozen=True)
class _Rough(ArgExtreme):
    """The index is the tile's lowest, and so less than a tile short of the true one.

    Where nothing is masked and nothing beats the identity, it stays at the identity's.
    """

    masked: bool

    def tile(self, states: Sequence[State]) -> State:
        extreme, values = MAX if self.largest else MIN, [state[0] for state in states]
        value = ir.cast(extreme.tile([(_as_given(x),) for x in values])[0], values[0].dtype)
        (index,) = MIN.tile([state[1:] for state in states]) if self.masked else states[0][1:]
        return value, index

    def absorb(self, running: State, states: Sequence[State]) -> State:
        merge = self.combine if self.masked else self.earlier_or_better
        value, index = merge(running, self.tile(states))
        if _as_given(states[0][0]).dtype == BOOL and not self.masked:  # a lane changes only once
            index = ir.rare(~ir.equal(value, running[0]), index, running[1])
        return value, index


def _as_given(value: Node) -> Node:
    """An arg-reduction takes its bools as bytes."""
    return value.args[0] if value.op is Op.CAST and value.args[0].dtype == BOOL else value


def position_of(fold: Node) -> Node | None:
    """The position that an arg-reduction takes for an element's index, masked or not."""
    index = fold.args[-1]
    if index.op is Op.SELECT and index.args[2].op is Op.CONST:
        index = index.args[1]
    is_plain = index.op is Op.POSITION and not index.args
    return index if is_plain and isinstance(fold.reducer, ArgExtreme) else None


def rough(fold: Node) -> Node:
    """A fold that only finds the tile with the answer; the fold itself if it has no such form."""
    if len(fold.args) != 2 or (position := position_of(fold)) is None:
        return fold
    reducer = fold.reducer
    assert isinstance(reducer, ArgExtreme)
    rougher = _Rough(reducer.largest, masked=position is not fold.args[-1])
    return Node(Op.REDUCE, fold.args, fold.dtype, (), (rougher, fold.role))


def is_settled(fold: Node, best: Node) -> Node | None:
    """Whether no later element can change a fold of bools whose first field is `best` so far."""
    reducer, element = fold.reducer, fold.args[0]
    if isinstance(reducer, ArgExtreme):
        reducer, element = MAX if reducer.largest else MIN, _as_given(element)
    if element.dtype != BOOL or reducer not in (OR, MAX, AND, MIN):
        return None
    return ir.cast(best, BOOL) if reducer in (OR, MAX) else ~ir.cast(best, BOOL)


def may_stop_early(stores: Sequence[Store]) -> bool:
    """Whether the kernel's only pass over a row is one fold that can be settled."""
    folds = [fold for stage in stages(store.value for store in stores) for fold in stage]
    if len(folds) != 1 or any(store.per_element for store in stores):
        return False
    return is_settled(folds[0], folds[0].args[0]) is not None


def has_search(stores: Sequence[Store]) -> bool:
    folds = (node for node in ir.walk(store.value for store in stores) if node.op is Op.REDUCE)
    return may_stop_early(stores) or any(rough(fold) is not fold for fold in folds)
