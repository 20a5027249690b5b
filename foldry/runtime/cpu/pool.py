"""The thread pool, in native code. TVM's pins its caller, spins for 120 ms and hangs after fork.

Each thread starts on its own share of the tasks, for the sake of its caches, and then takes what is
left of the others'. So the caller never waits for a worker that is asleep, busy or missing: only
for one that is in the middle of a task. A caller that finds the pool in use works alone.
"""

import signal
import time
from collections.abc import Callable
from typing import Any

from foldry.runtime.native import stacks
from foldry.runtime.native.assembler import Routine, Word, reserve

STATE = "foldry_pool"
RUN = "foldry_pool_run"
MOST_THREADS = 256
SPIN_NANOSECONDS = 250_000
CLAIMS_PER_THREAD = 16  # more would balance better, but each is an atomic operation

# The state's words, in groups that each have a cache line of their own.
_LINE = 16
# OPENMP is the address of GOMP_parallel while jobs are to borrow that library's threads, else 0.
# Those spin for milliseconds after each of torch's operators, which leaves no core for ours.
LIMIT, _OWNED, _WORKERS, OPENMP, _GUESTS = range(5)
_EPOCH, _KERNEL, _WORDS, _THREADS, _GRAIN, _FLOAT_MODE = range(_LINE, _LINE + 6)
_GATE = 2 * _LINE  # 1 while the job is open, plus 2 for each worker inside it
_SHARES = 3 * _LINE  # for each thread, the next task of its share and the end of it
_BEDS = _SHARES + MOST_THREADS * _LINE  # for each worker, whether it sleeps, and its semaphore
STATE_WORDS = _BEDS + MOST_THREADS * _LINE


def define(module: Any) -> None:
    stacks.define(module)
    reserve(module, STATE, STATE_WORDS)
    for routine in (_work, _now, _await_job, _worker, _guest, _spawn, _await_workers, _run):
        routine(module)


def _is_x86(f: Routine) -> bool:
    return bool(f.module.triple.startswith("x86_64"))


def _save_float_mode(f: Routine, place: Word) -> None:
    """Write down how this thread rounds, and whether it flushes subnormals."""
    if _is_x86(f):
        f.instruction("stmxcsr ($0)", place)
    else:
        place[0] = f.call("llvm.aarch64.get.fpcr")


def _load_float_mode(f: Routine, place: Word) -> None:
    if _is_x86(f):
        f.instruction("ldmxcsr ($0)", place)
    else:
        f.intrinsic("llvm.aarch64.set.fpcr", place[0])


def _bed(pool: Word, worker: Word) -> Word:
    return pool.address(worker * _LINE + _BEDS)


def _work(module: Any) -> None:
    f = Routine(module, "foldry_work", 1)
    (me,), pool = f.args, f.address_of(STATE)
    threads, grain = pool[_THREADS], pool[_GRAIN]
    with f.count(threads) as turn:
        share = pool.address((me + turn) % threads * _LINE + _SHARES)
        with f.loop() as leave_if:
            first, end = share.atomic("add", 0, grain), share[1]
            leave_if(first + 1 > end)
            f.call(stacks.CALL, pool[_KERNEL], pool[_WORDS], first, (first + grain).at_most(end))
    f.give()


def _now(module: Any) -> None:
    f = Routine(module, "foldry_now", 0)
    clock = f.stack(2)
    f.call("clock_gettime", time.CLOCK_MONOTONIC, clock)
    f.give(clock[0] * 10**9 + clock[1])


def _spin(f: Routine, done: Callable[[], Word]) -> None:
    """Return from the routine once `done`; after a few microseconds, give way and go on."""
    with f.count(128):
        with f.when(done()):
            f.give()
        if _is_x86(f):
            f.instruction("pause")
    f.call("sched_yield")


def _await_job(module: Any) -> None:
    """Jobs that want fewer threads neither wake a worker nor keep it awake."""
    f = Routine(module, "foldry_await_job", 2)
    (me, seen), pool = f.args, f.address_of(STATE)

    def wanted() -> Word:
        return pool[_EPOCH].differs(seen) & (me < pool[_THREADS])

    deadline = f.call("foldry_now") + SPIN_NANOSECONDS
    with f.loop() as leave_if:
        _spin(f, wanted)
        leave_if(f.call("foldry_now") > deadline)
    bed = _bed(pool, me)
    bed.atomic("xchg", 0, 1)
    with f.when(wanted().equals(0)):
        f.call("sem_wait", bed.address(1))
    f.give()


