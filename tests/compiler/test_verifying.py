"""Each rule of the verifiers fails for a node that breaks only that rule."""

import dataclasses

import numpy as np
import pytest

import foldry
from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.fusion import grouping
from foldry.compiler.ir import Node, Op, composites, graph, verifying
from foldry.compiler.ir.graph import Output, Source
from foldry.compiler.ir.kernel import Kernel, Place, Store
from foldry.compiler.ir.reducers import SUM
from foldry.compiler.ir.regions import Span
from foldry.compiler.ir.verifying import Level, VerificationError
from foldry.core.dtypes import BOOL, COMPLEX64, FLOAT16, FLOAT32, FLOAT64, INT32, INT64

TRACED = foldry.trace(lambda x, k: x * k, foldry.Spec((2, 3)), np.float32(2))
(X,) = graph.array_input(0, foldry.Spec((2, 3)))
SHAPE, FAILURE = X.shape, Failure("ValueError", "")
ONE, YES, INDEX = ir.const(1, FLOAT32), ir.const(1, BOOL), ir.const(0, INT64)
HALF, DOUBLE = ir.const(1, FLOAT16), ir.const(1, FLOAT64)
UNUSED = ir.const(-7.0625e77, FLOAT64)  # No other test can then intern a node that is built on it.
ROWS = Node(Op.REDUCE, (X,), FLOAT32, (2, 1), (SUM, (1,)))
LOAD = Node(Op.LOAD, (), FLOAT32, (), Place(0))
FOLD = Node(Op.REDUCE, (LOAD,), FLOAT32, (), (SUM, 1))

IN_GRAPHS = {
    "not allowed": [LOAD, ir.variable("x", FLOAT32), Node("abs", (UNUSED,), FLOAT64)],
    "number of operands": [
        Node(Op.ADD, (ONE,), FLOAT32),
        Node(Op.EXP, (ONE, ONE), FLOAT32),
        Node(Op.POW, (ONE,), FLOAT32),
        Node(Op.REDUCE, (), FLOAT32, (), (SUM, ())),
    ],
    "attribute": [
        Node(Op.NEG, (ONE,), FLOAT32, (), 1),
        Node(Op.EXP, (ONE,), FLOAT32, (), "small"),
        Node(Op.LIBM, (ONE,), FLOAT32),
        Node(Op.CONST, (), FLOAT32, (), bytes(8)),
        Node(Op.SIZE, (), INT64, (), "n"),
        *(Node(Op.INPUT, (), FLOAT32, SHAPE, attr) for attr in (0, (2, 0), (1, 0), (0, 1))),
        *(Node(Op.SCALAR, (), FLOAT32, (), number) for number in (0, 2)),
        *(Node(Op.POSITION, (), INT64, SHAPE, axes) for axes in ((2,), (0, 0))),
        Node(Op.VIEW, (X,), FLOAT32, SHAPE, (Source(0),)),
        Node(Op.VIEW, (X,), FLOAT32, SHAPE, (Source(0), Source(2))),
        Node(Op.VIEW, (X,), FLOAT32, SHAPE, (0, 1)),
        *(Node(Op.REDUCE, (X,), FLOAT32, SHAPE, a) for a in ((SUM, 1), ("sum", ()), (SUM, (2,)))),
        Node(Op.PART, (ROWS,), FLOAT32, (2, 1), 1),
        Node(Op.PART, (-X,), FLOAT32, SHAPE, 0),
        Node(Op.REQUIRE, (X,), FLOAT32, SHAPE, FAILURE),
        Node(Op.CHECK, (X, YES), FLOAT32, SHAPE),
        Node(Op.CONCATENATE, (X, X), FLOAT32, (4, 3), 2),
        *(
            composites.update(X, (Span(0, 2), x), X)
            for x in (Span(1, 3), Span(-1, 3), Span(0, 3, 0))
        ),
        composites.update(X, (Span(0, 2),), X),
    ],
    "types": [
        Node(Op.ADD, (ONE, DOUBLE), FLOAT32),
        *(HALF + HALF, YES + YES, INDEX / INDEX, ONE & ONE, ONE << ONE, HALF < HALF),
        ir.apply(Op.SIN, INDEX),
        Node(Op.LT, (ONE, ONE), FLOAT32),
        Node(Op.LT, (ONE, DOUBLE), BOOL),
        Node(Op.SELECT, (ONE, ONE, ONE), FLOAT32),
        Node(Op.SELECT, (YES, ONE, DOUBLE), FLOAT32),
        *(ir.cast(ONE, COMPLEX64), ir.bitcast(ONE, INT64)),
        Node(Op.INPUT, (), FLOAT64, SHAPE, (0, 0)),
        Node(Op.SIZE, (), INT32, (), 1),
        Node(Op.RESHAPE, (X,), FLOAT64, (6,)),
        graph.gather(X, [INDEX, ir.const(0, INT32)]),
        Node(Op.PART, (ROWS,), FLOAT64, (2, 1), 0),
        graph.check(X, ONE, FAILURE),
        composites.concatenate([X, ir.cast(X, FLOAT64)], 0),
    ],
    "shape": [
        Node(Op.NEG, (X,), FLOAT32, (3, 2)),
        Node(Op.ADD, (X, graph.reshape(X, (3, 2))), FLOAT32, SHAPE),
        Node(Op.CONST, (), FLOAT32, (1,), bytes(4)),
        graph.reshape(X, (5,)),
        graph.gather(X, [INDEX]),
        Node(Op.GATHER, (X, INDEX, INDEX), FLOAT32, SHAPE),
        Node(Op.REDUCE, (X,), FLOAT32, (2,), (SUM, (0,))),
        Node(Op.REDUCE, (X, ONE), FLOAT32, (2, 1), (SUM, (1,))),
        Node(Op.PART, (ROWS,), FLOAT32, SHAPE, 0),
        Node(Op.CONCATENATE, (X, X), FLOAT32, (5, 3), 0),
        composites.concatenate([X, graph.reshape(X, (3, 2))], 0),
        *(composites.update(X, (Span(0, 2), Span(0, 2)), x) for x in (X, ONE)),
    ],
}
IN_KERNELS = {
    "not allowed": [X, graph.literal(1, FLOAT32), Node(Op.KEEP, (LOAD,), FLOAT32, (), Place(0))],
    "number of operands": [Node(Op.PARAM, (ONE,), FLOAT32, (), 0)],
    "attribute": [
        *(Node(Op.LOAD, (), FLOAT32, (), place) for place in (Place(2), Place(-1), 0)),
        Node(Op.PARAM, (), FLOAT32, (), 1),
        Node(Op.POSITION, (), INT64, (), (0,)),
        *(Node(Op.REDUCE, (LOAD,), FLOAT32, (), (SUM, role)) for role in (0, (1,))),
    ],
    "types": [
        Node(Op.LOAD, (), FLOAT32, (), Place(1)),
        Node(Op.LOAD, (ONE,), FLOAT32, (), Place(0)),
        Node(Op.PARAM, (), FLOAT64, (), 0),
        Node(Op.POSITION, (), FLOAT32, (), Place(1)),
        Node(Op.PART, (FOLD,), FLOAT64, (), 0),
    ],
    "shape": [Node(Op.NEG, (LOAD,), FLOAT32, (1,))],
}


