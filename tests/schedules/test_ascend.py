"""What the schedules achieve by the simulator's counts, and that any schedule is right."""

import matrix
import numpy as np
import pytest
from ascend_sweep import random_schedule
from oracle import assert_within_bounds

import foldry
from foldry import pipeline
from foldry.runtime.ascend import counting
from foldry.runtime.ascend.products import PRODUCTS
from foldry.schedules.ascend.preset import AscendSchedule
from foldry.targets.ascend import target as ascend


def compiled(fn, *examples, schedule=None):
    return foldry.compile(foldry.trace(fn, *examples), target="ascend", schedule=schedule)


@pytest.mark.parametrize(
    ("fn", "shape", "reads"),
    [
        pytest.param(lambda x: x.sum(), (2_000_003,), 1, id="all"),
        pytest.param(lambda x: x.sum(1), (2048, 768), 1, id="rows"),
        pytest.param(lambda x: x.sum(1), (50, 40_000), 1, id="long-rows"),
        pytest.param(lambda x: x.sum(0), (2048, 768), 1, id="columns"),
        pytest.param(lambda x: x.sum(0), (500_000, 3), 1, id="narrow-columns"),
        pytest.param(lambda x: x.sum(1), (32, 256, 250), 1, id="middle"),
        pytest.param(lambda x: x.mean((0, 2)), (8, 64, 3136), 1, id="alternating"),
        pytest.param(lambda x: x.var(1), (1024, 2048), 1, id="variance"),
        pytest.param(lambda x: x.argmax(1), (512, 1500), 1, id="argmax"),
        pytest.param(foldry.layer_norm, (128, 16_384), 1, id="layer-norm"),
        pytest.param(matrix.softmax, (1024, 1001), 1, id="softmax"),
        pytest.param(lambda x: matrix.softmax(x, 0), (300, 4001), 1, id="softmax-columns"),
        pytest.param(matrix.softmax, (5, 128_257), 2, id="softmax-not-resident"),
    ],
)
def test_inputs_move_once_and_the_cores_are_busy(fn, shape, reads):
    x = np.ones(shape, "f4")
    module = compiled(fn, x)
    with counting() as launches:
        module(x)
    assert sum(launch.loaded[0] for launch in launches) == reads * x.nbytes
    for launch in launches:
        assert launch.buffer_bytes <= launch.product.buffer_bytes
        assert not launch.loaded[0] or launch.busy_cores >= 0.9 * launch.product.cores


def test_a_core_loads_the_weights_once():
    x, w = np.ones((1024, 768), "f4"), np.ones(768, "f4")
    with counting() as launches:
        compiled(matrix.layer_norm, x, w, w)(x, w, w)
    assert [launches[0].loaded[n] for n in range(3)] == [x.nbytes, 48 * w.nbytes, 48 * w.nbytes]


@pytest.mark.parametrize("fn", [lambda x: x.sum(1), lambda x: x.max(0), matrix.softmax])
def test_a_new_size_does_not_compile(fn):
    module = compiled(fn, foldry.Spec(("rows", "columns"), "float32"))
    before = foldry.cache_info().compiles
    for shape in [(2, 3), (7, 33), (100, 768), (1999, 50), (3, 2000)]:
        x = matrix.sample(np.random.default_rng(0), shape)
        np.testing.assert_allclose(module(x), fn(x.astype("f8")), rtol=1e-5, atol=1e-4)
    assert foldry.cache_info().compiles == before
    assert len(module.kernels[0].variants) == 1


@pytest.mark.parametrize("seed", range(40))
def test_any_schedule_is_right_for_any_layout(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.choice([1, 2, 7]), rng.choice([3, 33]), rng.choice([8, 129])])
    x = matrix.sample(rng, shape, rng.choice(["f4", "f2"])).transpose(rng.permutation(3))
    x = x[tuple(slice(None, None, rng.choice([1, 1, 1, -1, 2])) for _ in shape)]
    w = matrix.sample(rng, np.where(rng.random(3) < 0.5, x.shape, 1), x.dtype)
    axes = tuple(np.flatnonzero(rng.random(3) < 0.5).tolist())
    fn = [
        lambda x, w: (x * w).sum(axes, keepdims=True),
        lambda x, w: (x + w).argmax(seed % 3),
        lambda x, w: matrix.softmax(x, axes) * w,
        lambda x, w: x.var(axes, keepdims=True),
        lambda x, w: x > w,
    ][seed % 5]
    schedule = random_schedule(rng)
    graph = foldry.trace(fn, x, w)
    module = foldry.compile(graph, target="ascend", schedule=schedule)
    result = module(x, w)
    assert_within_bounds(graph, (x, w), result, "result")
    out = np.zeros(result.shape[::-1], result.dtype).T[::-1]
    module(x, w, out=out)
    assert_within_bounds(graph, (x, w), out, "out")


def on_cores(cores):
    return ascend.AscendTarget(PRODUCTS[0]._replace(cores=cores), ascend.named("ascend").host)


