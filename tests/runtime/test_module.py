"""Calling a compiled module, rightly and wrongly."""

import copy
import inspect
import pickle

import numpy as np
import pytest

import foldry
from foldry import Spec


def scaled_sum(x, scale, axis):
    return x.sum(axis) * scale


@pytest.fixture(scope="module")
def module():
    return foldry.compile(foldry.trace(scaled_sum, Spec(("n", "n")), 1.0, axis=0))


@pytest.fixture
def square():
    return np.arange(1, 10, dtype="float32").reshape(3, 3)


def test_any_size_layout_and_number(module, square, repeated):
    for x, scale in [(square, 2.0), (square.T, 3), (np.ones((50, 50), "f"), -1.0)]:
        np.testing.assert_array_equal(repeated(module, x, scale, axis=0), x.sum(0) * scale)


OUTS = {
    "plain": lambda x: np.zeros(3, "f"),
    "strided": lambda x: np.zeros(6, "f")[::-2],
    "byte-swapped": lambda x: np.zeros(3, ">f4"),
    "first row of the input": lambda x: x[0],
    "last column of the input": lambda x: x[:, 2],
}


@pytest.mark.parametrize("kind", OUTS)
@pytest.mark.parametrize("eager", [False, True])
def test_out(module, square, kind, eager, repeated):
    repeated(module, square, 1.0, axis=0, out=np.zeros(3, "f"))
    for _ in range(3):
        x = square.copy()
        out = OUTS[kind](x)
        given = foldry.sum(x, axis=0, out=out) if eager else module(x, 1.0, out=out, axis=0)
        assert given is out and out.tolist() == [12, 15, 18]


def test_out_may_be_the_input_itself_or_none():
    x = np.arange(100, dtype="float32")
    reverse = foldry.compile(foldry.trace(lambda x: x[::-1] + 1, x))
    expected = reverse(x, out=None)
    np.testing.assert_array_equal(reverse(x, out=x), expected)
    assert x[0] == 100


def test_out_beside_a_captured_array_and_a_converted_number(repeated):
    weights = np.arange(40, dtype="float32")
    module = foldry.compile(foldry.trace(lambda x, s: x * weights[::-1] * s, weights, 1.0))
    x, expected = np.ones(40, "f"), weights[::-1] * 2
    for out in (np.zeros(40, "f"), np.zeros(40, ">f4")):
        np.testing.assert_array_equal(repeated(module, x, 2, out=out), expected)
    np.testing.assert_array_equal(module(x, 2, out=weights), expected)


def test_several_outs(square):
    both = foldry.compile(foldry.trace(lambda x: (x.sum(), x.argmax(1)), square))
    for _ in range(3):
        total, where = both(square, out=(np.zeros((), "f"), np.zeros(3, int)))
        assert total == 45 and where.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros(4, "f"), ValueError, r"out must have shape \(3,\), not \(4,\)"),
        (np.zeros(8, "f")[::2], ValueError, r"out must have shape \(3,\), not \(4,\)"),
        (np.zeros(3, "i4"), TypeError, "out must .*float32"),
        (np.frombuffer(bytes(12), "f"), ValueError, "read-only"),
        ((np.zeros(3, "f"),) * 2, TypeError, "out must hold 1 array, not 2"),
        ([0.0], TypeError, "out must hold arrays"),
        ("out", TypeError, "out must hold 1 array"),
    ],
)
def test_a_wrong_out(module, square, out, error, message, repeated):
    repeated(module, square, 1.0, axis=0, out=np.zeros(3, "f"))
    with pytest.raises(error, match=message):
        module(square, 1.0, axis=0, out=out)


def test_out_is_untouched_when_an_index_is_out_of_bounds(square):
    pick = foldry.compile(foldry.trace(lambda x, rows: x[rows, 0], square, np.zeros(2, int)))
    out = np.zeros(2, "f")
    with pytest.raises(IndexError):
        pick(square, np.array([1, 3]), out=out)
    assert not out.any()


def test_a_parameter_of_the_function_may_be_called_out(square):
    add = foldry.compile(foldry.trace(lambda x, out: x + out, square, out=square))
    np.testing.assert_array_equal(add(square, out=square), square * 2)


