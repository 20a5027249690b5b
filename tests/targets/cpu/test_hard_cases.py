"""Small inputs that other libraries get wrong, and whole jobs, as a user writes them."""

import math
import multiprocessing
import sys

import matrix
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import foldry
from foldry import pipeline
from foldry.abi.program import Role
from foldry.core import dtypes
from foldry.runtime import arrays
from foldry.runtime.plan import make_plan
from foldry.schedules.cpu.machines import CPUS
from foldry.targets.cpu.target import CpuTarget

inf, nan = np.inf, np.nan


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def f32(*values):
    return np.array(values, np.float32)


def kernel_count(fn, *args):
    return len(foldry.compile(foldry.trace(fn, *args)).kernels)


def workspace_bytes(fn, *args):
    """All that a call allocates, its results included."""
    module = foldry.compile(foldry.trace(fn, *args))
    layouts = [arrays.layout_of(x) for x in (*args, *module.captured)]
    plan = make_plan(module.program, module.kernels, layouts)
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in plan.allocations)


def test_long_columns():
    assert_array_equal(foldry.mean(np.ones((20_000_000, 2), np.float32), axis=0), [1, 1])
    assert_array_equal(foldry.std(np.tile(f32(100, -100), (10**6, 1)), axis=0), [0, 0])


def test_nan_moments_count_past_2_to_the_24():
    x = np.ones(2**25, np.float32)
    assert (foldry.nanmean(x), foldry.nanstd(x)) == (1, 0)


def test_norm_of_fifty_million(rng):
    piece = rng.standard_normal(10**6, np.float32)
    exact = np.linalg.norm(piece.astype(float)) * 50**0.5
    assert_allclose(foldry.norm(np.tile(piece, 50)), exact, rtol=1e-7)


def test_float16_is_computed_in_float32():
    assert foldry.var(np.array([1, -1] * 50_000, np.float16)) == 1
    assert_array_equal(foldry.sum(np.ones((5000, 2), np.float16), axis=0), [5000, 5000])


def test_norms_do_not_overflow():
    assert foldry.norm(np.array([1000], np.float16)) == 1000
    assert_allclose(foldry.norm(f32(3e20, 4e20)), 5e20, rtol=1e-7)
    assert_allclose(foldry.norm(np.array([3e200, 4e200])), 5e200, rtol=1e-15)
    assert_allclose(foldry.norm(np.array([3e-200, 4e-200])), 5e-200, rtol=1e-15)


@pytest.mark.parametrize(
    ("name", "values", "right"),
    [
        ("max", [1, nan, 2], nan),
        ("min", [1, nan, 2], nan),
        ("max", [-inf, -inf], -inf),
        ("argmax", [2, nan, 7], 1),
        ("argmax", [-inf, -inf], 0),
        ("logsumexp", [-inf, -inf], -inf),
        ("logsumexp", [inf, 1], inf),
    ],
)
@pytest.mark.parametrize("copies", [1, 37, 100_000], ids=["scalar", "vector", "split"])
def test_edge_values(name, values, right, copies):
    assert_array_equal(getattr(foldry, name)(np.tile(f32(*values), copies)), right)


def test_log_softmax_of_a_dominant_element():
    assert_allclose(foldry.log_softmax(f32(0, -18, -18))[0], -2 * np.exp(-18), rtol=1e-6)


def test_argmax_of_nothing():
    with pytest.raises(ValueError, match="empty sequence"):
        foldry.argmax(np.empty((3, 0), np.float32), axis=1)


def test_foreign_byte_order():
    assert foldry.sum(np.ones(10, ">f4")) == 10


def test_out_overlaps_the_input():
    a = np.arange(1, 10).reshape(3, 3)
    foldry.sum(a, axis=0, out=a[0])
    assert_array_equal(a, [[12, 15, 18], [4, 5, 6], [7, 8, 9]])


