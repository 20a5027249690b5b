"""The exact results of a graph, each with the error that the accuracy contract allows it.

The graph runs in extended precision, and a bound travels beside every value: what the operands'
errors can do to it, plus its own rounding. So cancellation widens a bound only where it happens,
and whatever needs no rounding (copies, maxima, indices, integers) must be matched exactly.
"""

import functools
import itertools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Op, composites, reference
from foldry.compiler.ir.reducers import PRODUCT, ArgExtreme
from foldry.compiler.ir.scaled import FlushedProduct
from foldry.compiler.passes import fallbacks
from foldry.core import dtypes, trees

FLOAT32_SUM_ERROR = 2e-6  # of the sum of magnitudes
FUNCTION_ULPS = 4

_MOVES = (Op.VIEW, Op.RESHAPE, Op.GATHER)
_NEVER_UNDERFLOW = (Op.ADD, Op.SUB, Op.NEG, Op.ABS, Op.MAX, Op.MIN, Op.SELECT, Op.RARE, Op.COPYSIGN)
_NEVER_ROUND = (Op.NEG, Op.ABS, Op.MAX, Op.MIN, Op.SELECT, Op.RARE, Op.COPYSIGN, Op.PART)


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray  # infinite where rounding may have changed a decision


class _Oracle(reference.Evaluator):
    def __init__(self, arrays, precise):
        super().__init__(arrays, {}, wide=True)
        self.precise = np.dtype(precise)

    def held_as(self, dtype):
        return self.precise if dtype in dtypes.FLOATS else dtype

    def bounded(self, node, args):
        if node.op is Op.REDUCE:
            return self._fold(node, args)
        if node.op is Op.PART:
            return args[0][node.field]
        values = [arg.value for arg in args]
        value = self._value(node, values)
        if node.op in (Op.REQUIRE, Op.CHECK):
            return args[0]
        if node.op in _MOVES:
            error = self.compute(node, [args[0].error, *values[1:]])
            unsure = functools.reduce(np.add, (index.error for index in args[1:]), 0)
            return Bounded(value, np.asarray(error + unsure))
        if node.op in composites.PIECEWISE:
            errors = [
                np.broadcast_to(arg.error, arg.value.shape).astype(self.precise) for arg in args
            ]
            return Bounded(value, self.compute(node, errors))
        error = self._carried(node, args, value)
        if node.op in (Op.SELECT, Op.RARE) and args[0].error.any():
            error = error + np.where(args[0].error > 0, args[1].error + args[2].error, 0)
        elif node.op in (Op.SELECT, Op.RARE):
            error = np.where(values[0], args[1].error, args[2].error)
        if node.dtype not in dtypes.FLOATS:
            return Bounded(value, np.where(error > 0, np.inf, 0))
        if args and node.op not in _NEVER_ROUND:
            error = error + _rounding(node, value, error)
        return _in_range(value, error, node.dtype)

    def _value(self, node, values):
        value = values[0] if node.op is Op.CAST else self.compute(node, values)
        return np.asarray(value).astype(self.held_as(node.dtype))

    def _carried(self, node, args, value):
        """How far the result moves when the operands are off by their errors."""
        worst = np.zeros(value.shape, self.precise)
        if not any(arg.error.any() for arg in args):
            return worst
        # Most functions turn or jump only at zero, and an equality at its other operand.
        turns = [arg.value for arg in args[::-1]] if node.op is Op.EQ else [0] * len(args)
        for moved in itertools.product(*map(_nearby, args, turns)):
            worst = np.maximum(worst, _distance(self._value(node, list(moved)), value))
        if node.op in (Op.SIN, Op.COS, Op.TAN):
            worst = np.where(args[0].error > 0.01, np.inf, worst)  # it may have turned in between
        for x, error in args:
            if x.dtype != bool and node.op not in (Op.SELECT, Op.RARE):
                worst = np.where(error == np.inf, np.inf, worst)
        return worst

    def _fold(self, node, fields):
        reducer, axes = node.reducer, node.axes
        state = self.compute(node, [field.value for field in fields])
        count = math.prod(fields[0].value.shape[axis] for axis in axes)

        def total(x):
            return np.sum(x, axes, keepdims=True)

        def worst(x):
            return np.max(x, axes, keepdims=True, initial=0)

        if isinstance(reducer, ArgExtreme):  # a field ranks what ties before it
            results, rivals, unsure = [], True, False
            for value, (x, error) in zip(state, fields, strict=True):
                slack = worst(error)
                results.append(Bounded(value, np.where(unsure, np.inf, slack)))
                rivals = rivals & (_distance(x, value) <= error + slack)
                unsure = unsure | (slack > 0) & (total(rivals) > 1)
            return results
        a, b = (
            tuple(ir.variable((side, n), x.dtype) for n, x in enumerate(node.args)) for side in "ab"
        )
        results = []
        for value, field, (x, error) in zip(state, reducer.combine(a, b), fields, strict=True):
            steps = ir.walk([field])
            sources = {step.name[1] for step in steps if step.op is Op.VARIABLE}
            if all(step.op in (Op.VARIABLE, Op.MAX, Op.MIN) for step in steps):
                errors = (worst(fields[n].error) for n in sources)
                results.append(Bounded(value, functools.reduce(np.maximum, errors)))
                continue
            carried = sum(total(fields[n].error) for n in sources)
            if field.dtype not in dtypes.FLOATS:
                results.append(Bounded(value, np.where(carried > 0, np.inf, 0)))
                continue
            eps = np.finfo(field.dtype).eps
            if reducer == PRODUCT:
                upper = np.prod(abs(x) + error, axes, keepdims=True)
                own = upper - abs(value) + count * eps * upper + np.finfo(field.dtype).tiny
            else:
                rate = FLOAT32_SUM_ERROR if field.dtype == np.float32 else (17 + count / 32) * eps
                own = carried + rate * np.maximum(total(abs(x) + error), abs(value))
            own = np.where(np.isfinite(value), own, np.where(carried < np.inf, 0, np.inf))
            results.append(_in_range(value, own, field.dtype))
        return results


