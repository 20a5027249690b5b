"""Times foldry beside its peers on the CPU. Needs the `bench` extra and an idle machine.

Each contender has a process to itself, since their thread pools disturb one another.
"""

import argparse
import functools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from contenders import ON_CPU
from other_workloads import OTHERS
from tabulate import tabulate
from workloads import WORKLOADS, Workload

Seconds = dict[str, float]  # by workload
LIMIT = "limit"  # not a contender: the time to read the bytes of the inputs and results
LISTS = {"main": WORKLOADS, "other": OTHERS}


def chosen(pattern: str) -> list[Workload]:
    """A list by its name, or else the workloads whose names match."""
    return LISTS.get(pattern) or [w for w in WORKLOADS + OTHERS if re.search(pattern, w.name)]


def median_seconds(
    call: Callable[[], Any], wait: Callable[[], Any], batch_seconds: float, budget: float = 0.2
) -> float:
    """Of one call, over batches that are long enough for the clock and `wait` not to count."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = max(int(batch_seconds / batch(1)), 1)
    deadline = time.perf_counter() + budget
    samples = [batch(calls) for _ in range(3)]
    while time.perf_counter() < deadline:
        samples.append(batch(calls))
    return statistics.median(samples)


def verify(workload: Workload, arrays: Sequence[Any], results: Any) -> None:
    """A time counts only if the result agrees with the same expression in float64."""
    wide = workload.fn(np, *(x.astype(float) if x.dtype.kind == "f" else x for x in arrays))
    pairs = zip(results, wide, strict=True) if isinstance(wide, tuple) else [(results, wide)]
    for got, expected in pairs:
        if got.dtype.kind == "f":
            right = abs(got - expected).max() <= 100 * np.finfo(got.dtype).eps * abs(expected).max()
        else:  # float32 may rank two nearly equal distances the other way
            right = (got != expected).mean() <= (1e-4 if "nearest" in workload.name else 0)
        if not right or got.shape != expected.shape:
            raise AssertionError(f"foldry is wrong on {workload.name}")


def bytes_moved(arrays: Sequence[Any], results: Any) -> int:
    return sum(x.nbytes for x in (*arrays, *(results if isinstance(results, tuple) else [results])))


def time_contender(name: str, pattern: str) -> Seconds:
    seconds = {}
    for workload in chosen(pattern):
        arrays = workload.make(np.random.default_rng(0))
        if name == LIMIT:
            seconds[workload.name] = reading_seconds(bytes_moved(arrays, workload.fn(np, *arrays)))
        elif calls := ON_CPU[name](workload, arrays):
            if name == "foldry":
                verify(workload, arrays, calls[0]())
            seconds[workload.name] = min(median_seconds(call, lambda: None, 2e-4) for call in calls)
    return seconds


def reading_seconds(nbytes: int) -> float:
    """The least that all the cores take to read so much, by NumPy's plainest scan or foldry's."""
    import foldry
    from foldry.targets.cpu.timing import bandwidth

    scan = functools.partial(foldry.max, np.ones(max(nbytes // 4, 1), np.int32))
    own = (median_seconds(scan, lambda: None, 2e-4, budget=0.03) for _ in range(3))
    return min(nbytes / bandwidth(nbytes), *own)


def in_fresh_processes(
    fn: Callable[..., Any], calls: Sequence[tuple[Any, ...]], at_once: int = 1
) -> list[Any]:
    with ProcessPoolExecutor(
        at_once, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        return list(pool.map(fn, *zip(*calls, strict=True)))


def report(
    times: Mapping[str, Seconds], extra: Mapping[str, Mapping[str, str]] | None = None
) -> Seconds:
    """Prints microseconds as a Markdown table, and returns foldry's lead over the best peer."""
    extra = extra or {}
    leads, rows = {}, []
    for name, own in times["foldry"].items():
        peers = [each[name] for who, each in times.items() if who != "foldry" and name in each]
        leads[name] = min(peers, default=own) / own
        cells = [f"{each[name] * 1e6:.1f}" if name in each else "" for each in times.values()]
        rows.append(
            [name, *cells, f"{leads[name]:.2f}x", *(each.get(name) for each in extra.values())]
        )
    print(tabulate(rows, ["workload", *times, "lead", *extra], "github", disable_numparse=True))
    return leads


def summarise(leads: Seconds) -> None:
    worst = min(leads, key=leads.__getitem__)
    mean = statistics.geometric_mean(leads.values())
    print(
        f"{mean:.2f}x the best peer over {len(leads)} workloads; least {worst}, {leads[worst]:.2f}x"
    )


def parser(description: str, contenders: Sequence[str]) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--only", default="main", help="main, other, or a pattern of workload names"
    )
    options.add_argument("--peers", nargs="*", choices=contenders[1:], default=contenders[1:])
    return options


def main() -> None:
    options = parser(__doc__, list(ON_CPU))
    options.add_argument("--rounds", type=int, default=2, help="the best round counts")
    options.add_argument("--chart", help="a file to draw the leads in, such as leads.svg")
    args = options.parse_args()
    names = ["foldry", LIMIT, *args.peers] * args.rounds
    times: dict[str, Seconds] = {name: {} for name in names}
    for name, seconds in zip(
        names,
        in_fresh_processes(time_contender, [(name, args.only) for name in names]),
        strict=True,
    ):
        times[name] = {key: min(t, times[name].get(key, t)) for key, t in seconds.items()}
    limits = times.pop(LIMIT)
    shares = {name: f"{limit / times['foldry'][name]:.0%}" for name, limit in limits.items()}
    leads = report(times, {"of limit": shares})
    summarise(leads)
    if args.chart:
        from chart import draw

        draw(leads, args.chart)


if __name__ == "__main__":
    main()
