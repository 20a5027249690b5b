"""Each test fails if one of the ways round TVM's or LLVM's habits is lost."""

import subprocess
import sys

import fuzzing
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import foldry
from foldry.core import dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = np.array([0, -0.0, 1, -1, 1e-8, 1e8, 3e38, np.inf, -np.inf, np.nan, 1e-45], np.float32)


def pairs(values):
    return [np.ascontiguousarray(x).ravel() for x in np.meshgrid(values, values)]


@pytest.fixture(params=fuzzing.CPU_TARGETS)
def same_as_numpy(request):
    def check(fn, *arrays):
        results = foldry.jit(fn, target=request.param)(*arrays)
        for number, (result, right) in enumerate(zip(results, fn(*arrays), strict=True)):
            assert_array_equal(result, right, f"result {number}", strict=True)

    return check


def test_floats_are_not_simplified_as_reals(same_as_numpy):
    same_as_numpy(
        lambda a, b: (a * 0, a - a, (a + b) - a, a / a, 1 / -a, 1 / (a + 0)), *pairs(FLOATS)
    )


def test_nan_in_comparisons_and_extremes(same_as_numpy):
    def fn(a, b):
        return a != a, a != b, ~(a < b), a >= b, a.astype(bool), np.maximum(a, b), np.minimum(a, b)

    same_as_numpy(fn, *pairs(FLOATS))


def test_products_are_not_fused_into_some_sums(same_as_numpy):
    x, s = np.random.default_rng(0).standard_normal((2, 5, 99), np.float32)
    same_as_numpy(lambda x, s: (x * s - (x * s).max(1, keepdims=True), x * s + x), x, s)


def test_a_cast_down_and_up_rounds(same_as_numpy):
    x = np.linspace(1, 2, 99)
    same_as_numpy(lambda x: [x.astype(t).astype(float) for t in ("f2", "f4")], x)


def test_bools_compare(same_as_numpy):
    def fn(a, b):
        return a ^ b, a == b, a != b, a < b, a >= b, a + b, a * b, np.logical_xor.reduce(a & ~b)

    same_as_numpy(fn, *pairs(np.arange(9) % 2 == 0))


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u1", "u8"])
def test_integers_wrap_and_never_trap(same_as_numpy, dtype):
    def fn(a, b):
        return a // b, a % b, a + 1 > a, (a * 2) // 2, a - b, abs(a), -a, a << b, a >> b

    low, high = dtypes.bounds(np.dtype(dtype))
    values = np.array([low, low + 1, max(low, -1), 0, 1, 2, 7, high - 1, high], dtype)
    same_as_numpy(fn, *pairs(values))


def test_a_long_chain_of_selects_compiles(same_as_numpy):
    def fn(x):
        for step in range(40):
            x = np.where(x > step, x - 1, x + 2)
        return (x,)

    same_as_numpy(fn, np.arange(99, dtype=np.float32))


def test_no_alignment_is_assumed(same_as_numpy):
    x = np.frombuffer(bytearray(4 * 999 + 1), np.float32, offset=1)
    x[:] = np.arange(999)
    same_as_numpy(lambda x: (x.sum(), x + 1), x)


@pytest.mark.parametrize("length", [0, 1, 3, 9])
def test_a_split_longer_than_the_row(length):
    graph = foldry.trace(np.sum, foldry.Spec(("n",)))
    module = foldry.compile(graph, schedule=foldry.CpuSchedule(split=64))
    assert module(np.ones(length, np.float32)) == length


def test_the_exception_hook_is_left_alone():
    script = (
        "import sys; sys.modules['torch'] = None; import foldry.targets.tir.code; "
        "assert sys.excepthook is sys.__excepthook__"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_maximum_of_halves_is_taken_in_float32():
    graph = foldry.trace(lambda x: x.max(1), foldry.Spec((100, 500), "float16"))
    source = foldry.compile(graph, "x86:avx2").kernels[0].source
    assert "vmaxps" in source and "vpblendvb" not in source
