"""3. Tuning: measure schedules on this machine, and keep the best. Needs the extra "plot"."""

import numpy as np

import foldry


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


x = np.random.default_rng(0).standard_normal((512, 768), dtype=np.float32)
graph = foldry.trace(softmax, foldry.Spec(("rows", 768), "float32"))

# A rule picks a preset from the sizes, and you can pin your own. Tutorial 8 has its steps.
print("default:", foldry.compile(graph).kernels[0].schedule)
pinned = foldry.compile(graph, schedule=foldry.CpuSchedule(lanes=4, unroll=2))
np.testing.assert_allclose(pinned(x), softmax(x), rtol=1e-5)

# The tuner starts from the default, and keeps another only if it is reliably faster.
tuned = foldry.tune(graph, x, seconds=2)
print(tuned.tuning.table())
tuned.tuning.plot().savefig("tuning.png")
print("wrote tuning.png")

# What it found is on disk now, for `jit`, the eager functions and `compile`, in any process.
print(foldry.jit(softmax).explain(x))
assert str(tuned.kernels[0].schedule) in foldry.jit(softmax).explain(x)
