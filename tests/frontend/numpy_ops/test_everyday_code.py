import numpy as np
import pytest

import foldry
from foldry.frontend.numpy_ops.library import EAGER


def weighted(x, weights):
    return (x * weights if isinstance(weights, np.ndarray) else x).sum(-1)


def shared(x):
    y = x * 2
    same, other = np.asarray(y), np.array(y)
    same += 1
    other += 5
    total = np.asarray(y.sum())
    also = total
    also += 1
    return y, other, total


CASES = [
    lambda x: weighted(x, x[0]),
    lambda x: x * np.isscalar(x.sum()) + np.isscalar(x) + isinstance(x.sum(), float),
    lambda x: (x ** x.max().clip(2, 2), x * x.sum(), x.sum(initial=x.max())),
    shared,
    lambda x, xp=np: x * np.array(2) if xp is np else x,
    lambda x: (np.asarray(x, dtype=float).sum(0), np.asanyarray(x), np.array(x[0], ndmin=4)),
    lambda x: (np.array([x.min(), x.max()]), x * np.array([1, 2, 3, 4])),
    lambda x: (np.split(x, 2, axis=-1), np.split(x, [1, -1, 9], 1), np.split(x, 1)),
    lambda x: np.split(x, 3, axis=-1),
    lambda x: (np.repeat(x, 2, 1), np.repeat(x, 3), np.repeat(x, 0, -1), np.repeat(x, [2, 1], 0)),
    lambda x: np.repeat(x, -1, 0),
    lambda x: (np.tril(x), np.triu(x, 1), np.tril(x > 0, -1), np.triu(x[0, 0])),
    lambda x: (np.select([x > 1, x > 0], [x, 2]), np.select([x[0] > 0], [1], np.nan)),
    lambda x: np.select([x], [1]),
]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("fn", CASES)
def test_agrees_with_numpy(agrees, sample, fn, dtype):
    agrees(fn, sample((2, 3, 4), dtype))


def test_they_compile_for_any_size(sample):
    def gated(x):
        value, gate = np.split(np.asarray(x), 2, axis=-1)
        return weighted(np.tril(np.repeat(value, 2, 0)), gate[0])

    fused = foldry.jit(gated)
    for shape in ((50, 80), (70, 100)):
        x = sample(shape, "float64")
        np.testing.assert_allclose(fused(x), gated(x), atol=1e-12)
    with pytest.raises(ValueError, match="equal division"):
        fused(sample((50, 81), "float64"))


@pytest.mark.parametrize(
    "same",
    [
        lambda y: (y, y.conj()),
        lambda y: (np.zeros_like(y.sum()),) * 2,
        lambda y: (np.where(y.sum() > 0, 1.0, 2.0),) * 2,
    ],
)
def test_an_update_reaches_every_name_of_an_array(agrees, sample, same):
    def fn(x):
        first, second = same(x * 2)
        second += 1
        return first

    agrees(fn, sample((3, 4)))


@pytest.mark.parametrize("view", [lambda y: y.reshape(-1), lambda y: np.einsum("ij->ji", y)])
def test_a_view_is_never_stale(traced, sample, view):
    def fn(x):
        y = x * 2
        seen = view(y)
        y += 1
        return seen

    with pytest.raises(foldry.UnsupportedError, match="another view"):
        traced(fn, sample((3, 4)))


@pytest.mark.parametrize("value", [lambda part: 7, lambda part: -part, lambda part: np.ones(2)])
@pytest.mark.parametrize(
    "key", [0, np.s_[:, -1], np.s_[1, 2], np.s_[1:, ::2], np.s_[..., 3:0:-2], np.s_[9:], 5]
)
def test_assigning_to_a_part(agrees, sample, key, value):
    def fn(x):
        y = x * 2
        y[key] = value(x[key])
        return y

    agrees(fn, sample((3, 4)))


def test_assigning_to_a_part_compiles(sample):
    def fn(x):
        y = x.copy()
        y[1:, ::-2] = y[:-1, ::-2] * 2
        y[0] = 0
        return y.sum(1), y

    fused = foldry.jit(fn)
    for shape in ((3, 4), (50, 81)):
        x = sample(shape, "int32")
        for got, wanted in zip(fused(x), fn(x), strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", sorted(set(EAGER) - {"dot", "vecdot", "minmax"}))
def test_a_full_reduction_is_an_immutable_scalar(traced, sample, name):
    def fn(x):
        result = getattr(foldry, name)(x)
        assert np.isscalar(result) == (result.ndim == 0)
        return result

    traced(fn, sample((4,)))
