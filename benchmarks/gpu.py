"""Checks the conformance matrix on a real GPU, then times foldry beside its peers there.

Needs CuPy, torch and JAX for CUDA, and the `test` extra. The workloads are those of race.py, with
rows added until their inputs take 1 GiB; the tiny ones stay tiny, and show the cost of a call.
"""

import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from contenders import ON_GPU
from race import (
    Seconds,
    bytes_moved,
    chosen,
    in_fresh_processes,
    median_seconds,
    parser,
    report,
    summarise,
    verify,
)
from workloads import Workload

INPUT_BYTES = 2**30
TINY_ELEMENTS = 4096
# These do far more arithmetic than reading, and eager peers must hold every pair in memory.
PAIRWISE = {"nearest_centre": 32, "gaussian_density": 32, "chamfer": 32}


def is_tiny(workload: Workload) -> bool:
    return math.prod(workload.shapes[0]) < TINY_ELEMENTS


def make(workload: Workload) -> tuple[Any, ...]:
    import cupy

    nbytes = sum(map(math.prod, workload.shapes)) * np.dtype(workload.dtype).itemsize
    nbytes //= (
        4 if workload.name in ("all_rows", "any_cols") else 1
    )  # made of floats, read as bools
    scale = 1 if is_tiny(workload) else PAIRWISE.get(workload.name, round(INPUT_BYTES / nbytes))
    shapes = [
        (shape[0] * (scale if number < workload.grows else 1), *shape[1:])
        for number, shape in enumerate(workload.shapes)
    ]
    rng = cupy.random.default_rng(0)
    return workload.finish(cupy, *(rng.standard_normal(shape, np.float32) for shape in shapes))


def time_contender(name: str, pattern: str, timed: bool = True) -> tuple[Seconds, dict[str, int]]:
    """The time of each workload, and for foldry the bytes of its inputs and results."""
    import cupy

    seconds, traffic = {}, {}
    for workload in chosen(pattern):
        arrays = make(workload)
        calls = ON_GPU[name](workload, arrays)
        results, *_ = (call() for call in calls)
        if name == "foldry" and timed:
            verify(workload, arrays, results)
            traffic[workload.name] = bytes_moved(arrays, results)
        if timed:
            wait = _jax_waiter() if name == "xla" else cupy.cuda.runtime.deviceSynchronize
            seconds[workload.name] = min(median_seconds(call, wait, 0.02) for call in calls)
        del arrays, calls, results
        cupy.get_default_memory_pool().free_all_blocks()
    return seconds, traffic


def _jax_waiter() -> Any:
    """JAX may not have handed its work to the GPU yet, so wait for a job queued behind it."""
    import jax

    token, after = jax.numpy.zeros(1), jax.jit(lambda x: x + 1)
    return lambda: after(token).block_until_ready()


def copy_bandwidth(nbytes: int) -> float:
    """Bytes read plus bytes written, a second."""
    import cupy

    source = cupy.random.default_rng(0).random(nbytes // 8)
    target = cupy.empty_like(source)
    wait = cupy.cuda.runtime.deviceSynchronize
    return 2 * nbytes / median_seconds(lambda: cupy.copyto(target, source), wait, 0.02)


def main() -> None:
    options = parser(__doc__, list(ON_GPU))
    options.add_argument(
        "--skip-checks", action="store_true", help="leave out the conformance matrix"
    )
    args = options.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if not args.skip_checks:
        tests = Path(__file__).parent.parent / "tests" / "targets" / "cuda" / "test_gpu.py"
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--dist=load", tests], check=True
        )

    workloads = chosen(args.only)
    if "inductor" in args.peers:  # fills its disk cache, several at a time
        shards = [
            "|".join(f"^{w.name}$" for w in workloads[n::6]) for n in range(min(6, len(workloads)))
        ]
        in_fresh_processes(
            time_contender, [("inductor", shard, False) for shard in shards], at_once=6
        )
    names = ["foldry", *args.peers]
    measured = in_fresh_processes(time_contender, [(name, args.only) for name in names])
    (limit,) = in_fresh_processes(copy_bandwidth, [(INPUT_BYTES,)])

    seconds, traffic = measured[0]
    streamed = [w.name for w in workloads if not is_tiny(w) and w.name not in PAIRWISE]
    shares = {name: f"{traffic[name] / seconds[name] / limit:.0%}" for name in streamed}
    leads = report(
        {name: times for name, (times, _) in zip(names, measured, strict=True)}, {"of copy": shares}
    )
    print(f"a copy moves {limit / 1e12:.2f} TB/s")
    summarise({w.name: leads[w.name] for w in workloads if not is_tiny(w)})


if __name__ == "__main__":
    main()
