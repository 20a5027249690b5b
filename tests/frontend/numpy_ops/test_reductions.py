import functools
import inspect

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from foldry.frontend.numpy_ops.library import EAGER

TYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "complex128"]
AXES = [None, 0, -1, (2, 0), (), 3, (0, 0), 1.5]
NUMPYS = sorted(set(EAGER) & set(dir(np)) - {"dot", "vecdot"})
SCIPYS = ["logsumexp", "softmax", "log_softmax"]


def original(name):
    return next(getattr(m, name) for m in (np, np.linalg, scipy.special) if hasattr(m, name))


@pytest.mark.parametrize("name", [*NUMPYS, *SCIPYS, "norm", "vector_norm"])
def test_signatures_are_the_originals(name):
    def plain(fn):
        return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]

    assert plain(EAGER[name]) == plain(original(name))


@pytest.mark.parametrize("name", NUMPYS)
def test_types_and_axes(agrees, sample, name):
    fn = getattr(np, name)
    for dtype in TYPES:
        agrees(lambda x: fn(x, 1, keepdims=True), sample((2, 5, 3), dtype))
    for axis in AXES:
        agrees(functools.partial(fn, axis=axis), sample((2, 5, 3)))
    for axis in (None, 0):
        agrees(functools.partial(fn, axis=axis), sample(()))
        agrees(functools.partial(fn, axis=axis), sample((0, 2)))


@pytest.mark.parametrize("name", NUMPYS)
def test_nans_and_infinities(agrees, name):
    nan, inf = np.nan, np.inf
    x = np.array([[1, nan, 2], [-inf, -inf, -inf], [inf, 1, -inf], [2, 7, 7], [nan, nan, nan]])
    agrees(lambda x: getattr(np, name)(x, axis=1), x)
    agrees(lambda x: getattr(np, name)(x, axis=1), x[:-1])


OPTIONS = [
    lambda x, m: (x.sum(0, where=m, initial=3), x.prod(1, where=m[0]), x.sum(where=False)),
    lambda x, m: (x.max(1, where=m, initial=-1), np.nanmin(x, 0, where=m, initial=0)),
    lambda x, m: x.max(1, where=m),
    lambda x, m: x[:0].max(0, initial=2),
    lambda x, m: x.sum(where=x),
    lambda x, m: x.sum(where=m.T),
    lambda x, m: (x.mean(0, where=m), x.var(1, where=m), np.nanstd(x, 1, where=m, ddof=1)),
    lambda x, m: (x.all(0, where=m), x.any(1, where=m)),
    lambda x, m: (x.sum(dtype="int8"), x.sum(dtype="complex64"), x.sum(0, bool), x.prod(0, "f8")),
    lambda x, m: (x.mean(dtype="float32"), x.mean(0, "int16"), x.std(dtype="float32")),
    lambda x, m: (x.var(0, ddof=1), x.std(1, ddof=9), np.var(x, correction=0.5)),
    lambda x, m: np.var(x, 1, mean=x.mean(1, keepdims=True) + 1),
    lambda x, m: np.var(x, ddof=1, correction=1),
    lambda x, m: np.average(x, 0, abs(x[:, 0]) + 1, returned=True),
    lambda x, m: (np.average(x, weights=m), np.average(x, (1, 0), m.T), *np.average(x, 1, None, 1)),
    lambda x, m: np.average(x, 1, m & False),
    lambda x, m: np.average(x, weights=m[0]),
    lambda x, m: np.sum(x, 0, out=x[0] * 0.5),
    lambda x, m: np.add.reduce(x, out=x[0] * 0.5, keepdims=False),
    lambda x, m: np.stack([x.sum(), x.max(), 2]).mean(),
]


@pytest.mark.parametrize("fn", OPTIONS)
@pytest.mark.parametrize("dtype", ["int8", "int64", "float64"])
def test_options(agrees, sample, fn, dtype):
    agrees(fn, sample((3, 5), dtype), sample((3, 5), "bool"))


UFUNCS = [np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp]
UFUNCS += [getattr(np, f"{a}_{b}") for a in ("logical", "bitwise") for b in ("and", "or", "xor")]


@pytest.mark.parametrize("ufunc", UFUNCS)
def test_ufunc_reduce(agrees, sample, ufunc):
    for dtype in ("bool", "int8", "uint32", "float64"):
        for shape in ((5, 3), (0, 3)):
            agrees(ufunc.reduce, sample(shape, dtype))


