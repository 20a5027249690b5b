from typing import NamedTuple

import numpy as np
import pytest
import scipy.stats
from matrix import TwoLargest

from foldry.core.errors import UnsupportedError
from foldry.frontend.api.reducer import Reducer, check_laws


class Moments(NamedTuple):
    n: float
    mean: float
    squares: float
    cubes: float


class Skewness(Reducer):
    def identity(self):
        return Moments(0, 0, 0, 0)

    def lift(self, x, index):
        return 1.0, x, 0.0, 0.0

    def combine(self, a, b):
        n, gap = a.n + b.n, b.mean - a.mean
        step = gap / np.maximum(n, 1)
        cross = gap * step * a.n * b.n
        tilt = step * (cross * (a.n - b.n) + 3 * (a.n * b.squares - b.n * a.squares))
        return n, a.mean + step * b.n, a.squares + b.squares + cross, a.cubes + b.cubes + tilt

    def finish(self, state, count):
        return np.sqrt(count) * state.cubes / state.squares**1.5


class LastPositive(Reducer):
    def identity(self):
        return (-1,)

    def lift(self, x, index):
        return (np.where(x[0] * x[1] > 0, index, -1),)

    def combine(self, a, b):
        return (np.maximum(a[0], b[0]),)


@pytest.mark.parametrize("dtype", ["int16", "uint8", "float16", "float32"])
def test_two_largest(agrees, sample, dtype):
    def oracle(x):
        return np.sort(x)[:, -1], np.sort(x)[:, -2]

    agrees(lambda x: TwoLargest()(x, axis=1), sample((3, 7), dtype), oracle=oracle)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_skewness_with_a_mask(agrees, sample, dtype):
    keep = np.arange(9) % 4 > 0
    agrees(
        lambda x: Skewness()(x, axis=-1, keepdims=True, where=keep),
        sample((3, 9), dtype),
        oracle=lambda x: scipy.stats.skew(x[:, keep], axis=-1, keepdims=True),
    )


def test_several_inputs_and_the_index(traced):
    x, y = np.array([[1, 1, -1], [-1, -1, -1]]), np.array([1, 1, 1])
    assert traced(lambda x, y: LastPositive()((x, y), axis=1), x, y).tolist() == [1, -1]


def test_lawful_reducers_pass(sample):
    check_laws(TwoLargest())
    check_laws(TwoLargest(), sample(9, "int8"))
    check_laws(Skewness())
    check_laws(LastPositive(), (sample(9), sample(9)))


def scalar_reducer(identity, combine):
    methods = {
        "identity": lambda self: (identity,),
        "lift": lambda self, x, index: (x,),
        "combine": lambda self, a, b: (combine(a[0], b[0]),),
    }
    return type("Custom", (Reducer,), methods)()


@pytest.mark.parametrize(
    ("law", "identity", "combine"),
    [
        ("identity", 0, np.maximum),
        ("commutativity", 0, lambda a, b: np.where(a == 0, b, a)),
        ("associativity", 0, lambda a, b: a + b + (a * b) ** 2 / 100),
    ],
)
def test_a_broken_law_is_named(law, identity, combine):
    with pytest.raises(AssertionError, match=f"Custom breaks the law of {law}"):
        check_laws(scalar_reducer(identity, combine))


def test_combine_may_not_branch_or_read_arrays(traced, sample):
    for combine in (lambda a, b: a if a > b else b, lambda a, b: a + b * np.ones(())):
        with pytest.raises(UnsupportedError):
            traced(scalar_reducer(0, combine), sample(3))
