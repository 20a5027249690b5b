"""Idioms of scientific and machine-learning code, beside NumPy."""

import functools
import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
from numpy import zeros
from numpy.lib.stride_tricks import sliding_window_view

import foldry


def updates_views(x):
    y = x * 2
    row, turned = y[1], y.T
    y[:, 0] += 1
    y[1:, None, ::2] *= 3
    turned[2] -= y[:, 0]
    row += 5
    y[0], y[2] = y[2], y[0]
    return y, row, turned


def accumulates(x):
    total, table = np.zeros(x.shape[1]), np.empty((len(x), 2))
    for k in range(2):
        total += x[k]
        table[:, k] = (x - k).max(1)
    return total, table


def writes_by_mask_and_label(x):
    y, labels = x + 0, x.argmax(1)
    y[y > 1] *= 2
    y[np.asarray(y.max() > 99)] = 0
    y[np.arange(len(y)), labels] -= 1
    np.fill_diagonal(y, 7)
    return y, np.eye(x.shape[1])[labels]


def selects(x):
    high, rows = x > 0, x[:, 0] >= x[:, 0].mean()
    return (
        (x[high].mean(), np.std(x[high], ddof=1), x[high].min(), x[x > 99].sum(keepdims=True)),
        (x[rows].mean(0), x[rows].max(), x[rows].sum(1).var(), x[rows, 1].sum()),
        np.abs(x.max() * x[high] - (x * x)[high]).sum(),
        (len(x[high]), x[rows].size, x[rows].shape[0], x[high][x[high] < 1].sum()),
    )


def reuses_scratch(x):
    scratch = np.zeros(x.shape[1])
    before = x + scratch
    scratch[0] = 1
    return before, x + scratch


CASES = [
    updates_views,
    accumulates,
    writes_by_mask_and_label,
    selects,
    lambda x: x[x > 99].max(),
    reuses_scratch,
    lambda x: (x[x[:, 0].argmax()], x[1:, x.sum(0).argmin()], x.ravel()[int(x.argmax())]),
    lambda x: x[x.argmax() + 4],
    lambda x: (
        x[np.unravel_index(x.argmax(), x.shape)],
        np.unravel_index(x.argmin(0), (2, 2), "F"),
    ),
    lambda x: np.unravel_index(x.argmax() + 1, (1, 1)),
    lambda x: (int(x.max() * 3), int(x.min()), x / max(int((x > 0).sum()), 1), x.argmax().item()),
    lambda x: (np.mean([row.max() for row in x]), np.max([x, -x], axis=0), np.sum([x.max(), 1])),
    lambda x, how=np.max: np.mean([x.max(), x.min()]) * (how is np.max),
    lambda x: np.pad(x, ((1, 2), (3, 1)), constant_values=((1, 2), (3, 4))),
    lambda x: (np.pad(x, 1, constant_values=x.max()), np.pad(x, 2, constant_values=x[0, :2])),
    lambda x: (round(x.mean(), 2), round(x.max()), x * float(x.max()), x * x.mean().item()),
    lambda x: (x / max(x.std(), 1e-6), min(x.max(), x.min(), 0)),
    lambda x: (np.roll(x, 7), np.roll(x, -1, 1), np.roll(x, (1, 9), (0, 1)), np.roll(x[:0], 1)),
    lambda x: (np.trace(x), x.trace(1), x.diagonal(-1), x.diagonal(99), np.diag(x[0], 1)),
    lambda x: (np.diag(x[0], -2), np.tile(x, (2, 1, 2)), np.fliplr(x), np.flipud(x)),
    lambda x: [np.pad(x, ((1, 9), (6, 0)), m) for m in ("edge", "wrap", "reflect", "symmetric")],
    lambda x: (np.pad(x, 1, constant_values=3), sliding_window_view(x, (2, 3)).mean((2, 3))),
    lambda x: (np.cov(x), np.cov(x[0], bias=True), np.corrcoef(x[0], x[1]), np.cov(x, rowvar=0)),
    lambda x: (np.trapezoid(x), np.trapezoid(x, x[:, 0], axis=0), np.gradient(x, 0.5)),
    lambda x: (np.cross(x[:, :3], x[0, 1:4]), np.polyval([1, 2], x), np.meshgrid(x[0], x[:, 0])),
    lambda x: (np.column_stack([x, x[:, 0]]), np.append(x, x[0]), x * np.array_equal(x, x)),
]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("fn", CASES)
def test_agrees_with_numpy(agrees, sample, fn, dtype):
    agrees(fn, sample((4, 5), dtype))


def stencil(x):
    y = np.roll(x, 1, 0) + np.pad(x, ((0, 0), (1, 0)))[:, 1:]
    y[:, 2] += 1
    y[-1] = 0
    return y.sum(1), np.trace(y), y[y > 0].mean(), sliding_window_view(y, 2, 0).max(-1)


