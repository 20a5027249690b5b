"""Checks that a graph, a kernel or a nest is well formed, against one table of the operations.

A fault in the front end or in a pass is then named where it arises, and does not show up later as
wrong code.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from foldry.abi.program import Failure, Input, Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.graph import Graph, Source
from foldry.compiler.ir.kernel import Kernel, Place
from foldry.compiler.ir.reducers import Reducer
from foldry.compiler.ir.regions import Span
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BOOL, HALVES, INT32, INT64, DType
from foldry.core.sizes import Shape, Symbolic

# An axis or a size that a user gave may be one of NumPy's integers.
_INTEGER = int | np.integer
_SIZE = _INTEGER | Symbolic


class VerificationError(RuntimeError):
    """The IR breaks one of its own rules. That is a fault in foldry."""


class Level(Enum):
    GRAPH = "graph"
    KERNEL = "kernel"
    NEST = "nest"


class _Scope(NamedTuple):
    """What the leaves may refer to."""

    inputs: Sequence[Input] = ()
    operands: Sequence[DType] = ()
    params: Sequence[DType] | None = None  # None takes any.


class _Signature(NamedTuple):
    """Each test may count on those before it."""

    levels: tuple[Level, ...]
    arity: range
    attribute: Callable[[Node, _Scope], bool]
    types: Callable[[Node, _Scope], bool]
    shape: Callable[[Node], bool] = lambda node: not node.shape  # It applies in graphs.


def verify_graph(graph: Graph) -> None:
    _verify(graph.roots, Level.GRAPH, _Scope(inputs=graph.interface.inputs))
    for number, (spec, parts) in enumerate(graph.outputs):
        if not _holds(spec.shape, spec.dtype, parts):
            raise VerificationError(f"result {number} of a graph is not a {spec}: {parts}")


def verify_kernel(kernel: Kernel) -> None:
    verify_elements(kernel.values, kernel.operands, kernel.params, Level.KERNEL)
    for (operand, _), value, _ in kernel.stores:
        if not _is_index(operand, kernel.operands) or kernel.operands[operand] != value.dtype:
            raise VerificationError(f"a kernel stores {value} to operand {operand} of another type")


def verify_elements(
    roots: Iterable[Node],
    operands: Sequence[DType],
    params: Sequence[DType] | None = None,
    level: Level = Level.NEST,
) -> None:
    """Check expressions for single elements, given the types of the operands that they read."""
    _verify(roots, level, _Scope(operands=operands, params=params))


def _verify(roots: Iterable[Node], level: Level, scope: _Scope) -> None:
    signatures, is_graph = _TABLES[level], level is Level.GRAPH
    for node in ir.walk(roots):
        signature = signatures.get(node.op) if type(node.op) is Op else None
        if signature is None:
            fault = "is not allowed there"
        elif len(node.args) not in signature.arity:
            fault = "has the wrong number of operands"
        elif not signature.attribute(node, scope):
            fault = f"has a wrong attribute, {node.attr!r}"
        elif not signature.types(node, scope):
            fault = "has the wrong types"
        elif not (signature.shape(node) if is_graph else not node.shape):
            fault = "has the wrong shape"
        else:
            continue
        raise VerificationError(f"in a {level.value}, {node} of {list(node.args)} {fault}")


def _holds(shape: Shape, dtype: DType, parts: Sequence[Node]) -> bool:
    component = dtypes.component(dtype)
    expected = [(shape, component)] * (dtype.itemsize // component.itemsize)
    return [(part.shape, part.dtype) for part in parts] == expected


def _is_index(number: Any, items: Sequence[Any]) -> bool:
    return isinstance(number, _INTEGER) and bool(0 <= number < len(items))


def _is_pair(x: Any, first: Any, second: Any) -> bool:
    return type(x) is tuple and len(x) == 2 and isinstance(x[0], first) and isinstance(x[1], second)


# These test attributes.


def _none(node: Node, _: _Scope) -> bool:
    return node.attr is None


def _of(kind: Any) -> Callable[[Node, _Scope], bool]:
    return lambda node, _: isinstance(node.attr, kind)


def _bits(node: Node, _: _Scope) -> bool:
    return isinstance(node.bits, bytes) and len(node.bits) == node.dtype.itemsize


def _are_axes(axes: Any, shape: Shape) -> bool:
    is_valid = isinstance(axes, tuple) and all(_is_index(axis, shape) for axis in axes)
    return is_valid and len(set(axes)) == len(axes)


def _names_array(node: Node, scope: _Scope) -> bool:
    if not _is_pair(node.attr, int, int) or not _is_index(node.number, scope.inputs):
        return False
    _, spec, by_value = scope.inputs[node.number]
    return not by_value and 0 <= node.component <= (spec.dtype.kind == "c")


def _names_scalar(node: Node, scope: _Scope) -> bool:
    return _is_index(node.number, scope.inputs) and scope.inputs[node.number].by_value


def _names_param(node: Node, scope: _Scope) -> bool:
    known = scope.params
    return isinstance(node.number, int) if known is None else _is_index(node.number, known)


def _names_place(node: Node, scope: _Scope) -> bool:
    return isinstance(node.place, Place) and _is_index(node.place.operand, scope.operands)


def _names_sources(node: Node, _: _Scope) -> bool:
    return (
        isinstance(node.sources, tuple)
        and len(node.sources) == len(node.args[0].shape)
        and all(isinstance(source, Source) for source in node.sources)
        and all(axis is None or _is_index(axis, node.shape) for axis, _, _ in node.sources)
    )


def _names_axes(node: Node, _: _Scope) -> bool:
    return _is_pair(node.attr, Reducer, tuple) and _are_axes(node.axes, node.shape)


def _names_axis(node: Node, _: _Scope) -> bool:
    return _is_index(node.axis, node.shape)


def _names_region(node: Node, _: _Scope) -> bool:
    """Named bounds are left to the graph's requirements."""
    region = node.region
    if not isinstance(region, tuple) or [type(x) for x in region] != [Span] * len(node.shape):
        return False
    margins = ((x.start, x.step - 1, n - x.stop) for x, n in zip(region, node.shape, strict=True))
    return all(isinstance(x, Symbolic) or x >= 0 for each in margins for x in each)


