"""A gather of whole rows reads vectors."""

import numpy as np
import pytest

import foldry

TABLE = np.random.default_rng(0).integers(-9, 10, (500, 203)).astype("float32")
IDS = np.random.default_rng(1).integers(-500, 500, 700)
PROGRAMS = [
    lambda table, ids: table[ids],
    lambda table, ids: table[ids].sum(1),
    lambda table, ids: np.concatenate([table, table * 2]).max(1),
]


@pytest.mark.parametrize("fn", PROGRAMS)
def test_no_row_is_read_lane_by_lane(fn):
    source = foldry.compile(foldry.trace(fn, TABLE, IDS), "x86:avx2").kernels[0].source
    assert "vinsertps" not in source and "gather" not in source


@pytest.mark.parametrize("fn", PROGRAMS)
@pytest.mark.parametrize("table", [TABLE, TABLE[:, ::-1], TABLE[:, ::2], TABLE[:, :3]])
def test_rows_of_any_stride(fn, table):
    np.testing.assert_array_equal(foldry.jit(fn, strict=True)(table, IDS), fn(table, IDS))
