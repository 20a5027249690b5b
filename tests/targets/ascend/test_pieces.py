"""Pieces of one array that one kernel writes: no two cores may then share a block."""

import numpy as np
import pieces
import pytest
from pieces import assert_same, integers

import foldry
from foldry.runtime.ascend.counts import counting


def on_ascend(fn, x):
    with counting() as launches:
        assert_same(foldry.compile(foldry.trace(fn, x), "ascend")(x), fn(x))
    return launches


@pytest.mark.parametrize("length", [1031, 2048])
@pytest.mark.parametrize("axis", [0, 1])
def test_neighbouring_pieces_keep_the_cores_busy(length, axis):
    def joined(x):
        return np.concatenate([x + 1, x * 2, -x], axis)

    launches = on_ascend(joined, integers((3, length)))
    assert min(len(launch.work) for launch in launches) > 8


def test_neighbours_with_different_strides():
    def crossed(x):
        y = np.zeros_like(x, shape=(101, 101))
        y[0, 1:], y[1:, 0] = x, x * 2
        return y

    on_ascend(crossed, integers(100))


@pytest.mark.parametrize("fn", pieces.LOOPS)
def test_loops(fn):
    on_ascend(fn, integers((19, 61)))


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    on_ascend(pieces.random_program(seed), integers((41, 43)))
