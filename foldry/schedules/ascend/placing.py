"""The loop tree of a tile program, for people to read.

Unlike a CPU's, it computes nothing outside the kept loops or between two reduced ones, and its
nested reductions share no loops.
"""

from collections.abc import Iterator, Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Store, stages
from foldry.compiler.ir.tree import Body, Fold, For, Let, Map, Note, Tasks, Tree, Update, Write
from foldry.core.dtypes import BOOL
from foldry.runtime.ascend.products import Product
from foldry.schedules.ascend import residency
from foldry.schedules.ascend.tiles import Pass
from foldry.schedules.verifying import verify


def build(tiled_pass: Pass, product: Product) -> Tree:
    nest, loops, _ = tiled_pass
    placer, tasks = _Placer(tiled_pass), tuple(loops.of(Role.KEPT))
    body = placer.tile_of_lanes(frozenset(level.axis for level in tasks))
    notes = tuple(_notes(tiled_pass, product))
    return verify(Tree(nest, loops.levels, (Tasks(tasks, loops.jammed, body),), notes=notes))


def _notes(tiled_pass: Pass, product: Product) -> Iterator[Note]:
    nest, loops, derived = tiled_pass
    yield Note(f"a tile holds up to {loops.tile} elements")
    held = {
        "resident in {} bytes": residency.resident(tiled_pass, product),
        "cached in {} bytes, as far as they fit": residency.cached(tiled_pass, product),
    }
    for text, staying in held.items():
        if operands := tuple(load.place.operand for load in staying.loads):
            yield Note(text.format(staying.nbytes), operands)
    if scalar := tuple(operand for operand in derived.scalar if operand in nest.used_operands):
        yield Note("moved by the scalar unit", scalar)
    if any(node.op is Op.REDUCE and node.role > Role.REDUCED for node in ir.walk(nest.values)):
        yield Note(f"a nested reduction has under 2 ** {derived.nested_levels} steps")


class _Placer:
    """In its methods, `axes` are the open loops and `known` is what has been computed there."""

    def __init__(self, tiled_pass: Pass) -> None:
        self.nest, self.loops, _ = tiled_pass

    def tile_of_lanes(self, axes: frozenset[int]) -> Body:
        body: Body = ()
        known: set[Node] = set()
        for folds in stages(self.nest.values):
            body += self._fold(folds, axes, known)
        if once := tuple(store for store in self.nest.stores if not store.per_element):
            body += self._write(once, axes, known)
        if mapped := tuple(store for store in self.nest.stores if store.per_element):
            body += self._hoist([store.value for store in mapped], axes, known)
            inside = self._write(mapped, axes.union(self.nest.of(Role.REDUCED)), set(known))
            body += (Map(mapped, self._loops(Role.REDUCED, inside)),)
        return body

    def _write(self, stores: tuple[Store, ...], axes: frozenset[int], known: set[Node]) -> Body:
        return *self._nested([store.value for store in stores], axes, known), Write(stores)

    def _fold(self, folds: Sequence[Node], axes: frozenset[int], known: set[Node]) -> Body:
        role, values = folds[0].role, [value for fold in folds for value in fold.args]
        shared = self._hoist(values, axes, known)
        nested = self._nested(values, axes.union(self.nest.of(role)), set(known))
        known.update(folds)
        body = self._loops(role, (*nested, Update(tuple(folds))))
        return *shared, Fold(tuple(folds), tuple(self.loops.of(role, self.loops.levels)), (), body)

    def _nested(self, roots: Sequence[Node], axes: frozenset[int], known: set[Node]) -> Body:
        body: Body = ()
        for node in ir.walk(roots, lambda node: node in known or node.op is Op.REDUCE):
            if node.op is Op.REDUCE and node not in known:
                body += self._fold([node], axes, known)
        return body

    def _hoist(self, roots: Sequence[Node], axes: frozenset[int], known: set[Node]) -> Body:
        def is_ready(node: Node) -> bool:  # A vector of bools cannot be repeated across a tile.
            is_movable = node.dtype != BOOL and node.op is not Op.REDUCE
            return is_movable and self.nest.free(node) <= axes

        nodes = ir.walk(roots, lambda node: node in known or is_ready(node))
        ready = tuple(node for node in nodes if is_ready(node) and node not in known)
        body = self._nested(ready, axes, known)
        known.update(ready)
        return *body, Let(ready)

    def _loops(self, role: int, body: Body) -> Body:
        for level in reversed(self.loops.of(role)):
            body = (For(level, self.loops.jammed, body),)
        return body
