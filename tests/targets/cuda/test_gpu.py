"""What only a real GPU can show."""

import threading

import numpy as np
import pytest
from cuda_matrix import runs
from matrix import check

import foldry
from foldry import pipeline
from foldry.targets.names import resolve

cupy = pytest.importorskip("cupy", reason="needs a GPU, with CuPy")
torch = pytest.importorskip("torch", reason="needs a GPU, with torch")
if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)


def to_gpu(x):
    """With the same strides, and the same alignment as far as a GPU allows."""
    if not x.dtype.isnative or not x.flags.aligned:
        x = x.astype(x.dtype.newbyteorder("="))
    if not x.size:
        return cupy.empty(x.shape, x.dtype)
    low, high = np.lib.array_utils.byte_bounds(x)
    memory = cupy.cuda.alloc(high - low + 16) + low % 16
    memory.copy_from_host(low, high - low)
    return cupy.ndarray(x.shape, x.dtype, memory + (x.ctypes.data - low), x.strides)


def to_host(results):
    return tuple(map(to_host, results)) if isinstance(results, tuple | list) else results.get()


@foldry.jit
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize("run", runs(every=2, programs=200, steps=200), ids=lambda run: run[0])
def test_conforms(run):
    _, case, schedule = run
    inputs = case.make(np.random.default_rng(0))
    module = pipeline.lazy_module(foldry.trace(case.fn, *inputs), resolve("cuda"), schedule)
    check(case, inputs, to_host(module(*map(to_gpu, inputs))))


@pytest.mark.parametrize("shape", [(3, 1_000_003), (1, 128_256), (70, 32_768), (100_001, 10)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_long_and_short_rows_of_torch_tensors(shape, dtype):
    x = torch.randn(shape, device="cuda").to(dtype) * 3
    y = softmax(x)
    assert (y.dtype, y.device) == (dtype, x.device)
    eps = max(torch.finfo(dtype).eps, 4e-6)
    torch.testing.assert_close(y.double(), x.double().softmax(-1), rtol=eps, atol=2**-24)
    assert torch.equal(y, softmax(x))


@pytest.mark.parametrize(
    ("shape", "axis"), [((20_000_000, 2), 0), ((2**26,), 0), ((10**5, 512), 0)]
)
def test_sums_do_not_drift(shape, axis):
    total = foldry.sum(cupy.full(shape, 0.1, "float32"), axis=axis).get()
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[axis], rtol=2e-6)


def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**31 + 2**20 + 3, dtype=torch.uint8, device="cuda")
    x[-2] = 7
    assert foldry.sum(x).item() == len(x) + 6
    assert foldry.argmax(x).item() == len(x) - 2


def test_runs_on_the_current_stream_without_waiting():
    x = torch.zeros(2**20, device="cuda")
    foldry.sum(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        foldry.sum(x.fill_(2))  # so that this stream's allocator has blocks to give
        torch.cuda._sleep(10**9)
        total = foldry.sum(x.fill_(1))
        assert not stream.query()
    stream.synchronize()
    assert total.item() == 2**20


def test_can_be_captured_in_a_cuda_graph():
    x = torch.randn(2, 500_000, device="cuda")
    softmax(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = softmax(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, softmax(x))


def test_threads_that_have_no_context_yet():
    xs, totals = [cupy.full(10**5, n, "int32") for n in range(8)], {}
    work = lambda n: totals.update({n: {int(foldry.sum(xs[n])) for _ in range(50)}})  # noqa: E731
    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert totals == {n: {n * 10**5} for n in range(8)}


def test_numbers_captured_arrays_and_out():
    weights = np.arange(6.0)[::-1]
    scaled = foldry.jit(lambda x, scale, shift: (x * weights).sum(1) * scale + shift)
    x = cupy.ones((4, 6))
    assert scaled(x, 0.5, 3).tolist() == [10.5] * 4
    weights[0] = 7
    assert scaled(x, 2.0, -1).tolist() == [33.0] * 4
    module, out = foldry.compile(foldry.trace(lambda x: x.sum(0), x), "cuda"), cupy.zeros(6)
    assert module(x, out=out) is out and out.tolist() == [4] * 6
    assert module(x, out=x[0]).tolist() == [4] * 6


def test_alignment_does_not_change_a_result():
    x = cupy.random.default_rng(0).standard_normal(2**20 + 1, "float32")
    moved = x[1:].reshape(-1, 1024)
    for axis in (None, 0, 1):
        assert cupy.array_equal(foldry.var(moved, axis=axis), foldry.var(moved.copy(), axis=axis))


def test_errors():
    add = foldry.jit(lambda x, y: (x + y).sum())
    with pytest.raises(ValueError, match=r"x is on GPU 0 .* y is on the CPU"):
        add(cupy.ones(3), np.ones(3))
    with pytest.raises(IndexError):
        foldry.jit(lambda x, i: x[i].sum())(cupy.ones(3), cupy.array([0, 3]))
    with pytest.raises(RuntimeError, match="is for cuda:sm_120"):
        foldry.compile(foldry.trace(lambda x: x.sum(), np.ones(3)), "cuda:sm_120")(cupy.ones(3))
    with pytest.raises(torch.OutOfMemoryError):
        softmax(torch.ones(64, device="cuda").expand(2**33, 64))


def test_an_open_function_stays_on_the_gpu():
    steps = []

    @foldry.jit
    def counted(x):
        steps.append(None)
        return (x * len(steps)).sum()

    for ones in (cupy.ones(3), torch.ones(3, device="cuda")):
        steps.clear()
        results = [counted(ones) for _ in range(3)]
        assert [(type(y), float(y)) for y in results] == [(type(ones), n) for n in (3, 6, 9)]
        for fn in (
            lambda x: x if x.sum() > 0 else -x,
            np.sort,
            lambda x: np.linalg.norm(x[None], 2),
        ):
            with pytest.raises(foldry.UnsupportedError):
                foldry.jit(fn)(ones)
        with pytest.raises(foldry.UnsupportedError, match="singular values"):
            foldry.norm(ones[None], 2)


def test_tuned_and_saved(tmp_path):
    graph = foldry.trace(softmax, foldry.Spec(("rows", "columns")))
    x = torch.randn(512, 2048, device="cuda")
    foldry.tune(graph, x, target="cuda", seconds=2).save(tmp_path / "softmax.foldry")
    loaded = foldry.load(tmp_path / "softmax.foldry")
    for y in (x, x[:, 1:], x.T, x[:3, :5], x.reshape(2, -1)):
        torch.testing.assert_close(loaded(y), y.softmax(-1))
