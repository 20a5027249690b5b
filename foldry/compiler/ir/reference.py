"""Runs a graph in NumPy, one whole array at a time: the meaning that kernels are tested against."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.graph import Graph
from foldry.core import sizes
from foldry.core.dtypes import FLOAT32, FLOAT64, HALVES, DType, is_time
from foldry.core.sizes import Symbolic

_ELEMENTWISE: dict[Op, Callable[..., Any]] = {
    Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide, Op.NEG: np.negative,
    Op.MAX: np.maximum, Op.MIN: np.minimum, Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal,
    Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor, Op.NOT: np.invert,
    Op.SHL: np.left_shift, Op.SHR: np.right_shift, Op.SELECT: np.where, Op.RARE: np.where,
    Op.FALLBACK: np.where, Op.REM: np.fmod,
    Op.QUOT: lambda a, b: (a - np.fmod(a, b)) // b,
    Op.FMA: lambda a, b, c: a.astype(np.longdouble) * b + c,
    Op.ERF: np.vectorize(math.erf, otypes=[float]),
    Op.ERFC: np.vectorize(math.erfc, otypes=[float]),
    Op.CAST: lambda x: x,
}  # fmt: skip


def run(graph: Graph, inputs: Sequence[Any], *, wide: bool = False) -> list[Any]:
    """The graph's outputs for its flat inputs. `wide` computes float32 in float64 throughout."""
    arrays = [np.asarray(x) for x in (*inputs, *graph.captured)]
    named = {
        str(size): actual
        for expected, array in zip(graph.interface.inputs, arrays, strict=True)
        for size, actual in zip(expected.spec.shape, array.shape, strict=True)
        if isinstance(size, Symbolic)
    }
    values = iter(Evaluator(arrays, named, wide).evaluate(graph.roots, {}))
    results = []
    for output in graph.outputs:
        result = np.array(next(values))
        if len(output.parts) == 2:
            result = result.astype(np.result_type(result, np.complex64))
            result.imag = next(values)
        results.append(result.view(output.spec.dtype) if is_time(output.spec.dtype) else result)
    return results


def evaluate(roots: Sequence[Node], variables: Mapping[Node, Any]) -> list[Any]:
    """Elementwise expressions over variables, each bound to an array."""
    return Evaluator([], {}, wide=False).evaluate(roots, variables)


class Evaluator:
    def __init__(self, arrays: Sequence[Any], named: Mapping[str, int], wide: bool) -> None:
        self.arrays, self.named, self.wide = arrays, named, wide

    def evaluate(self, roots: Sequence[Node], known: Mapping[Node, Any]) -> list[Any]:
        values = dict(known)
        with np.errstate(all="ignore"):
            for node in ir.walk(roots):
                if node not in values:
                    value = self.compute(node, [values[arg] for arg in node.args])
                    values[node] = value if node.op is Op.REDUCE else self._typed(node, value)
        return [values[root] for root in roots]

    def held_as(self, dtype: DType) -> DType:
        return FLOAT64 if self.wide and dtype == FLOAT32 else dtype

    def _typed(self, node: Node, value: Any) -> Any:
        return np.asarray(value).astype(self.held_as(node.dtype), copy=False)

    def _size(self, size: sizes.Size) -> int:
        return int(sizes.evaluate(size, self.named))

    def compute(self, node: Node, args: list[Any]) -> Any:
        shape = tuple(map(self._size, node.shape))
        match node.op:
            case Op.INPUT:
                array = self.arrays[node.number]
                return (
                    (array.real, array.imag)[node.component] if array.dtype.kind == "c" else array
                )
            case Op.SCALAR:
                return self.arrays[node.number]
            case Op.CONST | Op.LITERAL:
                return ir.value_of(node)
            case Op.SIZE:
                return self._size(node.size)
            case Op.POSITION:
                spanned = [size if axis in node.axes else 1 for axis, size in enumerate(shape)]
                return np.broadcast_to(np.arange(math.prod(spanned)).reshape(spanned), shape)
            case Op.VIEW:
                if 0 in shape:
                    return np.empty(shape)
                grid = np.indices(shape, sparse=True)
                indices = tuple(
                    self._size(start) + (0 if axis is None else step * grid[axis])
                    for axis, start, step in node.sources
                )
                return np.broadcast_to(args[0][indices], shape)
            case Op.RESHAPE:
                return args[0].reshape(shape)
            case Op.GATHER:
                return args[0][tuple(args[1:])]
            case Op.CONCATENATE:
                return np.concatenate(args, node.axis)
            case Op.UPDATE:
                updated = args[0].copy()
                spans = ((self._size(x.start), self._size(x.stop), x.step) for x in node.region)
                updated[tuple(itertools.starmap(slice, spans))] = args[1]
                return updated
            case Op.REQUIRE:
                if self._size(node.margin) < 0:
                    raise node.failure.exception()
                return args[0]
            case Op.CHECK:
                if args[1].any():
                    raise node.failure.exception()
                return args[0]
            case Op.REDUCE:
                return self._reduce(node, args, shape)
            case Op.PART:
                return args[0][node.field]
            case Op.BITCAST:
                return args[0].astype(node.args[0].dtype).view(node.dtype)
            case Op.CAST if node.dtype in HALVES or args[0].dtype in HALVES:
                return args[0].astype(FLOAT64)
        name = node.name if node.op is Op.LIBM else node.op
        return (_ELEMENTWISE.get(name) or getattr(np, name))(*args)

    def _reduce(self, node: Node, fields: list[Any], shape: tuple[int, ...]) -> list[Any]:
        """Halve along the reduced axes, with nothing but the reducer's identity and combine."""
        reducer, axes = node.reducer, node.axes
        types = [field.dtype for field in node.args]
        a, b = ([ir.variable((side, i), t) for i, t in enumerate(types)] for side in "ab")
        combined = reducer.combine(tuple(a), tuple(b))
        count = math.prod(fields[0].shape[axis] for axis in axes)
        state = []
        for field, nothing in zip(fields, reducer.identity(types), strict=True):
            rows = np.full((1 << count.bit_length(), *shape), nothing, field.dtype)
            rows[:count] = np.moveaxis(field, axes, range(len(axes))).reshape(count, *shape)
            state.append(rows)
        while len(state[0]) > 1:
            halves = [rows[start::2] for start in (0, 1) for rows in state]
            merged = self.evaluate(combined, dict(zip(a + b, halves, strict=True)))
            state = [np.broadcast_to(rows, halves[0].shape) for rows in merged]
        return [rows[0] for rows in state]