def _nearby(operand, turn):
    x, error = operand
    if not error.any():
        return [x]
    if x.dtype.kind != "f":
        return [x, np.where(error > 0, ~x, x)]
    return [x - error, x + error, np.where(abs(x - turn) < error, turn, x)]


def _distance(a, b):
    same = (a == b) | ((a != a) & (b != b))
    gap = abs(a - b) if a.dtype.kind == "f" else np.inf
    return np.where(same, 0, np.where(gap == gap, gap, np.inf))


def _rounding(node, value, carried):
    info = ml_dtypes.finfo(node.dtype)
    is_function = node.op in ir.FUNCTIONS or node.op is Op.LIBM
    ulps = FUNCTION_ULPS + 0.5 if is_function else 0.501
    error = ulps * float(info.eps) * (abs(value) + carried)
    if node.op not in _NEVER_UNDERFLOW:
        error = error + math.ceil(ulps) * float(info.smallest_subnormal)
    exact = (carried == 0) & (value.astype(node.dtype).astype(value.dtype) == value)
    return np.where(~np.isfinite(value) | (exact & ((value == 0) | (not is_function))), 0, error)


def _in_range(value, error, dtype):
    """Overflow as the real type would, and leave the result open where that is a close call."""
    top = float(ml_dtypes.finfo(dtype).max)
    if not (np.isfinite(value) & (abs(value) + error > top)).any():
        return Bounded(value, error)
    over = abs(value) - error > top
    error = np.where(over, 0, np.where(abs(value) + error > top, np.inf, error))
    return Bounded(np.where(over, np.copysign(np.inf, value), value), error)


def _unflushed(node):
    """Extended precision has the range that a real product's fallback makes up for."""
    if node.op is Op.REDUCE and node.reducer == FlushedProduct() and len(node.args) == 1:
        return ir.Node(Op.REDUCE, node.args, node.dtype, node.shape, (PRODUCT, node.axes))
    return node


def expect(graph, inputs):
    """A `Bounded` for each real part of each output. The graph must have no named sizes."""
    roots = ir.rewrite(fallbacks.always_quick(graph.roots), _unflushed)
    nodes = ir.walk(roots)
    precise = np.longdouble if any(node.dtype == np.float64 for node in nodes) else np.float64
    oracle = _Oracle([np.asarray(x) for x in (*inputs, *graph.captured)], precise)
    known = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            known[node] = oracle.bounded(node, [known[arg] for arg in node.args])
    return [known[root] for root in roots]


def assert_within_bounds(graph, inputs, results, label="result"):
    """`results` are arrays or NumPy scalars, flat or nested as the function returned them."""
    arrays, _ = trees.flatten(results, lambda x: isinstance(x, np.ndarray | np.generic))
    assert len(arrays) == len(graph.outputs), f"{label}: {len(arrays)} results"
    expected = iter(expect(graph, inputs))
    for number, (array, output) in enumerate(zip(arrays, graph.outputs, strict=True)):
        found = (array.dtype, array.shape)
        assert found == (output.spec.dtype, output.spec.shape), f"{label}[{number}] is {found}"
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            value, error = np.broadcast_arrays(*next(expected))
            actual = np.asarray(part).astype(value.dtype)
            with np.errstate(all="ignore"):
                wrong = np.argwhere(~(_distance(actual, value) <= error))
            if len(wrong):
                at = tuple(wrong[0].tolist())
                raise AssertionError(
                    f"{label}[{number}]: {len(wrong)} of {value.size} values are wrong; at {at} "
                    f"it is {actual[at]}, not {value[at]} within {float(error[at]):.3g}"
                )
