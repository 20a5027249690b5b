import functools
import random
import time
import types

import numpy as np
import pytest

from foldry.frontend.api.reducer import Reducer
from foldry.frontend.tracing.guards import Guards

SCALE, UNRELATED = 2.0, 0


def helper(x):
    return [np.sum(row) * SCALE for row in x]


class Layer:
    gain = 1.0

    def __init__(self):
        self.bias, self.steps = np.random.default_rng(0).random(3), 0

    @property
    def doubled(self):
        return self.gain * 2

    def __call__(self, x):
        return x * self.doubled + self.bias


class Scaled(Reducer):
    def identity(self):
        return (0,)

    def lift(self, x, index):
        return (x * SCALE,)

    def combine(self, a, b):
        return (a[0] + b[0],)


@pytest.mark.parametrize(
    "fn",
    [
        helper,
        lambda x: helper(x),
        lambda x, f=helper: f(x),
        functools.partial(helper),
        functools.lru_cache(helper),
        Scaled().reduce,
    ],
)
def test_a_global_is_watched_however_it_is_reached(monkeypatch, fn):
    guards = Guards(fn)
    monkeypatch.setitem(globals(), "UNRELATED", 1)
    assert guards.holds() and not guards.trivial
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert not guards.holds()
    monkeypatch.delitem(globals(), "SCALE")
    assert not guards.holds()


def test_closure_cells():
    scale = 1.0
    guards = Guards(lambda x: x * scale)
    assert guards.holds()
    scale = 2.0
    assert not guards.holds()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: setattr(layer, "bias", np.zeros(3)),
        lambda layer, _: layer.bias.fill(0),
        lambda layer, _: setattr(layer, "gain", 5.0),
        lambda _, monkeypatch: monkeypatch.setattr(Layer, "gain", 5.0),
    ],
)
def test_attributes_that_the_code_names(monkeypatch, change):
    layer = Layer()
    guards = Guards(layer)
    layer.steps += 1
    assert guards.holds()
    change(layer, monkeypatch)
    assert not guards.holds()


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config["sizes"].append(3),
        lambda config: config.update(sizes=[1, 2]),
        lambda config: setattr(config["options"], "eps", 0.5),
    ],
)
def test_items_of_containers(change):
    config = {"sizes": [1, 2], "options": types.SimpleNamespace(eps=0.1)}
    guards = Guards(lambda x: x * sum(config["sizes"]) + config["options"].eps)
    assert guards.holds()
    change(config)
    assert not guards.holds()


def test_objects_that_will_be_arguments():
    options = types.SimpleNamespace(eps=0.1)
    guards = Guards(lambda x, name, given: x + getattr(given, name), options)
    assert guards.holds()
    options.eps = 0.2
    assert not guards.holds()


def reading(value):
    return lambda x: x * value


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + np.random.rand(),
        lambda x: x + random.random(),
        lambda x: x + time.time(),
        *map(reading, [np.random.default_rng(0), np.random.rand, random.random, time.time]),
        *map(reading, [np.zeros(100_000), iter([1]), list(range(100_000))]),
    ],
)
def test_what_cannot_be_watched_never_holds(fn):
    assert not Guards(fn).holds()


@pytest.mark.parametrize("fn", [lambda x: x.sum() * 2, np.sum, np.add])
def test_nothing_to_check(fn):
    guards = Guards(fn)
    assert guards.trivial and guards.holds()
