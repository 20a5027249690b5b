"""Pinned schedules give right results, and the default rule picks sound ones."""

import platform
import random
import re
import threading

import fuzzing
import matrix
import numpy as np
import pytest

import foldry
from foldry import CpuSchedule, pipeline
from foldry.core import dtypes
from foldry.schedules.cpu.machines import CPUS
from foldry.targets.cpu.target import CpuTarget


def sample(*shape, dtype="float32"):
    return matrix.sample(np.random.default_rng(0), shape, dtype)


def kernel_of(fn, *args, **options):
    (kernel,) = foldry.compile(foldry.trace(fn, *args), **options).kernels
    return kernel


@pytest.mark.parametrize("case", matrix.CASES, ids=lambda case: case.name)
def test_the_matrix_under_a_random_schedule(case):
    inputs = [fuzzing.guarded(x, at_end=True) for x in case.make(np.random.default_rng(1))]
    schedule = fuzzing.random_schedule(random.Random(case.name))
    fuzzing.run(case.fn, inputs, schedule=schedule, label=str(schedule))


@pytest.mark.parametrize(("dtype", "longest"), [("float32", 65_536), ("float64", 32_768)])
def test_rows_stay_resident_as_long_as_they_fit(dtype, longest):
    resident = CpuSchedule(rows="resident")
    for length, rows in [(longest, "resident"), (longest + 1, "recomputed")]:
        module = fuzzing.run(matrix.softmax, [sample(2, length, dtype=dtype)], schedule=resident)
        assert module.kernels[0].schedule.rows == rows


@pytest.mark.parametrize(("dtype", "longest"), [("float32", 1024), ("float64", 512)])
def test_columns_stay_resident_as_long_as_they_fit(dtype, longest):
    resident = CpuSchedule("kept", strip=8, rows="resident")
    for length, width, rows in [
        (longest, 65, "resident"),  # the second strip is one vector, which steps back
        (longest, 200, "resident"),
        (longest + 1, 65, "recomputed"),
    ]:
        x = fuzzing.guarded(sample(2, length, width, dtype=dtype), at_end=True)
        module = fuzzing.run(lambda x: matrix.softmax(x, 1), [x], schedule=resident)
        assert module.kernels[0].schedule.rows == rows


@pytest.mark.parametrize("counts", [(2, 2000), (333, 77), (1000, 17)], ids=str)
def test_distances_between_points_go_in_blocks(counts):
    points = [fuzzing.guarded(sample(n, 13) * n, at_end=True) for n in (counts[0] * 9, counts[1])]
    module = fuzzing.run(lambda a, b: ((a[:, None] - b) ** 2).sum(-1), points)
    assert module.kernels[0].schedule.block > 1


def scores(a, b):
    return (a[:, None] * b).sum(-1)


@pytest.mark.parametrize("split", [0, 64])
@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda a, b: scores(a, b).argmin(1), "float64"),
        (lambda a, b: matrix.softmax(scores(a, b) / 8), "float32"),
        (lambda a, b: (a[:, None] + b).argmax(-1).sum(1), "int32"),
        (lambda a, b: (a[:, None, None] * b[:, None] + b).sum(-1).max(2).sum(1), "float32"),
        (lambda a, b: (a[:, None] != b).sum(-1).max(1), "uint8"),
    ],
)
def test_nested_rows_abreast_of_every_ragged_size(fn, dtype, split):
    schedule = CpuSchedule("nested", unroll=2, split=split, rows="resident", abreast=8)
    for count, depth in [(8, 40), (19, 37), (70, 600)]:
        for at_end in (False, True):
            inputs = [fuzzing.guarded(sample(n, depth, dtype=dtype), at_end) for n in (3, count)]
            module = fuzzing.run(fn, inputs, schedule=schedule, named=True)
            assert module.kernels[0].schedule.abreast == 8


@pytest.mark.parametrize("value", [np.True_, np.uint8(255), np.int8(-128), np.int16(-(2**15))])
def test_narrow_sums_abreast_have_room_for_their_lanes(value):
    x = np.full((8, 140_001), value)
    module = fuzzing.run(lambda x: x.sum(1), [x], schedule=CpuSchedule(lanes=64, abreast=8))
    assert module.kernels[0].schedule.abreast == 8


def test_a_flattened_nested_loop_shares_one_resident_row():
    def fn(x):
        return matrix.softmax(np.tanh(x).sum(-1))

    schedule = CpuSchedule(flatten=("nested",), rows="resident", unroll=1)
    module = fuzzing.run(fn, [sample(2, 30_000, 4)], schedule=schedule)
    assert module.kernels[0].schedule == schedule


def test_any_strip_fits_a_small_stack():
    x, results = sample(3, 300_000), []
    graph = foldry.trace(lambda x: x.var(0), x)
    module = foldry.compile(graph, schedule=CpuSchedule("kept", strip=10**9))
    module(x)
    before = threading.stack_size(2**20)
    thread = threading.Thread(target=lambda: results.append(module(x)))
    thread.start()
    threading.stack_size(before)
    thread.join()
    np.testing.assert_allclose(results[0], x.var(0), rtol=1e-5, atol=1e-7)


def test_a_schedule_that_would_explode_is_scaled_back():
    wild = CpuSchedule("kept", unroll=8, flatten=("kept", "reduced"))
    x = sample(99, 32, 32)[:, :31]
    module = fuzzing.run(lambda x: np.sin(x).sum(-1), [x], schedule=wild)
    assert module.kernels[0].schedule == CpuSchedule("kept", unroll=1, flatten=("kept",))


