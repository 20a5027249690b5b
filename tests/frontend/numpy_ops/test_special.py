"""The ufuncs of scipy.special: SciPy's types and special values, and errors in ulps."""

import functools
import shutil

import cuda_emulator
import numpy as np
import pytest
import scipy.special as sp
import scipy.stats
from numpy.testing import assert_allclose
from ulps import any_bits, long_erfc, ulps

import foldry
from foldry.core.dtypes import FLOAT32, FLOAT64
from foldry.frontend.numpy_ops.special import REAL

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EDGES = [0.0, -0.0, 1, -1, 0.5, 0.25, -2.5, 3, 50, -50, np.inf, -np.inf, np.nan]


def log_ratio(x, y):
    return np.where(abs(x - y) < y / 2, np.log1p((x - y) / y), np.log(x / y))


def kl_div(x, y):
    t = (x - y) / y
    series = y * sum((-t) ** n / (n * (n - 1)) for n in range(20, 1, -1))
    return np.where(abs(t) < 0.1, series, x * log_ratio(x, y) - (x - y))


# In long double, for operands inside the domain, with the ulps that are allowed.
EXACT = {
    "erfc": (long_erfc, 4),
    "ndtr": (lambda x: long_erfc(-x / np.sqrt(np.longdouble(2))) / 2, 6),
    "log_expit": (lambda x: -np.logaddexp(0, -x), 4),
    "logit": (lambda p: np.where(p > 0.25, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p))), 4),
    "entr": (lambda x: -x * np.log(x), 4),
    "xlogy": (lambda x, y: x * np.log(y), 4),
    "xlog1py": (lambda x, y: x * np.log1p(y), 4),
    "rel_entr": (lambda x, y: x * log_ratio(x, y), 4),
    "kl_div": (kl_div, 8),
}


@functools.cache
def hard_operands(dtype):
    """Both tails; probabilities near 0, 1/2 and 1; and pairs that are close, or far apart."""
    rng, count, info = np.random.default_rng(0), 500, np.finfo(dtype)
    small = 2 ** rng.uniform(-info.nmant, -1, count)
    anything = abs(any_bits(rng, dtype, 8 * count))
    anything = anything[(anything > 0) & (anything < info.max / 2**12)]
    moderate = rng.uniform(0.01, 5, count)
    z = [rng.uniform(-top, top, count) for top in (1, 15, 39, 800)]
    p = [small, 1 - small, 0.5 + small * rng.uniform(-1, 1, count), anything[anything < 1][:count]]
    x = [anything[:count], moderate, moderate, moderate]
    y = [anything[-count:], moderate * (1 + small), moderate * (1 - small), moderate[::-1]]
    return [np.concatenate(parts).astype(dtype) for parts in (z, p, x, y)]


def arguments(name, z, p, x, y):
    return (x, y) if getattr(sp, name).nin == 2 else ({"logit": p, "entr": y}.get(name, z),)


def all_functions(*operands):
    return [getattr(sp, name)(*arguments(name, *operands)) for name in EXACT]


def assert_accurate(results, operands):
    for (name, (exact, allowed)), result in zip(EXACT.items(), results, strict=True):
        given = arguments(name, *operands)
        errors = ulps(result, exact(*(x.astype(np.longdouble) for x in given)))
        assert errors.max() <= allowed, (name, errors.max(), [x[errors.argmax()] for x in given])


@pytest.mark.parametrize("name", sorted(REAL))
def test_types_and_special_values_are_scipys(agrees, name):
    ufunc = getattr(sp, name)
    floats = (np.array(EDGES, dtype) for dtype in ("float16", "float32", "float64"))
    for x in (*floats, np.array([False, True]), np.arange(-2, 4), np.arange(4, dtype="int8")):
        agrees(ufunc, *((x,) if ufunc.nin == 1 else (x[:, None], x)))


@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", FLOAT32), ("cpu", FLOAT64), ("ascend", FLOAT32)], ids=str
)
def test_relative_accuracy(target, dtype):
    operands = hard_operands(dtype)
    module = foldry.compile(foldry.trace(all_functions, *operands), target=target)
    assert target == "cpu" or "CPU" not in module.explain()
    assert_accurate(module(*operands), operands)


@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
def test_cuda_calls_its_own_erfc(tmp_path):
    operands = hard_operands(FLOAT32)
    job = cuda_emulator.Job(foldry.trace(all_functions, *operands), operands)
    assert any("erfcf(" in source for source in job.sources)
    assert_accurate(job.run(cuda_emulator.compile_for_host(job.sources, tmp_path)), operands)


def test_refusals_name_the_ufunc():
    for fn, x, cause in [
        (sp.gammaln, np.ones(3), "scipy.special.gammaln"),
        (sp.erfc, np.ones(3, complex), "scipy.special.erfc of complex numbers"),
        (np.spacing, np.ones(3), "numpy.spacing"),
    ]:
        with pytest.raises(foldry.UnsupportedError) as refusal:
            foldry.trace(fn, x)
        assert refusal.value.cause == cause


def test_they_fuse_into_reductions():
    p, q = np.random.default_rng(0).uniform(0, 1, (2, 64, 4096))
    p[:, ::7] = 0

    def divergence(p, q):
        return (sp.rel_entr(p, q) + sp.xlogy(p, sp.ndtr(q))).sum(1)

    fused = foldry.jit(divergence, strict=True)
    assert "1 kernel for" in fused.explain(p, q)
    assert_allclose(fused(p, q), divergence(p, q), rtol=1e-12)
    entropy = foldry.jit(scipy.stats.entropy)
    assert_allclose(entropy(p, q, axis=1), scipy.stats.entropy(p, q, axis=1), rtol=1e-12)
    explained = entropy.explain(p, q, axis=1)
    assert "kernel 0" in explained and "rel_entr" not in explained
