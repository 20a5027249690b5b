"""What a call costs on arrays so small that the kernel is nothing, and what new shapes cost.

python benchmarks/calls.py [--shapes 100000]
"""

import argparse
import time
import timeit
from pathlib import Path

import numpy as np
import torch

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
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        print(f"{len(fifth)} new shapes: {each * 1e6:.0f} us each, peak memory {peak:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=20_000)
    count = parser.parse_args().shapes
    repeated_calls()
    new_shapes(count)
