"""The conformance matrix for a GPU: every case by default, and some under pinned schedules.

The cases are small, so the default rule alone would seldom flatten or split.
"""

import random
import warnings

import fuzzing
import random_steps
from matrix import CASES, Case

import foldry
from foldry import CudaSchedule

SCHEDULES = {
    "split-rows": CudaSchedule("reduced", 4, 64, 64, 2, split=8, grain=16, rows="merged"),
    "split-columns": CudaSchedule("kept", 4, 128, 4, 2, split=8, grain=4, rows="merged"),
    "narrow-columns": CudaSchedule("kept", 2, 64, 16, 4),
    "flat-rows": CudaSchedule("kept", 2, 32, 2, 2, flatten=("nested", "reduced")),
    "flat-columns": CudaSchedule("reduced", 4, 64, 8, 1, flatten=("kept",), split=3, grain=8),
    "outer": CudaSchedule("reduced", 2, 64, 4, 3, outer=True),
    "resident": CudaSchedule("reduced", 1, 512, 512, 2, rows="resident"),
}


def _random_run(seed):
    with warnings.catch_warnings(action="ignore"):
        drawn = fuzzing.trial(seed)
    pick = random.Random(seed).choice
    schedule = CudaSchedule(
        vector=pick(["kept", "reduced"]),
        lanes=pick([1, 2, 4]),
        threads=pick([32, 128]),
        team=pick([1, 4, 32, 128]),
        unroll=pick([1, 2, 3]),
        outer=pick([False, True]),
        flatten=pick([(), (), ("kept",), ("reduced",), ("nested",)]),
        split=pick([0, 0, 5]),
        rows=pick(["streamed", "resident", "merged"]),
    )
    name = f"random-{seed}"
    return name, Case(name, drawn.fn, lambda _: drawn.inputs), pick([None, schedule, schedule])


def _random_steps(seed):
    fn, inputs, _ = random_steps.program(seed)
    schedules = random_steps.schedules_for(
        foldry.trace(fn, *inputs), inputs, "cuda", random.Random(seed)
    )
    return f"steps-{seed}", Case(f"steps-{seed}", fn, lambda _: inputs), schedules


def runs(every, programs, steps):
    """(name, case, schedule). Each schedule takes one case in `every`; random programs follow."""
    default = [(case.name, case, None) for case in CASES]
    pinned = [
        (f"{case.name}/{name}", case, schedule)
        for number, (name, schedule) in enumerate(SCHEDULES.items())
        for case in CASES[number % every :: every]
    ]
    return [
        *default,
        *pinned,
        *map(_random_run, range(programs)),
        *map(_random_steps, range(steps)),
    ]
