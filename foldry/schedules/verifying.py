"""The verifier of loop trees: an emitter that walks one finds each value where it needs it."""

from collections.abc import Iterable

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.tree import Body, Fold, For, Let, Map, Prefetch, Tasks, Tree, Update, Write
from foldry.compiler.ir.verifying import verify_elements


def verify(tree: Tree) -> Tree:
    """Raises AssertionError, since only a fault in foldry can build a wrong tree."""
    verify_elements(tree.nest.values, [operand.dtype for operand in tree.nest.operands])
    written = _verify(tree, tree.body, frozenset(), set(), ())
    _check(sorted(map(id, written)) == sorted(map(id, tree.nest.stores)), "each store runs once")
    return tree


def _verify(
    tree: Tree, body: Body, axes: frozenset[int], finished: set[Node], running: tuple[Node, ...]
) -> list[object]:
    """Gives the stores that it meets. `axes` are open, and `running` folds are being updated."""
    nest, written = tree.nest, list[object]()

    def reads(values: Iterable[Node]) -> None:
        values = list(values)
        _check(all(nest.free(x) <= axes for x in values), "a value is inside all its loops")
        folds = {x for x in ir.walk(values, finished.__contains__) if x.op is Op.REDUCE}
        _check(folds <= finished, "a fold ends before its result is read")

    for statement in body:
        match statement:
            case Let():
                reads(statement.values)
            case Tasks() | For():
                levels = statement.levels if isinstance(statement, Tasks) else [statement.level]
                _check(axes.isdisjoint(x.axis for x in levels), "no axis is walked twice")
                inner = axes.union(level.axis for level in levels if not level.inner_step)
                written += _verify(tree, statement.body, inner, set(finished), running)
            case Fold():
                _verify(tree, statement.body, axes, set(finished), statement.folds)
                finished.update(statement.folds)
            case Update():
                _check(statement.folds == running, "only the innermost fold is updated")
                _check(axes.issuperset(nest.of(running[0].role)), "a fold visits all its loops")
                reads(value for fold in running for value in fold.args)
            case Map():
                written += _verify(tree, statement.body, axes, finished, ())
            case Write():
                reads(store.value for store in statement.stores)
                moves = (nest.moves(store.place.operand) for store in statement.stores)
                _check(all(each <= axes for each in moves), "a store is inside all its loops")
                written += statement.stores
            case Prefetch():
                moves = (nest.moves(place.operand) for place in statement.places)
                _check(all(each <= axes for each in moves), "a prefetch is inside all its loops")
    return written


def _check(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(f"the loop tree breaks the rule that {rule}")
