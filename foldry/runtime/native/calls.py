"""The way from Python into kernels: built-in functions that read NumPy's array structs directly.

Through ctypes or DLPack the arguments of a small call would cost several times its work. So
ctypes is only the way for an interpreter or a NumPy whose objects are not laid out as expected.
"""

import array
import ctypes
import functools
import itertools
import os
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from foldry.core.dtypes import DType
from foldry.runtime import cache
from foldry.runtime.cpu import pool
from foldry.runtime.cuda import launch as cuda_launch
from foldry.runtime.native import assembler, cpython, loader, signatures
from foldry.runtime.native.assembler import Routine

_JOBS, _RUN, _ONLY = "foldry_jobs", "foldry_run", "foldry_only"
_EMPTY, _VIEW = "foldry_empty", "foldry_view"
_STACK_WORDS = 1024  # a call that needs more keeps them on the heap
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


_RELEASE_GIL, _MOST_WORDS, _JOB_COUNT, _FIRST_JOB = range(4)  # the places in a table of jobs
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
    if cpython.layouts_hold():
        return builtin(_RUN, (pack(table), finish, *allocators))
    packed, most_words = pack(table), table[_MOST_WORDS]
    run_jobs = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(address_of(_JOBS))

    def run(*args: Any) -> Any:
        made = [allocate() for allocate in allocators]
        operands = (ctypes.c_uint64 * (1 + len(args) + len(made)))(0, *map(_bits, [*args, *made]))
        run_jobs(packed, ctypes.byref(operands, 8), (ctypes.c_uint64 * most_words)())
        return finish(made)

    return run


def _bits(x: Any) -> int:
    """What `cpython.store_bits` writes down."""
    if isinstance(x, np.ndarray):
        return x.ctypes.data
    return x if isinstance(x, int) else int.from_bytes(np.asarray(x).tobytes(), "little")


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Callable[[], Any]:
    """`numpy.empty` for one dense layout, without the parsing of its arguments."""
    if not cpython.layouts_hold():
        return lambda: np.ndarray(shape, dtype, strides=strides)
    return builtin(_EMPTY, _array_context(shape, strides, dtype))


def viewer(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Callable[[int, Any], Any]:
    """A function from an address, and the owner of the memory there, to an array of this layout."""
    if cpython.layouts_hold():
        return builtin(_VIEW, _array_context(shape, strides, dtype))
    layout = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"V{dtype.itemsize}"}

    def view(address: int, owner: Any) -> Any:
        if not address:  # NumPy takes no null pointer, even for an empty array
            return np.empty(shape, dtype)
        interface = layout | {"data": (address, False), "version": 3}
        exporter = types.SimpleNamespace(__array_interface__=interface, owner=owner)
        return np.asarray(exporter).view(dtype)

    return view


