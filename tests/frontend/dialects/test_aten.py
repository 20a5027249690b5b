"""The aten dialect beside torch itself.

Tables of rules run in the reference evaluator, which compiles nothing; the rest run as kernels.
"""

import itertools

import numpy as np
import pytest

import foldry
from foldry.compiler.ir import reference
from foldry.frontend import aten

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:(var|std)\\(\\). degrees of freedom")

NAMES = ["sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "all", "any", "var", "std"]
TYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64", "complex64"]


def sample(shape, dtype="float32"):
    values = np.random.default_rng(0).uniform(0, 3, shape)
    return np.asarray(values > 1 if dtype == "bool" else values, dtype)


def assert_agrees(name, x, **options):
    def ours():
        graph = foldry.trace(lambda x: getattr(aten, name)(x, **options), x)
        return torch.from_numpy(reference.run(graph, [x])[0])

    try:
        expected = getattr(torch, name)(torch.from_numpy(x), **options)
    except (RuntimeError, IndexError):
        with pytest.raises((TypeError, ValueError)):
            ours()
    else:
        close = {"rtol": 5e-3, "atol": 0} if x.dtype == "float16" else {}
        note = f"{name} of {x.dtype}{x.shape} with {options}"
        torch.testing.assert_close(ours(), expected, equal_nan=True, msg=note, **close)


@pytest.mark.parametrize("name", NAMES)
def test_types(name):
    for dtype in TYPES:
        if not (name.startswith("arg") and dtype == "bool"):  # which foldry takes as well
            assert_agrees(name, sample((3, 4), dtype), dim=1)


@pytest.mark.parametrize("name", NAMES)
def test_dimensions(name):
    lists = [] if name in ("prod", "argmax", "argmin") else [[], [0, 2], (-1, 0), [1, -2]]
    shapes = [(), (2, 3, 4), (2, 0, 3)]
    for shape, dim, keepdim in itertools.product(shapes, [0, -1, 1, 3, *lists], [False, True]):
        assert_agrees(name, sample(shape), dim=dim, keepdim=keepdim)
    for shape in shapes:
        assert_agrees(name, sample(shape))


@pytest.mark.parametrize("name", ["sum", "prod", "mean"])
def test_dtype_casts_first(name):
    for source, target in itertools.product(["uint8", "float32"], ["bool", "int8", "float64"]):
        assert_agrees(name, sample((3, 4), source), dim=0, dtype=getattr(torch, target))


@pytest.mark.parametrize("correction", [0, 1, 0.5, 4, 9])
def test_correction(correction):
    assert_agrees("var", sample((3, 4)), dim=1, correction=correction)


@pytest.mark.parametrize("name", NAMES)
def test_tensors_give_tensors(name):
    x = torch.from_numpy(sample((5, 40)))
    torch.testing.assert_close(getattr(aten, name)(x, 1), getattr(torch, name)(x, 1))


def test_bfloat16():
    x = torch.ones(5000, 2, dtype=torch.bfloat16)
    torch.testing.assert_close(aten.sum(x, [0]), torch.sum(x, [0]))
    torch.testing.assert_close(aten.mean(x.float(), 0, dtype=torch.bfloat16), torch.mean(x, 0))


def test_the_type_of_out_applies_before_the_sum():
    x, out = torch.full((4, 3), 0.75), torch.empty(0, dtype=torch.int64)
    assert aten.sum(x, 0, out=out) is out
    assert out.tolist() == torch.sum(x, 0, out=torch.empty_like(out)).tolist() == [0, 0, 0]


def test_out_may_overlap_the_input():
    x = torch.arange(1.0, 10.0).reshape(3, 3)
    assert aten.sum(x, 0, out=x[0]).tolist() == [12, 15, 18]


def test_bad_arguments_are_named():
    x = sample((4, 3))
    with pytest.raises(TypeError, match="out must have type float32, not int64"):
        aten.sum(x, 0, dtype=torch.float32, out=np.empty(3, "int64"))
    with pytest.raises(TypeError, match="out must have type float32, not float64"):
        aten.amax(x, 0, out=np.empty(3))
    with pytest.raises(TypeError, match="all cannot give float32"):
        aten.all(x, 0, out=np.empty(3, "float32"))
    with pytest.raises(ValueError, match=r"out must have shape \(3,\)"):
        aten.sum(x, 0, out=np.empty(4, "float32"))
    with pytest.raises(TypeError, match="not a bool"):
        aten.sum(x, True)


def test_fuses_inside_jit():
    def standardise(x, dim):
        return (x - aten.mean(x, dim, True)) / aten.std(x, dim, keepdim=True)

    x = torch.from_numpy(sample((5, 40)))
    expected = (x - x.mean(1, True)) / x.std(1, keepdim=True)
    torch.testing.assert_close(foldry.jit(standardise)(x, 1), expected)
    assert len(foldry.compile(foldry.trace(standardise, x, [1])).kernels) == 1
