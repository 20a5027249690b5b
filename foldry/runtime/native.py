"""The way from Python into kernels: built-in functions that read NumPy's array structs directly.

Through ctypes or DLPack the arguments of a small call would cost several times its work.
"""

import array
import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from foldry.dtypes import DType
from foldry.runtime import assembler, cache, cpython, cuda_launch, loader, pool, signatures
from foldry.runtime.assembler import Routine

_RUN, _EMPTY, _ONLY = "foldry_run", "foldry_empty", "foldry_only"
_TASKS_PER_THREAD = 8  # in a slice at the least, so that the threads end it together


class Word(NamedTuple):
    """`value`, plus the address (or the bits) of the call's argument of that number."""

    value: int
    argument: int = -1


class Job(NamedTuple):
    function: int
    tasks: int
    threads: int  # the most that it can keep busy
    slice: int  # the tasks to run between one look for signals, such as Ctrl-C, and the next
    words: Sequence[Word]


_JOB_HEADER = len(Job._fields)  # in the table, where the number of words stands for them


def runner(
    jobs: Sequence[Job],
    release_gil: bool,
    allocators: Sequence[Callable[[], Any]],
    finish: Callable[[list[Any]], Any],
) -> Callable[..., Any]:
    """A function that allocates, runs the jobs in turn, and returns `finish` of what it allocated.

    The jobs' words count its arguments, which it does not check, and then the allocations.
    """
    table = [release_gil, max((len(job.words) for job in jobs), default=0), len(jobs)]
    for job in jobs:
        table += [*job[:-1], len(job.words), *itertools.chain.from_iterable(job.words)]
    return builtin(_RUN, (pack(table), finish, *allocators))


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Callable[[], Any]:
    """`numpy.empty` for one dense layout, without the parsing of its arguments."""
    table = pack([cpython.NUMPY_TABLE, len(shape), *shape, *strides])
    return builtin(_EMPTY, (table, np.ndarray, dtype))


@functools.cache
def only_result() -> Callable[[list[Any]], Any]:
    """A `finish` that gives the first allocation, as a NumPy scalar if it has no axes."""
    return builtin(_ONLY, (pack([cpython.NUMPY_TABLE]),))


def pack(words: Iterable[int]) -> bytes:
    return array.array("q", words).tobytes()


def builtin(routine: str, context: tuple[Any, ...]) -> Callable[..., Any]:
    """The routine as a Python function, with `context` for its `self`."""
    function: Callable[..., Any] = _new_builtin(_method(routine), context, None)
    return function


def address_of(routine: str) -> int:
    return _addresses()[routine]


@functools.cache
def pool_state() -> Any:
    return (ctypes.c_int64 * pool.STATE_WORDS).from_address(address_of(pool.STATE))


