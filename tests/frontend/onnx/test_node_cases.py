"""ONNX's own node tests, with their own tolerances."""

import warnings
from collections import defaultdict

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", minversion="1.24")

from onnx.backend.test.loader import load_model_tests  # noqa: E402

from foldry import UnsupportedError  # noqa: E402
from foldry.compiler.ir import reference  # noqa: E402
from foldry.frontend.onnx import Backend, from_onnx  # noqa: E402
from foldry.frontend.onnx.importer import Model  # noqa: E402
from foldry.frontend.onnx.operators import OPERATORS  # noqa: E402

# How many cases onnx 1.24 has for each, the expanded ones included.
REDUCING = {
    "ReduceSum": 12,
    "ReduceMean": 8,
    "ReduceMax": 11,
    "ReduceMin": 10,
    "ReduceProd": 9,
    "ReduceL1": 18,
    "ReduceL2": 18,
    "ReduceLogSum": 10,
    "ReduceLogSumExp": 30,
    "ReduceSumSquare": 18,
    "ArgMax": 16,
    "ArgMin": 16,
    "Softmax": 21,
    "LogSoftmax": 80,
    "LayerNormalization": 57,
    "RMSNormalization": 38,
    "GroupNormalization": 4,
    "InstanceNormalization": 3,
    "LpNormalization": 7,
    "MeanVarianceNormalization": 9,
    "GlobalAveragePool": 2,
    "GlobalMaxPool": 3,
    "GlobalLpPool": 3,
}


@pytest.fixture(scope="module")
def cases():
    """By the operator that they test."""
    with warnings.catch_warnings(action="ignore"):
        by_name = {case.name: case for case in load_model_tests(kind="node")}
    found = defaultdict(list)
    for name, case in by_name.items():
        nodes = by_name.get(name.partition("_expanded")[0], case).model.graph.node
        if len(nodes) == 1:
            found[nodes[0].op_type].append(case)
    return found


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check(case, run):
    for inputs, outputs in case.data_sets:
        for got, wanted in zip(run(list(map(as_array, inputs))), outputs, strict=True):
            wanted, rtol = as_array(wanted), case.rtol
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
            if wanted.dtype.name == "bfloat16":  # as ONNX's runner compares them
                got, wanted, rtol = got.astype("f"), wanted.astype("f"), max(rtol, 2**-6)
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol, case.atol, err_msg=case.name)
            else:
                np.testing.assert_array_equal(got, wanted, case.name)


@pytest.mark.parametrize("operator", REDUCING)
def test_every_case_of_a_reducing_operator_as_kernels(cases, operator):
    assert len(cases[operator]) >= REDUCING[operator]
    for case in cases[operator]:
        check(case, Backend.prepare(case.model).run)


@pytest.mark.parametrize("operator", sorted(set(OPERATORS) - set(REDUCING)))
def test_the_operators_round_them_in_the_reference_evaluator(cases, operator):
    def evaluate(inputs):
        model = Model(case.model)
        given = dict(zip(model.inputs, inputs, strict=True))
        constants = {name: given.pop(name) for name in model.decisive & set(given)}
        shapes = {name: x.shape for name, x in given.items()}
        graph = from_onnx(case.model, shapes=shapes, constants=constants)
        return reference.run(graph, list(given.values()))

    passed = 0
    for case in cases[operator]:
        case.model.opset_import[0].version = max(case.model.opset_import[0].version, 7)
        try:
            Model(case.model)
            check(case, evaluate)
            passed += 1
        except UnsupportedError as error:
            reasons = ("arrays of type", "training mode", "not a dense tensor", "ONNX operator")
            assert any(reason in str(error) for reason in reasons), case.name
    assert passed
