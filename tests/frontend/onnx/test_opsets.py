"""Every opset beside ONNX Runtime. Versions that mean the same share their compiled kernels."""

import itertools

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", minversion="1.24")

import foldry  # noqa: E402
from foldry.frontend.onnx import from_onnx  # noqa: E402

REDUCTIONS = "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()  # noqa: SIM905
OPSETS = range(8, 26)  # the newer ones are covered by ONNX's node tests
X = np.random.default_rng(0).uniform(0.5, 2, (2, 4, 3)).astype("float32")


@pytest.fixture
def agrees(model, onnx_runtime, assert_close):
    def check(body, opset, x=X, outputs="y", **initializers):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
        text = f"({kind.lower()}[a, b, c] x) => ({outputs}) {{ {body} }}"
        made = model(text, opset, **initializers)
        actual = foldry.compile(from_onnx(made))(x)
        actual = list(map(np.asarray, actual if isinstance(actual, tuple) else [actual]))
        assert_close(actual, onnx_runtime(made, x), f"{body} in opset {opset}")

    return check


def opsets_that_change(operator):
    """The first and the last opset of each of the operator's versions."""
    present = [opset for opset in OPSETS if onnx.defs.has(operator, opset)]
    versions = itertools.groupby(present, lambda n: onnx.defs.get_schema(operator, n).since_version)
    return sorted(
        {end for _, run in versions for opsets in [list(run)] for end in (opsets[0], opsets[-1])}
    )


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(agrees, name):
    operator = f"Reduce{name}"
    for opset, keep in itertools.product(opsets_that_change(operator), ["", "keepdims=0"]):
        agrees(f"y = {operator}{f'<{keep}>' if keep else ''}(x)", opset)
        if opset < (13 if name == "Sum" else 18):
            agrees(f"y = {operator}<axes=[0, -1]{keep and ', '}{keep}>(x)", opset)
            continue
        for axes, noop in itertools.product([[], [0, -1]], [0, 1]):
            body = f"y = {operator}<noop_with_empty_axes={noop}{keep and ', '}{keep}>(x, axes)"
            agrees(body, opset, axes=np.array(axes, "int64"))


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare"])
def test_integers_keep_their_type(agrees, name):
    agrees(f"y = Reduce{name}<axes=[1]>(x)", 11, (X * 9 - 12).astype("int32"))


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        ("ArgMax(x)", ()),
        ("ArgMin<axis=2, keepdims=0>(x)", ()),
        ("Softmax(x)", ()),
        ("Softmax<axis=0>(x)", ()),
        ("LogSoftmax(x)", ()),
        ("LogSoftmax<axis=1>(x)", ()),
        ("GlobalAveragePool(x)", ()),
        ("GlobalMaxPool(x)", ()),
        ("LpNormalization<p=1, axis=1>(x)", ()),
        ("MeanVarianceNormalization<axes=[0, 1]>(x)", ()),
        ("InstanceNormalization(x, p0, p1)", (4, 4)),
        ("BatchNormalization(x, p0, p1, p2, p3)", (4, 4, 4, 4)),
        ("LayerNormalization(x, p0, p1)", (3, 3)),
        ("RMSNormalization(x, p0)", (3,)),
        ("Flatten<axis=2>(x)", ()),
        ("Dropout(x)", ()),
        ("Clip(x)", ()),
    ],
)
def test_other_operators(agrees, body, parameters):
    operator = body.replace("<", "(").partition("(")[0]
    values = {f"p{i}": np.linspace(1, 2 + i, n, dtype="float32") for i, n in enumerate(parameters)}
    for opset in opsets_that_change(operator):
        agrees(f"y = {body}", opset, **values)


def test_global_lp_pool(agrees):
    for opset in (8, 21):  # ONNX Runtime lacks the later version
        agrees("y = GlobalLpPool<p=3>(x)", opset)


def test_attributes_that_became_inputs(agrees):
    agrees("y = Clip<min=0.75, max=1.5>(x)", 10)
    agrees("y = Slice<starts=[1, -2], ends=[3, 1000], axes=[1, 2]>(x)", 9)
    agrees("u = Unsqueeze<axes=[0, 4]>(x) y = Squeeze<axes=[0]>(u)", 12)
    agrees("y, z = Split<axis=1, split=[1, 3]>(x)", 12, outputs="y, z")


@pytest.mark.parametrize(("opset", "repeats"), [(18, 1), (21, 2)])
def test_group_norm_scales_groups_and_later_channels(model, assert_close, opset, repeats):
    scale, bias = np.float32([2, 3]), np.float32([-1, 1])
    text = "(float[a, b, c] x) => (y) { y = GroupNormalization<num_groups=2>(x, s, t) }"
    made = model(text, opset, s=scale.repeat(repeats), t=bias.repeat(repeats))
    groups = X.reshape(2, 2, 6)
    standard = (groups - groups.mean(2)[..., None]) / np.sqrt(groups.var(2)[..., None] + 1e-5)
    expected = (standard * scale[:, None] + bias[:, None]).reshape(X.shape)
    assert_close([foldry.compile(from_onnx(made))(X)], [expected])
