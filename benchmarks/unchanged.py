"""Times `jit` beside the plain run, on the code of scripts.py."""

import copy
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from race import parser
from scripts import CASES
from tabulate import tabulate

import foldry
from foldry.core import trees


def timed(fn: Callable[..., Any], args: list[Any]) -> tuple[float, list[Any]]:
    """The seconds of a call on fresh copies, and the numbers that it returns or leaves in them."""
    args = copy.deepcopy(args)
    start = time.perf_counter()
    result = fn(*args)
    seconds = time.perf_counter() - start
    pending, found = [result, args], []
    for x in pending:
        if isinstance(x, tuple | list):
            pending += x
        else:
            found += trees.flatten(x, lambda y: isinstance(y, np.ndarray | np.number | float))[0]
    return seconds, found


def main() -> None:
    options = parser(__doc__, [])
    options.set_defaults(only="")
    pattern, rows = options.parse_args().only, []
    foldry.sum(np.ones(3))  # imports TVM
    for name, (fn, make) in CASES.items():
        if re.search(pattern, name):
            args, fused = make(np.random.default_rng(0)), foldry.jit(fn)
            (_, wanted), (first, results) = timed(fn, args), timed(fused, args)
            for got, want in zip(results, wanted, strict=True):
                np.testing.assert_allclose(got, want, 1e-6, 1e-9, err_msg=name)
            rounds = [
                [min(timed(f, args)[0] for _ in range(7)) for f in (fn, fused)] for _ in range(3)
            ]
            plain, warm = np.min(rounds, 0)
            rows.append((name, first, plain * 1e6, warm * 1e6, plain / warm))
    headers = ["function", "first call, s", "plain, µs", "jit, µs", "gain"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".2f", ".0f", ".0f", ".2f")))
    print(f"{statistics.geometric_mean(row[-1] for row in rows):.2f}x as a geometric mean")


if __name__ == "__main__":
    main()
