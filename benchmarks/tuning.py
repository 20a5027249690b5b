"""What tuning gains over the default rule, on each workload. Run it on an idle machine."""

import argparse
import functools
import os
import re
import tempfile

import numpy as np
from workloads import WORKLOADS

import foldry
from foldry.tuning.report import changes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.2, help="for each workload")
    parser.add_argument("--only", default="", help="a regular expression for workloads' names")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--trials", action="store_true", help="print every trial too")
    options = parser.parse_args()

    print("| workload | default, us | gain | trials | kept |\n|---|--:|--:|--:|---|")
    for workload in WORKLOADS:
        if not re.search(options.only, workload.name):
            continue
        arrays = workload.make(np.random.default_rng(0))
        graph = foldry.trace(functools.partial(workload.fn, np), *arrays)
        foldry.compile(graph, options.target)  # importing TVM is no part of the budget
        report = foldry.tune(graph, *arrays, target=options.target, seconds=options.seconds).tuning
        defaults = {t.kernel: t.schedule for t in report.trials if t.outcome == "default"}
        kept = "; ".join(
            f"kernel {t.kernel}: {changes(defaults[t.kernel], t.schedule)}"
            for t in report.trials
            if t.outcome == "kept"
        )
        default = f"{report.trials[0].seconds * 1e6:.1f}"
        row = (workload.name, default, f"{report.speedup - 1:.0%}", len(report.trials), kept)
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if options.trials:
            print(report.table())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # neither reads nor leaves tuning records
        os.environ["FOLDRY_CACHE_DIR"] = cache
        main()
