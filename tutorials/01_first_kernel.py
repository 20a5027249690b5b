"""1. A first kernel: plain NumPy code, run as one fused loop."""

import numpy as np

import foldry


@foldry.jit
def layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + 1e-5) * w + b


x = np.random.default_rng(0).standard_normal((2048, 768), dtype=np.float32)
w, b = np.ones(768, np.float32), np.zeros(768, np.float32)

y = layer_norm(x, w, b)  # the first call compiles; later ones of similar sizes reuse its code
np.testing.assert_allclose(y, layer_norm.__wrapped__(x, w, b), atol=1e-5)
print(layer_norm.explain(x, w, b))

# The reductions also stand alone, under NumPy's names, and their sums do not drift.
ones = np.ones((20_000_000, 2), np.float32)
print(foldry.mean(ones, axis=0), "where NumPy gives", ones.mean(axis=0))
