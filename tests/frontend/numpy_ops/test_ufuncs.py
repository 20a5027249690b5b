import itertools

import ml_dtypes
import numpy as np
import pytest

from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.core.errors import UnsupportedError
from foldry.frontend.api.trace import trace
from foldry.frontend.numpy_ops.arithmetic import REAL
from foldry.frontend.numpy_ops.complex_arithmetic import COMPLEX

FLOATS = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, np.inf, -np.inf, np.nan]


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if np.dtype(dtype).kind == "f":
        return np.array(FLOATS, dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 9, 64, -1, -2, -7, limits.min, limits.max]
    return np.array([value for value in values if value >= limits.min], dtype)


@pytest.mark.parametrize("name", sorted(REAL))
def test_ufuncs_at_edge_values(agrees, name):
    ufunc = getattr(np, name)
    types = ["float32", "float64"]
    if name not in ("exp", "exp2", "expm1", "sinh", "cosh"):  # these overflow float16
        types += ["bool", "int8", "uint8", "int64", "uint64"]
    for dtype in types:
        x = edges(dtype)
        if name == "reciprocal" and x.dtype.kind != "f":
            x = x[1:]  # NumPy's 1 / 0 depends on the machine
        agrees(ufunc, *((x,) if ufunc.nin == 1 else (x[:, None], x)))


@pytest.mark.parametrize("name", sorted(COMPLEX))
def test_complex_ufuncs(agrees, sample, name):
    ufunc = getattr(np, name)
    for dtype in ("complex64", "complex128"):
        agrees(ufunc, *(sample(9, dtype) for _ in range(ufunc.nin)))


def test_mixed_types_promote_as_in_numpy(agrees, sample):
    types = ["bool", "uint8", "int16", "int64", "uint64", "float16", "float32", "complex64"]
    for a, b in itertools.product(types, repeat=2):
        agrees(lambda x, y: (x + y, x == y, np.where(x, x, y)), sample(5, a), sample(5, b))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex64"])
@pytest.mark.parametrize("number", [2, -1, 300, 0.5, True, 2j, np.float64(3), np.int8(2)])
def test_numbers_are_typed_alike_as_literals_and_as_arguments(agrees, sample, dtype, number):
    x = sample(4, dtype)
    agrees(lambda x: x * number, x)
    agrees(lambda x, n: n + x, x, number)
    agrees(lambda x, n: x == n, x, number)


def test_signed_and_unsigned_compare_exactly(agrees):
    signed, unsigned = edges("int64"), np.array([0, 2**63 - 1, 2**63, 2**64 - 1], "uint64")
    agrees(lambda a, b: (a < b, b <= a, a == b, a != b), signed[:, None], unsigned)
    agrees(lambda a: (a < 2**70, a > -1, a == -1), unsigned)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 7, -1, -2, 0.5, -0.5, 1.5])
def test_literal_powers(agrees, sample, exponent):
    for x in (edges("float32"), edges("int32"), sample(5, "complex128")):
        agrees(lambda x: x**exponent, x)


def test_integer_array_exponents(agrees):
    agrees(np.power, edges("int16")[:, None], np.array([0, 1, 2, 5, 77], "int16"))


def test_a_square_is_one_multiplication(sample):
    (root,) = trace(lambda x: x**2, sample(3)).roots
    assert root.op is Op.MUL and root.args[0] is root.args[1]


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_round_only_at_outputs_and_casts(traced, half):
    x = np.array([2048, 0.1], half)
    assert traced(lambda x: (x + 1) - x, x)[0] == 1
    assert traced(lambda x: (x + 1).astype(half) - x, x)[0] == 0
    assert traced(lambda x: x == 0.1, x)[1]
    nodes = ir.walk(trace(lambda x: np.exp(x[::-1] * 2).sum(), x).roots)
    assert {node.op for node in nodes if node.dtype == half} == {Op.INPUT, Op.CAST}


CONVENIENCES = [
    lambda x: np.clip(x, -1, 2),
    lambda x: x.clip(max=300),
    lambda x: x.clip(x[0], 5.5),
    lambda x: np.round(x, 1),
    lambda x: (x * 7).round(-1),
    lambda x: np.nan_to_num(x / x[::-1] / 0, nan=2),
    lambda x: (x.real, x.imag, x.conj(), np.angle(x)),
    lambda x: (np.zeros_like(x), np.ones_like(x, "int8"), np.full_like(x, 2.5, shape=(2, 1))),
    lambda x: (x.astype(bool), x.astype("complex64"), x.astype(float), abs(x).astype("uint16")),
    lambda x: x.astype("int8", casting="safe"),
    lambda x: (np.isclose(x, x * 1.000001), np.allclose(x, 0) | np.False_),
    lambda x: np.add(x, 1, dtype="float64"),
    lambda x: np.subtract.outer(x, x[0]),
    lambda x: x + np.ones(3),
    lambda x: x + x[:, :3],
    lambda x: x * [1, 2, 3, 4],
    lambda x: x.astype(np.result_type(x, 1.0)),
]


@pytest.mark.parametrize("fn", CONVENIENCES)
@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_conveniences(agrees, sample, fn, dtype):
    agrees(fn, sample((3, 4), dtype))


@pytest.mark.parametrize(
    ("fn", "named"),
    [
        (lambda x: np.sort(x), "numpy.sort"),
        (lambda x: x.cumsum(), "ndarray.cumsum"),
        (lambda x: np.nextafter(x, x), "numpy.nextafter"),
        (lambda x: np.add.accumulate(x), "numpy.add.accumulate"),
        (lambda x: np.subtract.reduce(x), "numpy.subtract.reduce"),
        (lambda x: np.sin(x * 1j), "numpy.sin of complex"),
        (lambda x: np.asarray_chkfinite(x), "numpy.asarray_chkfinite"),
        (lambda x: np.sqrt([x, x]), "numpy.stack"),
        (lambda x: np.linalg.norm((x.sum(), x.max())), "numpy.stack"),
        (lambda x: x if x.sum() > 0 else -x, "numpy.where"),
        (lambda x: range(int(x.sum())), "Python numbers"),
        (lambda x: x[x > 0], "boolean mask"),
        (lambda x: x.astype(object), "type object"),
    ],
)
def test_the_rest_is_refused_by_name_and_line(sample, fn, named):
    with pytest.raises(UnsupportedError) as refusal:
        trace(fn, sample(3))
    assert named in str(refusal.value)
    assert f'test_ufuncs.py", line {fn.__code__.co_firstlineno}' in str(refusal.value)


def test_the_complex_exponential_at_infinities(agrees):
    angles = (np.inf, np.nan, 0, 1)
    z = np.array([complex(real, imag) for real in (-np.inf, np.inf) for imag in angles])
    agrees(lambda z: (abs(np.exp(z).real), abs(np.exp(z).imag)), z)