def _names_role(node: Node, _: _Scope) -> bool:
    return _is_pair(node.attr, Reducer, int) and node.role >= Role.REDUCED


def _names_field(node: Node, _: _Scope) -> bool:
    return node.args[0].op in ir.FOLDS and _is_index(node.field, node.args[0].args)


# These test types.


def _any_type(node: Node, _: _Scope) -> bool:
    return True


def _int64(node: Node, _: _Scope) -> bool:
    return node.dtype == INT64


def _as_first(node: Node, _: _Scope) -> bool:
    return node.dtype == node.args[0].dtype


def _are(nodes: Sequence[Node], dtype: DType) -> bool:
    return all([node.dtype == dtype for node in nodes])  # noqa: C419  (A list is faster.)


def _as_all(node: Node, _: _Scope) -> bool:
    return _are(node.args, node.dtype)


def _uniform(kinds: str) -> Callable[[Node, _Scope], bool]:
    def test(node: Node, _: _Scope) -> bool:
        return _is_computable(node.dtype, kinds) and _are(node.args, node.dtype)

    return test


def _is_computable(dtype: DType, kinds: str = "biuf") -> bool:
    return dtype.kind in kinds and dtype not in HALVES


def _compares(node: Node, _: _Scope) -> bool:
    a, b = node.args
    return node.dtype == BOOL and a.dtype == b.dtype and _is_computable(a.dtype)


def _selects(node: Node, _: _Scope) -> bool:
    return node.args[0].dtype == BOOL and _are(node.args[1:], node.dtype)


def _casts(node: Node, _: _Scope) -> bool:
    return all(
        dtype in HALVES or _is_computable(dtype) for dtype in (node.dtype, node.args[0].dtype)
    )


