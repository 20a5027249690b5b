"""What tuning gains over the default rule. Run it on an idle machine."""

import argparse
import functools
import os
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sweep
from race import chosen

import foldry
from foldry.tuning.report import changes

Job = tuple[str, Callable[..., Any], tuple[Any, ...]]


def workloads(pattern: str) -> Iterator[Job]:
    for workload in chosen(pattern):
        arrays = workload.make(np.random.default_rng(0))
        yield workload.name, functools.partial(workload.fn, np), arrays


def sweep_cases(seeds: list[int]) -> Iterator[Job]:
    for seed in seeds or [
        row.seed for row in sweep.farthest_from_limit(sweep.run(range(1000)))[:20]
    ]:
        name, x, ours, _ = sweep.draw(seed)
        yield f"{seed}: {name}", functools.partial(ours.func, **ours.keywords), (x,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each job")
    parser.add_argument(
        "--only", default="main", help="main, other, or a pattern of workload names"
    )
    parser.add_argument(
        "--sweep", type=int, nargs="*", metavar="SEED", help="these cases, or the sweep's 20 worst"
    )
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--trials", action="store_true", help="print every trial too")
    options, gains = parser.parse_args(), []
    warnings.simplefilter("ignore")

    print("| job | default, us | gain | trials | kept |\n|---|--:|--:|--:|---|")
    jobs = workloads(options.only) if options.sweep is None else sweep_cases(options.sweep)
    for name, fn, arrays in jobs:
        jitted = foldry.jit(fn, target=options.target, strict=True)
        jitted(*arrays)  # Importing TVM is no part of the budget.
        report = foldry.tune(jitted, *arrays, seconds=options.seconds).tuning
        defaults = {t.kernel: t.schedule for t in report.trials if t.outcome == "default"}
        kept = [t for t in report.trials if t.outcome == "kept"]
        steps = "; ".join(changes(defaults[t.kernel], t.schedule) for t in kept)
        default = f"{report.trials[0].seconds * 1e6:.1f}"
        row = (name, default, f"{report.speedup:.2f}x", len(report.trials), steps)
        print("|", " | ".join(map(str, row)), "|", flush=True)
        gains.append(report.speedup)
        if options.trials:
            print(report.table())
    print(f"{statistics.geometric_mean(gains):.2f}x as a geometric mean")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # It neither reads nor leaves tuning records.
        os.environ["FOLDRY_CACHE_DIR"] = cache
        main()
