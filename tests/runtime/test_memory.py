"""Memory and compiles stay bounded."""

import ctypes
import gc
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest

import foldry
from foldry import pipeline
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


def balance(x, rounds=10):
    for _ in range(rounds):
        x = x / x.sum(1, keepdims=True)
        x = x / x.sum(0, keepdims=True)
    return x


def skip_connections(x):
    """Its temporaries have several sizes and types, and live for very different times."""
    early = x - x.mean(0)
    y = early - early.mean(1, keepdims=True)
    for _ in range(4):
        wide = y.astype(np.float64) + early.max(0)
        y = (wide - wide.mean(1, keepdims=True)).astype(np.float32)
        y = y - y.min(0)
    return y + early, early.sum(1)


def allocated_bytes(module, *arrays):
    plan = module.plan(arrays)
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in plan.allocations)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_long_chain_needs_two_arrays_as_in_numpy(target):
    if target != "cpu":
        pytest.importorskip("cuda.bindings")
    x = np.ones((1000, 1000), "float32")
    module = pipeline.lazy_module(
        foldry.trace(lambda x: balance(x, 20), x), pipeline.resolve(target)
    )
    assert sum(spec.shape == x.shape for spec in module.program.temporaries) > 2
    assert allocated_bytes(module, x) < 2.2 * x.nbytes


@pytest.mark.parametrize("fn", [balance, skip_connections])
def test_sharing_storage_changes_no_bit(fn, monkeypatch):
    x = np.random.default_rng(0).uniform(1, 2, (1000, 1000)).astype("float32")
    graph = foldry.trace(fn, x)
    module = foldry.compile(graph)
    shared, nbytes = module(x), allocated_bytes(module, x)
    out = tuple(map(np.empty_like, shared)) if isinstance(shared, tuple) else np.empty_like(x)
    np.testing.assert_equal(module(x, out=out), shared)
    monkeypatch.setattr(
        foldry.runtime.liveness, "assign_slots", lambda _, own, __: {n: [n] for n in own}
    )
    apart = foldry.compile(graph)
    assert allocated_bytes(apart, x) > nbytes
    np.testing.assert_equal(shared, apart(x))


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_exported_temporaries_share_the_workspace(tmp_path):
    x = np.random.default_rng(0).uniform(1, 2, (300, 200))
    graph = foldry.trace(lambda x: balance(x, 20), x)
    foldry.export_c({"k": graph}, tmp_path / "k.o")
    subprocess.run(["gcc", "-shared", "k.o", "-lm", "-ok.so"], cwd=tmp_path, check=True)
    library, out = ctypes.CDLL(str(tmp_path / "k.so")), np.empty_like(x)
    workspace = np.full(library.k_workspace_size(), 0xFF, np.uint8)
    assert workspace.nbytes < 2.2 * x.nbytes
    for phase in range(library.k_phases()):
        assert library.k(x.ctypes, out.ctypes, workspace.ctypes, phase, 0, 1) == 0
    np.testing.assert_allclose(out, balance(x, 20), rtol=1e-12)
