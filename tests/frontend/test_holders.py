"""Large arrays that a function reaches through `self`."""

import functools

import numpy as np
import pytest

import foldry


class Model:
    def __init__(self):
        self.layers = [{"w": np.ones((300, 300))}]
        self.calls = 0

    def traceable(self, x):
        print("traced")
        return (self.layers[0]["w"].T * x).sum() + self.layers[0]["w"].max()

    def sorts(self, x):
        return (np.sort(self.layers[0]["w"]) * x).sum()

    def branches(self, x):
        return x.sum() if self.layers[0]["w"][0, 0] > 1 else -x.sum()

    def goes_round(self, x):
        return x.sum() * self.layers[0]["w"].max() * self.me.layers[0]["w"].max()

    def counts(self, x):
        self.calls += 1
        return (self.layers[0]["w"] * x).sum()


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("name", ["traceable", "sorts", "branches", "goes_round", "counts"])
def test_results_are_never_stale(name, is_bound):
    model, x = Model(), np.arange(300.0)
    if name == "goes_round":
        model.me = model
    fused = foldry.jit(getattr(model if is_bound else Model, name))
    for step in range(8):
        if step % 4 == 3:
            model.layers[0]["w"] = np.full((300, 300), 0.5)
        else:
            model.layers[0]["w"] += 1
        before = model.calls
        result = fused(x) if is_bound else fused(model, x)
        assert (model.calls > before) == (name == "counts")
        assert result == getattr(model, name)(x)


def test_only_the_first_call_traces(capsys):
    model, fused = Model(), foldry.jit(Model.traceable)
    fused(model, np.arange(300.0))
    assert "traced" in capsys.readouterr().out
    for _ in range(4):
        model.layers[0]["w"] += 1
        fused(model, np.arange(300.0))
    assert not capsys.readouterr().out


class Memoising(Model):
    def __init__(self):
        super().__init__()
        self.cache, self.history = {}, []

    def by_dict(self, x):
        if "top" not in self.cache:
            self.cache["top"] = self.layers[0]["w"].max()
        return x.sum() * self.cache["top"]

    def logs(self, x):
        self.history.append({"top": self.layers[0]["w"].max()})
        return x.sum() * self.history[0]["top"]


class Decorated(Model):
    @functools.cache  # noqa: B019
    def top(self):
        return self.layers[0]["w"].max()

    def by_decorator(self, x):
        return x.sum() * self.top()


@pytest.mark.parametrize(
    ("kind", "name"), [(Memoising, "by_dict"), (Memoising, "logs"), (Decorated, "by_decorator")]
)
def test_what_a_method_keeps_is_a_real_value(kind, name):
    model, x = kind(), np.arange(300.0)
    fused = foldry.jit(getattr(model, name))
    for _ in range(3):
        assert fused(x) == getattr(model, name)(x) == x.sum()
        model.layers[0]["w"] += 1


def test_what_a_function_keeps_of_a_named_array_is_a_real_value():
    weights, cache = np.full((300, 300), 2.0), {}

    def fn(x):
        return x.sum() * cache.setdefault("top", weights.max())

    assert foldry.jit(fn)(np.ones(3)) == 6
    assert type(cache["top"]) is np.float64


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("reads_size", [False, True])
def test_an_array_that_is_reset_after_it_was_read_is_refused(size, reads_size):
    class Buffered:
        def __init__(self):
            self.pending = np.ones(size)

        def flush(self, x):
            total = x.sum() * self.pending
            self.pending[:] = 0  # a second trace would see no change
            return total / len(x) if reads_size else total

    with pytest.raises(foldry.UnsupportedError, match="changing a NumPy array"):
        foldry.jit(Buffered().flush)(np.ones(300))
