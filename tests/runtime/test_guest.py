"""Fork, threads and signals keep working, and the process is left as it was found."""

import concurrent.futures
import platform

import numpy as np
import pytest

import foldry


def test_sixteen_python_threads(big, threads):
    threads(3)
    fresh = foldry.jit(lambda x, scale: x.sum() * scale)

    def work(number):
        parts = [big[: 2**20 + 1000 * (number + turn % 3)] for turn in range(30)]
        return [(fresh(x, 2.0), foldry.sum(x[:50]), foldry.sum(x)) for x in parts]

    with concurrent.futures.ThreadPoolExecutor(16) as executor:
        together = list(executor.map(work, range(16)))
    threads(1)
    assert together == list(map(work, range(16)))


def test_fork_after_and_during_use(python):
    script = """
        import signal, threading
        expected, stop = foldry.sum(big), threading.Event()

        def child_agrees():
            if not (child := os.fork()):
                signal.alarm(60)
                same = all(foldry.sum(big[:]) == expected for _ in range(5))
                os._exit(0 if same and len(os.listdir("/proc/self/task")) == 3 else 1)
            return os.waitpid(child, 0)[1] == 0

        def work():
            while not stop.is_set():
                assert foldry.sum(big) == expected

        assert child_agrees()
        (busy := threading.Thread(target=work)).start()
        agreed = [child_agrees() for _ in range(10)]
        stop.set()
        print(all(agreed))
    """
    assert python(script, FOLDRY_NUM_THREADS=3) == "True"


def test_ctrl_c_ends_a_kernel_that_would_run_for_days(python):
    endless = np.broadcast_to(np.ones(2**16, "float32"), (2**24, 2**10, 2**16))
    foldry.jit(lambda x: x.sum((1, 2))).explain(endless)
    script = """
        import signal
        endless = np.broadcast_to(np.ones(2**16, "float32"), (2**24, 2**10, 2**16))
        total, expected = foldry.jit(lambda x: x.sum((1, 2))), foldry.sum(big)
        total.explain(endless)
        signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        try:
            total(endless)
        except KeyboardInterrupt:
            print(foldry.sum(big) == expected)
    """
    assert python(script, FOLDRY_NUM_THREADS=2) == "True"


def test_a_job_in_slices_does_every_task_once(monkeypatch, threads):
    monkeypatch.setattr(foldry.runtime.cpu.device, "WEIGHT_PER_SLICE", 1000)
    x = np.arange(1001 * 1003).reshape(1001, 1003)
    for count in (1, 3):
        threads(count)
        np.testing.assert_array_equal(foldry.sum(x + count, axis=1), (x + count).sum(1))


def test_exit_with_threads_inside_kernels(python):
    script = """
        import threading
        def work():
            while True:
                foldry.sum(big)
                started.set()
        started = threading.Event()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        print(started.wait())
    """
    assert python(script, FOLDRY_NUM_THREADS=4) == "True"


def test_workers_sleep_when_idle_or_unwanted(python):
    script = """
        import time
        def worker_times():
            tasks = sorted(map(int, os.listdir("/proc/self/task")))
            tasks.remove(os.getpid())
            return [open(f"/proc/self/task/{task}/schedstat").read() for task in tasks]

        def once_asleep():
            while True:
                before = worker_times()
                time.sleep(0.2)
                if worker_times() == before:
                    return before

        foldry.sum(big)
        before = once_asleep()
        foldry.set_num_threads(2)
        for _ in range(50):
            foldry.sum(big)
        print(sorted(a != b for a, b in zip(before, once_asleep())))
    """
    assert python(script, FOLDRY_NUM_THREADS=4) == "[False, False, True]"


def test_one_cpu_means_no_workers(python):
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        foldry.sum(big)
        print(foldry.get_num_threads(), len(os.listdir("/proc/self/task")))
    """
    assert python(script) == "1 1"


@pytest.mark.parametrize("setting", ["0", "many", "-2"])
def test_a_bad_thread_count(setting, monkeypatch):
    monkeypatch.setenv("FOLDRY_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="FOLDRY_NUM_THREADS must be a whole number"):
        foldry.runtime.cpu.threads._default()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86's rounding constants")
def test_workers_round_as_the_caller_does(python):
    script = """
        import ctypes
        nearest = foldry.sum(big)
        ctypes.CDLL("libm.so.6").fesetround(0x800)
        upward = {foldry.sum(big) for _ in range(50)}
        foldry.set_num_threads(1)
        print(upward == {foldry.sum(big)} != {nearest})
    """
    assert python(script, FOLDRY_NUM_THREADS=3) == "True"


def test_compiling_and_running_leave_the_process_as_it_was(python, tmp_path):
    script = """
        import ctypes, logging, multiprocessing, os, signal, sys, threading, warnings
        import numpy as np

        def native_handler(number):
            action = (ctypes.c_uint64 * 32)()
            ctypes.CDLL(None).sigaction(number, None, action)
            return action[0]

        def state():
            environment = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            return {
                "affinity": os.sched_getaffinity(0),
                "environment": dict(os.environ),
                "C environment": sorted(iter(iter(environment).__next__, None)),
                "hooks": (sys.excepthook, threading.excepthook),
                "start method": multiprocessing.get_start_method(allow_none=True),
                "rounding": ctypes.CDLL("libm.so.6").fegetround(),
                "subnormals": str(np.float32(1e-38) / np.float32(16) * np.float32(2)),
                "handlers": [signal.getsignal(number) for number in range(1, 32)],
                "native handlers": list(map(native_handler, range(1, 32))),
                "finders": (id(sys.meta_path), [x for x in sys.meta_path if "foldry" in repr(x)]),
                "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
                "logging": (logging.root.level, list(logging.root.handlers)),
                "limits": (sys.getrecursionlimit(), sys.getdlopenflags(), np.geterr()),
            }

        before = state()
        import foldry
        foldry.sum(np.ones(2**21, "float32"))
        assert "tvm" in sys.modules
        after = state()
        for name in before:
            if before[name] != after[name]:
                print(name, before[name], after[name])
    """
    assert python(script, prelude="", FOLDRY_CACHE_DIR=tmp_path) == ""