@pytest.mark.parametrize("shape", [(5, 0), (0, 5), (0, 0), (1, 1)], ids=str)
@pytest.mark.parametrize("vector", ["kept", "reduced"])
def test_named_sizes_that_turn_out_empty(shape, vector):
    """Nothing may be read from an empty array, though its strides say that nothing moves."""

    def fn(x, w):
        return (x * w[:, None]).sum(1) + w, x - x.sum(1, keepdims=True)

    x = np.lib.stride_tricks.as_strided(sample(1), shape, (0, 0))
    inputs = [fuzzing.guarded(x, at_end=True), sample(shape[0])]
    fuzzing.run(fn, inputs, schedule=CpuSchedule(vector), named=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("dtype", dtypes.SUPPORTED, ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_every_type_takes_a_vector_path(dtype, axis):
    x = foldry.Spec((1000, 1000), dtype)
    for target, register in [("x86:avx2", "ymm"), ("x86:avx512", "zmm")]:
        source = kernel_of(lambda x: x.sum(axis), x, target=target).source
        assert re.search(rf"(vpadd[bwdq]|vaddp[sd])\s.*%{register}", source)
        assert "gather" not in source


@pytest.mark.parametrize(
    ("fn", "shapes", "top"),
    [
        (lambda x: x.sum(1), lambda m, n: [(m, n)], 3000),
        (lambda x: x.sum(0), lambda m, n: [(m, n)], 3000),
        (matrix.softmax, lambda m, n: [(m, n)], 3000),
        (matrix.layer_norm, lambda m, n: [(m, n), (n,), (n,)], 3000),
        (np.sum, lambda m, n: [(n,)], 10**6),
        (matrix.softmax, lambda m, n: [(n,)], 10**6),
    ],
    ids=[
        "row sum",
        "column sum",
        "softmax",
        "layer norm",
        "sum of a vector",
        "softmax of a vector",
    ],
)
@pytest.mark.parametrize("cpu", CPUS[:2], ids=lambda cpu: cpu.name)
def test_200_sizes_need_at_most_6_kernels(fn, shapes, top, cpu):
    """With typical caches, since a small last level puts one more threshold among these sizes."""
    variants = set()
    for m, n in np.random.default_rng(0).integers(1, top, (200, 2)).tolist():
        graph = foldry.trace(fn, *map(foldry.Spec, shapes(m, n)))
        pipeline.plan_typical_call(module := pipeline.lazy_module(graph, CpuTarget(cpu)))
        (kernel,) = module.kernels
        variants.update((kernel.kernel, *choice) for choice in kernel.variants)
    assert len(variants) <= 6, [schedule for _, _, schedule in variants]


@pytest.mark.parametrize("abreast", [2, 8])
@pytest.mark.parametrize(
    "fn",
    [matrix.softmax, lambda x: (x.var(1), x.argmin(1), (x > 0).sum(1) + x[:, 0])],
    ids=["softmax", "siblings"],
)
def test_rows_abreast_of_every_ragged_size(fn, abreast):
    schedule = CpuSchedule(unroll=2, rows="resident", abreast=abreast)
    for shape in [(8, 8), (9, 15), (23, 17), (17, 300), (8, 65_536 // abreast)]:
        x = fuzzing.guarded(sample(*shape), at_end=True)
        assert fuzzing.run(fn, [x], schedule=schedule, named=True).kernels[0].schedule.abreast > 1


@pytest.mark.parametrize("split", [0, 5])
def test_streams_cover_a_row_once(split):
    schedule = CpuSchedule(unroll=8, split=split, streams=4)
    graph = foldry.trace(lambda x: (x.sum(), x.argmax()), foldry.Spec(("n",)))
    module = foldry.compile(graph, schedule=schedule)
    assert module.kernels[0].schedule.streams == 4
    for length in (8, 63, 64, 65, 1023, 1025, 5003):
        x = fuzzing.guarded(np.arange(length, dtype="float32") % 777, at_end=True)
        assert module(x) == (x.sum(), x.argmax())


@pytest.mark.parametrize("schedule", [None, CpuSchedule(abreast=2, prefetch=True)])
@pytest.mark.parametrize("fn", [matrix.softmax, matrix.standardise])
def test_rows_abreast_that_are_all_one_broadcast_row(fn, schedule):
    """Its stages run once, before the loop over the rows that a prefetch would look along."""
    x, y = np.broadcast_to(sample(100), (64, 100)), sample(64, 100)
    (kernel,) = fuzzing.run(lambda x, y: fn(x, 1) * y, [x, y], schedule=schedule).kernels
    assert kernel.schedule.abreast > 1 and kernel.schedule.prefetch


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("split", [0, 7])
def test_rows_written_past_the_cache_at_any_alignment(dtype, split):
    def centred(x):
        return x - x.max(1, keepdims=True)

    graph = foldry.trace(centred, foldry.Spec(("m", "n"), dtype))
    module = foldry.compile(graph, schedule=CpuSchedule(split=split, bypass=True))
    assert platform.machine() != "x86_64" or "movnt" in module.kernels[0].source
    for length in (8, 13, 40, 257):
        x = sample(3, length, dtype=dtype)
        for offset in (0, 1, 4, 30, 60):
            memory = np.zeros(x.nbytes + 128, np.uint8)
            out = np.ndarray(x.shape, dtype, memory, offset)
            np.testing.assert_array_equal(module(x, out=out), centred(x))
            assert not memory[:offset].any() and not memory[offset + x.nbytes :].any()
