"""What calls cost apart from their kernels: first calls, tiny ones, rare ones and new shapes.

python benchmarks/calls.py [--shapes 100000]
"""

import argparse
import collections
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from workloads import WORKLOADS

import foldry

CALLS = [
    "np.sum(x)",
    "foldry.sum(x, axis=None)",
    "np.mean(x, axis=1)",
    "foldry.mean(x, axis=1)",
    "affine(x, w, w)",
    "total([x, w, w])",
    "module(x, out=out)",
    "tensor.mean(1)",
    "foldry.mean(tensor, axis=1)",
]


def first_calls() -> None:
    """With an empty cache, less the time of a second call."""
    import tvm  # noqa: F401

    seconds = {}
    for workload in WORKLOADS:
        arrays = workload.make(np.random.default_rng(0))
        call = functools.partial(foldry.jit(functools.partial(workload.fn, np)), *arrays)
        first, second = timeit.repeat(call, number=1, repeat=2)
        seconds[workload.name] = first - second
    slowest, median = max(seconds, key=seconds.__getitem__), statistics.median(seconds.values())
    print(f"first calls: median {median:.3f} s, slowest {seconds[slowest]:.3f} s ({slowest})")


def disturbed_calls() -> None:
    """The mean time of an 8 MB row sum, on one thread and on all."""
    call = functools.partial(foldry.sum, np.ones((2048, 1024), "float32"), axis=1)
    most = foldry.get_num_threads()

    def show(condition: str, pause: float = 0) -> None:
        for threads in (1, most):
            foldry.set_num_threads(threads)
            setup = functools.partial(time.sleep, pause) if pause else "pass"
            times = timeit.repeat(call, setup, number=1, repeat=300 if pause else 5000)
            print(f"{condition}, {threads} thread(s): {statistics.mean(times[1:]) * 1e6:.0f} us")

    show("back to back")
    show("3 ms apart", pause=0.003)
    spinners = []
    try:
        while len(spinners) < most:
            spinners.append(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            if len(spinners) in (1, most):
                show(f"beside {len(spinners)} busy process(es)")
    finally:
        for spinner in spinners:
            spinner.kill()


def repeated_calls() -> None:
    x, w = np.ones((4, 8), "float32"), np.ones(8, "float32")
    scope = {
        **globals(),
        "x": x,
        "w": w,
        "out": np.empty(4, "float32"),
        "tensor": torch.from_numpy(x),
        "affine": foldry.jit(lambda x, w, b: np.sum(x * w + b, axis=-1)),
        "total": foldry.jit(lambda arrays: sum(each.sum() for each in arrays)),
        "module": foldry.compile(foldry.trace(lambda x: x.sum(1), x)),
    }
    for call in CALLS:
        best = min(timeit.repeat(call, number=2000, repeat=15, globals=scope)) / 2000
        print(f"{call:32}{best * 1e6:8.2f} us")


def open_calls() -> None:
    """What an open function pays for each operation is its time less the closed one's."""
    body = "(" * 40 + "x" + " * 0.5 + 1.0)" * 40
    x, log = np.ones(2**17), collections.deque[object](maxlen=1)
    closed, opened = (eval(f"lambda x: {f}({body})", {"log": log}) for f in ("", "log.append"))
    for name, fn in {
        "NumPy": opened,
        "closed": foldry.jit(closed),
        "open": foldry.jit(opened),
    }.items():
        best = min(timeit.repeat(functools.partial(fn, x), number=1, repeat=300))
        print(f"80 operations, {name}: {best / 80 * 1e6:.2f} us each")


def new_shapes(count: int) -> None:
    """Each is called twice, which is what makes it enter every table."""
    x = np.ones(2**20, "float32")
    shapes = [(40 + n // 400, 40 + n % 400) for n in range(count)]
    for fifth in np.array_split(shapes, 5):
        start = time.perf_counter()
        for rows, columns in fifth:
            grid = x[: rows * columns].reshape(rows, columns)
            foldry.mean(grid, axis=1)
            foldry.mean(grid, axis=1)
        each = (time.perf_counter() - start) / len(fifth)
        resident = int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024
        print(f"{len(fifth)} new shapes: {each * 1e6:.0f} us each, {resident:.1f} MB resident")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=20_000)
    count = parser.parse_args().shapes
    with tempfile.TemporaryDirectory() as os.environ["FOLDRY_CACHE_DIR"]:
        first_calls()
        repeated_calls()
        open_calls()
        disturbed_calls()
        new_shapes(count)
