"""Reads and busy cores over random large shapes, from plans; the simulator confirms a few."""

import math
from typing import NamedTuple

import matrix
import numpy as np
import pytest
from oracle import assert_within_bounds

import foldry
from foldry import sizes
from foldry.runtime import samples
from foldry.runtime.ascend import counting, program, tiling
from foldry.runtime.plan import make_plan
from foldry.schedules.ascend import AscendSchedule
from foldry.schedules.ascend_rule import SPLIT_MAP_COST

REDUCTIONS = {"sum": np.sum, "max": np.max, "var": np.var, "argmax": np.argmax}
FUNCTIONS = {**REDUCTIONS, "softmax": matrix.softmax}


class Planned(NamedTuple):
    reads: int  # of the input
    busy: int  # the fewest cores in a launch that reads it


def traced(name, shape, axis, dtype):
    return foldry.trace(lambda x: FUNCTIONS[name](x, axis), foldry.Spec(shape, dtype))


def compiled(*case):
    return foldry.compile(traced(*case), target="ascend")


def planned(module):
    plan = make_plan(module.program, module.kernels, samples.dense_inputs(module.program, {}))
    (launch,) = plan.launches
    values = {name: word.value for name, word in launch.words.items()}
    busy = []
    for each in program.decode(launch.binary.code):
        if any(launch.words[n].argument == 0 for at in each.addresses for n in sizes.names(at)):
            places = zip(each.pointers, each.addresses, strict=True)
            starts = {pointer.name: sizes.evaluate(at, values) for pointer, at in places}
            tiled = tiling.tile(each.work, values, starts, module.device.product.cores)
            busy.append(tiled.cores(tiled.waves - 1))
    mapped = any(store.per_element for store in module.kernels[0].kernel.stores)
    return Planned(1 + (mapped and launch.schedule.rows != "resident"), min(busy))


def random_case(seed, names):
    """Of 2 to 8 MiB."""
    rng = np.random.default_rng(seed)
    name, dtype = str(rng.choice(list(names))), str(rng.choice(["float32", "float16"]))
    elements = 2 ** rng.uniform(21, 23) / np.dtype(dtype).itemsize
    rank = int(rng.choice([2, 2, 3]))
    shape = tuple(math.ceil(elements**share) for share in rng.dirichlet([2] * rank))
    axis = int(rng.integers(rank))
    if rank == 3 and name != "argmax" and rng.random() < 0.25:
        axis = (0, 2)
    return name, shape, axis, dtype


@pytest.mark.parametrize("seed", range(150))
def test_a_reduction_keeps_the_cores_busy(seed):
    assert planned(compiled(*random_case(seed, REDUCTIONS))).busy >= 0.9 * 48


@pytest.mark.parametrize("seed", range(60))
def test_a_softmax_leaves_cores_idle_only_to_save_a_read(seed):
    reads, busy = planned(compiled(*random_case(seed, ["softmax"])))
    assert busy >= (1 / SPLIT_MAP_COST if reads == 1 else 0.9) * 48


@pytest.mark.parametrize("seed", range(20))
def test_enough_rows_that_fit_are_read_once_by_busy_cores(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(88, 600))
    shape = rows, int(rng.integers(2**20 // rows, 20_000))
    reads, busy = planned(compiled("softmax", shape, 1, ["float32", "float16"][seed % 2]))
    assert reads == 1
    assert busy >= 0.9 * 48


@pytest.mark.parametrize(
    ("name", "shape", "axis", "dtype", "expected"),
    [
        ("softmax", (256, 4097), 1, "float32", (1, 48)),
        ("softmax", (512, 2049), 1, "float16", (1, 48)),
        ("softmax", (32, 8192), 1, "float32", (1, 32)),
        ("softmax", (24, 16_385), 1, "float32", (2, 48)),
        ("sum", (200, 2000), 1, "float32", (1, 48)),
        ("sum", (2000, 300), 0, "float32", (1, 48)),
        ("max", (600, 2000), 1, "float16", (1, 48)),
        ("sum", (217, 3, 1994), (0, 2), "float32", (1, 48)),
    ],
)
def test_the_simulator_counts_what_was_planned(name, shape, axis, dtype, expected):
    x = matrix.sample(np.random.default_rng(0), shape, dtype)
    module = compiled(name, shape, axis, dtype)
    with counting() as launches:
        result = module(x)
    reads = sum(launch.loaded[0] for launch in launches) / x.nbytes
    busy = min(launch.busy_cores for launch in launches if launch.loaded[0])
    assert (reads, busy) == planned(module) == expected
    assert_within_bounds(traced(name, shape, axis, dtype), (x,), result, "result")


@pytest.mark.parametrize("shape", [(32, 8192), (24, 16_385), (49, 10_971), (16, 16_384)])
def test_few_rows_get_the_schedule_that_the_simulator_prefers(shape):
    def work(schedule):
        graph = traced("softmax", shape, 1, "float32")
        with counting() as launches:
            foldry.compile(graph, target="ascend", schedule=schedule)(np.ones(shape, "f4"))
        return sum(max(launch.work) for launch in launches)

    choices = AscendSchedule(rows="resident"), AscendSchedule(rows="merged", split=True)
    assert work(None) == min(map(work, choices))
