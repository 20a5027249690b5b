"""2. Fusion: what becomes one kernel, what does not, and why. Needs the extra "plot"."""

import numpy as np

import foldry
from foldry.picture import draw


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


# A graph is traced from specs. A size given by name may differ from call to call.
table = foldry.Spec(("rows", 256), "float32")

# Both reductions run along the same rows, so they are stages of one kernel. No `weights` is stored.
module = foldry.compile(foldry.trace(softmax, table))
print(module.explain(), end="\n\n")
# The loop `i` is kept and `r` is reduced. Until a call comes, the plan is for 1024 rows.
assert "loops: i = rows (1024), r = 256" in module.explain()
assert len(module.kernels) == 1


def centred_softmax(x):
    return softmax(x - x.mean(0))


# The mean runs down the columns, and every row needs all of it. So it takes a kernel of its own,
# and `explain` says so. All that is stored between the two is one row of sums.
module = foldry.compile(foldry.trace(centred_softmax, table))
print(module.explain())
assert len(module.kernels) == 2

x = np.random.default_rng(0).standard_normal((1000, 256), dtype=np.float32)
np.testing.assert_allclose(module(x), centred_softmax(x), rtol=1e-5)

# Each grey band is a kernel, and only the blue arrays are ever in memory.
draw(module).savefig("fusion.png")
print("wrote fusion.png")
