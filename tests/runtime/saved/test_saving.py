import collections
import hashlib
import json
import os
import platform

import numpy as np
import pytest
from released import FIXTURES

import foldry
from foldry import Spec, trace
from foldry.runtime.saved import samples
from foldry.runtime.saved.saving import load


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def round_trip(graph, folder):
    foldry.compile(graph).save(folder / "m.foldry")
    return load(folder / "m.foldry")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "softmax.foldry"
    foldry.compile(trace(softmax, Spec(("rows", "columns")))).save(path)
    return path


def layouts(x, rng):
    yield x
    yield np.asfortranarray(x)
    yield x[tuple(slice(None, None, step) for step in rng.choice([1, 2, -1, -3], x.ndim))]
    yield x.transpose(rng.permutation(x.ndim))
    yield np.broadcast_to(x[..., :1], x.shape)


def test_any_size_and_layout_runs_without_compiling(saved):
    module, rng, compiles = load(saved), np.random.default_rng(0), foldry.cache_info().compiles
    shapes = [
        *rng.choice([1, 2, 3, 7, 8, 17, 70], (30, 2)),
        (1, 300_000),
        (20, 70_000),
        (70_000, 3),
    ]
    for shape in shapes:
        for x in layouts(rng.standard_normal(shape, np.float32), rng):
            np.testing.assert_allclose(module(x), softmax(x.astype(np.float64)), rtol=5e-6)
    assert module(np.ones((0, 5), np.float32)).shape == (0, 5)
    with pytest.raises(ValueError, match="zero-size"):
        module(np.ones((5, 0), np.float32))
    assert foldry.cache_info().compiles == compiles


def test_loops_that_do_not_merge_and_empty_ones(tmp_path):
    module = round_trip(trace(lambda x: x.sum((0, 2)), Spec(("a", "b", "c", 2), "int64")), tmp_path)
    rng = np.random.default_rng(1)
    for shape in rng.choice([0, 1, 2, 5, 19], (40, 3)):
        for x in layouts(rng.integers(-99, 99, (*shape, 2)), rng):
            if x.shape[-1] == 2:
                np.testing.assert_array_equal(module(x), x.sum((0, 2)), strict=True)


def test_nested_reductions_and_positions(tmp_path):
    def nearest(points, centres):
        return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)

    module = round_trip(trace(nearest, Spec(("n", 6), "int32"), Spec(("k", 6), "int32")), tmp_path)
    rng = np.random.default_rng(2)
    for n, k in [(1, 1), (5, 2), (100, 9), (3, 70), (3000, 64)]:
        points, centres = (rng.integers(0, 4, (size, 6), np.int32) for size in (n, k))
        for pair in [(points, centres), (np.asfortranarray(points), centres[::-1, ::-1])]:
            np.testing.assert_array_equal(module(*pair), nearest(*pair))


@pytest.mark.parametrize(
    ("shape", "split"),
    [((500, 100), False), ((1, 5_000_000), True), ((3, 2**32), True), ((2**26, 1000), False)],
)
def test_dense_inputs_of_any_size_get_scheduled_code(saved, shape, split):
    module = load(saved)
    dense = samples.dense_inputs(module.program, {"rows": shape[0], "columns": shape[1]})
    ((geometry,),) = samples.geometries(module.program, [dense])
    binary, schedule = module.kernels[0].select(geometry)
    assert "vector='reduced'" in schedule and "lanes=1," not in schedule
    assert (len(binary.passes) > 1) == split


VIEWS = {
    "dense": lambda n, m: np.empty((n, m), "f"),
    "transposed": lambda n, m: np.empty((m, n), "f").T,
    "cropped": lambda n, m: np.empty((n, m + 9), "f")[:, :m],
    "stepped": lambda n, m: np.empty((n, 2 * m), "f")[:, ::2],
    "reversed": lambda n, m: np.empty((n, m), "f")[:, ::-1],
}


def is_vectorised(module, x):
    (launch,) = module.plan([x]).launches
    return "lanes=1," not in launch.schedule


@pytest.mark.parametrize("view", VIEWS)
def test_common_views_and_short_axes_get_vectorised_code(saved, view):
    module = load(saved)
    for shape in [(1000, 300), (40, 50), *((50_000, n) for n in (2, 3, 4, 7, 12)), (3, 50_000)]:
        assert is_vectorised(module, VIEWS[view](*shape)), shape


@pytest.mark.parametrize("fn", [np.sum, np.negative])
def test_so_do_views_whose_loops_would_merge_in_a_dense_array(fn, tmp_path):
    module = round_trip(trace(fn, Spec(("rows", "columns"))), tmp_path)
    for view in VIEWS.values():
        x = view(300, 200)
        x[...] = np.random.default_rng(5).integers(-9, 9, x.shape)
        assert is_vectorised(module, x)
        np.testing.assert_array_equal(module(x), fn(x))