@pytest.mark.parametrize("seed", range(64))
def test_any_schedule_is_right_for_any_broadcast(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = int(rng.integers(3, 6)), rng.choice(["f4", "f2"])
    extents = [rng.choice([2, 7]), rng.choice([3, 33]), rng.choice([8, 129]), 2, 3]
    shape = rng.permutation(extents[:rank])

    def cropped(density):
        own = np.where(rng.random(rank) < density, shape, 1)
        return matrix.sample(rng, own + rng.integers(2), dtype)[tuple(map(slice, own))]

    x, w = cropped(rng.choice([1, 0.7])), cropped(0.6)
    axes, axis = tuple(np.flatnonzero(rng.random(rank) < 0.5).tolist()), int(rng.integers(rank))
    fn = [
        lambda x, w: (x * w).sum(axes),
        lambda x, w: (x + w).argmax(axis),
        lambda x, w: (x + w).argmin(),
        lambda x, w: matrix.softmax(x + w, axes) * w,
        lambda x, w: (x - w).var(axes),
        lambda x, w: x > w,
        lambda x, w: abs(x - w).sum(axis, keepdims=True).min(axes),
        lambda x, w: matrix.softmax((x * w).sum(axis)),
    ][seed % 8]
    schedule = random_schedule(rng, broadcasts=("cached", "blocked", "blocked"))
    graph = foldry.trace(fn, x, w)
    module = pipeline.lazy_module(graph, on_cores(int(rng.choice([1, 3, 48]))), schedule)
    assert_within_bounds(graph, (x, w), module(x, w), "result")


@pytest.mark.parametrize(
    ("fn", "shapes", "most_reads"),
    [
        pytest.param(lambda x, b: x + b, [(400, 2048), (2048,)], 48, id="bias"),
        pytest.param(lambda x, w: (x * w).sum(1), [(64, 40_000), (40_000,)], 2, id="long-weights"),
        pytest.param(
            lambda x, m: matrix.softmax(x + m), [(4, 12, 128, 128), (4, 1, 128, 128)], 3, id="mask"
        ),
        pytest.param(np.matmul, [(600, 128), (128, 64)], 48, id="product"),
        pytest.param(lambda a, b: a @ b.T, [(600, 128), (64, 128)], 48, id="product-transposed"),
    ],
)
def test_a_broadcast_operand_moves_once_a_core_at_most(fn, shapes, most_reads):
    rng = np.random.default_rng(0)
    x, w = (matrix.sample(rng, shape) for shape in shapes)
    graph = foldry.trace(fn, x, w)
    with counting() as launches:
        result = foldry.compile(graph, "ascend")(x, w)
    assert_within_bounds(graph, (x, w), result, "result")
    assert sum(launch.loaded[0] for launch in launches) == x.nbytes
    assert sum(launch.loaded[1] for launch in launches) <= most_reads * w.nbytes
    assert launches[0].busy_cores >= 0.9 * 48


@pytest.mark.parametrize(
    "options", [{"tile": 1000}, {"vector": "nested"}, {"rows": "kept"}, {"broadcasts": "all"}]
)
def test_a_bad_schedule_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        AscendSchedule(**options)


def nearest(points, centres):
    return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)


@pytest.mark.parametrize(("centres", "depth", "all_fit"), [(70, 40, True), (120, 128, False)])
def test_nested_operands_stay_in_the_buffer_where_they_fit(centres, depth, all_fit):
    rng = np.random.default_rng(0)
    x, c = (rng.integers(-9, 9, (n, depth)).astype("f4") for n in (300, centres))
    with counting() as launches:
        result = pipeline.lazy_module(foldry.trace(nearest, x, c), on_cores(1))(x, c)
    np.testing.assert_array_equal(result, nearest(x, c))
    (launch,) = launches
    lane_tiles = -(-len(x) // launch.arguments["lanes"])
    assert launch.loaded[0] == x.nbytes
    assert (launch.loaded[1] == c.nbytes) == all_fit
    assert launch.loaded[1] < lane_tiles * c.nbytes / 1.5


def test_a_saved_nested_sum_takes_any_depth(tmp_path):
    specs = foldry.Spec((5, "depth"), "float32"), foldry.Spec((3, "depth"), "float32")
    compiled(nearest, *specs).save(tmp_path / "m.foldry")
    module, rng = foldry.load(tmp_path / "m.foldry"), np.random.default_rng(0)
    for depth in (255, 256, 4096):
        x, c = (rng.integers(-9, 9, (n, depth)).astype("f4") for n in (5, 3))
        np.testing.assert_array_equal(module(x, c), nearest(x, c))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_strided_operands_move_by_dma(dtype):
    x = matrix.sample(np.random.default_rng(0), (5, 900), dtype)[:, ::3]
    out = np.zeros((5, 600), dtype)[:, ::2]
    module = compiled(lambda x: x - x.max(1, keepdims=True), x)
    with counting() as launches:
        module(x, out=out)
    np.testing.assert_array_equal(out, x - x.max(1, keepdims=True))
    assert not any({"fetch", "scatter"} & set(launch.instructions) for launch in launches)
    assert sum(launch.loaded[0] for launch in launches) == x.nbytes
