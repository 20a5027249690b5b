"""A quick reduction with a careful one behind it, which runs only for the rows that need it.

`fallback(doubt, careful, quick)` is `careful`. It is also `quick` wherever `doubt` is false, and
`doubt` may look at the careful folds' states: if any part of a row makes it false, all of it does.

    quick = sum(x[j] for j in row) / n
    if doubt(x[0]):
        for j in row:                              # a "refold"
            state = combine(state, x[j])
            if not doubt(state): break

Schedules are chosen for the quick form alone. A target that cannot branch takes the careful one.
"""

import dataclasses
from collections.abc import Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Place, stages
from foldry.compiler.ir.nest import PLACED, Nest


def careful_folds(fallback: Node) -> list[Node]:
    """Those of this fallback, and not those of the fallbacks that it reads."""
    nodes = ir.walk(fallback.args[:2], lambda node: node.op in (Op.FALLBACK, *ir.FOLDS))
    return [node for node in nodes if node.op in ir.FOLDS and node.reducer.careful]


def deferred(node: Node) -> Node:
    """A rewriting rule that takes a fallback's careful folds out of the kernel's stages."""
    if node.op is not Op.FALLBACK:
        return node
    refolds = {fold: _as(Op.REFOLD, fold) for fold in careful_folds(node)}
    return ir.substitute([node], refolds)[0]


def always_quick(roots: Sequence[Node]) -> tuple[Node, ...]:
    """What runs for ordinary data."""
    return ir.rewrite(roots, lambda node: node.args[2] if node.op is Op.FALLBACK else node)


def always_careful(roots: Sequence[Node]) -> tuple[Node, ...]:
    """The same values, without branches."""

    def rule(node: Node) -> Node:
        if node.op is Op.REFOLD:
            return _as(Op.REDUCE, node)
        return node.args[1] if node.op is Op.FALLBACK else node

    return ir.rewrite(roots, rule)


def of_stages(roots: Sequence[Node]) -> list[Node]:
    """The fallbacks over the reduced loops."""
    return [
        node
        for node in ir.walk(roots)
        if node.op is Op.FALLBACK and any(fold.role == Role.REDUCED for fold in careful_folds(node))
    ]


def after_stage(roots: Sequence[Node], number: int) -> list[Node]:
    """Those that become known with that stage, counted from 1."""
    return [node for node in of_stages(roots) if len(stages([node])) == number]


def set_apart(nest: Nest) -> Nest:
    """Give refolds their own operands, so that no pass shares their elements with the stages'.

    Those whose loops will be written out in full are better off sharing.
    """
    count = len(nest.operands)
    apart = dataclasses.replace(nest, operands=nest.operands * 2)

    def rule(fold: Node) -> Node:
        loops = nest.of(fold.role) if fold.op is Op.REFOLD else []
        if all(isinstance(nest.loops[loop].extent, int) for loop in loops):
            return fold
        copies: dict[Node, Node] = {}
        for node in ir.walk(fold.args, lambda node: apart.free(node).isdisjoint(loops)):
            if not apart.free(node).isdisjoint(loops):
                op, attr = Op.REFOLD if node.op is Op.REDUCE else node.op, node.attr
                if op in PLACED:
                    attr = Place(node.place.operand % count + count, node.place.offset)
                args = tuple(copies.get(arg, arg) for arg in node.args)
                copies[node] = Node(op, args, node.dtype, (), attr)
        return fold.with_args(copies.get(arg, arg) for arg in fold.args)

    result = apart.rewritten(rule)
    return nest if result.stores == nest.stores else result


def _as(op: Op, fold: Node) -> Node:
    return Node(op, fold.args, fold.dtype, fold.shape, fold.attr)
