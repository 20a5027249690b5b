"""Merges dependent stages into one, for rows too long to read twice.

Each rule takes a sum that waits for an earlier stage and gives its value in terms of a state that
does not, so that both run in the same pass.
"""

import math

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.kernel import is_stage_result, stages
from foldry.compiler.ir.reducers import MAX, OR, SUM, LogSumExp, Moments, Reducer, State


def merge_stages(values: list[Node]) -> tuple[Node, ...]:
    tops: dict[Node, Node] = {}

    def rule(node: Node) -> Node:
        if not is_stage_result(node) or node.args[0].reducer != SUM:
            return node
        (term,) = node.args[0].args
        keep = None
        if term.op is Op.SELECT and ir.is_const(term.args[2], 0):
            keep, term, _ = term.args
        if node.dtype.kind != "f" or (keep is not None and stages([keep])):
            return node
        return _exponentials(term, keep, tops) or _squares(term, keep) or node

    return ir.substitute(ir.rewrite(values, rule), tops)


def _exponentials(term: Node, keep: Node | None, tops: dict[Node, Node]) -> Node | None:
    """sum(exp(x - c)) = total * exp(top - c), where c comes from max(x), which is top."""
    found = _centred(term.args[0], MAX, keep) if term.op is Op.EXP else None
    if found is None:
        return None
    x, centre, maximum = found
    top, total = _folded(LogSumExp(), x, keep)
    tops[maximum] = top
    rescaled = ir.select(top < math.inf, total, 1) * ir.apply(Op.EXP, top - centre)
    # A row with nothing kept sums to 0, though its top and its centre may both be -inf.
    return rescaled if keep is None else ir.select(_folded(OR, keep, None)[0], rescaled, 0)


def _squares(term: Node, keep: Node | None) -> Node | None:
    """sum((x - c) ** 2) = squares + count * (mean - c) ** 2, where c comes from sum(x)."""
    squared = term.op is Op.MUL and term.args[0] is term.args[1]
    found = _centred(term.args[0], SUM, keep) if squared else None
    if found is None:
        return None
    x, centre, _ = found
    count, pivot, offset, squares = _folded(Moments(), x, keep)
    gap = (pivot - centre) + offset
    return ir.select(count > 0, ir.fma(count * gap, gap, squares), 0)


def _centred(node: Node, reducer: Reducer, keep: Node | None) -> tuple[Node, Node, Node] | None:
    """(x, c, r) if the node is x - c, and c is one value a row that comes from r = reducer(x)."""
    if node.op is not Op.SUB:
        return None
    x, centre = node.args
    (result,) = _folded(reducer, x, keep)
    sources = ir.walk([centre], lambda node: node.op is Op.PART)
    per_row = all(is_stage_result(n) for n in sources if n.op in (Op.PART, Op.LOAD, Op.POSITION))
    return (x, centre, result) if per_row and result in sources else None


def _folded(reducer: Reducer, x: Node, keep: Node | None) -> State:
    state = reducer.lift((x,), x)
    fields = state if keep is None else reducer.mask(keep, state)
    return graph.parts(Node(Op.REDUCE, fields, fields[0].dtype, (), (reducer, int(Role.REDUCED))))