def cases(faults):
    return [(fault, node) for fault, nodes in faults.items() for node in nodes]


def returning(node, spec=None):
    spec = spec or foldry.Spec(node.shape, node.dtype)
    return dataclasses.replace(TRACED, outputs=(Output(spec, (node,)),))


@pytest.mark.parametrize(("fault", "node"), cases(IN_GRAPHS))
def test_a_broken_graph_is_refused(fault, node):
    with pytest.raises(VerificationError, match=f"in a graph, <{node.op} .*{fault}"):
        verifying.verify_graph(returning(node))


@pytest.mark.parametrize(("fault", "node"), cases(IN_KERNELS))
def test_a_broken_kernel_is_refused(fault, node):
    kernel = Kernel((FLOAT32, INT64), (FLOAT32,), (Store(Place(0), node, False),))
    with pytest.raises(VerificationError, match=f"in a kernel, <{node.op} .*{fault}"):
        verifying.verify_kernel(kernel)


@pytest.mark.parametrize("spec", [((3, 2), FLOAT32), (SHAPE, FLOAT64), (SHAPE, COMPLEX64)])
def test_a_result_must_be_as_its_spec_says(spec):
    with pytest.raises(VerificationError, match="result 0"):
        verifying.verify_graph(returning(X, foldry.Spec(*spec)))


@pytest.mark.parametrize("operand", [1, 2])
def test_a_store_must_have_its_operands_type(operand):
    kernel = Kernel((FLOAT32, INT64), (), (Store(Place(operand), LOAD, False),))
    with pytest.raises(VerificationError, match="stores"):
        verifying.verify_kernel(kernel)


@pytest.mark.parametrize(("op", "arg"), [(Op.KEEP, LOAD), (Op.RECALL, graph.parts(FOLD)[0])])
def test_a_nest_may_keep_and_recall_values_of_an_operands_type(op, arg):
    node = Node(op, (arg,), FLOAT32, (), Place(1))
    verifying.verify_elements([node], [FLOAT32, FLOAT32])
    with pytest.raises(VerificationError, match="types"):
        verifying.verify_elements([node], [FLOAT32, FLOAT64])
    with pytest.raises(VerificationError, match="not allowed"):
        verifying.verify_elements([node], [FLOAT32, FLOAT32], level=Level.KERNEL)


def test_fusion_verifies_what_it_takes_and_what_it_gives(monkeypatch):
    with pytest.raises(VerificationError, match="in a graph"):
        foldry.compile(returning(HALF + HALF))
    monkeypatch.setattr(grouping.fallbacks, "deferred", lambda node: node.with_args(node.args[:1]))
    with pytest.raises(VerificationError, match="in a kernel"):
        foldry.compile(TRACED)


def test_a_graph_prints_its_shapes_attributes_and_names():
    def scaled(x, z, gain):
        return (x[::2] * gain).max(1, keepdims=True), z

    traced = foldry.trace(scaled, foldry.Spec((6, "n")), foldry.Spec((2,), COMPLEX64), 0.5)
    assert str(traced).splitlines() == [
        "scaled(x: float32[6, n], z: complex64[2], gain: float64[]):",
        "  %0: float32[3, n] = view(x, at=[2*i0, i1])",
        "  %1: float32[] = cast(gain)",
        "  %2: float32[3, n] = mul(%0, %1)",
        "  %3: float32[3, 1] = reduce(%2, reducer=max, axes=[1])",
        "  %4: float32[3, 1] = part(%3, field=0)",
        "  %5: float32[3, 1] = require(%4, n - 1 >= 0, raises=ValueError)",
        "  return %5, complex(z.real, z.imag)",
    ]