@pytest.mark.parametrize("fn", [updates_views, accumulates, writes_by_mask_and_label, stencil])
def test_kernels_agree(sample, fn):
    x = sample((40, 50), "float64")
    for got, wanted in zip(foldry.jit(fn)(x), fn(x), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-12, 1e-12, strict=True)


def test_a_write_to_a_named_axis_checks_its_index(sample):
    def fn(x):
        y = x * 2
        y[3] = 0
        return y

    module = foldry.compile(foldry.trace(fn, foldry.Spec(("n", 2))))
    x = sample((5, 2))
    np.testing.assert_array_equal(module(x), fn(x))
    with pytest.raises(IndexError):
        module(x[:3])


@pytest.mark.parametrize(
    "fn", [lambda x: x[x > 0][0], lambda x: x[x > 0] + x[x < 0], lambda x: x[x > 0] * x[0]]
)
def test_a_selection_never_shows_a_wrong_size(sample, fn):
    with pytest.raises(foldry.UnsupportedError, match="boolean mask"):
        foldry.trace(lambda x: np.sum(fn(x)), sample((4, 5)))


def test_dicts_keep_their_defaults():
    class Doubled(dict):
        def __getitem__(self, key):
            return 2 * super().__getitem__(key)

    fused, x = foldry.jit(lambda x, d: x.sum() * d["a"] + d["b"]), np.ones(3)
    for _ in range(3):
        assert fused(x, defaultdict(float, a=2)) == fused(x, Counter(a=2)) == 6
        assert fused(x, defaultdict(lambda: 1.0, a=2)) == 7
        assert fused(x, {"a": 2, "b": 1}) == 7
        assert fused(x, Doubled(a=2, b=1)) == 14


def test_written_numbers_must_fit(agrees, sample):
    def writes_a_list(x):
        y = x.copy()
        y[0] = [1, 400]
        return y

    def fills_the_diagonal(x):
        y = x.copy()
        np.fill_diagonal(y, -1)
        return y

    for dtype in ("uint8", "int16"):
        agrees(writes_a_list, sample((2, 2), dtype))
        agrees(fills_the_diagonal, sample((2, 2), dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("number", [-200, -1, 200, 300])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: np.pad(x, 1, constant_values=n),
        lambda x, n: np.where(x > 3, x, n),
        lambda x, n: np.select([x > 3], [x], n),
        lambda x, n: np.full_like(x, n),
        lambda x, n: (max(x.max(), n) * np.int64(1), min(n, x.min(), n) * np.int64(1)),
    ],
)
def test_a_number_that_does_not_fit_is_taken_as_numpy_takes_it(agrees, sample, fn, number, dtype):
    x = sample((2, 3), dtype)
    agrees(fn, x, number)
    agrees(functools.partial(fn, n=number), x)


def test_ints_made_from_arrays_do_not_wrap(agrees, sample):
    agrees(lambda x: -(int(x.sum()) - 1000) * 2 / (1 + int(x.max())), sample((2, 3), "uint8"))
    for fn, x, error, message in [
        (lambda x: int(x.sum()) * 2**40, 2**40, OverflowError, "computed from an array"),
        (lambda x: int(x.sum()), 2**63, ValueError, "cannot make an int"),
    ]:
        array = np.array([x], "uint64")
        assert foldry.jit(fn)(array) == fn(array)
        with pytest.raises(error, match=message):
            foldry.jit(fn, strict=True)(array)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("dtype", ["float64", "complex64", "int8"])
def test_convolutions(agrees, sample, mode, dtype):
    for lengths in itertools.product((0, 1, 4, 5), repeat=2):
        a, v = (sample(n, dtype) for n in lengths)
        if dtype == "float64":
            v[:1] = np.inf
        agrees(lambda a, v: (np.convolve(a, v, mode), np.correlate(a, v, mode)), a, v)


def test_a_row_chosen_by_the_data_is_never_written_apart_from_its_array(sample):
    def fn(x):
        y = x.copy()
        row = y[y[:, 0].argmax()]
        row += 1
        return y

    with pytest.raises(foldry.UnsupportedError, match="writing into"):
        foldry.trace(fn, sample((4, 4)))


def test_numpy_is_reached_from_a_callable_object_and_by_imported_names(agrees, sample):
    class Accumulator:
        def __call__(self, x):
            total = zeros(3)
            total += np.asarray(x)
            return total

    agrees(Accumulator(), sample(3))


def test_a_diagonal_is_not_filled_from_itself(sample):
    def fn(x):
        y = x.copy()
        np.fill_diagonal(y, y[::-1, 0])

    with pytest.raises(foldry.UnsupportedError, match="view of the same array"):
        foldry.trace(fn, sample((4, 4)))
