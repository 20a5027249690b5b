"""The conformance matrix for a GPU: every case by default, and some under pinned schedules.

The cases are small, so the default rule alone would seldom flatten or split.
"""

from matrix import CASES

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


def runs(every):
    """(name, case, schedule): each schedule takes one case in `every`, and each another one."""
    default = [(case.name, case, None) for case in CASES]
    return default + [
        (f"{case.name}/{name}", case, schedule)
        for number, (name, schedule) in enumerate(SCHEDULES.items())
        for case in CASES[number % every :: every]
    ]
