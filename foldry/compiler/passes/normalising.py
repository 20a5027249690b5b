"""Cheaper forms of `exp(x - max(x))` and of its share in the row's total, from their known range.

The exponent is never positive, so nothing need guard against overflow. The total lies between 1 and
the row's length, so its reciprocal is a normal number, and a product can stand for the division at
the cost of one more rounding. No other division is safe: `x / x.max()` must reach exactly 1.
"""

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.nest import Nest
from foldry.compiler.ir.reducers import MAX, SUM, Reducer


def use_ranges(nest: Nest) -> Nest:
    def rule(node: Node) -> Node:
        if node.op is Op.EXP and node.args[0].op is Op.SUB and _is_fold(MAX, *node.args[0].args):
            return ir.decay(node.args[0])
        if (
            node.op is Op.DIV
            and node.args[0].attr == ir.NEVER_POSITIVE
            and _is_fold(SUM, *node.args)
        ):
            return node.args[0] * (1 / node.args[1])
        return node

    return nest.rewritten(rule)


def _is_fold(reducer: Reducer, element: Node, result: Node) -> bool:
    if result.op is not Op.PART:
        return False
    (fold,) = result.args
    return (fold.reducer, fold.role) == (reducer, Role.REDUCED) and fold.args == (element,)
