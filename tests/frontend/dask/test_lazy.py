"""Chunked calls against NumPy and SciPy on the whole array."""

import collections

import numpy as np
import pytest
import scipy.special
from matrix import TwoLargest

import foldry

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

UNEVEN = ((40, 1, 0, 59), (35, 35))


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(288, 5, (100, 70))


def check(results, expected):
    results, expected = (r if isinstance(r, tuple) else (r,) for r in (results, expected))
    for lazy, value, wanted in zip(results, dask.compute(*results), expected, strict=True):
        assert isinstance(lazy, da.Array)
        assert (lazy.shape, lazy.dtype) == (value.shape, value.dtype)
        np.testing.assert_allclose(value, wanted, rtol=1e-10, atol=1e-12, strict=True)


def counted(x, chunks):
    """A Dask array, and how often each of its chunks has been read."""
    reads = collections.Counter()

    def read(chunk, block_id=None):
        reads[block_id] += 1
        return chunk

    return da.from_array(x, chunks).map_blocks(read, meta=x[:0]), reads


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("name", ["sum", "var", "argmax", "nanmin"])
def test_reductions_cross_chunks(x, name, axis):
    check(getattr(foldry, name)(da.from_array(x, UNEVEN), axis), getattr(np, name)(x, axis))


def test_logsumexp_passes_infinities(x):
    x[:, 0], x[:41, 1], x[99, 2] = -np.inf, -np.inf, np.inf
    check(foldry.logsumexp(da.from_array(x * 10, UNEVEN), 0), scipy.special.logsumexp(x * 10, 0))


def test_the_first_of_equal_elements_wins_in_logical_order():
    x = np.zeros((100, 70))
    x[30, 2] = x[3, 60] = x[70, 0] = 1  # the second is first, though its chunk is not
    assert foldry.argmax(da.from_array(x, UNEVEN)).compute() == 3 * 70 + 60


def test_float32_states_do_not_drift_between_chunks():
    total = foldry.sum(da.from_array(np.float32([2**24, 1, -(2**24)]), 1)).compute()
    assert total == 1 and total.dtype == np.float32


def test_variance_far_from_zero():
    x = (np.random.default_rng(1).normal(size=4000) + 1e4).astype(np.float32)
    result = foldry.var(da.from_array(x, 300)).compute()
    assert result == pytest.approx(x.var(dtype=np.float64), rel=2e-6)


def test_a_users_reducer(x):
    check(TwoLargest()(da.from_array(x, UNEVEN), axis=0), tuple(np.sort(x, 0)[:-3:-1]))


