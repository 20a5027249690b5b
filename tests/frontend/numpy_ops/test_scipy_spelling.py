"""SciPy's softmax family inside traced functions."""

import functools

import numpy as np
import pytest
import scipy
import scipy.special as sp
from scipy.special import log_softmax, logsumexp

import foldry

SCALE = 2
calls = 0


def helper(x, *, axis=0):
    return log_softmax(x * SCALE, axis)


def closed_over(function):
    return lambda x: function(x, axis=1)


class Model:
    def score(self, x):
        return logsumexp(x)


@pytest.mark.parametrize(
    "fn",
    [
        logsumexp,
        lambda x: scipy.special.logsumexp(x, axis=1, keepdims=True),
        lambda x: sp.softmax(x, axis=0) + sp.erf(x),
        lambda x: [logsumexp(row) for row in x],
        lambda x: logsumexp([x, -x], axis=0),
        lambda x: helper(x) + 1,
        lambda x: x * float(logsumexp([0.0, 1.0])),
        closed_over(sp.softmax),
        functools.partial(helper, axis=1),
        Model().score,
    ],
)
def test_every_way_to_name_them(agrees, sample, fn):
    agrees(fn, sample((3, 5)))


def test_inside_a_nested_jit(agrees, sample):
    inner = foldry.jit(helper)
    agrees(lambda x: inner(x), sample((3, 5)), oracle=helper)


def test_rebinding_takes_effect_and_nothing_is_patched(monkeypatch, sample):
    x, compiled = sample((3, 5)), foldry.jit(helper)
    compiled(x)
    assert helper.__globals__["log_softmax"] is sp.log_softmax
    monkeypatch.setitem(globals(), "SCALE", 3)
    monkeypatch.setitem(globals(), "log_softmax", sp.softmax)
    np.testing.assert_allclose(compiled(x), sp.softmax(x * 3, 0), rtol=1e-5)


def test_in_a_function_that_writes_globals(traced, sample):
    def counting(x):
        global calls
        calls += 1
        return logsumexp(x)

    x = sample(3)
    assert traced(counting, x) == pytest.approx(logsumexp(x))
    assert calls == 1
