"""`jit` gives what Python gives, on random programs whose surroundings change between calls."""

import functools

import programs
import pytest

SEEDS, LARGE_SEEDS = range(90), range(100, 112)
_check = functools.cache(programs.check)


@pytest.mark.parametrize("seed", SEEDS)
def test_small_arrays_treated_as_large(seed):
    _check(seed)


@pytest.mark.parametrize("seed", LARGE_SEEDS)
def test_large_arrays(seed):
    _check(seed, programs.LARGE)


@pytest.mark.parametrize(("what", "share"), [("batches", 1 / 2), ("replays", 1 / 6)])
def test_the_programs_run_kernels_and_are_replayed(what, share):
    assert sum(what in _check(seed) for seed in SEEDS) >= share * len(SEEDS)
    assert any(what in _check(seed, programs.LARGE) for seed in LARGE_SEEDS)
