"""What the vector cores compute without the types and the instructions that they lack."""

import ascend_vendor as vendor
import matrix
import numpy as np
import pytest
from oracle import assert_within_bounds

import foldry
from foldry.schedules.ascend.preset import AscendSchedule

SPECIAL = np.array([0, 1e-45, 1e-39, 0.5, 1, 2, 3, 2**24 + 2, 3.4e38, np.inf, np.nan], "f4")
SPECIAL = np.r_[SPECIAL, -SPECIAL]


def on_vector_cores(fn, *inputs, schedule=None):
    module = foldry.compile(foldry.trace(fn, *inputs), target="ascend", schedule=schedule)
    assert "CPU" not in module.explain()
    return module


def check(fn, *inputs, schedule=None):
    results = on_vector_cores(fn, *inputs, schedule=schedule)(*inputs)
    assert_within_bounds(foldry.trace(fn, *inputs), inputs, results)


def any_floats(seed, count=50_000):
    return np.random.default_rng(seed).integers(0, 2**32, count, "u4").view("f4")


def with_special_pairs(x, y):
    a, b = np.meshgrid(SPECIAL, SPECIAL)
    return np.r_[x, a.ravel()].astype("f4"), np.r_[y, b.ravel()].astype("f4")


def assert_within_ulps(fn, inputs, ulps):
    actual = on_vector_cores(fn, *inputs)(*inputs)
    with np.errstate(all="ignore"):
        exact = fn(*(x.astype("f8") for x in inputs))
        rounded = exact.astype("f4")
        usual = np.isfinite(rounded)
        assert np.max(abs(actual - exact)[usual] / np.spacing(abs(rounded[usual]))) <= ulps
    np.testing.assert_array_equal(actual[~usual], rounded[~usual])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("fn", [np.sin, np.cos, np.tan])
def test_angles_of_any_size(fn):
    near_axes = np.arange(20_000) * (np.pi / 2)
    closest = 16367173 * 2.0**72  # of all float32 values, to a multiple of pi/2
    moderate = np.random.default_rng(0).uniform(-9, 9, 50_000)
    with np.errstate(invalid="ignore"):
        x = np.r_[any_floats(0), moderate, near_axes, closest, SPECIAL].astype("f4")
    assert_within_ulps(fn, [x], 4)


def test_powers_over_the_whole_range():
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        x = np.r_[abs(any_floats(1)), rng.uniform(0.5, 2, 50_000), 1 + rng.normal(0, 1e-5, 9_000)]
        y = rng.uniform(-155, 130, len(x)) / np.log2(x)
        inputs = with_special_pairs(x, y)
    assert_within_ulps(np.power, inputs, 4)


def test_fmod_is_exact():
    with np.errstate(invalid="ignore"):
        inputs = with_special_pairs(any_floats(2), any_floats(3))
    assert_within_ulps(np.fmod, inputs, 0)


@pytest.mark.parametrize("order", [2, 3, 0.5, -1, -2, 2.5, 40])
@pytest.mark.parametrize("split", [False, True])
def test_norms_neither_overflow_nor_underflow(order, split):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((44, 300)) * np.logspace(-44, 37.5, 44)[:, None]).astype("f4")
    x[:4] = 0
    x[1, 5], x[2, 7], x[3, :2] = np.inf, np.nan, (3e20, 4e20)
    schedule = AscendSchedule(split=split, rows="resident")
    check(lambda x: np.linalg.norm(x, order, axis=1), x, schedule=schedule)


def test_a_norm_fits_where_the_power_of_its_sum_does_not():
    check(lambda x: np.linalg.norm(x, 0.05, axis=1), np.full((2, 300), 1e-30, "f4"))


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("shape", [(9, 300), (9, 1)])
def test_a_norm_that_feeds_another_kernel(shape, order):
    x = matrix.sample(np.random.default_rng(0), shape) * 1e20
    check(lambda x: np.linalg.norm(x, order, axis=1).mean(), x)


def test_float64_that_was_asked_for_is_kept():
    x = np.array([1e8, 1, -1e8], "f4")
    module = foldry.compile(foldry.trace(lambda x: x.sum(dtype="f8").astype("f4"), x), "ascend")
    assert "CPU" in module.explain()
    assert module(x) == 1


@pytest.mark.parametrize("ddof", [1, 0.75, 100])
def test_a_masked_variance_with_a_correction(ddof):
    x = matrix.sample(np.random.default_rng(0), (9, 70))
    check(lambda x: np.nanvar(x, 1, ddof=ddof), np.where(x > 1, np.float32("nan"), x))


def integer_arithmetic(a, b):
    quotients = a // b, a % b, a // (b >> 9)
    return a + b, a * b, -a, ~a, abs(a), a << (b & 7), a >> (b & 7), a < b, *quotients


def conversions(a, b):
    wide = a.astype("f4")
    return wide, (wide / 2).astype(a.dtype), a.astype("i2"), a.astype("u2"), a.astype("i8")


def folds(a, b):
    return a.sum(1), a.sum(1, a.dtype), a.min(1), a.argmax(1), np.where(a > b, a, 7).max(1)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint64"])
@pytest.mark.parametrize("fn", [integer_arithmetic, conversions, folds])
def test_integers_are_exact(fn, dtype):
    a, b = (matrix.sample(np.random.default_rng(seed), (9, 300), dtype) for seed in range(2))
    edges = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, ~np.zeros((), dtype)], dtype)
    a[0, :25], b[0, :25] = edges.repeat(5), np.tile(edges, 5)
    module = on_vector_cores(fn, a, b, schedule=AscendSchedule(split=True))
    with np.errstate(all="ignore"):
        for actual, expected in zip(module(a, b), fn(a, b), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("split", [False, True])
def test_bools_are_compared_and_searched(split):
    a, b = np.random.default_rng(0).random((2, 9, 300)) < 0.01

    def fn(a, b):
        return a.argmax(1), (~a).argmin(1), (a < b).any(1)

    check(fn, a, b, schedule=AscendSchedule(split=split))


@vendor.required
def test_the_vendor_agrees_on_long_division_and_short_states(monkeypatch):
    def fn(x, y, n):
        return np.fmod(x, y).max(1), (x > 1).argmax(1), (n // (n >> 40)).max(1).astype("f4")

    rng = np.random.default_rng(0)
    inputs = *matrix.sample(rng, (2, 3, 300)) ** 9, matrix.sample(rng, (3, 300), "u8")
    module = on_vector_cores(fn, *inputs, schedule=AscendSchedule(split=True))
    source = "\n".join(kernel.source for kernel in module.kernels)
    assert not vendor.unlinked(vendor.for_device(source, module.device.product))
    vendor.use_cpu_rewrite(monkeypatch)
    for actual, expected in zip(module(*inputs), fn(*inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
