"""Builds small models from ONNX's text syntax, and runs them in ONNX Runtime."""

import numpy as np
import pytest


@pytest.fixture
def model():
    """`model("(float[n] x) => (y) { y = Abs(x) }", opset=13, w=array)`; arrays initialize."""
    onnx = pytest.importorskip("onnx")

    def make(text, opset=18, **initializers):
        made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
        for name, array in initializers.items():
            made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        return made

    return make


@pytest.fixture
def onnx_runtime():
    """`onnx_runtime(model, *inputs)` gives the list of outputs."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def run(model, *inputs):
        session = ort.InferenceSession(model.SerializeToString(), options)
        names = [info.name for info in session.get_inputs()]
        return session.run(None, dict(zip(names, inputs, strict=True)))

    return run


@pytest.fixture
def assert_close():
    """For two lists of outputs: their types, shapes and values."""

    def check(actual, expected, note=""):
        for got, wanted in zip(actual, expected, strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, 2e-5, 2e-6, err_msg=note, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, note, strict=True)

    return check
