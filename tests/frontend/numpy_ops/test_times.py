"""datetime64 and timedelta64: the reductions that have kernels, and the refusal of all else."""

import contextlib
import pickle
import shutil

import cuda_emulator
import numpy as np
import pytest

import foldry
from foldry import Spec, UnsupportedError
from foldry.frontend.numpy_ops.library import EAGER
from foldry.frontend.numpy_ops.plain import minmax
from foldry.frontend.tracing.tracer import IMPLEMENTATIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAT = np.iinfo("int64").min
ORDERING = ["max", "min", "nanmax", "nanmin", "argmax", "argmin", "nanargmax", "nanargmin", "ptp"]
ADDING = ["sum", "nansum", "mean", "nanmean"]


def times(dtype, shape=(7, 70)):
    """The ticks need over 53 bits. Row 1 has some NaT, and row 2 has nothing else."""
    ticks = np.random.default_rng(0).integers(-(2**55), 2**55, shape)
    ticks[1, 3::9] = ticks[2] = NAT
    return ticks.view(dtype)


def all_reductions(x, **options):
    """NumPy 2.6 has no index for a row of nothing but NaT, so those two are left out."""
    names = ORDERING + ADDING * (x.dtype.kind == "m")
    return [getattr(np, name)(x, **options) for name in names if not name.startswith("nanarg")]


def assert_same(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["M8[ns]", "M8[D]", "m8[25s]", "m8[Y]"])
@pytest.mark.parametrize("name", ORDERING + ADDING)
def test_values_types_and_errors_are_numpys(agrees, name, dtype):
    function, x = getattr(np, name), times(dtype)
    limits = np.array([[NAT + 1, -NAT - 1], [-3, -4]]).view(dtype)
    for array in (x, x[3:], x[:, :0], x[0, 0, ...], limits):
        for axis in (None, 0, -1, 2):
            agrees(lambda x, axis=axis: function(x, axis), array)
    agrees(lambda x: function(x, 1, keepdims=True), x)


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[s]"])
@pytest.mark.parametrize("name", ["max", "min", "nanmax", "nanmin", "sum", "mean"])
def test_where_and_initial(agrees, name, dtype):
    function, x = getattr(np, name), times(dtype)
    mask = np.random.default_rng(1).random(x.shape) < 0.2
    mask[4] = False
    agrees(lambda x, mask: function(x, 1, where=mask), x, mask)
    scalar = x.dtype.type
    for start in (scalar(2**50, "m"), scalar(1500, "ms"), scalar("NaT", "s"), None, 2.5):
        agrees(lambda x, mask, start=start: function(x, 1, initial=start, where=mask), x, mask)


@pytest.mark.parametrize("target", ["cpu", "ascend"])
def test_kernels(target):
    x = times("m8[ns]", (7, 1500))
    graph = foldry.trace(all_reductions, Spec(("rows", "columns"), x.dtype), axis=1)
    assert_same(foldry.compile(graph, target=target)(x, axis=1), all_reductions(x, axis=1))


@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
def test_cuda_kernels(tmp_path):
    x = times("m8[ns]")
    job = cuda_emulator.Job(foldry.trace(lambda x: all_reductions(x, axis=1), x), [x])
    results = job.run(cuda_emulator.compile_for_host(job.sources, tmp_path))
    assert_same(results, all_reductions(x, axis=1))


def test_eager_and_jit_keep_each_calls_unit():
    def extremes(x):
        return x.min(1), x.max(1)

    fused = foldry.jit(extremes)
    for dtype in ["M8[s]", "M8[D]", "m8[D]", ">M8[s]", "int64"]:
        x = times(dtype)
        for _ in range(3):  # a repeated call takes the native way
            assert_same(fused(x), extremes(x))
            assert_same(foldry.minmax(x, 1), minmax(x, 1))
        assert "1 kernel for" in fused.explain(x)
        assert "1 kernel for" in foldry.minmax.explain(x, 1)


def test_a_saved_module_keeps_its_units_and_captured_times():
    x, captured = times("M8[D]"), times("m8[25s]")[0]
    module = foldry.compile(foldry.trace(lambda x: (np.ptp(x, 1), captured), x))
    loaded = pickle.loads(pickle.dumps(module))
    assert_same(loaded(x), (np.ptp(x, 1), captured))
    with pytest.raises(TypeError, match=r"must have type datetime64\[D\]"):
        loaded(x.view("M8[s]"))


def test_the_c_export_takes_ticks(tmp_path):
    foldry.export_c({"latest": foldry.trace(np.max, times("M8[D]"))}, tmp_path / "k.o")
    header = (tmp_path / "k.h").read_text()
    assert "int latest(const int64_t *a, int64_t *out," in header and "datetime64[D]" in header


def test_dask_arrays():
    da = pytest.importorskip("dask.array")
    x = times("m8[s]")
    for name in ("max", "nanmin", "argmax", "mean"):
        lazy = getattr(foldry, name)(da.from_array(x, (4, 40)), 1)
        assert_same([lazy.compute(scheduler="synchronous")], [getattr(np, name)(x, 1)])


def test_no_other_function_takes_the_ticks_for_numbers():
    """Each call either raises, or is one that needs no values."""
    x, traced = times("m8[s]", (4, 4)), set()
    ufuncs = [f for f in vars(np).values() if isinstance(f, np.ufunc)]
    functions = [f for f in IMPLEMENTATIONS if getattr(np, f.__name__, None) is f]
    for function in (*ufuncs, *functions, *EAGER.values()):
        for call in (lambda x, f=function: f(x), lambda x, f=function: f(x, x)):
            with contextlib.suppress(UnsupportedError, TypeError, ValueError, IndexError):
                foldry.trace(call, x)
                traced.add(function.__name__)
    needs_no_values = {"shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj"}
    assert traced - needs_no_values == {*ORDERING, *ADDING, "amax", "amin", "minmax"}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.max() - x.min(),
        lambda x: x > x.mean(),
        lambda x: x.astype("int64").sum(),
        lambda x: x.argmax(1).astype("m8[s]"),
        lambda x: x.argmax(1) * np.timedelta64(1, "D"),
        lambda x: x[1:].max(),
        lambda x: np.isnat(x).any(),
        lambda x: x.sum() / np.timedelta64(1, "h"),
    ],
)
def test_jit_leaves_the_rest_to_numpy(fn):
    x = times("m8[s]")[3:]
    with pytest.raises(UnsupportedError):
        foldry.trace(fn, x)
    assert_same([foldry.jit(fn)(x)], [fn(x)])


def test_a_time_is_not_passed_as_a_number():
    x, start = times("m8[s]")[0], np.timedelta64(2**55, "m")
    with pytest.raises(UnsupportedError, match="scalar as an argument"):
        foldry.trace(lambda x, start: x.max(initial=start), x, start)
    assert_same([foldry.max(x, initial=start)], [x.max(initial=start)])


@pytest.mark.parametrize("unit", ["s", "ms"])
def test_a_mean_is_taken_in_the_unit_of_out(unit):
    x = np.array([3, 4, 9], "m8[s]")
    assert_same(*([mean(x, out=np.zeros((), f"m8[{unit}]"))] for mean in (foldry.mean, np.mean)))
