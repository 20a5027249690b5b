"""Folds that skip work on long rows still give the first index, and the right truth."""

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
@pytest.mark.parametrize("name", ["any", "all", "argmax", "argmin"])
def test_a_fold_of_bools_stops_without_missing_anything(schedule, name):
    module = compiled(lambda x: getattr(np, name)(x, axis=1), "bool", schedule)
    for length in LENGTHS:
        for background in (False, True):
            x = rows_with_marks(length, background, [not background], "bool")
            np.testing.assert_array_equal(module(x), getattr(np, name)(x, axis=1))


@pytest.mark.parametrize("name", ["any", "argmax"])
def test_nothing_is_read_far_beyond_the_first_true_value(name):
    """The array claims a gigabyte, of which only the start can be read at all."""
    start = fuzzing.guarded(np.arange(2**16) == 1000, at_end=True)
    x = np.lib.stride_tricks.as_strided(start, (2**30,))
    before = foldry.get_num_threads()
    foldry.set_num_threads(1)  # a second one would begin in the middle
    try:
        assert getattr(foldry, name)(x) == getattr(np, name)(start)
    finally:
        foldry.set_num_threads(before)
