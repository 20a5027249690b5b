"""Turns a division of every element by its row's total into a product, where that is safe.

In general it is not: the reciprocal can overflow or be subnormal, and `x / x.max()` must reach
exactly 1. But a sum of `exp(x - max(x))` lies between 1 and the row's length, and its terms are
already rounded, so the product costs one more rounding and nothing else.
"""

from foldry.compiler.ir import Node
from foldry.compiler.nest import Nest
from foldry.compiler.reducers import MAX, SUM, Reducer
from foldry.runtime.program import Role


def multiply_by_reciprocals(nest: Nest) -> Nest:
    def rule(node: Node) -> Node:
        if node.op != "div":
            return node
        term, total = node.args
        shifted = term.args[0] if term.op == "exp" else term
        bounded = term.op == "exp" and shifted.op == "sub" and _is_fold(MAX, *shifted.args)
        return term * (1 / total) if bounded and _is_fold(SUM, term, total) else node

    return nest.rewritten(rule)


def _is_fold(reducer: Reducer, element: Node, result: Node) -> bool:
    if result.op != "part":
        return False
    (fold,) = result.args
    return bool(fold.attr == (reducer, Role.REDUCED)) and fold.args == (element,)
