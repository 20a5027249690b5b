"""Random sequences of legal steps. `python tests/support/random_steps.py 0 99` runs those seeds."""

import functools
import random
import sys
import warnings
from types import SimpleNamespace

import fuzzing
import matrix
import numpy as np

import foldry
from foldry import Schedule, ScheduleError, pipeline
from foldry.abi.variant import Binary
from foldry.runtime import arrays
from foldry.runtime.plan import make_plan
from foldry.schedules.ascend import AscendSchedule
from foldry.targets.names import resolve

_MOST_COPIES = 64  # More would only make the compile slow.


def _one_more(choose, schedule, loops):
    names = [level.name for level in loops.rolled] or ["i"]
    loop, name = choose.choice(names), f"s{len(schedule.steps)}"
    few, power = choose.choice([1, 2, 2, 3, 4, 5]), choose.choice([1, 2, 4, 4, 8, 16])
    moves = [
        lambda: schedule.split(loop, choose.choice([few, power, 64]), name),
        lambda: schedule.split(loop, few, name).reorder(*names[names.index(loop) + 1 :], name),
        lambda: schedule.reorder(
            *choose.sample(names, choose.choice([min(2, len(names)), len(names)]))
        ),
        lambda: schedule.vectorize(loop, choose.choice([power, power, None])),
        lambda: schedule.vectorize(names[-1], power),
        lambda: schedule.unroll(
            loop, choose.choice([few, few, None]), streams=choose.random() < 0.2
        ),
        lambda: schedule.parallel(loop),
        lambda: schedule.parallel(loop, tasks=choose.choice([3, 64]), grain=choose.choice([1, 50])),
        lambda: schedule.parallel(loop, threads=choose.choice([2, 8, 32, 64])),
        lambda: schedule.cache(nbytes=choose.choice([5_000, 2**18])),
    ]
    flags = [schedule.one_pass, schedule.search, schedule.prefetch, schedule.non_temporal]
    return choose.choice(moves + moves + flags)()


def _one_more_on_tiles(choose, schedule, loops):
    names = [level.name for level in loops.rolled]
    loop, of = choose.choice(names), choose.choice(["rows", "broadcasts", "nested"])
    moves = [
        lambda: schedule.reorder(*choose.sample(names, min(2, len(names)))),
        lambda: schedule.vectorize(loop, choose.choice([None, 256, 1024])),
        lambda: schedule.parallel(loop),
    ]
    flags = [lambda: schedule.cache(of=of, blocked=choose.random() < 0.3), schedule.one_pass]
    return choose.choice(moves + moves + flags)()


def _draw(choose, target, kernel, geometry):
    one_more = _one_more_on_tiles if target.preset is AscendSchedule else _one_more
    schedule = Schedule()
    for _ in range(choose.choice([5, 15, 30, 60])):
        try:
            longer = one_more(choose, schedule, target.loops(kernel, geometry, schedule))
        except ScheduleError:
            continue
        is_new = longer.steps[-1] not in schedule.steps
        if is_new and not target.fit(kernel, geometry, longer).changes:
            jammed = target.loops(kernel, geometry, longer).jammed
            if np.prod([x.trips for x in jammed if x.kind != "vectorized"]) <= _MOST_COPIES:
                schedule = longer
    return schedule


def schedules_for(graph, inputs, target, choose, outputs=()):
    """One for each kernel, in which no step needs scaling back for these arrays."""
    module = pipeline.lazy_module(graph, target := resolve(target))
    schedules = [None] * len(module.kernels)

    def select(number, geometry):
        schedules[number] = _draw(choose, target, module.kernels[number].kernel, geometry)
        return Binary(b"", ()), None

    kernels = [SimpleNamespace(select=functools.partial(select, n)) for n in range(len(schedules))]
    layouts = (
        [arrays.layout_of(arrays.adopt(x)) for x in xs]
        for xs in ((*inputs, *graph.captured), outputs)
    )
    make_plan(module.program, kernels, *layouts)
    return schedules


def program(seed):
    """Odd seeds take a case of the matrix, which has stages that random programs seldom have."""
    if seed % 2:
        case = random.Random(seed).choice(matrix.CASES)
        inputs = case.make(np.random.default_rng(seed))
        return case.fn, [fuzzing.guarded(x, at_end=seed % 4 == 1) for x in inputs], case.name
    with warnings.catch_warnings(action="ignore"):
        drawn = fuzzing.trial(seed)
    return drawn.fn, drawn.inputs, str(drawn._replace(schedule=None))


def run_seed(seed):
    (fn, inputs, label), choose = program(seed), random.Random(seed)
    target = choose.choice(fuzzing.CPU_TARGETS)
    graph = foldry.trace(fn, *inputs)
    outputs = [np.empty(x.spec.shape, x.spec.dtype) for x in graph.outputs]
    schedules = schedules_for(graph, inputs, target, choose, outputs)
    module = fuzzing.run(
        fn, inputs, target, schedules, f"seed {seed}\n{label}\n{schedules}\nresult"
    )
    for kernel in (each for each in module.kernels if each.geometry):
        same = (
            kernel.target.loops(kernel.kernel, kernel.geometry, x)
            for x in (kernel.schedule, kernel.steps)
        )
        assert next(same) == next(same) and kernel.loops, (kernel.schedule, kernel.steps)


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        print(number, end="\r")
        run_seed(number)
