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
    """The index is that of the tile's first element: at most a tile short of the true one."""

    def tile(self, states: Sequence[State]) -> State:
        (value,) = (MAX if self.largest else MIN).tile([state[:1] for state in states])
        return value, states[0][1]


def rough(fold: Node) -> Node:
    """A fold that only finds the tile with the answer; the fold itself if it has no such form."""
    reducer, role = fold.attr
    index = fold.args[-1]
    if not isinstance(reducer, ArgExtreme) or index.op != "position" or index.args:
        return fold
    return Node("reduce", fold.args, fold.dtype, (), (_Rough(reducer.largest), role))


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
