"""Any array goes in as it is."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import foldry
from foldry.runtime import arrays


def unaligned(x, by=1):
    moved = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + by, np.uint8), by)
    moved[...] = x
    return moved


def field(x, other):
    records = np.zeros(x.shape, [("other", other), ("x", x.dtype)])
    records["x"] = x
    return records["x"]


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


class Subclass(np.ndarray):
    pass


IN_PLACE = {
    "read-only": read_only,
    "unaligned": unaligned,
    "reversed": lambda x: x[::-1, ::-1],
    "transposed": lambda x: x.T,
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "field": lambda x: field(x, "f8"),
    "subclass": lambda x: x.view(Subclass),
}
COPIED = {"byte-swapped": lambda x: x.astype(">f4"), "packed field": lambda x: field(x, "u1")}


@pytest.mark.parametrize("kind", IN_PLACE | COPIED)
def test_layouts(kind, matrix, repeated):
    x = (IN_PLACE | COPIED)[kind](matrix)
    result = repeated(foldry.sum, x, axis=1)
    assert type(result) is type(x) and result.dtype == np.float32
    np.testing.assert_allclose(result, x.astype(float).sum(1), atol=1e-5)
    assert np.shares_memory(arrays.adopt(x), x) == (kind in IN_PLACE)


def test_arrays_that_differ_only_in_type_or_byte_order(repeated):
    for dtype in ["<f4", ">f4", "<i4", ">i4", "<f4"]:
        assert repeated(foldry.sum, np.ones(10, dtype)) == 10
    for dtype in [np.float16, ml_dtypes.bfloat16]:
        assert repeated(foldry.sum, np.ones(10, dtype)) == 10


def test_memory_map(tmp_path, big, repeated):
    np.save(tmp_path / "x.npy", big)
    mapped, expected = np.load(tmp_path / "x.npy", mmap_mode="r"), foldry.sum(big)
    tracemalloc.start()
    try:
        assert repeated(foldry.sum, mapped) == expected
        assert tracemalloc.get_traced_memory()[1] < big.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "x",
    [np.array(3.0), np.float64(3), 3.0, 3, True, 1j, [1.0, 2.0], ((1, 2), (3, 4)), range(4), []],
)
def test_scalars_and_sequences(x, repeated):
    result = repeated(foldry.sum, x)
    assert result == np.sum(x) and type(result) is type(np.sum(x))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty(shape, repeated):
    x = np.empty(shape, "float32")
    np.testing.assert_array_equal(repeated(foldry.sum, x, axis=1), x.sum(1), strict=True)


def test_a_mask_is_never_ignored(matrix):
    masked = np.ma.masked_less(matrix, 0)
    for fn in (
        foldry.sum,
        foldry.jit(lambda x: x.sum()),
        foldry.jit(lambda x: (matrix + x).sum() / 2),
    ):
        assert fn(masked) == pytest.approx(matrix[matrix >= 0].sum())
    for fn in (foldry.jit(np.sum, strict=True), foldry.compile(foldry.trace(np.sum, matrix))):
        with pytest.raises(foldry.UnsupportedError, match=r"[Mm]asked"):
            fn(masked)
    with pytest.raises(foldry.UnsupportedError, match="MaskedArray"):
        foldry.jit(lambda x: (x + masked).sum(), strict=True)(matrix)


def test_strict_results_share_memory_with_nothing(matrix):
    views = foldry.jit(lambda x: (x, x, x[0], x.T), strict=True)
    everything = [matrix, *views(matrix), *views(matrix), *views(matrix)]
    for number, x in enumerate(everything):
        assert x.flags.writeable
        assert not any(np.may_share_memory(x, earlier) for earlier in everything[:number])
    np.testing.assert_array_equal(everything[-1], matrix.T)


def test_a_large_result_is_reused_only_when_no_view_of_it_is_left(big):
    double = foldry.jit(lambda x: x * 2)
    keepers = [lambda y: y[5:], lambda y: y.view("u1")[20:].view("f4"), lambda y: y[5:].data]
    kept = [keep(double(big)) for keep in keepers]
    for _ in range(4):
        double(-big)
    for view in kept:
        np.testing.assert_array_equal(view, big[5:] * 2)
    assert len({double(big).ctypes.data for _ in range(3)}) == 1


def test_a_result_too_large_to_allocate():
    with pytest.raises(MemoryError):
        foldry.jit(lambda x: x * 2)(np.broadcast_to(np.float32(1), (2**55,)))


@pytest.mark.parametrize(("count", "offset"), [(1, 4), (2, 1), (3, 32), (7, 20)])
def test_the_same_bits_at_any_thread_count_and_alignment(count, offset, big, threads):
    def results(x):
        columns, rows = x.reshape(-1, 64), x.reshape(2, -1)
        return [y.tobytes() for y in (foldry.sum(x), foldry.sum(columns, 0), foldry.var(rows, 1))]

    threads(1)
    expected = results(big)
    threads(count)
    assert results(unaligned(big, offset)) == expected