PRODUCTS = [
    lambda a, b: (a @ b.mT, a[0] @ b[0, 0], a[0, 0] @ b.mT, a[0, 0] @ b[0, 0]),
    lambda a, b: (np.dot(a, b.mT), a.dot(b[0, 0]), np.dot(a, 2), np.inner(a, b), np.vdot(a, b)),
    lambda a, b: (np.vecdot(a, b[0]), np.vecdot(a, b, axis=1, keepdims=True), np.outer(a, b[0])),
    lambda a, b: (np.tensordot(a, b, ([0, 2], [0, 2])), np.tensordot(a, b[0])),
    lambda a, b: (np.einsum("bij,bkj->bki", a, b), np.einsum("...j,ij", a, b[0])),
    lambda a, b: a @ b,
    lambda a, b: np.dot(a, b),
    lambda a, b: np.vecdot(a, b[..., :1]),
]


@pytest.mark.parametrize("fn", PRODUCTS)
@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "complex128"])
def test_products(agrees, sample, fn, dtype):
    agrees(fn, sample((2, 3, 4), dtype), sample((2, 3, 4), dtype))


@pytest.mark.parametrize("order", [None, 0, 1, 2, 3, 0.5, 7.5, -1, np.inf, -np.inf, "fro"])
@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
def test_norms(agrees, sample, order, dtype):
    x = sample((3, 4), dtype)
    agrees(lambda x: np.linalg.norm(x, order, axis=1), x)
    agrees(lambda x: np.linalg.vector_norm(x, keepdims=True, ord=order), x)
    if order != 2:
        agrees(lambda x: np.linalg.norm(x, order), x)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float16", 1e3), ("float32", 1e20), ("float32", 1e-30), (ml_dtypes.bfloat16, 2.0**100)]
    + [("float64", 10.0**power) for power in (-310, -200, -140, 0, 153, 160, 307)],
)
def test_norms_neither_overflow_nor_underflow(traced, dtype, scale):
    x = (np.array([3, 4]) * scale).astype(dtype)
    assert float(traced(np.linalg.norm, x)) / scale == pytest.approx(5, 1e-6)
    cubic = traced(lambda x: np.linalg.norm(x, 3), x)
    assert float(cubic) / scale == pytest.approx(91 ** (1 / 3), 1e-2)


@pytest.mark.parametrize("name", SCIPYS)
def test_softmax_family(agrees, sample, name):
    inf = np.inf
    edges = np.array([[-inf, -inf], [inf, 1], [inf, inf], [np.nan, 1], [-inf, 0], [900, 900]])
    for x in (edges, *(sample((3, 4), dtype) for dtype in ("float32", "int64", "complex128"))):
        for axis in (None, 1, (0, 1), 2):
            agrees(EAGER[name], x, axis, oracle=original(name))


def test_weighted_logsumexp(agrees, sample):
    x, weights = sample((4, 3), "float64"), np.array([2.0, 0, -1])
    x[0, 1] = np.inf
    for signed in (False, True):
        agrees(EAGER["logsumexp"], x, 1, weights, True, signed, oracle=scipy.special.logsumexp)


def test_log_softmax_keeps_small_terms(traced):
    first = traced(EAGER["log_softmax"], np.array([0, -18, -18], "float32"))[0]
    assert first == pytest.approx(-2 * np.exp(-18), rel=1e-6, abs=0)


def test_foldrys_own_functions(agrees, sample):
    def layer_norm(x, w, b):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b

    def rms_norm(x, w):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * w

    x, w, b = sample((3, 8)), sample(8), sample(8)
    agrees(EAGER["layer_norm"], x, w, b, oracle=layer_norm)
    agrees(EAGER["rms_norm"], x, w, oracle=rms_norm)
    agrees(EAGER["minmax"], x, 1, oracle=lambda x, axis: (x.min(axis), x.max(axis)))
    agrees(EAGER["sum_of_squares"], np.full(3, 200, "uint8"), oracle=lambda _: np.uint64(120_000))
    agrees(EAGER["sum_of_squares"], sample(5, "complex64"), oracle=lambda z: np.sum(abs(z) ** 2))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_reduced_in_float32(traced, half):
    x = np.tile(np.array([1, -1, np.nan], half), 4096)
    total, variance = traced(lambda x: (np.nansum(abs(x)), np.nanvar(x)), x)
    assert (total, variance, total.dtype, variance.dtype) == (8192, 1, half, half)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_variance_of_narrow_integers_does_not_cancel(traced, dtype):
    n = 10_000
    for extreme, step in ((np.iinfo(dtype).max, -1), (np.iinfo(dtype).min, 1)):
        x = np.full(n, extreme, dtype)
        x[0] = extreme + step
        assert traced(np.var, x) == pytest.approx((n - 1) / n**2, rel=1e-15, abs=0)
