"""5. Targets: one graph as x86, Arm, CUDA and Ascend code. Needs the extra "cuda", but no GPU."""

import numpy as np

import foldry


def root_mean_square(x):
    return np.sqrt(np.mean(x * x, axis=-1))


graph = foldry.trace(root_mean_square, foldry.Spec((256, 1024), "float32"))

# Any machine compiles for any target, and can save the module for one that runs it.
for target in ("x86:avx2", "x86:avx512", "aarch64", "cuda:sm_90", "ascend:910B1"):
    module = foldry.compile(graph, target=target)
    (kernel,) = module.kernels
    print(f"{target}: {len(kernel.source.splitlines())} lines of code, by {kernel.schedule}")
    module.save(f"rms_{target.replace(':', '_')}.foldry")

x = np.random.default_rng(0).standard_normal((256, 1024), dtype=np.float32)

# "cpu", the default, is the best that this machine can run.
np.testing.assert_allclose(foldry.compile(graph)(x), root_mean_square(x), rtol=1e-5)

# Ascend code runs on a simulator. Loading a module needs no compiler.
simulated = foldry.load("rms_ascend_910B1.foldry")
np.testing.assert_allclose(simulated(x), root_mean_square(x), rtol=1e-5)

# On a GPU, pass torch tensors or CuPy arrays. `foldry.jit` picks the target from where they are.
