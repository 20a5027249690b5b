"""Measurements on the host."""

import functools
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from foldry.runtime.cpu import threads

_LEAST_SECONDS = 5e-4  # a shorter run is repeated, so that the clock and the loop do not count
_MOST_PROBED_BYTES = 2**28  # past every cache


def timer(run: Callable[[], object]) -> Callable[[], float]:
    clock = timeit.Timer(run)
    repeats = 1

    def measure() -> float:
        nonlocal repeats
        seconds = clock.timeit(repeats) / repeats
        repeats = max(1, round(_LEAST_SECONDS / seconds))
        return seconds

    return measure


@functools.cache
def host_model() -> str:
    return str(llvm.get_host_cpu_name())


def bandwidth(nbytes: int) -> float:
    """How fast all the threads together can read that much, from whichever cache it fits in."""
    count = threads.get_num_threads()
    share = max(min(nbytes, _MOST_PROBED_BYTES) // count // 4, 2**14)

    def read(_: int) -> float:
        data = np.ones(share, np.int32)
        # Repeats in one call, which holds neither the GIL nor the other threads up.
        rows = np.broadcast_to(data, (max(2**24 // share, 1), share))
        return rows.nbytes / min(timeit.repeat(lambda: rows.max(axis=1), number=1, repeat=5))

    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(read, range(count)))
