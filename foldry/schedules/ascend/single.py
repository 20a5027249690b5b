"""Takes float64 out of the float32 results for which the front end borrows it.

Those are the norms, and the degrees of freedom of a masked variance. Each rule matches the whole
expression, down to its rounding to float32, so float64 that a user asked for stays as it is.
A tile program cannot branch on data, so every fallback takes its careful form as well.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from foldry.compiler import ir
from foldry.compiler.elementary.floats import binade, format_of, leading
from foldry.compiler.ir import Node, Op, cast, graph, select
from foldry.compiler.ir.reducers import SUM, Reducer, State
from foldry.compiler.passes import fallbacks
from foldry.core.dtypes import FLOAT32, FLOAT64, INT64, DType

_MODERATE_LOG = 80  # a float32 with a logarithm of this size is finite and normal


def single(traced: graph.Graph) -> graph.Graph:
    def rule(node: Node) -> Node:
        if (wide := _source(node, FLOAT32, FLOAT64)) is None:
            return node
        return _euclidean(wide) or _p_norm(wide) or _freedom(wide) or node

    roots = iter(ir.rewrite(fallbacks.always_careful(traced.roots), rule))
    outputs = (out._replace(parts=tuple(next(roots) for _ in out.parts)) for out in traced.outputs)
    return replace(traced, outputs=tuple(outputs))


@dataclass(frozen=True)
class CompensatedSquares(Reducer):
    """State (unit, high, low) stands for (high + low) * unit ** 2, with unit a power of two.

    No square can overflow or underflow, and `low` gathers what the roundings of `high` lose.
    """

    def identity(self, types: Sequence[DType]) -> tuple[float, ...]:
        return 2.0**-126, 0, 0

    def lift(self, values: State, index: Node) -> State:
        (x,) = values
        return binade(x), *_square(x / binade(x))

    def combine(self, a: State, b: State) -> State:
        unit = ir.maximum(a[0], b[0])
        p, q = (ratio * ratio for ratio in (a[0] / unit, b[0] / unit))
        larger, smaller = ir.maximum(a[1] * p, b[1] * q), ir.minimum(a[1] * p, b[1] * q)
        high = larger + smaller
        return unit, high, (a[2] * p + b[2] * q) + (smaller - (high - larger))

    def finish(self, state: State, count: Node) -> State:
        """The square root, corrected by one step of Newton's method."""
        unit, high, low = state
        root = ir.apply(Op.SQRT, high)
        square, lost = _square(root)
        corrected = root + ((high - square) - lost + low) / (root + root)
        return (select((root > 0) & (root < math.inf), corrected, root) * unit,)


def _square(x: Node) -> tuple[Node, Node]:
    """The rounded square, and exactly what it lacks."""
    head, square = leading(x, format_of(x).precision // 2), x * x
    tail = x - head
    return square, (head * head - square) + head * (tail + tail) + tail * tail


def _source(node: Node, dtype: DType, source: DType) -> Node | None:
    """The operand, if the node is a cast between these types."""
    matches = node.op is Op.CAST and (node.dtype, node.args[0].dtype) == (dtype, source)
    return node.args[0] if matches else None


def _is_sum(node: Node) -> bool:
    return node.op is Op.PART and node.args[0].reducer == SUM


def _euclidean(root: Node) -> Node | None:
    if root.op is not Op.SQRT or not _is_sum(root.args[0]):
        return None
    (fold,) = root.args[0].args
    (term,) = fold.args
    squared = term.op is Op.MUL and term.args[0] is term.args[1]
    if not squared or (x := _source(term.args[0], FLOAT64, FLOAT32)) is None:
        return None
    reducer = CompensatedSquares()
    scaled = Node(Op.REDUCE, reducer.lift((x,), x), FLOAT32, fold.shape, (reducer, fold.role))
    return reducer.finish(graph.parts(scaled), x)[0]


def _p_norm(product: Node) -> Node | None:
    """total ** exponent * unit, where the total is a sum of powers of magnitudes over the unit."""
    if product.op is not Op.MUL or (unit := _source(product.args[1], FLOAT64, FLOAT32)) is None:
        return None
    power = product.args[0]
    inside = ir.walk([power], lambda node: node.dtype == FLOAT32)
    totals = [node for node in inside if node.dtype == FLOAT32]
    if len(totals) != 1 or not _is_sum(total := totals[0]):
        return None
    terms = ir.walk(total.args[0].args)
    if unit.op is not Op.SELECT or not any(n.op is Op.DIV and n.args[1] is unit for n in terms):
        return None
    wide = cast(total, FLOAT64)
    if power.op is Op.POW and power.args[0] is wide and not power.args[1].args:
        # The power may be out of range where the product is not. Then take it in quarters.
        exponent = cast(power.args[1], FLOAT32)
        far = abs(ir.apply(Op.LOG, total) * exponent) > _MODERATE_LOG
        part = ir.apply(Op.POW, total, select(far, exponent * 0.25, exponent))
        return select(far, unit * part * part * part * part, unit * part)
    narrow = {wide: total}  # a small constant exponent, decomposed into products and roots
    for node in ir.walk([power], narrow.__contains__):
        if node.op is Op.CONST:
            narrow[node] = ir.const(ir.value_of(node), FLOAT32)
        elif node.op in (Op.MUL, Op.DIV, Op.SQRT, Op.ABS, Op.EQ, Op.SELECT):
            args = [narrow[arg] for arg in node.args]
            narrow[node] = select(*args) if node.op is Op.SELECT else ir.apply(node.op, *args)
        elif node is not wide:
            return None
    return narrow[power] * unit


def _freedom(clipped: Node) -> Node | None:
    """max(count - ddof, 0). The host, which has float64, cuts the ddof into a whole and a rest."""
    if (
        clipped.op is not Op.MAX
        or not ir.is_const(clipped.args[1], 0)
        or clipped.args[0].op is not Op.SUB
    ):
        return None
    wide, ddof = clipped.args[0].args
    if (count := _source(wide, FLOAT64, INT64)) is None or not _is_sum(count):
        return None
    whole = cast(ddof + 0.5, INT64)
    return ir.maximum(cast(count - whole, FLOAT32) - cast(ddof - cast(whole, FLOAT64), FLOAT32), 0)
