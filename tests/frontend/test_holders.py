"""Large arrays that a function reaches through `self`."""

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
