import collections
import math

import numpy as np
import pytest

from foldry.core import trees
from foldry.core.errors import UnsupportedError
from foldry.core.spec import Spec
from foldry.frontend.api.trace import is_leaf, trace
from foldry.frontend.numpy_ops.library import EAGER
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.capturing import capture

ROWS = Spec(("rows", 4), "float64")


def input_names(graph):
    return [item.name for item in graph.interface.inputs]


def test_leaves():
    assert all(map(is_leaf, [ROWS, np.ones(2), 1, 1.5, np.float16(1), np.int8(1)]))
    assert not any(map(is_leaf, [True, np.True_, 1j, None, "a", [1], np, np.float32, np.ndarray]))


def test_trees_of_arguments_and_results(run, sample):
    pair = collections.namedtuple("pair", "total nothing")

    def fn(layers, *rest, scale):
        return {"out": pair(layers[0]["w"].sum() * scale + rest[0], None)}

    args = [{"w": sample(3)}], sample(())
    graph = trace(fn, *args, scale=2.0)
    assert input_names(graph) == ["layers[0]['w']", "rest[0]", "scale"]
    result = run(graph, *args, scale=3.0)["out"]
    assert result.total == pytest.approx(fn(*args, scale=3.0)["out"].total)
    assert result.nothing is None


def test_numbers_stay_inputs_and_stay_weak(run, sample):
    def fn(x, eps, n):
        assert isinstance(eps, float) and isinstance(n, int) and np.isscalar(eps)
        eps *= 2
        return x * (1 - eps) / n + x**eps + 1 / n

    x = abs(sample(3))
    graph = trace(fn, x, 0.1, 2)
    assert graph == trace(fn, x, 0.2, 5)
    np.testing.assert_allclose(run(graph, x, 0.3, 7), fn(x, 0.3, 7), 1e-6, strict=True)


def swallows_everything(x, n):
    try:
        return x * int(n)
    except BaseException:
        return x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x if n > 1 else -x,
        lambda x, n: x if np.sqrt(n) > 1 else -x,
        lambda x, n: x.sum(axis=n - 1),
        lambda x, n: x.reshape(n, -1),
        lambda x, n: x[n - 1, :n],
        lambda x, n: x * math.sqrt(n),
        lambda x, n: x * {2: 5}[n],
        lambda x, n: x * len(f"{n}") * len([0] * n) * n.bit_length(),
        lambda x, n: x + np.arange(n)[:, None] + np.ones((n, 1)),
        lambda x, n: x * np.float32(n),
        lambda x, n: x.astype(int) ** n,
        lambda x, n: x.astype("int8") + n,
        lambda x, n: x * n**70,
        swallows_everything,
    ],
)
def test_only_a_number_whose_value_is_needed_is_fixed(agrees, sample, fn):
    def scaled(x, n, scale):
        return fn(x, n) * scale

    x = sample((2, 4), "float64")
    assert input_names(trace(scaled, x, 2, 0.5))[:2] == ["x", "scale"]
    agrees(scaled, x, 2, 0.5)


def test_captured_arrays_are_held_by_reference(run):
    weights = np.ones(4)
    graph = trace(lambda x: x * weights + weights, ROWS)
    weights[:] = 2
    assert len(graph.captured) == 1
    assert (run(graph, np.ones((1, 4))) == 4).all()


@pytest.mark.parametrize("shape", [4, (100_000, 1, 4)])
def test_a_captured_array_may_not_change_during_the_trace(shape):
    scratch = np.zeros(shape)

    def fn(x):
        y = x + scratch
        scratch[0] = 1
        return y

    with pytest.raises(UnsupportedError, match="changing a NumPy array"):
        trace(fn, ROWS)


def test_a_tracer_may_not_outlive_its_trace():
    kept = []
    trace(kept.append, ROWS)
    for use in (lambda: kept[0] + 1, lambda: trace(lambda x: x + kept[0], ROWS)):
        with pytest.raises(UnsupportedError, match="outside the call"):
            use()


def test_writes_to_intermediates(agrees, sample):
    def fn(x):
        y = x * 2
        same = y
        y -= y[:, :1]
        np.exp(y, out=y, where=x > 0)
        y[y < 0] = 0
        total = before = y.sum()
        np.stack([total, total])
        total += 1
        return same, before, total

    agrees(fn, sample((3, 4)))
    agrees(lambda x: np.add(x, 0.5, out=x + 1), sample(3, "int32"))


