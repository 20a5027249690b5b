"""Rows on which the quick form of a reduction goes wrong, on every target and kind of schedule."""

import shutil
from fractions import Fraction

import numpy as np
import pytest
import scipy.special
from cuda_emulator import Job, compile_for_host
from numpy.testing import assert_allclose, assert_array_equal

import foldry
from foldry import CpuSchedule, CudaSchedule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
inf, nan = np.inf, np.nan
LENGTH = 203


def hard_rows(dtype):
    """Ordinary rows lie between the others, so that one vector holds both kinds."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    huge, tiny = float(info.max), float(info.tiny)
    signs, half = np.resize([1, -1], LENGTH), LENGTH // 2

    def ones_after(*first):
        return [*first, *[1] * (LENGTH - len(first))]

    rows = [
        *(np.full(LENGTH, value) for value in (18.2, -0.1, 0, 1, huge / 1.3, tiny / 7)),
        *(signs * size for size in (huge / 2, huge**0.6, tiny**0.6, tiny / 8)),
        [0] * (LENGTH - 1) + [huge**0.5 * 4],
        [huge / 3] * half + [1.7] + [3 / huge] * half,
        [3 / huge] * half + [-1.7] + [huge / 3] * half,
        np.resize([huge**0.3, huge**-0.3], LENGTH),
        [huge / 5] * (LENGTH - 1) + [0],
        ones_after(*[tiny**0.5 * info.eps**0.4] * 2, huge / 3),  # subnormal on the way
        1 + info.eps * (signs > 0),
        ones_after(18.2, inf),
        ones_after(18.2, 0, -inf),
        ones_after(18.2, nan),
    ]
    ordinary = 1 + rng.standard_normal((len(rows), LENGTH)) / 8
    return np.stack([rows, ordinary], 1).reshape(-1, LENGTH).astype(dtype)


def rounded(exact, root=False):
    if root and exact:
        shift = (exact.numerator.bit_length() - exact.denominator.bit_length()) // 2
        return np.ldexp(float(exact / Fraction(4) ** shift) ** 0.5, shift)
    return float(exact) if abs(exact) <= np.finfo(float).max else inf if exact > 0 else -inf


def exact_results(row):
    """The product, the variance and the standard deviation."""
    if not np.isfinite(row).all():
        return row.prod(), nan, nan
    values = np.array([Fraction(float(x)) for x in row])
    variance = ((values - values.mean()) ** 2).mean()
    return rounded(values.prod()), rounded(variance), rounded(variance, root=True)


def statistics(axis):
    def fn(x):
        normalised = foldry.layer_norm(x, axis=axis, eps=1e-12)
        return x.prod(axis), x.var(axis), x.std(axis), x.mean(axis), normalised

    return fn


def check(rows, axis, results):
    *found, mean, normalised = results
    info = np.finfo(rows.dtype)
    right = np.array(list(map(exact_results, rows))).T.astype(rows.dtype)
    for actual, wanted, ulps in zip(found, right, (LENGTH, 20, 20), strict=True):
        assert_allclose(actual, wanted, rtol=ulps * info.eps, atol=info.smallest_subnormal)
    constant = (rows == rows[:, :1]).all(1)
    assert_array_equal(mean[constant], rows[constant, 0])
    assert_array_equal(np.moveaxis(normalised, axis, 1)[constant], 0)
    assert_array_equal(np.array(found[1:])[:, constant], 0)
    wide = rows[14] / abs(rows[14])  # of either sign, and too large to square
    wide = (wide - wide.mean()) / wide.std()
    assert_allclose(np.moveaxis(normalised, axis, 1)[14], wide, rtol=20 * info.eps)
    assert_allclose(mean[1::2], rows[1::2].mean(1, dtype=float), rtol=20 * info.eps)


def laid_out(rows, axis):
    return rows if axis else rows.T.copy()


@pytest.mark.parametrize(
    ("target", "axis", "dtype", "schedule"),
    [
        ("cpu", 1, "f8", None),
        ("cpu", 1, "f4", CpuSchedule("reduced", 8, 2, abreast=4)),
        ("cpu", 1, "f4", CpuSchedule("reduced", 4, 2, split=200, rows="merged")),
        ("cpu", 0, "f4", CpuSchedule("kept", 4, 2, strip=4)),
        ("cpu", 0, "f8", CpuSchedule("kept", 4, 2, strip=2, split=200)),
        ("ascend", 1, "f4", None),
    ],
    ids=["rows", "abreast", "split-rows", "strips", "split-columns", "ascend"],
)
def test_hard_rows(target, axis, dtype, schedule):
    x = laid_out(rows := hard_rows(dtype), axis)
    module = foldry.compile(foldry.trace(statistics(axis), x), target=target, schedule=schedule)
    assert "CPU" not in module.explain()
    check(rows, axis, module(x))


@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
def test_hard_rows_on_a_gpu(tmp_path):
    rows = hard_rows("f4")
    schedules = [
        (1, CudaSchedule("reduced", 1, 128, 128, 2, rows="resident")),
        (0, CudaSchedule("kept", 2, 64, 4, 2, rows="merged")),
        (1, CudaSchedule("reduced", 1, 32, 32, 1, split=200, grain=16, rows="merged")),
    ]
    jobs = []
    for axis, schedule in schedules:
        x = laid_out(rows, axis)
        jobs.append(Job(foldry.trace(statistics(axis), x), [x], schedule))
    library = compile_for_host([source for job in jobs for source in job.sources], tmp_path)
    for (axis, _), job in zip(schedules, jobs, strict=True):
        check(rows, axis, job.run(library))


def test_products_that_fit():
    assert foldry.prod(np.arange(400.0)) == 0
    assert foldry.prod(np.tile(np.float32([2, 0.5]), 2048)) == 1
    assert foldry.nanprod(np.float32([2**100, nan, 2**100, 2**-100, 2**-99])) == 2
    assert foldry.prod(np.repeat(np.complex64([2j, 0.5]), 2049)) == 1j
    assert foldry.prod(np.float32([2**100, 2**100]), initial=2.0**-90) == 2.0**110
    assert np.signbit(foldry.prod(np.float32([-1, 0, 2])))


def test_one_huge_element_of_a_long_row():
    x = np.zeros(2**16, np.float32)
    x[777] = 1e19
    assert_allclose(foldry.var(x), x.var(dtype=float), rtol=1e-6)
    assert_allclose(foldry.std(x * 1e10j), 1e10 * x.std(dtype=float), rtol=1e-6)
    assert_allclose(foldry.std(x * 1e10, mean=np.float32(0)), 1e29 / 256, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_equal_values_among_nans(axis):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((40, 1), np.float32)
    values[7] = nan
    x = laid_out(np.where(rng.random((40, 333)) < 0.7, nan, values), axis)
    graph = foldry.trace(lambda x: (np.nanmean(x, axis), np.nanstd(x, axis)), x)
    mean, spread = foldry.compile(graph, schedule=CpuSchedule(rows="merged"))(x)
    assert_array_equal(mean, values[:, 0])
    assert_array_equal(spread, 0 * values[:, 0])


@pytest.mark.parametrize(
    ("fn", "schedule"),
    [
        (lambda x: x.mean(2), CpuSchedule("kept", flatten=("reduced",))),
        (lambda x: x.mean((1, 2))[:, None], CpuSchedule("reduced", split=99)),
        (lambda x: x[:, :, :6].mean((1, 2))[:, None], CpuSchedule("kept", flatten=("reduced",))),
        (lambda x: x.mean(2).max(1, keepdims=True), CpuSchedule("nested", 4, abreast=2)),
        (lambda x: x.max(2).mean(1, keepdims=True), CpuSchedule("nested", 4, abreast=2)),
        (lambda x: (x.mean(1, keepdims=True) + 0 * x).max(2), None),
    ],
    ids=["flat", "split", "half-flat", "nested", "around-nested", "stored"],
)
def test_equal_values_in_other_loops(fn, schedule):
    values = np.random.default_rng(0).standard_normal((50, 1), np.float32)
    x = np.tile(values[..., None], (1, 37, 7))
    assert (foldry.compile(foldry.trace(fn, x), schedule=schedule)(x) == values).all()


def test_a_row_in_doubt_does_not_read_another_rows_resident_values():
    def fn(x):
        powers = np.exp(x)
        return powers - powers.mean(1, keepdims=True)

    x = np.random.default_rng(0).standard_normal((50, 1), np.float32).repeat(77, 1)
    module = foldry.compile(foldry.trace(fn, x), schedule=CpuSchedule(rows="resident", abreast=4))
    assert_array_equal(module(x), 0)


@pytest.mark.parametrize("name", ["var", "nanvar"])
def test_a_given_mean_keeps_its_precision(name):
    x = np.float32([1e7 + 1, 1e7 + 2])
    mean = x.mean(dtype=float, keepdims=True)
    result, right = (getattr(module, name)(x, mean=mean) for module in (foldry, np))
    assert (result, result.dtype) == (0.25, right.dtype)


@pytest.mark.parametrize("size", [1e25, 1e-25])
def test_rms_norm_of_values_whose_squares_do_not_fit(size):
    x = np.float32([3 * size, -4 * size] * 50)
    assert_allclose(foldry.rms_norm(x, eps=0.0), np.resize([3, -4], 100) / 12.5**0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("target", "dtype", "length"), [("cpu", "f8", 2), ("cpu", "f4", 99_999), ("ascend", "f4", 99)]
)
def test_logsumexp_keeps_a_small_result(target, dtype, length):
    x = np.full((5, length), -40, dtype)
    x[:, -1], x[1], x[2, 0], x[3, 0] = 0, -inf, inf, nan
    module = foldry.compile(foldry.trace(lambda x: foldry.logsumexp(x, 1), x), target=target)
    small = (length - 1) * np.exp(-40)
    assert_allclose(module(x), [small, -inf, inf, nan, small], rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ([0, -40.0], {"b": np.array([1, -3.0])}),
        ([0, -40.0], {"b": np.array([-1, 3.0]), "return_sign": True}),
        ([0, 0, -1.0], {"b": np.array([-1, 1, 3.0])}),
    ],
)
def test_a_weighted_logsumexp_does_too(x, options):
    found, right = (module.logsumexp(x, **options) for module in (foldry, scipy.special))
    assert_allclose(found, right, rtol=1e-14)


def test_a_complex_logsumexp_does_too():
    assert_allclose(foldry.logsumexp([0j, -40 + 1j]), np.exp(-40 + 1j), rtol=1e-14)
