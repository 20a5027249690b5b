"""8. Schedules: from naive loops to a fast kernel, one step at a time."""

import timeit

import numpy as np

import foldry


def distances(a, b):
    """Between each row of `a` and each column of `b`."""
    return abs(a[:, :, None] - b).sum(1)


rng = np.random.default_rng(0)
a, b = rng.standard_normal((2, 512, 512), dtype=np.float32)
expected = np.array([abs(row[:, None] - b).sum(0, dtype=float) for row in a])
graph = foldry.trace(distances, a, b)
print(graph)


def show(why, schedule):
    module = foldry.compile(graph, schedule=schedule)
    np.testing.assert_allclose(module(a, b), expected, rtol=2e-6)
    seconds = min(timeit.repeat(lambda: module(a, b), number=1, repeat=5))
    print(f"\n{why}: {seconds * 1e3:.2f} ms\n{module.kernels[0].loops}")


# With no steps, each axis is one loop. `i1` and `i` are kept, and `r` is reduced.
schedule = foldry.Schedule()
show("Naive loops", schedule)

# Neighbouring steps of `i` read neighbouring elements of `b`, so the lanes go there.
schedule = schedule.vectorize("i", 16)
show("Sixteen columns in a vector", schedule)

# The copies of a kept loop share the reduced loop inside it, and so each load of `b`.
schedule = schedule.unroll("i1", 4)
show("Four rows for each load", schedule)

# Two vectors of columns share each load of `a`. The eight states make a register tile.
schedule = schedule.unroll("i", 2)
show("A register tile", schedule)

# A vector's columns of `b` lie 2 KiB apart. Using them for 64 rows keeps them in the cache.
schedule = schedule.split("i1", 16, "block").reorder("i", "block")
show("Blocks of rows", schedule)

# This shares out `i` and the loop outside it among the cores.
schedule = schedule.parallel("i")
show("All the cores", schedule)

print(f"\nThe rule's steps: {foldry.compile(graph).kernels[0].steps}")
show("The rule", None)

# A step that could not be right says why.
try:
    foldry.compile(graph, schedule=foldry.Schedule().reorder("r", "i"))
except foldry.ScheduleError as error:
    print(f"\n{error}")

# One that only needs larger arrays is scaled back for the small ones. `jit` takes schedules too.
print(foldry.jit(distances, schedule=schedule).explain(a, b[:, :6]))
