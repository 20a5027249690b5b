"""Whole models, compiled once and run at many sizes."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", minversion="1.24")

import foldry  # noqa: E402
from foldry.frontend.onnx import Backend, from_onnx  # noqa: E402
from foldry.runtime.saved.saving import load  # noqa: E402

POOLING = """(float[batch, tokens, 48] hidden, int64[batch, tokens] mask) => (y) {
    wide = Unsqueeze(mask, last)
    shape = Shape(hidden)
    ones = ConstantOfShape<value = int64[1] {1}>(three)
    unknown = Neg(ones)
    is_unknown = Equal(shape, unknown)
    target = Where(is_unknown, ones, shape)
    expanded = Expand(wide, target)
    weights = Cast<to = 1>(expanded)
    kept = Mul(hidden, weights)
    total = ReduceSum<keepdims = 0>(kept, one)
    count = ReduceSum<keepdims = 0>(weights, one)
    safe = Clip(count, tiny)
    mean = Div(total, safe)
    unit = LpNormalization(mean)
    y = Mul(unit, gain)
}"""
INTEGERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "last": [-1], "end": [2**63 - 1]}


def normals(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


@pytest.fixture
def pooling(model):
    return model(POOLING, tiny=np.float32(1e-9), gain=normals(48), **INTEGERS)


def test_one_graph_serves_every_size(pooling, onnx_runtime, assert_close):
    module = foldry.compile(from_onnx(pooling))
    assert [x.name for x in module.program.interface.inputs] == ["hidden", "mask", "gain"]
    for batch, tokens in [(1, 1), (3, 70), (40, 5)]:
        hidden, mask = normals(batch, tokens, 48), (normals(batch, tokens) > 0).astype("int64")
        mask[-1] = 0
        assert_close([module(hidden, mask)], onnx_runtime(pooling, hidden, mask))
    assert module(hidden[:0], mask[:0]).shape == (0, 48)


def test_external_data_ends_up_in_the_saved_module(pooling, onnx_runtime, assert_close, tmp_path):
    inputs = normals(3, 70, 48), np.ones((3, 70), "int64")
    expected = onnx_runtime(pooling, *inputs)
    path = tmp_path / "pooling.onnx"
    onnx.save(pooling, path, save_as_external_data=True, location="weights", size_threshold=100)
    foldry.compile(from_onnx(path)).save(tmp_path / "pooling.foldry")
    (tmp_path / "weights").unlink()
    assert_close([load(tmp_path / "pooling.foldry")(*inputs)], expected)


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) n = ReduceProd(s) y = Reshape(x, n)",
        "s = Shape(x) n = Gather(s, one) f = Cast<to=1>(n) t = ReduceSum(x, one) y = Div(t, f)",
        "s = Shape<end=1>(x) t = Concat<axis=0>(last, s) y = Reshape(x, t)",
        "s = Shape(x) i = Cast<to=6>(s) j = Cast<to=7>(i) y = ConstantOfShape(j)",
        "s = Shape(x) y = Mul(s, two)",
        "s = Shape<start=1>(x) h = Div(s, two) y = Slice(x, h, end, one)",
        "first = Slice(x, zero, one, one) y = Sub(x, first)",
        "back = Slice(x, last, start, one, last) y = Add(x, back)",
        "n = Size(x) r = Range(nought, n, step) y = ReduceSum(r)",
        "s = Concat<axis=0>(two, one) y = Tile(x, s)",
        "c = Gather<axis=1>(x, nought) y = Softmax(c)",
        "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)",
    ],
)
def test_shapes_computed_from_symbolic_ones(model, onnx_runtime, assert_close, body):
    scalars = {"nought": 0, "step": 3, "start": [-(2**63)]}
    made = model(f"(float[n, m] x) => (y) {{ {body} }}", **INTEGERS, **scalars)
    module = foldry.compile(from_onnx(made))
    for x in (normals(50, 41), normals(37, 64)):
        assert_close([module(x)], onnx_runtime(made, x))


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_softmax_of_nothing(model, operator):
    module = foldry.compile(from_onnx(model(f"(float[n, m] x) => (y) {{ y = {operator}(x) }}")))
    assert module(normals(3, 0)).shape == (3, 0)


def test_dimensions_of_different_names_are_compared_at_each_call(model):
    made = model("(float[n] a, float[?] b) => (y) { y = Add(a, b) }")
    module, x = foldry.compile(from_onnx(made)), normals(40)
    np.testing.assert_array_equal(module(x, x), x + x)
    with pytest.raises(ValueError, match="must have the shape"):
        module(x, x[:39])
    np.testing.assert_array_equal(Backend.run_model(made, [x, x[:1]])[0], x + x[0])


def test_the_mean_of_large_integers_is_exact(model):
    made = model("(int64[n] x) => (y) { y = ReduceMean<keepdims=0>(x) }")
    assert Backend.run_model(made, np.array([-(2**60) - 3, -(2**60) - 4]))[0] == -(2**60) - 3


@pytest.mark.parametrize(("top_axes", "sum_axes"), [([1], [1]), ([0], [1]), ([1], [0, 1])])
def test_only_a_true_log_softmax_is_rewritten(
    model, onnx_runtime, assert_close, top_axes, sum_axes
):
    body = (
        "m = ReduceMax(x, a) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, b) l = Log(t) y = Sub(s, l)"
    )
    made, x = model(f"(float[n, n] x) => (y) {{ {body} }}", a=top_axes, b=sum_axes), normals(5, 5)
    assert_close(Backend.run_model(made, x), onnx_runtime(made, x))


def test_axes_given_at_run_time(model):
    made = model("(float[n, m] x, int64[k] axes) => (y) { y = ReduceSum<keepdims=0>(x, axes) }")
    x, prepared = np.arange(6, dtype="float32").reshape(2, 3), Backend.prepare(made)
    for axes, expected in [([0], [3, 5, 7]), ([-1], [3, 12]), ([], 15), ([0], [3, 5, 7])]:
        assert prepared.run({"axes": np.array(axes, "int64"), "x": x})["y"].tolist() == expected
    assert foldry.compile(from_onnx(made, constants={"axes": [1]}))(x).tolist() == [3, 12]
    with pytest.raises(foldry.UnsupportedError, match=r"input 'axes'.*constants="):
        from_onnx(made)


def test_the_backend_compiles_nothing_for_a_new_size(pooling):
    prepared = Backend.prepare(pooling)
    prepared.run([normals(40, 70, 48), np.ones((40, 70), "int64")])
    before = foldry.cache_info()[:2]
    prepared.run([normals(41, 72, 48), np.ones((41, 72), "int64")])
    assert foldry.cache_info()[:2] == before


def test_the_backend_uses_exact_sizes_where_names_will_not_do(model):
    made = model("(float[n, m, k] x) => (y) { y = Squeeze(x) }")
    assert Backend.run_model(made, normals(5, 1, 4))[0].shape == (5, 4)
    assert from_onnx(made, shapes={"x": (5, 1, 4)}).outputs[0].spec.shape == (5, 4)


def test_the_backend_broadcasts_a_size_that_comes_out_as_one(model):
    made = model("(float[n] x) => (y) { t = Slice(x, one, end) y = Add(x, t) }", **INTEGERS)
    assert Backend.run_model(made, np.float32([1, 10]))[0].tolist() == [11, 20]


def test_a_size_added_to_a_long_tensor_stays_one_operation(model):
    text = "(float[n] x) => (y) { past = Size(x) y = Add(positions, past) }"
    graph = from_onnx(model(text, positions=np.arange(200_000)))
    np.testing.assert_array_equal(foldry.compile(graph)(normals(7)), np.arange(7, 200_007))


def test_an_initializer_that_is_an_input_can_be_replaced(model):
    made = model("(float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    x, prepared = np.ones(2, "float32"), Backend.prepare(made)
    assert prepared.run([x]).y.tolist() == [2, 3]
    assert prepared.run({"x": x, "w": x * 5}).y.tolist() == [5, 5]


def test_halves_are_rounded_before_a_step_looks_at_them(model):
    made = model(
        """(float16[n] x) => (whole, floor, same, infinite) {
            p = Mul(x, scale) whole = Cast<to=2>(p) floor = Floor(p) same = Equal(p, floor)
            s = Mul(p, p) t = Add(s, s) infinite = IsInf(t)
        }""",
        opset=20,
        scale=np.float16(255),
    )
    whole = np.arange(256)
    results = Backend.run_model(made, (whole / 255).astype("float16"))
    np.testing.assert_array_equal(results, [whole, whole, whole >= 0, 2 * whole**2 >= 65520])


def test_run_node():
    node = onnx.helper.make_node("ArgMax", ["x"], ["y"], select_last_index=1, keepdims=0)
    assert Backend.run_node(node, [np.float32([1, 7, 7, 2])], opset_version=12)[0] == 2
