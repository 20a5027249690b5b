"""A division by a row's total becomes a product only where that cannot be told apart."""

import numpy as np

import foldry


def normalise(e):
    return e / e.sum(1, keepdims=True)


def test_shifted_exponentials_are_not_divided_one_by_one():
    x = np.zeros((64, 512), "float32")
    graph = foldry.trace(lambda x: normalise(np.exp(x - x.max(1, keepdims=True))), x)
    row_by_row = foldry.CpuSchedule()  # rows abreast would share one vector division
    assert "divps" not in foldry.compile(graph, "x86:avx2", row_by_row).kernels[0].source


def test_a_total_whose_reciprocal_overflows():
    x = np.full((3, 64), -100, "float32")
    assert np.all(foldry.jit(lambda x: normalise(np.exp(x)))(x) == 1 / 64)


def test_the_largest_over_itself_is_one():
    x = np.random.default_rng(0).random((500, 64), "float32")
    assert np.all(foldry.jit(lambda x: x / x.max(1, keepdims=True))(x).max(1) == 1)
