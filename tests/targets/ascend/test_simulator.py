"""The simulator must refuse programs that the hardware would not run right."""

import numpy as np
import pytest

from foldry.abi.tile_program import (
    CORE,
    Alloc,
    Buffer,
    Grid,
    Op,
    Pointer,
    Region,
    Span,
    TileProgram,
)
from foldry.core.dtypes import FLOAT32, FLOAT64
from foldry.core.sizes import symbol
from foldry.runtime.ascend import SimulationError, simulator
from foldry.runtime.ascend.memory import Allocation
from foldry.runtime.ascend.products import product_named

SMALL = Buffer(FLOAT32, 64)


def run(*body, buffer=SMALL, cores=1):
    x = np.arange(64, dtype="f4")
    program = TileProgram("k", (Pointer("x", FLOAT32),), (), (), (), (), (buffer,), 0, None, body)
    pointers = {"x": simulator.Address(0, Allocation(x), 0)}
    return x, simulator.launch(program, product_named("ascend"), cores, {}, pointers)


def row(start, length, stride=1):
    return Region("x", FLOAT32, start, 1, length, (length, stride))


def load(start, length, stride=1):
    return Op("load", Grid(0, 1, length, 64), (row(start, length, stride),))


def store(start, length):
    return Op("store", row(start, length), (Grid(0, 1, length, 64),))


def double(offset, length):
    span = Span(0, length, offset)
    return Op("add", span, (span, span))


def test_a_sound_program_runs_and_is_counted():
    own = symbol(CORE) * 16
    x, counts = run(load(own, 16), double(0, 16), store(own, 16), cores=3)
    np.testing.assert_array_equal(x, np.arange(64) * np.where(np.arange(64) < 48, 2, 1))
    assert (counts.loaded[0], counts.stored[0]) == (192, 192)
    assert counts.instructions == {"load": 3, "add": 3, "store": 3}
    assert (counts.work, counts.balance) == ([5, 5, 5], 3 / 48)


def test_unwritten_buffer_is_poison():
    x, _ = run(load(0, 16), Alloc(0), load(0, 5), store(0, 8))
    np.testing.assert_array_equal(x[:8], [0, 1, 2, 3, 4, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ([], {"buffer": Buffer(FLOAT32, 2**15, copies=2)}, "overflow the Unified Buffer"),
        ([], {"buffer": Buffer(FLOAT32, 64, address=16)}, "not aligned"),
        ([], {"cores": 49}, "there are 48"),
        ([double(4, 8)], {}, "element 4 of a buffer is not aligned"),
        ([double(32, 40)], {}, "outside a buffer"),
        ([Op("load", Grid(0, 2, 5, 5), (row(0, 5),))], {}, "pitch of 5 are not aligned"),
        ([double(0, 8)], {"buffer": Buffer(FLOAT64, 64)}, "add does not support float64"),
        ([load(60, 5)], {}, "outside an allocation"),
        ([load(-1, 5)], {}, "outside an allocation"),
        ([load(0, 8, stride=2)], {}, "DMA cannot move"),
        ([store(symbol(CORE) * 12, 12)], {"cores": 2}, "cores 0 and 1 write the same"),
    ],
)
def test_a_broken_rule_is_caught(body, options, message):
    with pytest.raises(SimulationError, match=message):
        run(*body, **options)
