"""Models and calls that cannot be served get an error that names the cause."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", minversion="1.24")

from foldry import UnsupportedError  # noqa: E402
from foldry.frontend.onnx import Backend, from_onnx  # noqa: E402

SCALED = "(float[n, 3] x) => (y) { t = Mul(x, w) s = ReduceSum(t, axes) y = Softmax<axis=0>(s) }"


@pytest.fixture
def scaled(model):
    return model(SCALED, w=np.ones(3, "float32"), axes=[1])


def test_an_unsupported_operator_is_named_with_its_node(model):
    made = model("(float[2, 2] x) => (y) { t = Abs(x) y = Det(t) }")
    with pytest.raises(UnsupportedError, match=r"operator Det \(node 1\)"):
        from_onnx(made)
    made.graph.node[0].name, made.graph.node[0].domain = "head/abs", "com.example"
    with pytest.raises(UnsupportedError, match=r"com.example.Abs \(node 'head/abs'\)"):
        from_onnx(made)
    assert not Backend.is_compatible(made)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(uint8[2] x) => (y) { y = ReduceSum(x) }", r"node 0 \(ReduceSum\).*not allow uint8"),
        ("(float[2] x, double[2] z) => (y) { y = Add(x, z) }", "B must be float32, not float64"),
        ("(float[2] x, float[3] z) => (y) { y = Add(x, z) }", r"\(Add\).*broadcast"),
        ("(float[2] x) => (y) { y = ArgMax<axis=1>(x) }", "axis 1 is out of bounds"),
        ("(float x) => (y) { y = ArgMax<axis=0>(x) }", "axis 0 is out of bounds"),
        ("(float[2] x) => (y) { y = ReduceSum<axes=[0]>(x) }", "attribute: axes"),
        ("(float[2] x) => (y) { y = Add(x) }", "input size"),
        ("(float[2] x) => (y) { y = Abs(z) }", "defines its input 'z'"),
        ("(float[2] x) => (y) { y = Abs(x) y = Neg(x) }", "'y' is already defined"),
        ("(float[2] x) => (z) { y = Abs(x) }", "defines the model's output 'z'"),
        ("(float[2] x) => (y) { y = Gelu(x) }", "opset 18 has no such operator"),
        ("(float[] x) => (y) { y = Abs(x) }", "rank of 'x'"),
    ],
)
def test_invalid_models(model, text, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(model(text))


@pytest.mark.parametrize("opset", [6, 1000])
def test_opsets_out_of_range(model, opset):
    with pytest.raises(UnsupportedError, match=f"opset {opset}"):
        from_onnx(model("(float[2] x) => (y) { y = Abs(x) }", opset))


def test_a_shape_is_not_computed_from_a_huge_tensor(model):
    body = "big = Expand(one, size) n = ReduceMax(big) y = Reshape(x, n)"
    with pytest.raises(UnsupportedError, match="1099511627776 elements"):
        from_onnx(model(f"(float[1] x) => (y) {{ {body} }}", one=[1], size=[2**40]))


def test_damaged_files(scaled, tmp_path):
    whole, path = scaled.SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model\.onnx' is damaged"):
            from_onnx(path)
    with pytest.raises(FileNotFoundError):
        from_onnx(tmp_path / "absent.onnx")


def test_any_changed_byte_gives_a_graph_or_a_clear_error(scaled):
    whole, refused = scaled.SerializeToString(), 0
    for place in range(len(whole)):
        for value in (0, 1, 7, 0x7F, 0xFF):
            try:
                from_onnx(whole[:place] + bytes([value]) + whole[place + 1 :])
            except (ValueError, UnsupportedError):
                refused += 1
    assert refused > len(whole)


def test_external_data_must_be_whole_and_in_the_folder(scaled, tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = folder / "model.onnx"
    onnx.save(scaled, path, save_as_external_data=True, location="weights", size_threshold=0)
    bare = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="external data of 'w' is not loaded"):
        from_onnx(bare)

    (tmp_path / "weights").write_bytes((folder / "weights").read_bytes())
    (folder / "weights").write_bytes(b"short")
    with pytest.raises(ValueError, match="is damaged"):
        from_onnx(path)

    for location in ("../weights", str(tmp_path / "weights")):
        for tensor in bare.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(bare.SerializeToString())
        with pytest.raises(ValueError, match=r"outside|relative"):
            from_onnx(path)


def test_bad_calls(scaled):
    prepared, x = Backend.prepare(scaled), np.ones((2, 3), "float32")
    with pytest.raises(TypeError, match="x must have type float32, not float64"):
        prepared.run([x.astype(float)])
    with pytest.raises(ValueError, match=r"x must have shape \('n', 3\), not \(3, 2\)"):
        prepared.run([x.T])
    with pytest.raises(TypeError, match="but got 2"):
        prepared.run([x, x])
    with pytest.raises(ValueError, match="no input 'z'"):
        from_onnx(scaled, shapes={"z": (1,)})
    with pytest.raises(UnsupportedError, match="'CUDA'"):
        Backend.prepare(scaled, "CUDA")
