"""The eager functions give NumPy's answer to whatever has no kernel."""

import gc
import sys
import weakref
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import foldry
from foldry.frontend.numpy_ops import plain
from foldry.frontend.numpy_ops.library import EAGER

X = np.array([[1.0, -2, 9], [4, 0.5, 6]])
OWN = ["minmax", "sum_of_squares", "rms_norm", "layer_norm"]


class Bare(np.ndarray):
    pass


class SkipsNegatives(np.ndarray):
    def mean(self, *args, **kwargs):
        return np.asarray(self)[self >= 0].mean()


class Holder:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return np.array(self.data, dtype)


KINDS = {
    "long double": X.astype(np.longdouble),
    "objects": X.astype(object) * Fraction(1, 3),
    "masked": np.ma.masked_less(X, 0),
    "bare subclass": X.view(Bare),
    "own method": X.view(SkipsNegatives),
    "holder": Holder(X),
}


def described(x):
    return type(x), repr(np.asarray(x)), repr(np.ma.getmask(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_what_has_no_kernel_gets_the_originals_answer(kind):
    for name in EAGER.keys() - OWN:
        original = next(getattr(m, name) for m in (np, np.linalg, scipy.special) if name in dir(m))
        args = (KINDS[kind], X[0]) if name.endswith("dot") else (KINDS[kind],)
        try:
            expected = original(*args)
        except (TypeError, ValueError, AttributeError) as error:
            with pytest.raises(type(error)):
                getattr(foldry, name)(*args)
        else:
            assert described(getattr(foldry, name)(*args)) == described(expected), name


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex64"])
@pytest.mark.parametrize("name", OWN)
def test_foldrys_own_functions_agree_with_their_kernels(name, dtype, agrees):
    x = np.array([[-128, 100, 127], [3, 0, 50]]).astype(dtype)
    fallback = getattr(plain, name)
    agrees(lambda x: EAGER[name](x, axis=1), x, oracle=lambda x: fallback(x, axis=1))


def test_foldrys_own_functions_keep_masks_and_precision():
    masked = np.ma.masked_less([3.0, -99, 4], 0)
    assert foldry.sum_of_squares(masked) == 25 and foldry.minmax(masked) == (3, 4)
    assert foldry.layer_norm(masked, 2, 1, eps=0).tolist() == [-1, None, 3]
    assert foldry.rms_norm(np.ma.array([300, -300], "float16")).tolist() == [1, -1]
    assert foldry.sum_of_squares(np.array([Fraction(1, 3)] * 2)) == Fraction(2, 9)
    assert foldry.rms_norm(X.astype(np.longdouble)).dtype == np.longdouble


@pytest.mark.parametrize("fn", [foldry.minmax, plain.minmax])
@pytest.mark.parametrize("dtype", ["int64", "longdouble"])
def test_minmax_takes_pairs(fn, dtype):
    x = np.array([3, 1, 2], dtype)
    assert fn(x, initial=(0, 9)) == (0, 9) and fn(x, initial=(9, 0)) == (1, 3)
    assert fn(x, initial=5) == (1, 5) and fn(x, where=x > 1, initial=(9, 0)) == (2, 3)
    with pytest.raises(TypeError):
        fn(x, out=np.zeros((), dtype))
    out = x[:1].reshape(()), np.zeros((), dtype)
    low, high = fn(x, out=out)
    assert low is out[0] and high is out[1] and (low, high) == (1, 3)


def test_a_traced_minmax_reads_before_it_writes(traced):
    def overlapping(x):
        x = x.copy()
        return EAGER["minmax"](x, 0, out=(x[0], x[1]))

    low, high = traced(overlapping, X)
    assert (low.tolist(), high.tolist()) == (X.min(0).tolist(), X.max(0).tolist())


def test_an_out_of_another_type(agrees):
    halves = np.full(100, 1000, "float16")
    assert foldry.sum(halves, out=np.zeros((), "float64")) == 100_000
    with pytest.raises(TypeError, match="out must be inexact"):
        foldry.nanmean(X, 0, out=np.zeros(3, int))
    for fn in (np.nanmean, np.nanvar):
        agrees(lambda x, fn=fn: fn(x, 0, out=x[0].astype(int)), X)


def test_a_list_may_be_a_mask():
    assert foldry.sum([1, 2, 4], where=[1, 0, 1]) == 5


def test_an_object_is_read_anew_and_not_kept():
    holder = Holder([1.0, 2.0])
    assert [foldry.sum(holder) for _ in range(3)] == [3] * 3
    holder.data = [5.0, 5.0]
    assert foldry.sum(holder) == 10
    reference = weakref.ref(holder)
    del holder
    gc.collect()
    assert reference() is None


def test_a_refusal_is_traced_once_and_spares_other_numbers(monkeypatch):
    def calls():
        return [foldry.norm(X, 2), foldry.norm(X, 1), foldry.sum(KINDS["long double"], 0)[0]]

    expected = [np.linalg.norm(X, 2), 15, 5]
    assert calls() == expected
    plans = foldry.norm.plans, foldry.sum.plans
    assert calls() == calls() == expected and (foldry.norm.plans, foldry.sum.plans) == plans
    monkeypatch.setattr(foldry.norm, "_in_numpy", lambda *_: "NumPy's")
    assert (foldry.norm(X, 2), foldry.norm(X, -1)) == ("NumPy's", 2.5)


def test_without_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    assert foldry.softmax([0.0, 0.0]).tolist() == [0.5, 0.5]
    with pytest.raises(foldry.UnsupportedError, match=r"softmax .* without SciPy.*install scipy"):
        foldry.softmax(KINDS["long double"])


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_where_gives_numpys_type_beside_a_python_float(agrees, half):
    agrees(lambda x: (np.where(x > 0, 0.3, x), np.where(x > 0, x, 0.3)), X.astype(half))
