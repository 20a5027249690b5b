"""6. Ascend: compile for Huawei's NPU, without the hardware.

Calling an Ascend module runs its tile program in foldry's simulator. The test suite has Huawei's
compiler accept the same kernels, and runs a spread of them through Huawei's CPU rewrite. Nothing
has run on an NPU, and every figure printed here is a count, not a timing.
"""

import json
import tempfile

import numpy as np

import foldry
from foldry.runtime.ascend import counting
from foldry.targets.ascend import export


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


rng = np.random.default_rng(0)
graph = foldry.trace(softmax, foldry.Spec(("rows", "columns"), "float16"))
module = foldry.compile(graph, target="ascend:910B1")

# A row that fits stays in the Unified Buffer, so its three stages read it once.
x = rng.standard_normal((1024, 1000)).astype("float16")
with counting() as launches:
    y = module(x)
np.testing.assert_allclose(y, softmax(x.astype("float64")), rtol=1e-3, atol=1e-7)
print(module.explain())
print(*launches, sep="\n")
assert launches[0].loaded[0] == x.nbytes

# One long row is shared among the cores instead: partial states, their merge, then the map.
row = rng.standard_normal((1, 200_000)).astype("float16")
with counting() as launches:
    module(row)
print("\n", module.kernels[0].schedule, sep="")
print(*launches, sep="\n")
assert sum(launch.loaded[0] for launch in launches) == 2 * row.nbytes

# The source is HIVM MLIR. Beside it, `write` puts the arguments of each launch for a CANN build.
print("\n", module.kernels[0].source[:700], "...", sep="")
with tempfile.TemporaryDirectory() as folder:
    for launch in json.loads(export.write(module, folder, x).read_text())["launches"]:
        print(launch["blocks"], "blocks:", *(argument["name"] for argument in launch["arguments"]))

# The vector cores have no float64, so such a kernel goes to the CPU target.
total = foldry.compile(foldry.trace(np.sum, np.ones(100)), target="ascend")
print("\n", total.explain(), sep="")
assert total(np.ones(100)) == 100