def climate(x):
    return np.nanmean(x, 0), np.nanstd(x, 0), np.nanmin(x, 0), np.nanmax(x, 0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the cell of NaNs
def test_siblings_share_one_lazy_read(x):
    x[:50, 3] = x[:, 4] = np.nan
    lazy, reads = counted(x, (25, 35))
    results = foldry.jit(climate)(lazy)
    assert not reads
    check(results, climate(x))
    assert set(reads.values()) == {1}


@pytest.mark.parametrize(
    "fn",
    [climate, lambda x: foldry.logsumexp(x, 0), lambda x: ((x - x.mean(0)) ** 2).sum(0)],
    ids=["climate", "logsumexp", "centred"],
)
def test_dependent_stages_do_not_hold_chunks_for_a_second_pass(x, fn):
    lazy = da.from_array(x, (25, 35))
    results = foldry.jit(fn)(lazy)
    layers = (results[1] if isinstance(results, tuple) else results).dask
    assert len(layers.dependents[lazy.name]) == 1


def overwritten(y, x):
    y[10:90:2, 3] = x[:40, 0]
    y[-1] = 7
    return y


PROGRAMS = {
    "softmax across chunks": lambda x: np.exp(x - x.max(0)) / np.exp(x - x.max(0)).sum(0),
    "other axes": lambda x: (x - x.mean(0)).max(1),
    "transposed": lambda x: (x[:70] * x[:70].T).sum(1),
    "slices": lambda x: (x[1:] - x[:-1])[::-3, 5].sum(),
    "reshaped": lambda x: x.reshape(10, 10, 70).sum(1),
    "reshaped unevenly": lambda x: x.reshape(70, 100).sum(1),
    "stacked": lambda x: np.stack([x.sum(0), x.max(0)]),
    "many pieces": lambda x: np.concatenate([x[i : i + 4] * i for i in range(18)]).max(0),
    "many sums": lambda x: np.stack([x[i].sum() for i in range(17)] + [0.5]),
    "assigned": lambda x: overwritten(x * 2, x).sum(0),
    "complex": lambda x: (x * (1 + 2j)).sum(0),
    "constant": lambda x: np.ones_like(x, shape=3),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(x, name):
    check(foldry.jit(PROGRAMS[name])(da.from_array(x, UNEVEN)), PROGRAMS[name](x))


def test_numbers_numpy_arrays_and_unlike_chunks_mix(x):
    weights = np.arange(101.0)

    def fn(a, b, c, scale):
        return (a * b * c[1:, None] * weights[:100, None] * scale).sum(0)

    a, b = da.from_array(x, UNEVEN), da.from_array(x * 1j, (30, 50))
    check(foldry.jit(fn)(a, b, weights, 0.5), fn(x, x * 1j, weights, 0.5))


def test_nested_reductions_stay_in_their_chunk(x):
    def assign(points, centres):
        distances = ((points[:, None] - centres) ** 2).sum(-1)
        return distances.argmin(1), distances.min(1).sum()

    results = foldry.jit(assign)(da.from_array(x, (30, -1)), x[:5])
    assert results[0].chunks == ((30, 30, 30, 10),)
    check(results, assign(x, x[:5]))


def test_picking_along_a_whole_axis_joins_no_chunks(x):
    labels = np.arange(100)[:, None] % 70
    pick = foldry.jit(lambda z, y: np.take_along_axis(z, y, 1).sum())
    with dask.config.set({"array.chunk-size": "1kB"}):
        result = pick(da.from_array(x, (30, -1)), labels)
        with pytest.raises(foldry.UnsupportedError, match="along a chunked axis"):
            pick(da.from_array(x, UNEVEN), labels)
    check(result, np.take_along_axis(x, labels, 1).sum())


def test_errors_in_the_data_come_when_it_is_computed(x):
    x[:50, 3] = np.nan
    check(foldry.nanargmax(da.from_array(x, UNEVEN), 0), np.nanargmax(x, 0))
    x[:, 3] = np.nan
    result = foldry.nanargmax(da.from_array(x, UNEVEN), 0)
    with pytest.raises(ValueError, match="All-NaN"):
        result.compute()


MASKED = {
    "kept": lambda x: (x.sum(1), x.argmax(1), x[:, 40:].max(1)),
    "reduced": lambda x: (x.mean(), x.var(0), x.max(0), np.ones_like(x).sum(0)),
    "positions": lambda x: (x.argmax(0), x.T.argmin()),
    "centred": lambda x: (x - x.mean(0)).T / x.shape[0],
}


@pytest.mark.parametrize("name", MASKED)
def test_unknown_chunk_sizes_stay_lazy(x, name):
    mask = x[:, 0] > 288
    mask[25:50] = False
    lazy, reads = counted(x, (25, 35))
    results = foldry.jit(MASKED[name])(lazy[da.from_array(mask, 25)])
    assert not reads
    (values,) = dask.compute(results)
    for value, wanted in zip(values, MASKED[name](x[mask]), strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-10, atol=1e-12, strict=True)
    assert set(reads.values()) == {1}


def test_arrays_of_unknown_size_are_paired_only_if_their_chunks_agree(x):
    lazy = da.from_array(x[:, 0], 25)
    high, low = lazy[lazy > 288], lazy[lazy < 280]
    check(foldry.jit(lambda a, b: (a / b).mean())(high, high * 2), np.float64(0.5))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        foldry.jit(lambda a, b: a.sum() / b.size)(high, low).compute()


@pytest.mark.parametrize("sizes_known", [False, True])
def test_an_array_that_a_mask_has_emptied(x, sizes_known):
    lazy = da.from_array(x, (25, -1))
    for empty in (lazy[lazy < 0], lazy[lazy[:, 0] < 0]):
        if sizes_known:
            empty.compute_chunk_sizes()
            assert foldry.jit(lambda x: x.reshape(0, 5))(empty).compute().shape == (0, 5)
        assert foldry.sum(empty).compute() == 0 and np.isnan(foldry.mean(empty).compute())
        with pytest.raises(ValueError, match="zero-size"):
            foldry.max(empty).compute()


@pytest.mark.parametrize(
    ("actual", "declared"), [("f4", "f8"), ("i4", "f8"), ("f8", "i8"), ("f8", "c16")]
)
def test_chunks_of_another_type_than_declared(x, actual, declared):
    lazy = da.from_array(x.round(), UNEVEN).map_blocks(lambda x: x.astype(actual), dtype=declared)
    check(foldry.sum(lazy, 0), x.round().astype(declared).sum(0))


def test_a_chunk_is_not_truncated_to_its_declared_type(x):
    lazy = da.from_array(x, UNEVEN).map_blocks(np.sqrt, dtype="int64")
    with pytest.raises(TypeError, match="int64 cannot hold"):
        foldry.max(lazy).compute()


def test_what_cannot_be_done_is_refused(x):
    lazy = da.from_array(x, 50)
    with pytest.raises(foldry.UnsupportedError, match="compute_chunk_sizes"):
        foldry.jit(lambda x: x[1:].sum())(lazy[lazy[:, 0] > 0])
    with pytest.raises(foldry.UnsupportedError, match="masked"):
        foldry.sum(da.ma.masked_greater(lazy, 288)).compute()
    with pytest.raises(ValueError, match="zero-size"):
        foldry.max(lazy[:0], 0)
