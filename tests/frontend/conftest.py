"""Fixtures that run traced functions through the reference evaluator, beside NumPy."""

import warnings

import numpy as np
import pytest

from foldry.compiler.ir import reference
from foldry.core import dtypes, trees
from foldry.frontend.api.trace import is_leaf, trace

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-12}


def _run(graph, *args, **kwargs):
    def inputs(structure, value):
        if structure is None:
            yield value
        elif isinstance(structure, trees.Branch):
            items = value.values() if isinstance(value, dict) else value
            for child, item in zip(structure.children, items, strict=True):
                yield from inputs(child, item)

    results = reference.run(graph, list(inputs(graph.interface.arguments, (args, kwargs))))
    assert [x.dtype for x in results] == [output.spec.dtype for output in graph.outputs]
    for output in graph.outputs:
        assert {part.shape for part in output.parts} == {output.spec.shape}
    return trees.unflatten(graph.interface.results, iter(results))


def _traced(fn, *args, **kwargs):
    return _run(trace(fn, *args, **kwargs), *args, **kwargs)


def _assert_alike(actual, expected, note=""):
    def is_array(x):
        return is_leaf(x) or isinstance(x, np.generic)

    for got, wanted in zip(
        *(trees.flatten(x, is_array)[0] for x in (actual, expected)), strict=True
    ):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
        if tolerance := TOLERANCES.get(dtypes.component(wanted.dtype).name):
            wide = complex if wanted.dtype.kind == "c" else float
            np.testing.assert_allclose(
                got.astype(wide), wanted.astype(wide), tolerance, tolerance, err_msg=note
            )
        else:
            np.testing.assert_array_equal(got, wanted, note)


def _agrees(fn, *args, oracle=None):
    note = f"for {args}"
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = (oracle or fn)(*args)
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            kind = next(k for k in type(error).__mro__ if not k.__name__.startswith(("_", "UFunc")))
            with pytest.raises(kind):
                _traced(fn, *args)
        else:
            _assert_alike(_traced(fn, *args), expected, note)


@pytest.fixture
def run():
    """`run(graph, *args)` gives the graph's results, nested as the function returned them."""
    return _run


@pytest.fixture
def traced():
    """`traced(fn, *args)` traces and runs."""
    return _traced


@pytest.fixture
def agrees():
    """`agrees(fn, *args)` asserts the values, types and shapes of NumPy, or its kind of error."""
    return _agrees


@pytest.fixture
def sample():
    """`sample(shape, dtype)` is an array of seeded values of moderate size."""
    rng = np.random.default_rng(0)

    def make(shape, dtype="float32"):
        kind = np.dtype(dtype).kind
        if kind in "biu":
            return rng.integers(-9 * (kind == "i"), 2 if kind == "b" else 10, shape).astype(dtype)
        values = rng.standard_normal(shape)
        return np.asarray(
            values + 1j * rng.standard_normal(shape) if kind == "c" else values, dtype
        )

    return make
