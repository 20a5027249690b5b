"""Paddle's and CANN's sums, against their documented rules."""

import numpy as np
import pytest

import foldry
from foldry.frontend import aclnn, paddle

X = np.arange(24, dtype="float32").reshape(2, 3, 4)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("options", "axis"),
    [
        ({}, None),
        ({"dim": []}, None),
        ({"dim": -1}, -1),
        ({"dim": [0, 2]}, (0, 2)),
        ({"dim": np.array([0, 2])}, (0, 2)),
        ({"dim": [1], "reduce_all": True}, None),
    ],
)
def test_paddle_axes(options, axis):
    assert_same(paddle.reduce_sum(X, **options), X.sum(axis))
    assert_same(paddle.reduce_sum(X, keep_dim=True, **options), X.sum(axis, keepdims=True))


def test_paddle_keeps_the_type_and_wraps():
    assert_same(paddle.reduce_sum(np.full(3, 100, "uint8")), np.uint8(44))
    assert_same(paddle.reduce_sum(np.full(2, 2**30, "int32")), np.int32(-(2**31)))


@pytest.mark.parametrize("dim", [0, -1])
def test_a_scalar_has_one_axis(dim):
    x = np.array(2.5, "float32")
    assert_same(paddle.reduce_sum(x, dim, keep_dim=True), x)
    assert_same(aclnn.reduce_sum(x, [dim], True, "float32"), x)


def test_aclnn_casts_first():
    x = np.array([[0.75, 0.75], [1.5, -1.5], [0, 0]], "float32")
    assert_same(aclnn.reduce_sum(x, [1], False, "int32"), np.zeros(3, "int32"))
    assert_same(aclnn.reduce_sum(x, [1], False, bool), np.array([True, True, False]))


def test_aclnn_takes_no_dims_for_all_of_them():
    assert_same(aclnn.reduce_sum(X, [], True, "float32"), X.sum(keepdims=True))


def test_aclnn_writes_through_strides():
    buffer = np.full(8, -1, "float32")
    aclnn.reduce_sum(X.T, [1, 2], False, "float32", out=buffer[::2])
    assert buffer.tolist() == [60, -1, 66, -1, 72, -1, 78, -1]


def test_aclnn_sums_nothing_to_zero_unless_complex():
    assert_same(aclnn.reduce_sum(X[:0], [0], False, "float32"), np.zeros((3, 4), "float32"))
    graph = foldry.trace(aclnn.reduce_sum, foldry.Spec(("n",)), [0], False, "complex64")
    module = foldry.compile(graph)
    assert_same(module(X[0, 0], [0], False, "complex64"), np.complex64(6))
    with pytest.raises(ValueError, match="empty array cannot have a complex type"):
        module(X[0, 0, :0], [0], False, "complex64")


@pytest.mark.parametrize(
    ("x", "dims", "dtype", "out", "message"),
    [
        (X, [0, -3], "float32", None, "repeated axis"),
        (X, [3], "float32", None, "out of bounds"),
        (np.ones(()), [1], "float32", None, "out of bounds"),
        (np.ones((1,) * 9), [0], "float32", None, "at most 8 dimensions"),
        (X, [0], None, None, "needs a dtype"),
        (X, [0, 1], "float32", np.empty(4), "out must have type float32"),
    ],
)
def test_aclnn_refuses(x, dims, dtype, out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aclnn.reduce_sum(x, dims, False, dtype, out)


def test_both_trace_into_one_kernel():
    def sums(x):
        return paddle.reduce_sum(x * x, [1]), aclnn.reduce_sum(x, [1], False, "float32")

    module = foldry.compile(foldry.trace(sums, foldry.Spec(("rows", "columns"))))
    squares, totals = module(X[0])
    assert len(module.kernels) == 1
    assert_same(squares, (X[0] ** 2).sum(1))
    assert_same(totals, X[0].sum(1))
