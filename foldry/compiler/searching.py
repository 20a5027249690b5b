"""Folds that look for one element of a long row, and so need not treat all of the row alike.

for i: best = pick(best, (x[i], i))
for tile: near = pick(near, (max(x[tile]), tile.start));  for i in near.tile: best = pick(...)
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foldry.compiler import ir
from foldry.compiler.ir import Node
from foldry.compiler.kernel import Store, stages
from foldry.compiler.reducers import AND, MAX, MIN, OR, ArgExtreme, State
from foldry.dtypes import BOOL


@dataclass(frozen=True)
class _Rough(ArgExtreme):
    """The index is the tile's lowest, and so less than a tile short of the true one.

    Where nothing is masked and nothing beats the identity, it stays at the identity's.
    """

    masked: bool

    def tile(self, states: Sequence[State]) -> State:
        (value,) = (MAX if self.largest else MIN).tile([state[:1] for state in states])
        (index,) = MIN.tile([state[1:] for state in states]) if self.masked else states[0][1:]
        return value, index

    def absorb(self, running: State, states: Sequence[State]) -> State:
        return (self.combine if self.masked else self.earlier_or_better)(running, self.tile(states))


def position_of(fold: Node) -> Node | None:
    """The position that an arg-reduction takes for an element's index, unless that is masked."""
    index = fold.args[-1]
    if index.op == "select" and index.args[2].op == "const":
        index = index.args[1]
    is_plain = index.op == "position" and not index.args
    return index if is_plain and isinstance(fold.attr[0], ArgExtreme) else None


def rough(fold: Node) -> Node:
    """A fold that only finds the tile with the answer; the fold itself if it has no such form."""
    reducer, role = fold.attr
    if len(fold.args) != 2 or (position := position_of(fold)) is None:
        return fold
    rougher = _Rough(reducer.largest, masked=position is not fold.args[-1])
    return Node("reduce", fold.args, fold.dtype, (), (rougher, role))


def is_settled(fold: Node, best: Node) -> Node | None:
    """Whether no later element can change a fold of bools whose first field is `best` so far."""
    reducer, element = fold.attr[0], fold.args[0]
    if isinstance(reducer, ArgExtreme):  # which takes its bools as bytes
        reducer = MAX if reducer.largest else MIN
        element = element.args[0] if element.op == "cast" else element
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
    folds = (node for node in ir.walk(store.value for store in stores) if node.op == "reduce")
    return may_stop_early(stores) or any(rough(fold) is not fold for fold in folds)
