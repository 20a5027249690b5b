"""The accuracy contract, on the data that strains it most."""

import mmap

import fuzzing
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from ulps import ULPS, exact, operands, ulps

import foldry
from foldry import CpuSchedule
from foldry.compiler import ir
from foldry.core import dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

every_target = pytest.mark.parametrize("target", fuzzing.CPU_TARGETS)
LAYOUTS = [
    ((5_000_000,), 0),
    ((2, 2_000_000), 1),
    ((2_000_000, 2), 0),
    ((50_000, 100), 0),
    ((3, 100_000, 9), 1),
    ((100_000, 5, 7), (0, 2)),
]


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
@every_target
def test_sums_do_not_drift(shape, axis, target):
    total = foldry.jit(lambda x: x.sum(axis), target=target)
    x = np.full(shape, 0.1, np.float32)
    count = x.size // total(x).size
    assert_allclose(total(x), float(np.float32(0.1)) * count, rtol=2e-6)


@pytest.mark.parametrize("vector", ["kept", "reduced"])
@pytest.mark.parametrize(("lanes", "unroll"), [(1, 1), (4, 8)])
def test_no_schedule_loses_small_terms_after_a_large_one(vector, lanes, unroll):
    x = np.full((4, 100_003), 2.0**-24, np.float32)  # each is the most that 1 + x can lose
    x[:, ::1024] = 1
    module = foldry.compile(
        foldry.trace(lambda x: x.sum(1), x), schedule=CpuSchedule(vector, lanes, unroll)
    )
    assert_allclose(module(x), x.sum(1, dtype=float), rtol=2e-6)


@pytest.mark.parametrize(("shape", "axis"), [*LAYOUTS, ((500, 700), 1), ((500, 70), 0)], ids=str)
def test_variance_far_from_zero(shape, axis):
    x = 10_000 + np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_allclose(foldry.var(x, axis), x.var(axis, dtype=float), rtol=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [*LAYOUTS, ((500, 700), 1), ((500, 70), 0)], ids=str)
def test_equal_values_have_that_mean_and_no_spread(shape, axis):
    x = np.full(shape, 288.1, np.float32)
    assert_array_equal(foldry.mean(x, axis), x.flat[0])
    assert_array_equal(foldry.std(x, axis), 0)


@pytest.mark.parametrize("op", sorted(ir.FUNCTIONS))
@every_target
def test_functions_in_ulps(op, target):
    function = getattr(scipy.special if op in ("erf", "erfc") else np, op)
    compiled = foldry.jit(lambda *args: function(*args), target=target)
    for dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        arrays = operands(op, dtype, count=1000)
        errors = ulps(compiled(*arrays), exact(op, *arrays))
        assert errors.max() <= ULPS[op], (dtype, [array[errors.argmax()] for array in arrays])


@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
@every_target
def test_half_precision_casts(half, target):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    widened = foldry.jit(lambda x: x.astype(np.float32), target=target)(halves)
    assert_array_equal(widened, halves.astype(np.float32))
    x = np.frombuffer(np.random.default_rng(0).bytes(2**20), np.float32)
    narrowed = foldry.jit(lambda x: x.astype(half), target=target)(x)
    assert_array_equal(narrowed.astype(np.float32), x.astype(half).astype(np.float32))


class TestPast2To31:
    LENGTH = 2**31 + 77

    @pytest.fixture
    def zeros(self):
        """Pages that are only read all share one frame."""
        return np.frombuffer(mmap.mmap(-1, self.LENGTH, flags=mmap.MAP_PRIVATE), np.uint8)

    def test_offsets_and_indices(self, zeros):
        zeros[[5, 2**31 + 5, 2**31 + 9]] = 1, 200, 200
        found = foldry.jit(lambda x: (x.sum(), x.argmax()))(zeros)
        assert found == (401, 2**31 + 5)

    def test_strides_and_gathers(self, zeros):
        zeros[2**31 + 5] = 7
        rows = np.lib.stride_tricks.as_strided(zeros, (2, 70), (2**31, 1))
        assert_array_equal(foldry.sum(rows, axis=1), [0, 7])
        assert_array_equal(foldry.max(rows, axis=0), rows[1])
        picked = foldry.jit(lambda x, i: x[i])(zeros, np.arange(2**31, 2**31 + 70))
        assert_array_equal(picked, rows[1])

    def test_counts(self):
        x = np.broadcast_to(np.full(2**12, 0.1, np.float32), (2**20 + 1, 2**12))
        count, mean = foldry.jit(lambda x: (np.count_nonzero(x), x.mean()))(x)
        assert count == 2**32 + 2**12
        assert_allclose(mean, 0.1, rtol=2e-6)