def _keeps_bits(node: Node, _: _Scope) -> bool:
    return node.dtype.itemsize == node.args[0].dtype.itemsize


def _as_input(node: Node, scope: _Scope) -> bool:
    return node.dtype == dtypes.component(scope.inputs[node.number].spec.dtype)


def _as_param(node: Node, scope: _Scope) -> bool:
    return scope.params is None or node.dtype == scope.params[node.number]


def _as_operand(node: Node, scope: _Scope) -> bool:
    return node.dtype == scope.operands[node.place.operand]


def _as_field(node: Node, _: _Scope) -> bool:
    return node.dtype == node.args[0].args[node.field].dtype


def _gathers(node: Node, scope: _Scope) -> bool:
    return _as_first(node, scope) and _are(node.args[1:], INT64)


def _loads(node: Node, scope: _Scope) -> bool:
    return _as_operand(node, scope) and _are(node.args, INT64)


def _counts(node: Node, _: _Scope) -> bool:
    return node.dtype in (INT32, INT64) and _are(node.args, INT64)


def _keeps(node: Node, scope: _Scope) -> bool:
    return _as_operand(node, scope) and _as_first(node, scope)


def _checks(node: Node, scope: _Scope) -> bool:
    return _as_first(node, scope) and node.args[1].dtype == BOOL


# These test shapes.


def _any_shape(node: Node) -> bool:
    return True


def _is_broadcast(shape: Shape, nodes: Sequence[Node]) -> bool:
    try:
        return shape == ir.broadcast_shapes(*[node.shape for node in nodes] or [()])
    except ValueError:
        return False


def _broadcast(node: Node) -> bool:
    return _is_broadcast(node.shape, node.args)


def _same_shape(node: Node) -> bool:
    return node.shape == node.args[0].shape


def _reduced_shape(node: Node) -> bool:
    shape = node.args[0].shape
    kept = tuple(1 if axis in node.axes else size for axis, size in enumerate(shape))
    return node.shape == kept and all(field.shape == shape for field in node.args)


def _gathered_shape(node: Node) -> bool:
    source, *indices = node.args
    return len(indices) == len(source.shape) and _is_broadcast(node.shape, indices)


def _joined_shape(node: Node) -> bool:
    axis = node.axis
    others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in (node, *node.args)}
    return len(others) == 1 and sum(x.shape[axis] for x in node.args) == node.shape[axis]


def _updated_shape(node: Node) -> bool:
    given = node.args[1].shape
    fits = all(size in (1, span.length) for size, span in zip(given, node.region, strict=False))
    return _same_shape(node) and len(given) == len(node.shape) and fits


def _same_count(node: Node) -> bool:
    """Equal counts can have different formulas, so only numbers are compared."""
    counts = {sizes.product(x.shape) for x in (node, *node.args)}
    return len(counts) == 1 or not all(isinstance(count, int) for count in counts)


_GRAPH, _KERNEL, _NEST = ((level,) for level in Level)
_ELEMENTS, _ALL = _KERNEL + _NEST, tuple(Level)
_0, _1, _2, _3 = (range(count, count + 1) for count in range(4))
_ANY, _SOME = range(2**63 - 1), range(1, 2**63 - 1)
_BINARY_FUNCTIONS = (Op.POW, Op.HYPOT, Op.FMOD, Op.ATAN2, Op.COPYSIGN)
_ROUNDINGS = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT)


def _elementwise(
    arity: range,
    types: Callable[[Node, _Scope], bool],
    attribute: Callable[[Node, _Scope], bool] = _none,
) -> _Signature:
    return _Signature(_ALL, arity, attribute, types, _broadcast)


