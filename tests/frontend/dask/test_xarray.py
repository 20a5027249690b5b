import numpy as np
import pytest

import foldry

xr = pytest.importorskip("xarray")
pytest.importorskip("dask.array")


@pytest.fixture
def whole():
    values = np.random.default_rng(0).normal(288, 5, (40, 60, 50))
    values[:, :45, 3] = np.nan
    return xr.DataArray(values, dims=("lat", "time", "lon"), coords={"lat": np.arange(40)})


@pytest.fixture(params=["in memory", "chunked"])
def cube(request, whole):
    return whole.chunk(time=25, lat=20) if request.param == "chunked" else whole


@pytest.mark.parametrize("dims", ["time", ("lat", "time")])
def test_reduce(cube, whole, dims):
    result = cube.reduce(foldry.nanmean, dims)
    assert (result.chunks is None) == (cube.chunks is None)
    xr.testing.assert_allclose(result, whole.mean(dims), rtol=1e-12)


def test_apply_ufunc(cube, whole):
    spread = foldry.jit(lambda x: (np.nanmean(x, -1), np.nanstd(x, -1)))
    mean, std = xr.apply_ufunc(
        spread, cube, input_core_dims=[["time"]], output_core_dims=[[], []], dask="allowed"
    )
    assert (std.chunks is None) == (cube.chunks is None)
    xr.testing.assert_allclose(mean, whole.mean("time"), rtol=1e-12)
    xr.testing.assert_allclose(std, whole.std("time"), rtol=1e-12)


def test_apply_ufunc_on_each_chunk(whole):
    result = xr.apply_ufunc(
        foldry.nanmean,
        whole.chunk(lat=20),
        input_core_dims=[["time"]],
        kwargs={"axis": -1},
        dask="parallelized",
    )
    xr.testing.assert_allclose(result, whole.mean("time"), rtol=1e-12)


def test_a_chunked_data_array_as_an_argument_stays_lazy(whole):
    result = foldry.nanmean(whole.chunk(time=25), 1)
    np.testing.assert_allclose(result.compute(), whole.mean("time"), rtol=1e-12)