def writes_argument(x):
    x += 1


def writes_view_of_argument(x):
    row = x.T[0]
    row *= 2


def writes_numpy_array(x):
    total = np.arange(4.0)
    total += x[0]


def reads_stale_view(x):
    y = x + 1
    view = y.reshape(-1)
    y += 1
    return view


def reads_stale_base(x):
    y = x + 1
    view = y.ravel()
    view += 1
    return y


@pytest.mark.parametrize(
    "fn",
    [
        writes_argument,
        writes_view_of_argument,
        writes_numpy_array,
        reads_stale_view,
        reads_stale_base,
    ],
)
def test_writes_that_aliasing_would_make_wrong_are_refused(fn):
    with pytest.raises(UnsupportedError, match="a = a \\+ b"):
        trace(fn, ROWS)


def test_named_sizes_in_shapes_and_arithmetic(run, sample):
    def fn(x):
        n = x.shape[0]
        assert x.shape == (x + 1).shape
        flat = x.reshape(n * 2, 2)[: n // 2 + 1]
        return flat.sum(0) / (n - 1) * n**-0.5 + np.sqrt(n) + x.size + x[n - 1, 0] * (n % 2) * n**2

    graph = trace(fn, Spec(("rows", 4), "float32"))
    for x in (sample((3, 4)), sample((6, 4))):
        np.testing.assert_allclose(run(graph, x), fn(x), 1e-5, strict=True)


@pytest.mark.parametrize(
    "look",
    [
        len,
        list,
        lambda x: x.shape[0] == 3,
        lambda x: x.shape[0] > 1,
        lambda x: int(x.size),
        np.squeeze,
    ],
)
def test_a_named_size_never_picks_a_branch(look):
    with pytest.raises(UnsupportedError, match="named size"):
        trace(look, ROWS)


def trace_hiding_sizes(fn, *args, **kwargs):
    leaves, structure = trees.flatten((args, kwargs), is_leaf)
    return capture(fn, fn, structure, leaves, hides_sizes=True).graph


def catches_a_mismatch(x):
    try:
        return x + np.ones((100, 4))
    except ValueError:
        return x


@pytest.mark.parametrize(
    "fn",
    [
        catches_a_mismatch,
        repr,
        lambda x: x / x.shape[0],
        lambda x: x / x.size,
        lambda x: x / len(x),
        lambda x: sum(x),
        lambda x: x[5],
        lambda x: x.reshape(-1, 3),
        lambda x: x + np.ones((100, 4)),
    ],
)
def test_hidden_sizes_stay_hidden(fn):
    with pytest.raises(UnsupportedError, match="hidden size"):
        trace_hiding_sizes(fn, ROWS)


def test_one_graph_serves_every_hidden_size(run, sample):
    def fn(x, axis):
        return EAGER["softmax"](x, axis)[0] + x.argmax(axis) + np.diff(x, axis=0).max() + x.ndim

    graph = trace_hiding_sizes(fn, ROWS, axis=0)
    for x in (sample((2, 4), "float64"), sample((9, 4), "float64")):
        np.testing.assert_allclose(run(graph, x, axis=0), run(trace(fn, x, 0), x, 0))


def test_long_expressions_trace_and_endless_ones_are_refused(traced, monkeypatch):
    assert traced(lambda x: sum(x * i for i in range(2000)), np.ones(())) == 1999 * 1000

    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(recording, "MAX_NODES", 1000)
    with pytest.raises(UnsupportedError, match="more than 1,000 operations"):
        trace(endless, ROWS)


def test_global_norm_of_many_gradients(agrees, sample):
    gradients = [sample((i % 3 + 1, 2), ["float32", "float64"][i % 2]) for i in range(40)]
    agrees(
        lambda gs: np.linalg.norm(np.stack([np.linalg.norm(g) for g in gs])).astype("float32"),
        gradients,
    )


def test_many_needed_numbers_take_few_runs(traced):
    runs = []

    def fn(x, numbers):
        runs.append(None)
        return x * sum(map(float, numbers))

    assert traced(fn, np.ones(()), [0.5] * 200) == 100
    assert len(runs) < 10


def test_a_captured_tensor_may_not_change_during_the_trace():
    weights = pytest.importorskip("torch").ones(4)

    def fn(x):
        y = x * weights
        weights.zero_()
        return y

    with pytest.raises(UnsupportedError, match="changing a NumPy array or a tensor"):
        trace(fn, ROWS)