def test_one_value_on_any_number_of_threads(rng):
    x, before, sums = rng.standard_normal(10**6, np.float32), foldry.get_num_threads(), set()
    try:
        for threads in (1, 2, 3):
            foldry.set_num_threads(threads)
            sums.add(foldry.sum(x).tobytes())
    finally:
        foldry.set_num_threads(before)
    assert len(sums) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_threaded_sum_in_a_forked_child():
    x = np.ones(10**6, np.float32)
    assert foldry.sum(x) == 10**6
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(foldry.sum(x) != 10**6)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_sentence_embeddings(rng):
    embed = foldry.jit(matrix.embed)
    for number, (batch, length) in enumerate([(40, 50), (41, 77), (57, 128), (33, 64)]):
        tokens = rng.standard_normal((batch, length, 384), np.float32)
        mask = (np.arange(length) < rng.integers(length, size=(batch, 1))).astype(np.int64)
        mask[1] = 0
        compiles = foldry.cache_info().compiles
        result = embed(tokens, mask)
        assert number == 0 or foldry.cache_info().compiles == compiles
        assert_allclose(result, matrix.embed(tokens, mask), atol=1e-12)
        assert not result[1].any()
    assert kernel_count(matrix.embed, tokens, mask) <= 3
    assert workspace_bytes(matrix.embed, tokens, mask) < tokens.nbytes / 8


@pytest.mark.parametrize("channels", [slice(None), slice(None, None, -1)], ids=["rgb", "bgr"])
def test_image_statistics(rng, tmp_path, channels):
    def statistics(images):
        return images.mean((0, 1, 2)), images.std((0, 1, 2))

    np.save(tmp_path / "images.npy", rng.integers(0, 256, (16, 224, 224, 3), np.uint8))
    images = np.load(tmp_path / "images.npy", mmap_mode="r")[..., channels]
    assert_allclose(foldry.jit(statistics)(images), statistics(np.array(images)), rtol=1e-10)
    assert kernel_count(statistics, images) == 1
    assert workspace_bytes(statistics, np.asarray(images)) < images.nbytes / 100


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("days", [365, 9_000])
def test_climate_cube(rng, days):
    cube = (288 + rng.standard_normal((days, 18, 36)) / 10).astype(np.float32)
    cube[rng.random(cube.shape) < 0.2] = nan
    cube[:, 3, 4] = nan
    results = foldry.jit(matrix.nan_summary)(cube)
    assert_allclose(results, matrix.nan_summary(cube.astype(float)), rtol=2e-6)
    assert kernel_count(matrix.nan_summary, cube) == 1


def test_k_means(rng):
    points, centres = (rng.integers(0, 99, (n, 16)).astype(np.float32) for n in (20_000, 50))
    labels, inertia = foldry.jit(matrix.k_means)(points, centres)
    right_labels, right_inertia = matrix.k_means(points.astype(float), centres)
    assert_array_equal(labels, right_labels)
    assert_allclose(inertia, right_inertia, rtol=2e-6)
    assert kernel_count(matrix.k_means, points, centres) <= 2
    assert workspace_bytes(matrix.k_means, points, centres) < points.nbytes / 4


@pytest.mark.parametrize("rows", [1, 20])
def test_cross_entropy(rng, rows):
    def loss(z, y):
        return (scipy.special.logsumexp(z, axis=1) - z[np.arange(len(y)), y]).mean()

    z = (4 * rng.standard_normal((rows, 128_256))).astype(np.float16)
    z[:, :5000] = -inf
    y = rng.integers(5000, 128_256, rows)
    module = foldry.compile(foldry.trace(loss, z, y))
    assert_allclose(module(z, y), loss(z.astype(float), y), rtol=5e-4)
    assert len(module.kernels) <= 4  # two of them check the indices
    with pytest.raises(IndexError, match="out of bounds"):
        module(z, y + 128_256)
    # Whether a row stays in the cache between stages depends on the machine.
    module = pipeline.lazy_module(foldry.trace(loss, z, y), CpuTarget(CPUS[1]))
    pipeline.plan_typical_call(module)
    (over_logits,) = (k for k in module.kernels if k.geometry.count(Role.REDUCED) == 128_256)
    assert over_logits.schedule.rows == "merged"
    assert rows > 1 or over_logits.schedule.split
    assert workspace_bytes(loss, z, y) < z.nbytes / 20


def test_global_norm_of_gradients(rng):
    def global_norm(gradients):
        return np.sqrt(sum(np.sum(g.astype(np.float32) ** 2) for g in gradients))

    types = [dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16]
    gradients = [
        matrix.sample(rng, rng.integers(1, 90, 1 + n % 2), types[n % 3]) for n in range(300)
    ]
    compiles = foldry.cache_info().compiles
    result = foldry.jit(global_norm)(gradients)
    assert_allclose(result, np.sqrt(sum((g.astype(float) ** 2).sum() for g in gradients)), 2e-6)
    assert foldry.cache_info().compiles - compiles <= 12