def _worker(module: Any) -> None:
    f = Routine(module, "foldry_worker", 1)
    (me,), pool = f.args, f.address_of(STATE)
    with f.loop():
        seen = pool[_EPOCH]
        with f.when(pool.atomic("add", _GATE, 2) & 1), f.when(me < pool[_THREADS]):
            _load_float_mode(f, pool.address(_FLOAT_MODE))  # round as the caller does
            f.call("foldry_work", me)
        pool.atomic("add", _GATE, -2)
        f.call("foldry_await_job", me, seen)
    f.give()


def _guest(module: Any) -> None:
    """A worker's part, on a thread that belongs to OpenMP."""
    f = Routine(module, "foldry_guest", 1)
    pool, own_mode = f.address_of(STATE), f.stack(1)
    me = pool.atomic("add", _GUESTS, 1)
    with f.when(me < pool[_THREADS]):
        _save_float_mode(f, own_mode)
        _load_float_mode(f, pool.address(_FLOAT_MODE))
        f.call("foldry_work", me)
        _load_float_mode(f, own_mode)
    f.give()


def _spawn(module: Any) -> None:
    """Start workers until there are `threads` with the caller. They take no signals."""
    f = Routine(module, "foldry_spawn", 1)
    (threads,), pool = f.args, f.address_of(STATE)
    blocked, before, handle = f.stack(16), f.stack(16), f.stack(1)
    f.call("sigfillset", blocked)
    f.call("pthread_sigmask", signal.SIG_SETMASK, blocked, before)
    with f.count(threads - 1 - pool[_WORKERS]):
        pool[_WORKERS] = number = pool[_WORKERS] + 1
        f.call("sem_init", _bed(pool, number).address(1), 0, 0)
        f.call("pthread_create", handle, 0, f.address_of("foldry_worker"), number)
    f.call("pthread_sigmask", signal.SIG_SETMASK, before, 0)
    f.give()


def _run(module: Any) -> None:
    f = Routine(module, RUN, 5)
    (kernel, words, first, end, wanted), pool = f.args, f.address_of(STATE)
    tasks = end - first
    threads = wanted.at_most(pool[LIMIT]).at_most(tasks)

    def alone_if(condition: Word) -> None:
        with f.when(condition):
            f.call(stacks.CALL, kernel, words, first, end)
            f.give()

    alone_if(threads < 2)
    alone_if(pool.atomic("xchg", _OWNED, 1))
    openmp = pool[OPENMP]
    with f.when(openmp.equals(0)), f.when(pool[_WORKERS] + 1 < threads):
        f.call("foldry_spawn", threads)
    with f.count(threads) as thread:
        share = pool.address(thread * _LINE + _SHARES)
        share[0], share[1] = (first + tasks * (thread + n) // threads for n in (0, 1))
    pool[_KERNEL], pool[_WORDS], pool[_THREADS] = kernel, words, threads
    pool[_GRAIN] = (tasks - 1) // (threads * CLAIMS_PER_THREAD) + 1
    _save_float_mode(f, pool.address(_FLOAT_MODE))
    with f.when(openmp):
        pool[_GUESTS] = 0
        f.call(openmp, f.address_of("foldry_guest"), 0, 0, 0)  # the whole team: resizing it is slow
        pool[_OWNED] = 0
        f.give()
    pool.atomic("or", _GATE, 1)
    pool.atomic("add", _EPOCH, 1)
    with f.count(threads - 1) as worker:
        bed = _bed(pool, worker + 1)
        with f.when(bed[0]), f.when(bed.atomic("xchg", 0, 0)):
            f.call("sem_post", bed.address(1))
    f.call("foldry_work", 0)
    pool.atomic("and", _GATE, ~1)
    f.call("foldry_await_workers")
    pool[_OWNED] = 0
    f.give()


def _await_workers(module: Any) -> None:
    f = Routine(module, "foldry_await_workers", 0)
    pool = f.address_of(STATE)
    with f.loop():
        _spin(f, lambda: pool[_GATE].equals(0))
    f.give()
