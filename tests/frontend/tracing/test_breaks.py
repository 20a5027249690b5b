"""What cannot fuse runs in NumPy, the work on either side still fuses, and `explain` says why."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage
import scipy.special

import foldry

X = np.random.default_rng(0).random((600, 500))


def centred_square(x):
    return (x - x.mean(1, keepdims=True)) ** 2


def branches(x):
    return x if centred_square(x).max() > 0 else -x


def selects(x):
    return centred_square(x)[x > 0.1][1:]


def factorises(x):
    return np.linalg.qr(centred_square(x))[0]


def transforms(x):
    return np.fft.fft(centred_square(x))


def filters(x):
    return scipy.ndimage.uniform_filter(centred_square(x))


CAUSES = {
    branches: "branching on the values",
    selects: "boolean mask",
    factorises: "numpy.linalg.qr",
    transforms: "numpy.fft.fft",
    filters: "uniform_filter1d",
}


@pytest.mark.parametrize("middle", CAUSES)
def test_both_sides_of_a_break_fuse(middle, launches):
    def fn(x):
        return np.exp(abs(middle(x)) * 2).mean()

    fused = foldry.jit(fn)
    results = [fused(X) for _ in range(3)]
    assert results == [results[0]] * 3 and results[0] == pytest.approx(fn(X), 1e-10)
    assert len(launches) == 6 and launches[-1] == [()]


@pytest.mark.parametrize("x", [X, X[:4, :5]], ids=["large", "small"])
@pytest.mark.parametrize(("fn", "cause"), CAUSES.items())
def test_explain_and_strict_give_one_cause_and_the_users_line(fn, cause, x):
    line = f'{__file__}", line {fn.__code__.co_firstlineno + 1}'
    _, *breaks = foldry.jit(fn).explain(x).split("break: ")
    assert cause in breaks[0].splitlines()[0] and line in breaks[0]
    for refuses in (foldry.jit(fn, strict=True), lambda x: foldry.trace(fn, x)):
        with pytest.raises(foldry.UnsupportedError) as raised:
            refuses(x)
        assert line in str(raised.value)
        assert fn is filters or breaks[0].startswith(raised.value.cause + "\n")


def test_explain_says_why_a_function_runs_on_every_call_and_spares_its_arguments():
    def fn(x):
        print(end="")
        x += 1

    x = X.copy()
    heading, _, line, *_ = foldry.jit(fn).explain(x).splitlines()
    assert (heading, line.strip()) == ("fn is run on every call, because of print", 'print(end="")')
    assert np.array_equal(x, X)


def test_a_long_loop_is_cut_into_batches_that_repeat(launches):
    def fn(k):
        for _ in range(200):
            row_sums = k.sum(1, keepdims=True)
            scaled = k / row_sums
            k = scaled / scaled.sum(0)
        return k

    before = foldry.cache_info().compiles
    np.testing.assert_allclose(foldry.jit(fn)(X), fn(X), 1e-10)
    assert launches == [[X.shape]] * 100
    assert foldry.cache_info().compiles - before < 10


def test_a_variable_that_is_never_read_again_is_never_stored(launches):
    def fn(x, log):
        difference = x - 0.5
        total = (difference * difference).sum()
        log.append(total)
        x[0] = 0

    foldry.jit(fn)(X.copy(), [])
    assert launches == [[()]]


def test_work_too_small_to_gain_is_numpys_from_then_on():
    frames = []

    def fn(x):
        frames.append(sys._getframe().f_code)
        return (x * x).sum()

    fused = foldry.jit(fn)
    assert [fused(X[0]) for _ in range(3)] == [(X[0] * X[0]).sum()] * 3
    assert frames[-1] is fn.__code__


@pytest.mark.parametrize(
    ("reduce", "x", "right"),
    [
        (np.linalg.norm, np.array([3e20, 4e20], "f"), 5e20),
        (np.linalg.norm, np.array([1000], "float16"), 1000),
        (lambda x: x.sum(0)[0], np.ones((5000, 2), "float16"), 5000),
        (lambda x: x.mean(0)[0], np.ones((20_000_000, 2), "f"), 1),
        (lambda x: scipy.special.log_softmax(x)[0], np.array([0, -18, -18], "f"), -3.046e-8),
        (foldry.prod, np.array([1e30, 1e30, 1e-30, 1e-30], "f"), 1),
    ],
)
def test_what_numpy_gets_wrong_is_right_in_an_open_function(reduce, x, right):
    log = []
    fused = foldry.jit(lambda x: log.append(reduce(x)))
    for _ in range(6):
        fused(x)
    assert log == [pytest.approx(right, rel=1e-3, abs=0)] * 6


@pytest.mark.parametrize(
    "habit",
    [
        lambda x: np.asarray(x, dtype=float, order="C"),
        lambda x: np.asarray(x, np.float32, "c", device=x.device),
        lambda x: np.array(x, subok=True, copy=None, ndmin=3),
        lambda x: np.asanyarray(x, order="K") + np.ascontiguousarray(x) + np.asfortranarray(x),
        lambda x: x.ravel(order="K")[7],
        lambda x: x.T.ravel(order="K")[7],
        lambda x: x / len(x[x > 0.5]),
        lambda x: x.__array_namespace__().exp(x),
        lambda x: np.mean([x, x * x], axis=0),
    ],
)
@pytest.mark.parametrize("x", [X, X.T], ids=["C", "F"])
def test_habits_of_libraries_do_not_break_a_graph(habit, x):
    def fn(x):
        return habit(x * 2).sum()

    assert foldry.jit(fn, strict=True)(x) == pytest.approx(fn(x), 1e-6)
    assert foldry.jit(fn)(x) == pytest.approx(fn(x), 1e-6)


def test_scipy_and_scikit_learn_fuse_under_their_array_api_switch():
    pytest.importorskip("sklearn")
    script = """if True:
        import foldry, numpy as np, scipy.stats, sklearn.metrics
        sklearn.set_config(array_api_dispatch=True)
        a, b = np.random.default_rng(0).random((2, 500_000))
        for fn, args in (scipy.stats.skew, [a]), (sklearn.metrics.mean_squared_error, [a, b]):
            np.testing.assert_allclose(foldry.jit(fn)(*args), fn(*args), 1e-9)
            text = foldry.jit(fn).explain(*args)
            results = [line.split("->")[1] for line in text.splitlines() if line[:6] == "batch("]
            print(len(results), "".join(results).count("500000"))
    """
    settings = os.environ | {"SCIPY_ARRAY_API": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=settings, capture_output=True, text=True
    )
    (skew_batches, skew_stored), (error_batches, error_stored) = np.reshape(
        list(map(int, done.stdout.split() or pytest.fail(done.stderr))), (2, 2)
    )
    # Only the deviations are stored, which its validation looks at. With SciPy 1.18 that happens
    # for each of the two moments.
    deviations = 1 if np.lib.NumpyVersion(scipy.__version__) < "1.18.0" else 2
    assert skew_batches >= 2 and skew_stored <= deviations
    assert error_batches >= 1 and error_stored == 0


def test_a_large_product_is_numpys_and_a_small_one_fuses():
    fused = foldry.jit(lambda a, b: np.exp(a @ b.T / 500).sum(1))
    assert "break: a large matrix product" in fused.explain(X, X)
    assert "break" not in fused.explain(X[:4], X[:3])
    for a in (X[:40], X, X[:40]):
        np.testing.assert_allclose(fused(a, a), np.exp(a @ a.T / 500).sum(1))


def test_strict_runs_an_open_function_once_a_call():
    steps = []

    @foldry.jit(strict=True)
    def fn(x, n):
        steps.append(n)
        total = np.zeros(len(x))
        total += x * len(steps)
        return float(total.sum()) * len(range(n))

    assert [fn(np.ones(100), 2) for _ in range(3)] == [200, 400, 600]
    assert steps == [2, 2, 2]


def test_trace_runs_a_function_once():
    steps = []

    def fn(x, axis, scale):
        steps.append(None)
        return x.sum(axis) * len(steps) * scale * (2 if axis > 0 else 3)

    module = foldry.compile(foldry.trace(fn, X, 1, 1.0))
    np.testing.assert_allclose(module(X, 1, 5.0), X.sum(1) * 10)
    assert len(steps) == 1


def swallows(x, state):
    try:
        return np.median(x)
    except Exception:
        return x.mean()


def keeps(x, state):
    keeps.mean = x.mean()


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (swallows, "numpy.median"),
        (lambda x, state: state.update(mean=x.mean()), "writing to a list or a dict"),
        (keeps, "keeping a traced array"),
    ],
)
def test_strict_refuses_what_one_graph_would_get_wrong(fn, cause):
    with pytest.raises(foldry.UnsupportedError, match=cause):
        foldry.jit(fn, strict=True)(X, {"mean": 0.0})
