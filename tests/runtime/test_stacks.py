"""No call needs more than 64 KiB of its caller's stack."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import foldry
from foldry import CpuSchedule, Spec

MOST_BYTES = 2**16


def stack_used(work):
    """Runs it on a thread whose stack is painted, and sees how far down the paint has gone."""
    libc, stack, results = ctypes.CDLL(None), np.full(2**22, 0xA5, np.uint8), []
    attributes, thread = (ctypes.c_uint64 * 16)(), ctypes.c_ulong()

    def depth(fn):
        start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: results.append(fn()))
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstack(attributes, stack.ctypes, ctypes.c_size_t(stack.size))
        assert libc.pthread_create(ctypes.byref(thread), attributes, start, None) == 0
        libc.pthread_join(thread, None)
        return stack.size - int((stack != 0xA5).argmax())

    idle, busy = depth(lambda: None), depth(work)
    _, result = results
    return busy - idle, result


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("fn", "schedule"),
    [
        (lambda x: softmax(x, 1), CpuSchedule(rows="resident")),
        (lambda x: x.var(0), CpuSchedule("kept", strip=1024)),
    ],
    ids=["resident rows", "a wide strip"],
)
def test_kernels_with_large_frames(fn, schedule, repeated):
    x = np.random.default_rng(0).standard_normal((8, 50_000), "float32")
    module = foldry.compile(foldry.trace(fn, x), schedule=schedule)
    expected = repeated(module, x)
    used, result = stack_used(lambda: module(x))
    assert used < MOST_BYTES // 4
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("count", [300, 1500, 9000])
def test_calls_with_many_arguments(count, repeated):
    numbers = [float(n) for n in range(count)]
    x = np.ones(3)
    module = foldry.compile(foldry.trace(lambda x, numbers: x * numbers[-1], x, numbers))
    repeated(module, x, numbers)
    numbers[-1] = 0.5
    used, result = stack_used(lambda: module(x, numbers))
    assert used < MOST_BYTES and result.tolist() == [0.5] * 3


def test_spellings_that_differ_only_past_the_room_on_the_stack(repeated):
    rows = [np.ones(4)] * 200
    module = foldry.compile(foldry.trace(lambda rows: rows[0] + rows[-1], rows))
    for last in (np.arange(8.0)[:4], np.arange(8.0)[::2]):
        assert repeated(module, [*rows[1:], last]).tolist() == (last + 1).tolist()


def test_a_small_thread_compiles_and_runs(python, tmp_path):
    script = """
        import threading
        x, results = big[:64_000].reshape(64, 1000), []
        threading.stack_size(2**17)
        calls = (foldry.softmax(x, 1) for _ in range(3))
        thread = threading.Thread(target=results.extend, args=[calls])
        thread.start()
        thread.join()
        print(len(results), np.allclose(results[-1].sum(1), 1), threading.stack_size())
    """
    assert python(script, FOLDRY_CACHE_DIR=tmp_path) == f"3 True {2**17}"


def test_a_thread_that_ends_gives_its_second_stack_back(python):
    script = """
        import threading, time
        def mapped_after(count):
            for _ in range(count):
                (thread := threading.Thread(target=foldry.sum, args=[big])).start()
                thread.join()
                while len(os.listdir("/proc/self/task")) > 1:
                    time.sleep(0.001)
            return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        before = mapped_after(3)
        print((mapped_after(30) - before) // 2**22)
    """
    assert int(python(script, FOLDRY_NUM_THREADS=1)) < 3


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: softmax(x, 1), (20, 14_000)),
        (lambda x: softmax(x, 1), (20, 16_384)),
        (lambda x: softmax(x, 0), (200, 4000)),
        (lambda x: (x - x.mean(0)) / x.std(0), (40, 70_000)),
    ],
)
def test_exported_code(fn, shape, tmp_path):
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    foldry.export_c({"k": foldry.trace(fn, Spec(shape))}, tmp_path / "k.o")
    subprocess.run(["gcc", "-shared", "k.o", "-lm", "-ok.so"], cwd=tmp_path, check=True)
    library, out = ctypes.CDLL(str(tmp_path / "k.so")), np.empty_like(x)
    arrays = x.ctypes, out.ctypes, np.empty(library.k_workspace_size(), np.uint8).ctypes
    used, statuses = stack_used(
        lambda: {library.k(*arrays, phase, 0, 1) for phase in range(library.k_phases())}
    )
    assert used < MOST_BYTES and statuses == {0}
    np.testing.assert_allclose(out, fn(x.astype(np.float64)), rtol=1e-5, atol=1e-6)
