"""Model-local functions."""

import numpy as np
import pytest
import scipy.special

onnx = pytest.importorskip("onnx", minversion="1.24")

from foldry import UnsupportedError  # noqa: E402
from foldry.frontend.onnx import Backend, from_onnx, functions  # noqa: E402

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype("float32")


def with_functions(body, *definitions, opset=18):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
        f"g (float[2, 3, 4] x) => (y) {{ {body} }}" + "".join(header + x for x in definitions)
    )


@pytest.mark.parametrize(
    ("call", "axis"),
    [("F", 0), ("F<k=1>", 1), ("Bare", -1), ("Passes", 0), ("Passes<j=1>", 1), ("Defaults", 1)],
)
def test_an_attribute_comes_from_the_nearest_place_that_gives_it(call, axis):
    made = with_functions(
        f"y = local.{call}(x)",
        "F <k: int = 0> (a) => (b) { b = Softmax<axis: int = @k>(a) }",
        "Bare <k> (a) => (b) { b = Softmax<axis: int = @k>(a) }",
        "Passes <j> (a) => (b) { b = local.F<k: int = @j>(a) }",
        "Defaults <j: int = 1> (a) => (b) { b = local.F<k: int = @j>(a) }",
    )
    np.testing.assert_allclose(Backend.run_model(made, X).y, scipy.special.softmax(X, axis), 1e-6)


def test_a_function_keeps_its_own_opset():
    definition = "F (a) => (b) { s = Softmax(a) b = ReduceMax<axes=[2]>(s) }"
    made = with_functions("y = local.F(x)", definition, opset=11)
    expected = scipy.special.softmax(X, (1, 2)).max(2, keepdims=True)
    np.testing.assert_allclose(Backend.run_model(made, X).y, expected, 1e-6)


def test_names_are_local_and_parameters_optional():
    made = with_functions(
        "t, same = local.F(x) u = local.F(t, top) y = Add(u, same)",
        "F (a, high) => (y, a) { t = Neg(a) y = Clip(t, , high) }",
    )
    made.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0), "top"))
    np.testing.assert_array_equal(Backend.run_model(made, X).y, np.minimum(X, 0) + X)


def test_overloads_are_told_apart():
    made = with_functions(
        "y = local.F(x)", "F (a) => (b) { b = Neg(a) }", "F (a) => (b) { b = Abs(a) }"
    )
    with pytest.raises(ValueError, match="same name"):
        from_onnx(made)
    made.functions[1].overload = made.graph.node[0].overload = "abs"
    np.testing.assert_array_equal(Backend.run_model(made, X).y, abs(X))


def test_the_model_is_neither_changed_nor_serialised(monkeypatch):
    """Protobuf cannot serialise a model of more than 2 GiB."""
    made = with_functions("y = local.F(x)", "F (a) => (b) { b = Neg(a) }")
    before = str(made)
    monkeypatch.setattr(onnx.ModelProto, "SerializeToString", None)
    np.testing.assert_array_equal(Backend.run_model(made, X).y, -X)
    assert str(made) == before


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("F (a) => (b) { b = local.F(a) }", "F calls itself"),
        ("F () => (b) { b = Constant<value_int=1>() }", "more inputs or outputs"),
        ("F (a) => (b) { b = Neg(x) }", "defines its input 'F#1/x'"),
    ],
)
def test_invalid_functions(definition, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(with_functions("y = local.F(x)", definition))


def test_calls_cannot_multiply_without_end(monkeypatch):
    monkeypatch.setattr(functions, "MOST_CALLS", 100)
    doubling = (
        f"F{n} (a) => (c) {{ b = local.F{n + 1}(a) c = local.F{n + 1}(b) }}" for n in range(40)
    )
    with pytest.raises(UnsupportedError, match="100 calls"):
        from_onnx(with_functions("y = local.F0(x)", *doubling))
