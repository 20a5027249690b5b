"""Seeded kernels over 2 to 8 MiB, and their counts without running them.

python tests/support/ascend_sweep.py 0 2000    # prints the seeds that miss the goal
"""

import math
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np

import foldry
from foldry import pipeline
from foldry.core import dtypes
from foldry.runtime.ascend.products import BLOCK_BYTES, PRODUCTS
from foldry.runtime.plan import Layout
from foldry.runtime.saved import samples
from foldry.schedules.ascend.preset import AscendSchedule
from foldry.targets.ascend import target as ascend


def softmax(x, w, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def standardise(x, w, axis):
    return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True) * w


# `w` is broadcast against `x`.
FOR_ANY_TYPE = {
    "sum": lambda x, w, axis: x.sum(axis),
    "max": lambda x, w, axis: x.max(axis),
    "any": lambda x, w, axis: (x > w).any(axis),
    "argmax": lambda x, w, axis: abs(x - w).argmax(axis),
    "centre": lambda x, w, axis: x - x.min(axis, keepdims=True),
}
FUNCTIONS = {
    **FOR_ANY_TYPE,
    "var": lambda x, w, axis: (x * w + 1).var(axis),
    "norm": lambda x, w, axis: np.linalg.vector_norm(x, axis=axis),
    "logsumexp": lambda x, w, axis: foldry.logsumexp(x, axis),
    "softmax": softmax,
    "rms_norm": lambda x, w, axis: x / np.sqrt((x * x).mean(axis, keepdims=True) + 1e-6) * w,
    "standardise": standardise,
}
MAPPED = ("centre", "softmax", "rms_norm", "standardise")


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axis: int | tuple[int, ...]
    dtype: str = "float32"
    layout: str = "contiguous"
    product: str = "910B1"
    along: tuple[int, ...] | None = None  # the axes of `w`, if they are not the reduced ones

    @property
    def row(self):
        return self._shape_of(np.atleast_1d(self.axis))

    @property
    def weights(self):
        return self.row if self.along is None else self._shape_of(self.along)

    def _shape_of(self, axes):
        return tuple(n if a in axes else 1 for a, n in enumerate(self.shape))

    def graph(self):
        specs = (foldry.Spec(shape, self.dtype) for shape in (self.shape, self.weights))
        return foldry.trace(lambda x, w: FUNCTIONS[self.name](x, w, self.axis), *specs)

    def laid_out(self, make):
        """The first input, from a function that makes a contiguous array of a shape."""
        if self.layout == "transposed":
            return make(self.shape[::-1]).T
        margin = 3 * (self.layout == "cropped")
        return make(tuple(n + margin for n in self.shape))[tuple(map(slice, self.shape))]


def random_case(seed):
    rng = np.random.default_rng(seed)
    name = str(rng.choice(list(FUNCTIONS)))
    types = ["float32", "float16", dtypes.BFLOAT16.name]
    dtype = str(rng.choice(types + ["int16", "int32", "int64"] * (name in FOR_ANY_TYPE)))
    elements = 2 ** rng.uniform(21, 23) / np.dtype(dtype).itemsize
    rank = int(rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 5]))
    shape = tuple(math.ceil(elements**share) for share in rng.dirichlet([2] * rank))
    axis = int(rng.integers(rank))
    if name != "argmax":
        axis = tuple(a for a in range(rank) if a == axis or rng.random() < 0.3)
    along = tuple(a for a in range(rank) if rng.random() < 0.5) if rng.random() < 0.5 else None
    layout = str(rng.choice(["contiguous", "contiguous", "cropped", "transposed"]))
    product = PRODUCTS[rng.integers(len(PRODUCTS))].name
    return Case(name, shape, axis, dtype, layout, product, along)


def random_schedule(rng, broadcasts=("reloaded", "cached", "blocked")):
    return AscendSchedule(
        vector=str(rng.choice(["kept", "reduced"])),
        tile=int(rng.choice([256, 512, 1024, 8192])),
        split=bool(rng.random() < 0.5),
        rows=str(rng.choice(["recomputed", "resident", "merged"])),
        spread=bool(rng.random() < 0.5),
        broadcasts=str(rng.choice(broadcasts)),
    )


class Planned(NamedTuple):
    reads: float  # of the first input
    busy: int  # the fewest cores in a launch that reads it
    launches: list
    weight_reads: float


def planned(case, schedule=None):
    target = ascend.named(f"ascend:{case.product}")
    module = pipeline.lazy_module(case.graph(), target, schedule)
    x = case.laid_out(lambda shape: np.empty(shape, case.dtype))
    inputs = [Layout(x.shape, x.strides, x.dtype), samples.dense_inputs(module.program, {})[1]]
    geometries = samples.geometries(module.program, [inputs])
    nbytes, busy, launches = Counter(), [], []
    for step, fused, (geometry,) in zip(
        module.program.steps, module.kernels, geometries, strict=True
    ):
        chosen = fused.choose(geometry)[1]
        assert isinstance(chosen, AscendSchedule), chosen
        for launch in target.counts(fused.kernel, geometry, chosen):
            launches.append(launch)
            loaded = Counter()
            for number, access in enumerate(step.accesses):
                loaded[access.buffer] += launch.loaded[number]
            nbytes += loaded
            busy += [launch.busy_cores] * bool(loaded[0])
    weight_bytes = math.prod(case.weights) * x.itemsize
    return Planned(nbytes[0] / x.nbytes, min(busy), launches, nbytes[1] / weight_bytes)


def must_be_resident(case, product):
    """The manual's rule, from the shape alone: the rows fit, and are enough for the cores."""
    itemsize, length = np.dtype(case.dtype).itemsize, math.prod(case.row)
    axes = [a for a, n in enumerate(case.shape) if n > 1]
    axes = axes[::-1] if case.layout == "transposed" else axes
    reduced = [a for a in axes if case.row[a] > 1]
    together = 1 if axes[-1] in reduced else BLOCK_BYTES // min(itemsize, 4)
    innermost = case.shape[reduced[-1]]
    padded = length // innermost * -(-innermost // 32) * 32
    # Rows that share a block count as one. Two waves need twice as many, and two bands twice that.
    sharing = together if together > 1 else -(-BLOCK_BYTES // (innermost * itemsize))
    launches = 4 if together > 1 and axes[0] not in reduced else 2
    enough = math.prod(case.shape) // length >= launches * sharing * product.cores
    return enough and padded * together * itemsize <= product.buffer_bytes * 3 // 4


def miss(case):
    """How the default schedule falls short of the goal, if it does."""
    product = ascend.named(f"ascend:{case.product}").product
    reads, busy, *_ = planned(case)
    twice = case.name in MAPPED and not must_be_resident(case, product)
    if busy < 0.9 * product.cores or round(reads, 2) > 1 + twice:
        return f"{case} is read {reads:g} times by {busy} of {product.cores} cores"
    return None


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        if shortfall := miss(random_case(seed)):
            print(seed, shortfall)
