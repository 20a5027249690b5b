"""Slice and Gather at bounds and indices that are computed from sizes."""

import itertools

import numpy as np
import pytest

pytest.importorskip("onnx", minversion="1.24")

import foldry
from foldry.frontend.onnx import from_onnx

# In each, `m` is the length of a second input.
BOUNDS = {
    "m": lambda m: m,
    "minus": lambda m: -m,
    "either": lambda m: m - 3,
    "before": lambda m: -4,
    "last": lambda m: -1,
    "lowest": lambda m: -(2**63),
    "highest": lambda m: 2**63 - 1,
}


def as_specified(x, start, end, step):
    start, end = (bound + len(x) if bound < 0 else bound for bound in (start, end))
    top = len(x) - (step < 0)
    start, end = min(max(start, 0), top), min(max(end, -(step < 0)), top)
    return [x[index] for index in range(start, end, step)]


@pytest.mark.parametrize("size", ["n", "3"])
@pytest.mark.parametrize("step", [1, -1, -2, 2**63 - 1])
def test_slices_follow_the_specification(model, size, step):
    pairs = list(itertools.product(BOUNDS, repeat=2))
    text = f"""(float[{size}] x, float[m] w) => ({", ".join(f"{a}_{b}" for a, b in pairs)}) {{
        m = Shape(w) minus = Neg(m) either = Sub(m, three)
        {" ".join(f"{a}_{b} = Slice(x, {a}, {b}, , step)" for a, b in pairs)}
    }}"""
    fixed = {name: [BOUNDS[name](0)] for name in ("before", "last", "lowest", "highest")}
    module = foldry.compile(from_onnx(model(text, step=[step], three=[3], **fixed)))
    for n, m in itertools.product([0, 1, 3, 6] if size == "n" else [3], [0, 1, 2, 3, 7]):
        x = np.arange(n, dtype="float32")
        for (a, b), result in zip(pairs, module(x, np.empty(m, "float32")), strict=True):
            assert result.tolist() == as_specified(x, BOUNDS[a](m), BOUNDS[b](m), step), (
                a,
                b,
                n,
                m,
            )


def test_a_bound_past_int32_is_not_the_end(model):
    text = "(float[n] x) => (y) { s = Slice(x, start, end) y = Shape(s) }"
    module = foldry.compile(from_onnx(model(text, start=[0], end=[3 * 10**9])))
    assert module(np.broadcast_to(np.float32(0), 5 * 10**9)).tolist() == [3 * 10**9]


@pytest.mark.parametrize("dims", ["2, 3", "n, 3", "n, m"])
@pytest.mark.parametrize(
    ("index", "column"),
    [
        ("s = Shape(x) m = Gather(s, one) i = Sub(m, one)", 2),
        ("s = Shape(x) m = Gather(s, one) i = Neg(m)", 0),
        ("s = Size(x) i = Div(s, five)", 1),
    ],
)
def test_gather_at_an_index_computed_from_a_size(model, dims, index, column):
    made = model(f"(float[{dims}] x) => (y) {{ {index} y = Gather<axis=-1>(x, i) }}", one=1, five=5)
    x = np.arange(6, dtype="float32").reshape(2, 3)
    np.testing.assert_array_equal(foldry.compile(from_onnx(made))(x), x[:, column], strict=True)


def test_dimensions_called_none_are_independent(model):
    made = model("(float[None, None] x) => (y) { y = Neg(x) }")
    assert foldry.compile(from_onnx(made))(np.ones((2, 3), "float32")).shape == (2, 3)


@pytest.mark.parametrize("rows", ["n", "0"])
@pytest.mark.parametrize(
    ("operator", "inner"), [("Gather", ()), ("GatherElements", (2,)), ("GatherND", (1,))]
)
def test_no_indices_from_an_empty_axis(model, rows, operator, inner):
    dims = ", ".join(["k", *map(str, inner)])
    text = f"(float[{rows}, 2] x, int64[{dims}] i) => (y) {{ y = {operator}(x, i) }}"
    module, x = foldry.compile(from_onnx(model(text))), np.empty((0, 2), "float32")
    assert module(x, np.zeros((0, *inner), "int64")).shape == (0, 2)
    with pytest.raises(IndexError):
        module(x, np.zeros((1, *inner), "int64"))
