"""How many threads CPU kernels may use."""

import operator
import os

from foldry.runtime.cpu import cgroups, pool
from foldry.runtime.native import calls


def set_num_threads(count: int) -> None:
    """Use at most this many threads, the caller's included. Results do not depend on it."""
    if operator.index(count) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    calls.pool_state()[pool.LIMIT] = min(count, pool.MOST_THREADS)


def get_num_threads() -> int:
    """Unless set: FOLDRY_NUM_THREADS, or else the CPUs that affinity and the cgroup quota allow."""
    state = calls.pool_state()
    if not state[pool.LIMIT]:
        set_num_threads(_default())
    return int(state[pool.LIMIT])


def _default() -> int:
    if not (setting := os.environ.get("FOLDRY_NUM_THREADS", "").strip()):
        return min([len(os.sched_getaffinity(0)), *cgroups.cpu_quotas()])
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"FOLDRY_NUM_THREADS must be a whole number from 1 up, not {setting!r}")
    return int(setting)
