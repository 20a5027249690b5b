"""Memory and compiles stay bounded."""

import gc
import sys

import numpy as np

import foldry
from foldry.runtime import dispatch, memory


def test_reduced_pairwise_distances_are_never_built(python):
    script = """
        def peak():  # in MiB; getrusage would give the parent's if that is higher
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024

        nearest = foldry.jit(lambda a, b: ((a[:, None] - b) ** 2).sum(-1).min(1))
        a, b = big[:120_000].reshape(2, 20_000, 3)
        nearest.explain(a, b)  # compiles it
        before = peak()
        result = nearest(a, b)
        print(peak() - before)
        assert np.allclose(result[-5:], ((a[-5:, None] - b) ** 2).sum(-1).min(1))
    """
    assert int(python(script)) < 100


def test_memory_stops_growing_with_new_shapes(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_SIGNATURES", 16)
    total, x = foldry.jit(lambda x: x.sum()), np.ones(2000, "float32")

    def blocks_after(sizes):
        assert all(total(x[:n]) == total(x[:n]) == total(x[:n]) == n for n in sizes)
        gc.collect()
        return sys.getallocatedblocks()

    settled = blocks_after(range(100, 260))
    assert blocks_after(range(260, 1860)) - settled < 800


def test_200_sizes_compile_at_most_6_kernels():
    fn, before = foldry.jit(lambda x: (np.abs(x) * x + x).sum(1)), foldry.cache_info()
    ones = np.ones(1000 * 1000, "float32")
    for rows, columns in np.random.default_rng(0).integers(1, 1000, (200, 2)):
        assert (fn(ones[: rows * columns].reshape(rows, columns)) == 2 * columns).all()
    after = foldry.cache_info()
    assert 1 <= sum(after[:2]) - sum(before[:2]) <= 6


def test_few_idle_blocks_are_kept(big, monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE_BYTES", 3 * big.nbytes)
    double = foldry.jit(lambda x: x * 2)
    results = [double(big) for _ in range(6)]
    del results
    assert 0 < sum(map(len, memory._idle)) <= 3 * big.nbytes
