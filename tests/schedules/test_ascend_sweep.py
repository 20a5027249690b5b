"""The goal of the schedules over random large kernels, by counts that the simulator confirms."""

import ascend_sweep
import matrix
import numpy as np
import pytest
from ascend_sweep import Case, planned
from oracle import assert_within_bounds

import foldry
from foldry.runtime.ascend import counting, cuts, estimate
from foldry.runtime.ascend.products import PRODUCTS


@pytest.mark.parametrize("seed", range(150))
def test_inputs_move_once_and_the_cores_are_busy(seed):
    assert ascend_sweep.miss(ascend_sweep.random_case(seed)) is None


def simulated(case, schedule=None):
    rng = np.random.default_rng(0)
    x = case.laid_out(lambda shape: matrix.sample(rng, shape, case.dtype))
    w, graph = matrix.sample(rng, case.weights, case.dtype), case.graph()
    with counting() as launches:
        result = foldry.compile(graph, f"ascend:{case.product}", schedule)(x, w)
    assert_within_bounds(graph, (x, w), result, "result")
    return launches


def figures(launches):
    return [(x.work, x.instructions, x.loaded.total(), x.stored.total()) for x in launches]


@pytest.mark.parametrize(
    ("case", "reads"),
    [
        (Case("softmax", (256, 4097), 1), 1),
        (Case("softmax", (32, 8192), 1), 2),  # too few rows for the cores
        (Case("softmax", (2796, 698), 0, "float16"), 2),  # and too few blocks of columns
        (Case("softmax", (53, 7, 5182), 1, "float16"), 1),  # in two bands
        (Case("rms_norm", (48, 32_768), 1), 1),  # long rows, without their weights
        (Case("standardise", (21, 41, 1045), (0, 2), layout="cropped"), 2),
        (Case("any", (22, 29, 985), (0, 2), "int16"), 1),
        (Case("sum", (70, 70, 70), (0, 1, 2), "int16", "cropped", "950PR_9579"), 1),
        (Case("sum", (20, 20, 700), (0, 1, 2), layout="cropped"), 1),  # two loops are split
        (Case("softmax", (31, 49, 574), (1, 2), layout="cropped"), 2),
        # The first and the last of five rows share a block, but no other two that far apart.
        (Case("rms_norm", (31, 2, 5, 2, 1401), (1, 3, 4), "float16", product="950PR_9589"), 1),
        (Case("norm", (2000, 300), 0, "bfloat16", "transposed", "910B4"), 1),
    ],
    ids=str,
)
def test_the_rule_counts_what_the_simulator_does(case, reads):
    plan = planned(case)
    assert (plan.reads, ascend_sweep.miss(case)) == (reads, None)
    assert figures(plan.launches) == figures(simulated(case))


@pytest.mark.parametrize("seed", range(12))
def test_the_counts_agree_under_any_schedule(seed):
    rng = np.random.default_rng(seed)
    case = ascend_sweep.random_case(seed)
    case = case._replace(shape=tuple(n % (120 // len(case.shape) ** 2 + 2) + 2 for n in case.shape))
    schedule = ascend_sweep.random_schedule(rng)
    assert figures(planned(case, schedule).launches) == figures(simulated(case, schedule))


def test_sampled_trips_stay_close_to_the_exact_counts(monkeypatch):
    case = Case("var", (1000, 100_001), 1)
    sampled = planned(case)
    monkeypatch.setattr(estimate, "EXACT_TRIPS", 2**30)
    exact = planned(case)
    assert sampled.reads == pytest.approx(exact.reads, rel=0.01)
    assert sampled.launches[0].work == pytest.approx(exact.launches[0].work, rel=0.05)


def test_no_cut_lets_two_cores_of_a_wave_write_one_block():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        rank, itemsize = rng.integers(1, 5), int(rng.choice([1, 2, 4, 8]))
        extents = rng.choice([2, 3, 8, 16, 17, 32, 50][: 9 - rank], rank).tolist()
        divisors = [1] * rank
        divisors[rng.integers(rank)] = int(rng.choice([1, 1, 3, 16]))
        weights, positions = [0] * rank, 1
        for axis in rng.permutation(rank) if rng.random() < 0.4 else range(rank):
            if rng.random() < 0.7:
                weights[axis] = positions
                positions *= -(-extents[axis] // divisors[axis])
        axes, stride = [], itemsize * int(rng.choice([1, 1, 1, 2]))
        for extent, weight, divisor in zip(extents, weights, divisors, strict=True):
            sign = -1 if rng.random() < 0.1 else 1
            axes.append(cuts.Axis(extent, sign * stride, weight, divisor if weight else 1))
            stride *= extent + int(rng.choice([0, 0, 0, 1, -extent % 8]))
        start = int(rng.choice([0, 0, itemsize]))
        product = PRODUCTS[0]._replace(cores=int(rng.choice([2, 5, 48])))
        cut = cuts.choose(positions, [cuts.Output(start == 0, itemsize, axes)], product)

        steps = list(zip(np.indices(extents).reshape(rank, -1), axes, strict=True))
        block = (start + sum(i * axis.stride for i, axis in steps)) // 32
        position = sum(i // axis.divisor * axis.weight for i, axis in steps)
        ranges, units = cut.cores * cut.waves, -(-positions // cut.quantum)
        ends = np.arange(1, ranges + 1) * units // ranges * cut.quantum
        writer = np.searchsorted(ends, position, side="right")
        slot = block * cut.waves + writer % cut.waves
        assert len(np.unique(slot)) == len(np.unique(slot * ranges + writer)), (axes, start, cut)