# A later row takes the place of an earlier one, for the operations and levels that it names.
_ROWS: list[tuple[Iterable[Op], _Signature]] = [
    ((Op.ADD, Op.SUB, Op.MUL), _elementwise(_2, _uniform("iuf"))),
    ((Op.NEG, Op.ABS), _elementwise(_1, _uniform("iuf"))),
    ((Op.MAX, Op.MIN), _elementwise(_2, _uniform("biuf"))),
    ((Op.QUOT, Op.REM, Op.SHL, Op.SHR), _elementwise(_2, _uniform("iu"))),
    ((Op.AND, Op.OR, Op.XOR), _elementwise(_2, _uniform("biu"))),
    ((Op.NOT,), _elementwise(_1, _uniform("biu"))),
    ((Op.SQRT, *_ROUNDINGS, *ir.FUNCTIONS), _elementwise(_1, _uniform("f"))),
    ((Op.DIV, *_BINARY_FUNCTIONS), _elementwise(_2, _uniform("f"))),
    ((Op.FMA,), _elementwise(_3, _uniform("f"))),
    ((Op.EXP,), _elementwise(_1, _uniform("f"), lambda x, _: x.attr in (None, ir.NEVER_POSITIVE))),
    ((Op.LIBM,), _elementwise(_SOME, _uniform("f"), _of(str))),
    (ir.COMPARISONS, _elementwise(_2, _compares)),
    ((Op.SELECT, Op.RARE, Op.FALLBACK), _elementwise(_3, _selects)),
    ((Op.CAST,), _elementwise(_1, _casts)),
    ((Op.BITCAST,), _elementwise(_1, _keeps_bits)),
    ((Op.CONST,), _Signature(_ALL, _0, _bits, _any_type)),
    ((Op.PART,), _Signature(_ALL, _1, _names_field, _as_field, _same_shape)),
    ((Op.INPUT,), _Signature(_GRAPH, _0, _names_array, _as_input, _any_shape)),
    ((Op.SCALAR,), _Signature(_GRAPH, _0, _names_scalar, _as_input)),
    ((Op.LITERAL,), _Signature(_GRAPH, _0, _bits, _any_type)),
    ((Op.SIZE,), _Signature(_GRAPH, _0, _of(_SIZE), _int64)),
    (
        (Op.POSITION,),
        _Signature(_GRAPH, _0, lambda x, _: _are_axes(x.axes, x.shape), _int64, _any_shape),
    ),
    ((Op.VIEW,), _Signature(_GRAPH, _1, _names_sources, _as_first, _any_shape)),
    ((Op.RESHAPE,), _Signature(_GRAPH, _1, _none, _as_first, _same_count)),
    ((Op.GATHER,), _Signature(_GRAPH, _SOME, _none, _gathers, _gathered_shape)),
    ((Op.REDUCE,), _Signature(_GRAPH, _SOME, _names_axes, _as_first, _reduced_shape)),
    (
        (Op.REQUIRE,),
        _Signature(
            _GRAPH, _1, lambda x, _: _is_pair(x.attr, _SIZE, Failure), _as_first, _same_shape
        ),
    ),
    ((Op.CHECK,), _Signature(_GRAPH, _2, _of(Failure), _checks, _same_shape)),
    ((Op.CONCATENATE,), _Signature(_GRAPH, _SOME, _names_axis, _as_all, _joined_shape)),
    ((Op.UPDATE,), _Signature(_GRAPH, _2, _names_region, _as_all, _updated_shape)),
    ((Op.PARAM,), _Signature(_ELEMENTS, _0, _names_param, _as_param)),
    ((Op.LOAD,), _Signature(_ELEMENTS, _ANY, _names_place, _loads)),
    ((Op.POSITION,), _Signature(_ELEMENTS, _ANY, _names_place, _counts)),
    (ir.FOLDS, _Signature(_ELEMENTS, _SOME, _names_role, _as_first)),
    # Passes narrow a fold's fields and widen its state, so a part may have either type.
    ((Op.PART,), _Signature(_NEST, _1, _names_field, _any_type)),
    (ir.FOLDS, _Signature(_NEST, _SOME, _names_role, _any_type)),
    ((Op.KEEP,), _Signature(_NEST, _1, _names_place, _keeps)),
    ((Op.RECALL,), _Signature(_NEST, _1, _names_place, _as_operand)),
]
_TABLES = {
    level: {op: row for ops, row in _ROWS if level in row.levels for op in ops} for level in Level
}