def _define_jobs(module: Any) -> None:
    """Gives 0 if a signal handler raised."""
    f = Routine(module, "foldry_jobs", 2)
    table, operands = f.args
    release_gil, most_words, count = (table[n] for n in range(3))
    words, cursor, thread_state = f.stack(most_words), f.stack(1), f.stack(1)
    least_slice = f.address_of(pool.STATE)[pool.LIMIT] * _TASKS_PER_THREAD
    cursor[0] = table.address(3)
    with f.when(release_gil):
        thread_state[0] = f.call("PyEval_SaveThread")
    with f.count(count):
        job = cursor[0]
        function, tasks, threads, wanted_slice, arity = (job[n] for n in range(_JOB_HEADER))
        with f.count(arity) as number:
            word = job.address(number * 2 + _JOB_HEADER)
            words[number] = word[0] + operands[word[1]]
        step = (wanted_slice < least_slice).where(least_slice, wanted_slice)
        with f.count((tasks + step - 1) // step) as turn:
            with f.when(turn.differs(0) & release_gil):
                f.call("PyEval_RestoreThread", thread_state[0])
                with f.when(f.call("PyErr_CheckSignals").low_half()):
                    f.give(0)
                thread_state[0] = f.call("PyEval_SaveThread")
            first = turn * step
            f.call(pool.RUN, function, words, first, (first + step).at_most(tasks), threads)
        cursor[0] = job.address(arity * 2 + _JOB_HEADER)
    with f.when(release_gil):
        f.call("PyEval_RestoreThread", thread_state[0])
    f.give(1)


def _define_run(module: Any) -> None:
    f = Routine(module, _RUN, 3)
    context, args, count = f.args
    fields = cpython.tuple_items(context)
    table, finish, allocators = fields[0], fields[1], fields.address(2)
    allocations = cpython.length(context) - 2
    operands = f.stack(count + allocations + 1).address(1)
    operands[-1] = 0  # for the words that name no argument
    made = f.call("PyList_New", allocations)

    def raise_unless(success: assembler.Word) -> None:
        with f.when(success.equals(0)):
            f.call("Py_DecRef", made)
            f.give(0)

    raise_unless(made)
    with f.count(allocations) as number:
        cpython.list_items(made)[number] = fresh = f.call("PyObject_CallNoArgs", allocators[number])
        raise_unless(fresh)
        operands[count + number] = fresh[cpython.PAYLOAD]
    with f.count(count) as number:
        cpython.store_bits(f, args[number], operands.address(number))
    raise_unless(f.call("foldry_jobs", cpython.bytes_content(table), operands))
    result = f.call("PyObject_CallOneArg", finish, made)
    f.call("Py_DecRef", made)
    f.give(result)


def _define_empty(module: Any) -> None:
    f = Routine(module, _EMPTY, 1)
    fields = cpython.tuple_items(f.args[0])
    table, kind, dtype = cpython.bytes_content(fields[0]), fields[1], fields[2]
    new, ndim, shape = table[0][cpython.NEW_FROM_DESCR], table[1], table.address(2)
    f.call("Py_IncRef", dtype)  # NumPy takes over this reference
    f.give(f.call(new, kind, dtype, ndim, shape, shape.address(ndim), 0, 0, 0))


def _define_only(module: Any) -> None:
    f = Routine(module, _ONLY, 2)
    table = cpython.bytes_content(cpython.tuple_items(f.args[0])[0])
    result = cpython.list_items(f.args[1][0])[0]
    f.call("Py_IncRef", result)
    f.give(f.call(table[0][cpython.ARRAY_RETURN], result))


def _assemble() -> bytes:
    module = assembler.new_module(loader.host_triple())
    for part in (pool, signatures, cuda_launch):
        part.define(module)
    for define in (_define_jobs, _define_run, _define_empty, _define_only):
        define(module)
    return loader.assemble(str(module))


@functools.cache
def _addresses() -> dict[str, int]:
    layout = (object.__basicsize__, tuple.__basicsize__, bytes.__basicsize__)
    code, _ = cache.fetch(cache.digest("runtime", loader.host_triple(), layout), _assemble)
    names = [_RUN, _EMPTY, _ONLY, signatures.CALL, signatures.SPELL, pool.STATE, cuda_launch.QUEUE]
    return dict(zip(names, loader.load(code, names), strict=True))


def _forget_workers() -> None:
    """A forked child has none, and the pool may have been in use by a thread that it lacks too."""
    if _addresses.cache_info().currsize:
        pool_state()[pool.LIMIT + 1 :] = [0] * (pool.STATE_WORDS - pool.LIMIT - 1)


os.register_at_fork(after_in_child=_forget_workers)

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _method(routine: str) -> int:
    """A PyMethodDef. It is never freed, since functions read theirs even as they are destroyed."""
    flags = cpython.METH_FASTCALL | cpython.METH_KEYWORDS
    method = (ctypes.c_uint64 * 8)(0, address_of(routine), flags, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))
    method[0] = name = ctypes.addressof(method) + 32
    ctypes.memmove(name, routine.encode(), len(routine))
    return ctypes.addressof(method)