def test_whole_vectors_count_for_more_than_a_similar_size(saved):
    module = load(saved)
    (launch,) = module.plan([VIEWS["transposed"](2000, 20_000)]).launches
    assert "vector='kept'" in launch.schedule and "lanes=1," not in launch.schedule


def test_the_signature_and_captured_arrays_are_kept(tmp_path):
    Result = collections.namedtuple("Result", "total extra")
    weights = np.arange(4, dtype=np.float32)[::-1]

    def f(data, scale, *, mode, dtype, axes):
        total = (data["x"] * weights * scale).sum(axes, dtype=dtype)
        return Result(total, [data["x"][data["i"]].max(), mode, None, float("inf")])

    data = {"x": np.ones((3, 4), np.float32), "i": np.array([2])}
    settings = {"mode": "é\n", "dtype": np.float64, "axes": (1,)}
    module = round_trip(trace(f, data, 2.0, **settings), tmp_path)
    result = module(data, 0.5, **settings)
    np.testing.assert_array_equal(result.total, [3.0, 3.0, 3.0], strict=True)
    assert result.extra == [1, "é\n", None, float("inf")]
    with pytest.raises(IndexError):
        module(data | {"i": np.array([3])}, 0.5, **settings)
    with pytest.raises(TypeError, match="as it was traced"):
        module(data, 0.5, **settings | {"axes": (0,)})


def test_a_signature_that_cannot_be_saved_is_refused(tmp_path):
    module = foldry.compile(trace(lambda x, f: f(x), Spec((4,)), np.sum))
    with pytest.raises(ValueError, match="cannot save a module whose signature holds"):
        module.save(tmp_path / "m.foldry")
    assert not list(tmp_path.iterdir())


def test_a_pinned_schedule_gives_the_same_bits_after_loading(tmp_path):
    x = np.random.default_rng(3).standard_normal((3, 5000), np.float32)
    pinned = foldry.CpuSchedule(lanes=4, unroll=2, split=8)
    module = foldry.compile(trace(lambda x: x.sum(1), x), schedule=pinned)
    module.save(tmp_path / "m.foldry")
    loaded = load(tmp_path / "m.foldry")
    assert loaded(x).tobytes() == module(x).tobytes()
    assert str(pinned) in loaded.explain()


def test_saving_a_loaded_module_gives_the_same_file(saved, tmp_path):
    load(saved).save(tmp_path / "again.foldry")
    assert (tmp_path / "again.foldry").read_bytes() == saved.read_bytes()


def test_it_runs_where_tvm_cannot_be_imported(saved, python_without, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2, 4), np.float32))
    python_without("-m", "foldry", "run", saved, "x.npy", "-o", "y.npy", without=("tvm", "tvm_ffi"))
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.full((2, 4), 0.25))


def test_any_damage_is_named(saved, tmp_path):
    whole, path = saved.read_bytes(), tmp_path / "broken.foldry"
    places = [*range(0, 90, 3), 14, *np.random.default_rng(4).integers(0, len(whole), 20)]
    for at in places:
        for broken in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(broken)
            with pytest.raises(ValueError, match=r"broken\.foldry.*damaged"):
                load(path)


def test_a_newer_format_is_named(saved, tmp_path):
    path = tmp_path / "new.foldry"
    path.write_bytes(saved.read_bytes().replace(b"module 1", b"module 2", 1))
    with pytest.raises(ValueError, match=r"new\.foldry has format 2"):
        load(path)


def test_missing_instructions_are_named(saved, tmp_path):
    _, manifest, blobs = saved.read_bytes().split(b"\n", 2)
    contents = json.loads(manifest)
    contents["device"]["features"].append("avx4096")
    body = json.dumps(contents).encode() + b"\n" + blobs
    path = tmp_path / "wide.foldry"
    path.write_bytes(f"foldry module 1 {hashlib.sha256(body).hexdigest()}\n".encode() + body)
    with pytest.raises(RuntimeError, match=r"wide\.foldry.*lacks avx4096"):
        load(path)


def test_another_architecture_can_be_saved_but_not_loaded(tmp_path):
    other = "aarch64" if platform.machine() == "x86_64" else "x86:avx2"
    foldry.compile(trace(np.sum, Spec((99,))), other).save(tmp_path / "other.foldry")
    with pytest.raises(RuntimeError, match=rf"other\.foldry holds code for {other}"):
        load(tmp_path / "other.foldry")


def test_a_failed_write_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    module, path = load(saved), tmp_path / "out" / "m.foldry"
    path.parent.mkdir()
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*m\.foldry"):
        module.save(path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86 code")
def test_a_file_of_format_1_still_runs():
    """It holds `(x * [1, 2, 3] * scale).sum(0)` for int32[n, 3]. Never write it again."""
    module = load(FIXTURES / "format_1.foldry")
    for n in (0, 1, 50, 200_000):
        x = np.arange(3 * n, dtype=np.int32).reshape(n, 3)
        for view in (x, x[::-2, ::-1]):
            np.testing.assert_array_equal(module(view, scale=5), (view * [5, 10, 15]).sum(0))
