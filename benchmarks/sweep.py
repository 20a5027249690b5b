"""Times foldry beside NumPy on seeded random cases, and lists the worst."""

import argparse
import functools
import math
import random
import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from race import bytes_moved, median_seconds, reading_seconds
from tabulate import tabulate

import foldry

REDUCTIONS = ("sum", "mean", "max", "min", "prod", "argmax", "argmin", "all", "any", "var", "std")
REDUCTIONS += ("count_nonzero", "ptp", "nansum", "nanprod", "nanmean", "nanvar", "nanstd")
REDUCTIONS += ("nanmax", "nanmin", "nanargmax", "nanargmin")
FLOATS = ("float32",) * 6 + ("float64",) * 3 + ("float16", "bfloat16")
INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
TYPES = (*FLOATS, *INTEGERS, "bool", "bool", "complex64", "complex128")
VIEWS: dict[str, Callable[[Any], Any]] = {
    "dense": lambda x: x,
    "transposed": lambda x: np.ascontiguousarray(x.T).T,
    "reversed": lambda x: x[..., ::-1],
    "every second": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "cropped": lambda x: np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)])[..., 1:-2],
}


def softmax(x: Any, axis: int) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def standardise(x: Any, axis: int) -> Any:
    return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)


def deviation(x: Any, axis: int) -> Any:
    return abs(x - x.mean(axis, keepdims=True)).mean(axis)


def largest_norm(x: Any, axis: int) -> Any:
    return np.sqrt((x * x).sum(axis)).max()


def log_total(x: Any, axis: int) -> Any:
    top = x.max(axis, keepdims=True)
    return np.log(np.exp(x - top).sum(axis, keepdims=True)) + top


def farthest(x: Any, axis: int) -> Any:
    """Nested: the largest distance from each line along the axis to the first few such lines."""
    lines = np.moveaxis(x[None], axis + 1, -1)
    first = lines[(0,) * (lines.ndim - 2)][:4]
    return abs(lines[..., None, :] - first).sum(-1).max(-1)


_FUSED = (softmax, standardise, deviation, largest_norm, log_total, farthest)
FUSED = {fn.__name__: fn for fn in _FUSED}


class Row(NamedTuple):
    lead: float
    seed: int
    case: str
    foldry_us: float
    numpy_us: float
    of_limit: float  # the time to read the input and the result, over foldry's


def draw(seed: int) -> tuple[str, Any, Callable[[], Any], Callable[[], Any]]:
    choose = random.Random(seed)
    rank, elements = choose.choice((1, 2, 2, 2, 3, 3, 4)), 10 ** choose.uniform(2, 7)
    shares = [choose.random() ** 2 for _ in range(rank)]
    shape = tuple(math.ceil(elements ** (share / sum(shares)) - 0.5) for share in shares)
    name = choose.choice([*REDUCTIONS, *REDUCTIONS[:13], *FUSED, *FUSED])
    dtype = choose.choice(FLOATS if name in FUSED or name[:3] == "nan" else TYPES)
    dtype = "int8" if (name, dtype) == ("ptp", "bool") else dtype  # which NumPy refuses
    axis: Any = choose.randrange(rank)
    if name not in FUSED and choose.random() < 0.3:
        axis = None if "arg" in name or rank < 3 else tuple(choose.sample(range(rank), 2))
    view = choose.choice(["dense", *VIEWS])
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    # Half of the time, all and any get data on which they cannot stop early.
    unsettled = {"all": 9 + values, "any": 0 * values} if seed % 2 else {}
    values = {"prod": 1 + values / 1e4, **unsettled}.get(name.removeprefix("nan"), values * 9)
    x = VIEWS[view](values.astype(dtype))
    ours = foldry.jit(FUSED[name]) if name in FUSED else getattr(foldry, name)
    theirs = FUSED.get(name) or getattr(np, name)
    calls = (functools.partial(fn, x, axis=axis) for fn in (ours, theirs))
    return f"{name} {dtype}{list(shape)} axis={axis} {view}", x, *calls


def measure(seed: int) -> Row:
    case, x, *calls = draw(seed)
    for budget in (0.005, 0.05):  # a close call is timed again, for long enough to warm the caches
        rounds = [[median_seconds(c, lambda: None, 1e-4, budget) for c in calls] for _ in range(2)]
        ours, theirs = np.min(rounds, 0)
        if theirs > 2 * ours:
            break
    nbytes = bytes_moved([x], calls[0]())
    limit = nbytes * _seconds_a_byte(nbytes.bit_length())
    return Row(theirs / ours, seed, case, ours * 1e6, theirs * 1e6, limit / ours)


@functools.cache
def _seconds_a_byte(magnitude: int) -> float:
    nbytes = 2**magnitude * 3 // 4
    return reading_seconds(nbytes) / nbytes


def run(seeds: range) -> list[Row]:
    """Those closest to NumPy come first."""
    return sorted(map(measure, seeds))


def farthest_from_limit(rows: list[Row]) -> list[Row]:
    """Of those that take long enough for the cost of a call not to count."""
    return sorted((row for row in rows if row.foldry_us > 30), key=lambda row: row.of_limit)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seeds", type=int, nargs=2, default=(0, 1000), metavar=("FIRST", "STOP"))
    options.add_argument("--show", type=int, default=20)
    args = options.parse_args()
    warnings.simplefilter("ignore")
    rows = run(range(*args.seeds))
    print(tabulate(rows[: args.show], Row._fields, floatfmt=".2f"), end="\n\n")
    print(tabulate(farthest_from_limit(rows)[: args.show], Row._fields, floatfmt=".2f"), end="\n\n")
    behind = sum(row.foldry_us > max(1.1 * row.numpy_us, row.numpy_us + 1) for row in rows)
    mean = statistics.geometric_mean(row.lead for row in rows)
    print(f"{mean:.1f}x NumPy over {len(rows)} cases; {behind} slower by over 10% and 1 us")


if __name__ == "__main__":
    main()
