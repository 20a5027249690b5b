"""Values at which a result jumps, so that being close to NumPy is not enough."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import foldry

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
nan = np.nan


def compiled(fn, *args, target="cpu"):
    return foldry.compile(foldry.trace(fn, *args), target=target)(*args)


def decisions(h):
    product, like = h * h, h.dtype.type
    return (
        np.clip(h, like(0), like(0.3)) >= 0.3,
        h * like(3) > h[::-1],
        np.isinf(product),
        np.nan_to_num(product) if h.dtype == np.float16 else product,
        np.floor(np.minimum(h, like(1)) * like(255)),
        (np.minimum(h, like(1)) * like(255)).astype(np.uint8),
        product.astype(bool),
        np.count_nonzero(product),
        np.argmax(np.minimum(h, like(1)) + like(1024)),
    )


@pytest.mark.parametrize("target", ["cpu", "ascend"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_decisions_see_16_bit_values(dtype, target):
    h = np.append(np.arange(256) / 255, [0.7, 300, 1e-5]).astype(dtype)
    for found, right in zip(compiled(decisions, h, target=target), decisions(h), strict=True):
        assert_array_equal(found, right, strict=True)


def test_a_python_number_is_rounded_to_float16():
    def fn(h, number):
        return np.clip(h, 0, 0.3) >= 0.3, np.where(h > 0.5, 0.3, h) - h[0], h - number, h * 1e5

    h = np.float16([0.3, 0.25, 0.7])
    assert_array_equal(compiled(fn, h, 0.3), fn(h, 0.3))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_norm_keeps_its_16_bit_type_and_its_small_eps(dtype):
    x = np.full(768, 18.2, dtype)
    assert_array_equal(foldry.layer_norm(x, 2.0, 0.5, eps=1e-12), np.full_like(x, 0.5), strict=True)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("length", [3, 70_001])
def test_a_complex_extreme_is_the_first_element_with_a_nan(name, length):
    z = np.ones(length, complex)
    z[-2:] = complex(7, nan), complex(nan, 2)
    found = getattr(foldry, name)(z)
    assert_array_equal([found.real, found.imag], [7, nan])


@pytest.mark.parametrize(
    ("value", "dtype", "key"),
    [
        (nan, "u1", np.array([True, False])),
        (300.0, "u1", 0),
        *((np.float32(x), "i8", 0) for x in (nan, np.inf, 2**63, -(2**63), -1.5)),
        *((np.int64(x), "i1", slice(None)) for x in (127, 128)),
        (np.int64(128), "i1", np.array([True, False])),
    ],
)
def test_a_scalar_written_to_integers_must_fit_as_in_numpy(value, dtype, key):
    def write(a, value):
        a = a.copy()
        a[key] = value
        return a

    a = np.zeros(2, dtype)
    try:
        right = write(a, value)
    except (ValueError, OverflowError) as error:
        with pytest.raises(type(error)):
            compiled(write, a, value)
    else:
        assert_array_equal(compiled(write, a, value), right)


def test_select_wraps_python_ints():
    def fn(x):
        return np.select([x > 1, x > 0], [x, 200], 300)

    assert_array_equal(compiled(fn, np.int8([0, 1, 2])), np.int8([44, -56, 2]), strict=True)


@pytest.mark.parametrize("minmax", [foldry.minmax, getattr(np, "minmax", foldry.minmax)])
def test_minmax_takes_numpys_keywords(minmax):
    def fn(x):
        out = np.zeros_like(x[:, :1]), np.zeros_like(x[:, :1])
        minmax(x, 1, out, keepdims=True, initial=(1, 4), where=x != 5)
        return out

    assert_array_equal(compiled(fn, np.arange(6).reshape(2, 3)), [[[0], [1]], [[4], [4]]])
    assert foldry.minmax(np.arange(3), initial=(-1, 7)) == (-1, 7)
