"""Times the code for AVX2 beside that for AVX-512, on a host that has both."""

import functools
import statistics

import numpy as np
from race import chosen, median_seconds, parser, verify
from tabulate import tabulate

import foldry

TARGETS = ("x86:avx2", "x86:avx512")


def main() -> None:
    rows = []
    for workload in chosen(parser(__doc__, []).parse_args().only):
        arrays = workload.make(np.random.default_rng(0))
        fn = functools.partial(workload.fn, np)
        calls = [functools.partial(foldry.jit(fn, target=name), *arrays) for name in TARGETS]
        for call in calls:
            verify(workload, arrays, call())
        rounds = [[median_seconds(c, lambda: None, 2e-4, 0.03) for c in calls] for _ in range(2)]
        narrow, wide = np.min(rounds, 0) * 1e6
        rows.append((workload.name, narrow, wide, narrow / wide))
    print(tabulate(rows, ["workload", *TARGETS, "gain"], "github", floatfmt=".2f"))
    print(f"AVX-512 is {statistics.geometric_mean(row[-1] for row in rows):.2f}x as fast")


if __name__ == "__main__":
    main()