def test_keywords_and_keys_in_any_order(square, repeated):
    def difference(*, d, b):
        return d["p"] - d["q"] * b

    compiled = foldry.compile(foldry.trace(difference, d={"p": square, "q": square}, b=1.0))
    result = repeated(compiled, b=3.0, d={"q": square, "p": square * 2})
    np.testing.assert_array_equal(result, -square)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: (x.astype("f8"), 1.0), TypeError, "x must have type float32, not float64"),
        (
            lambda x: (x[:2], 1.0),
            ValueError,
            r"x must have shape \(n, n\) with n = 2, not \(2, 3\)",
        ),
        (lambda x: (x[0], 1.0), ValueError, r"x must have shape \(n, n\)"),
        (lambda x: (1.0, 1.0), TypeError, "x must be an array, not float"),
        (lambda x: (x, x), TypeError, "scale must be a number, not ndarray"),
        (lambda x: (x,), TypeError, r"as it was traced: scaled_sum\(x, scale, axis=0\)"),
        (lambda x: (x, "1"), TypeError, "as it was traced"),
    ],
)
def test_wrong_arguments(module, square, change, error, message):
    with pytest.raises(error, match=message):
        module(*change(square), axis=0)


def test_a_number_that_was_compiled_in(module, square, repeated):
    repeated(module, square, 1.0, axis=0)
    with pytest.raises(TypeError, match="axis=0"):
        module(square, 1.0, axis=1)


def test_code_for_another_machine(square):
    foreign = (
        "x86" if foldry.runtime.native.loader.host_triple().startswith("aarch64") else "aarch64"
    )
    with pytest.raises(RuntimeError, match="this CPU cannot run"):
        foldry.compile(foldry.trace(np.sum, square), foreign)(square)


def test_copies_and_introspection(module, square, repeated):
    expected = repeated(module, square, 2.0, axis=0)
    for other in (copy.copy(module), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        np.testing.assert_array_equal(other(square, 2.0, axis=0), expected)
    assert "out" in inspect.signature(module).parameters
    assert module.explain().startswith("scaled_sum(x: float32[n, n], scale: float64[])")


@pytest.mark.parametrize(
    ("fn", "shape", "loops"),
    [
        (lambda x: x.sum(1), ("rows", 768), "i = rows (1024), r = 768"),
        (lambda x: x.sum(0), ("rows", 768), "r = rows (1024), i = 768"),
        (lambda x: x.sum(2), ("batch", 8, "width"), "i = 8*batch (8192), r = width (1024)"),
        (lambda x: x.sum(1), ("a", "b", "c"), "i1 = a (1024), r = b (1024), i = c (1024)"),
        (lambda x: x[1:].sum(), ("n",), "r = max(n - 1, 0) (1023)"),
        (lambda x: x[::2].sum(), ("n",), "r = ((n + 1) // 2) (512)"),
    ],
)
def test_explain_gives_each_loop_in_the_named_sizes(fn, shape, loops):
    module = foldry.compile(foldry.trace(fn, Spec(shape, "float32")))
    assert f"  loops: {loops}" in module.explain().splitlines()


def test_explain_follows_the_layout_that_was_planned_last():
    module = foldry.compile(foldry.trace(lambda x: x.sum(), Spec(("a", "b"), "float32")))
    x = np.ones((40, 40), "f")
    module(x)
    assert "loops: r = a*b (1600)\n" in module.explain()
    module(np.ones((40, 50), "f")[:, :40].T)  # the sizes are equal, so only the strides can tell
    assert "loops: r1 = b (40), r = a (40)\n" in module.explain()


def test_the_eager_functions_cast_to_out_and_check_it(square):
    assert foldry.mean(square, 0, out=np.zeros(3, "f8")).tolist() == [4, 5, 6]
    for out, error in [
        (np.zeros(4, "f"), ValueError),
        (np.zeros((1, 3), "f"), ValueError),
        (np.frombuffer(bytes(12), "f"), ValueError),
        ([0, 0, 0], TypeError),
    ]:
        with pytest.raises(error, match="out"):
            foldry.sum(square, 0, out=out)