def _array_context(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> tuple[Any, ...]:
    return pack([cpython.numpy_table(), len(shape), *shape, *strides]), np.ndarray, dtype


@functools.cache
def only_result() -> Callable[[list[Any]], Any]:
    """A `finish` that gives the first allocation, as a NumPy scalar if it has no axes."""
    if not cpython.layouts_hold():
        return lambda made: made[0] if made[0].ndim else made[0][()]
    return builtin(_ONLY, (pack([cpython.numpy_table()]),))


def pack(words: Iterable[int]) -> bytes:
    return array.array("q", words).tobytes()


def builtin(routine: str, context: tuple[Any, ...]) -> Callable[..., Any]:
    """The routine as a Python function, with `context` for its `self`. The layouts must hold."""
    function: Callable[..., Any] = _new_builtin(_method(routine), context, None)
    return function


def address_of(routine: str) -> int:
    return _addresses()[routine]


@functools.cache
def pool_state() -> Any:
    return (ctypes.c_int64 * pool.STATE_WORDS).from_address(address_of(pool.STATE))


def _define_jobs(module: Any) -> None:
    """Gives 0 if a signal handler raised. `words` is room for those of any one job."""
    f = Routine(module, _JOBS, 3)
    table, operands, words = f.args
    release_gil, count = table[_RELEASE_GIL], table[_JOB_COUNT]
    cursor, thread_state = f.stack(1), f.stack(1)
    least_slice = f.address_of(pool.STATE)[pool.LIMIT] * _TASKS_PER_THREAD
    cursor[0] = table.address(_FIRST_JOB)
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
    table, finish, allocators = cpython.bytes_content(fields[0]), fields[1], fields.address(2)
    allocations = cpython.length(context) - 2
    needed, heap = count + allocations + table[_MOST_WORDS] + 1, f.stack(1)
    stack, heap[0] = f.stack(needed.at_most(_STACK_WORDS)), 0
    made = f.call("PyList_New", allocations)

    def leave(result: assembler.Operand) -> None:
        f.call("Py_DecRef", made)
        with f.when(heap[0]):
            f.call("Py_DecRef", heap[0])
        f.give(result)

    def raise_unless(success: assembler.Word) -> None:
        with f.when(success.equals(0)):
            leave(0)

    raise_unless(made)
    with f.when(needed > _STACK_WORDS):
        heap[0] = f.call("PyBytes_FromStringAndSize", 0, needed * 8)
        raise_unless(heap[0])
    operands = heap[0].where(cpython.bytes_content(heap[0]), stack).address(1)
    operands[-1] = 0  # for the words that name no argument
    with f.count(allocations) as number:
        cpython.list_items(made)[number] = fresh = f.call("PyObject_CallNoArgs", allocators[number])
        raise_unless(fresh)
        operands[count + number] = fresh[cpython.PAYLOAD]
    with f.count(count) as number:
        cpython.store_bits(f, args[number], operands.address(number))
    raise_unless(f.call(_JOBS, table, operands, operands.address(count + allocations)))
    leave(f.call("PyObject_CallOneArg", finish, made))


def _new_array(f: Routine, data: assembler.Operand, flags: int) -> assembler.Word:
    """For a routine whose `self` is an `_array_context`."""
    fields = cpython.tuple_items(f.args[0])
    table, kind, dtype = cpython.bytes_content(fields[0]), fields[1], fields[2]
    new, ndim, shape = _numpy_function(f, cpython.NEW_FROM_DESCR), table[1], table.address(2)
    f.call("Py_IncRef", dtype)  # NumPy takes over this reference
    return f.call(new, kind, dtype, ndim, shape, shape.address(ndim), data, flags, 0)


def _numpy_function(f: Routine, place: int) -> assembler.Word:
    """For a routine whose `self` starts with bytes that start with the table's address."""
    return cpython.bytes_content(cpython.tuple_items(f.args[0])[0])[0][place]


def _define_empty(module: Any) -> None:
    f = Routine(module, _EMPTY, 1)
    f.give(_new_array(f, data=0, flags=0))


def _define_view(module: Any) -> None:
    f = Routine(module, _VIEW, 2)
    address, owner = f.args[1][0], f.args[1][1]
    view = _new_array(f, f.call("PyLong_AsVoidPtr", address), cpython.WRITEABLE)
    with f.when(view):
        f.call("Py_IncRef", owner)  # NumPy takes over this one too
        f.call(_numpy_function(f, cpython.SET_BASE), view, owner)
    f.give(view)


def _define_only(module: Any) -> None:
    f = Routine(module, _ONLY, 2)
    result = cpython.list_items(f.args[1][0])[0]
    f.call("Py_IncRef", result)
    f.give(f.call(_numpy_function(f, cpython.ARRAY_RETURN), result))


def _assemble() -> bytes:
    module = assembler.new_module(loader.host_triple())
    for part in (pool, signatures, cuda_launch):
        part.define(module)
    for define in (_define_jobs, _define_run, _define_empty, _define_view, _define_only):
        define(module)
    return loader.assemble(str(module))


@functools.cache
def _addresses() -> dict[str, int]:
    name = cache.digest("runtime", loader.host_triple(), cpython.assumptions())
    code, _ = cache.fetch(name, _assemble)
    names = [_JOBS, _RUN, _EMPTY, _VIEW, _ONLY]
    names += [signatures.CALL, signatures.ENCODE, pool.STATE, cuda_launch.QUEUE]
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
