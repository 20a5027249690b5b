"""Folds that skip work on long rows still give the first index, and the right truth."""

import mmap
import resource

import fuzzing
import numpy as np
import pytest

import foldry
from foldry import CpuSchedule

SCHEDULES = {
    "whole rows": CpuSchedule(lanes=16, unroll=8, search=True),
    "chunks": CpuSchedule(lanes=8, unroll=4, split=4096, search=True),
}
LENGTHS = (16, 17, 127, 128, 1025, 5003)


def compiled(fn, dtype, schedule):
    graph = foldry.trace(fn, foldry.Spec(("rows", "length"), dtype))
    module = foldry.compile(graph, schedule=SCHEDULES[schedule])
    assert module.kernels[0].schedule.search
    return module


def rows_with_marks(length, background, marks, dtype):
    """A row with no mark, and others with one to three, which are often neighbours."""
    rng = np.random.default_rng(length)
    x = np.full((200, length), background, dtype)
    for row in x[1:]:
        first = rng.choice([0, length - 1, rng.integers(length)], p=[0.05, 0.05, 0.9])
        places = (first + rng.integers(0, rng.choice([9, 200, length]), 3)) % length
        row[[first, *places][: rng.integers(1, 4)]] = rng.choice(marks)
        row[places[-1]] = rng.choice([*marks, row[places[-1]]])
    return fuzzing.guarded(x, at_end=True)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("dtype", "backgrounds", "marks"),
    [
        ("float32", (0, -np.inf, np.inf), (1, -1, np.nan, np.inf, -np.inf)),
        ("int8", (0, -128, 127), (1, -1, 127, -128)),
    ],
)
def test_ties_nans_and_the_ends_of_the_type(schedule, dtype, backgrounds, marks):
    module = compiled(lambda x: (x.argmax(1), x.argmin(1), x.max(1)), dtype, schedule)
    for length in LENGTHS:
        for background in backgrounds:
            x = rows_with_marks(length, background, marks, dtype)
            np.testing.assert_array_equal(module(x), (x.argmax(1), x.argmin(1), x.max(1)))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_skipped_nans_never_win_even_against_the_worst_value(schedule):
    module = compiled(lambda x: np.nanargmax(x[1:], axis=1), "float64", schedule)
    for length in LENGTHS:
        x = rows_with_marks(length, np.nan, (-np.inf, -np.inf, 0), "float64")
        ranks = np.nan_to_num(x[1:], nan=-2, neginf=-1)
        np.testing.assert_array_equal(module(x), ranks.argmax(1))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["any", "all", "argmax", "argmin"])
def test_a_fold_of_bools_stops_without_missing_anything(schedule, name):
    module = compiled(lambda x: getattr(np, name)(x, axis=1), "bool", schedule)
    for length in LENGTHS:
        for background in (False, True):
            x = rows_with_marks(length, background, [not background], "bool")
            np.testing.assert_array_equal(module(x), getattr(np, name)(x, axis=1))


@pytest.mark.parametrize("name", ["any", "argmax"])
def test_nothing_is_read_far_beyond_the_first_true_value(name):
    """Untouched memory shows each page that is read as a fault."""
    memory = mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    x, search = np.frombuffer(memory, bool), getattr(foldry, name)
    x[100_000] = True
    search(np.broadcast_to(True, x.shape).copy())  # compiles
    threads = foldry.get_num_threads()
    foldry.set_num_threads(1)  # a second one would begin in the middle
    try:
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert search(x) == getattr(np, name)(x)
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 1000  # of 262,144
    finally:
        foldry.set_num_threads(threads)


@pytest.mark.parametrize("axis", [0, 1])
def test_complex_numbers_rank_as_in_numpy(axis):
    rng = np.random.default_rng(0)
    values, odds = [-np.inf, 0, 1, np.inf, np.nan], [0.005, 0.5, 0.486, 0.005, 0.004]
    x = rng.choice(values, (90, 140), p=odds).view(complex)

    def extremes(x):
        return x.argmax(axis), x.argmin(axis), x.max(axis), x.min(axis)

    for got, wanted in zip(foldry.jit(extremes)(x), extremes(x), strict=True):
        np.testing.assert_array_equal(got, wanted)
