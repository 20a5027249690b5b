"""The way from Python into kernels: built-in functions that read NumPy's array structs directly.

Through ctypes or DLPack the arguments of a small call would cost several times its work.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from foldry.runtime import assembler, cache, loader, pool
from foldry.runtime.assembler import Routine

# In words from the start of an object. An array's data pointer, a float's value and a NumPy
# scalar's value all come first after the header (ndarraytypes.h, floatobject.h, arrayscalars.h).
_PAYLOAD = object.__basicsize__ // 8
_TYPE = _PAYLOAD - 1
_NDIM, _SHAPE, _STRIDES, _, _DTYPE = range(_PAYLOAD + 1, _PAYLOAD + 6)
_METH_FASTCALL = 0x80


class Word(NamedTuple):
    """`value`, plus the address (or the bits) of the call's argument of that number."""

    value: int
    argument: int = -1


class Job(NamedTuple):
    function: int
    tasks: int
    threads: int  # the most that it can keep busy
    words: Sequence[Word]


def runner(jobs: Sequence[Job], release_gil: bool) -> Callable[..., Any]:
    """A function that runs the jobs in turn on its arguments, which it does not check."""
    table = [release_gil, max((len(job.words) for job in jobs), default=0), len(jobs)]
    for function, tasks, threads, words in jobs:
        table += [function, tasks, threads, len(words), *(n for word in words for n in word)]
    return _builtin("foldry_run", table, keep=None)


def matcher(examples: Sequence[Any], by_type: Sequence[bool]) -> Callable[..., bool]:
    """A test of whether arguments are like these: arrays in layout, others in type or identity."""
    table, keep = [len(examples)], []
    for example, only_type in zip(examples, by_type, strict=True):
        if type(example) is np.ndarray:
            keep.append(example.dtype)
            axes = (n for axis in zip(example.shape, example.strides, strict=True) for n in axis)
            table += [0, id(np.ndarray), id(example.dtype), example.ndim, *axes]
        else:
            keep.append(type(example) if only_type else example)
            table += [0 if only_type else id(example), id(type(example)), 0, 0]
    return _builtin("foldry_matches", table, keep)


def pool_state() -> Any:
    return (ctypes.c_int64 * pool.STATE_WORDS).from_address(_addresses()[pool.STATE])


def _define_run(module: Any) -> None:
    f = Routine(module, "foldry_run", 3)
    table, args = f.args[0][_PAYLOAD], f.args[1]
    words, cursor, thread_state = f.stack(table[1]), f.stack(1), f.stack(1)
    cursor[0] = table.address(3)
    with f.when(table[0]):
        thread_state[0] = f.call("PyEval_SaveThread")
    with f.count(table[2]):
        job = cursor[0]
        with f.count(job[3]) as number:
            word = job.address(number * 2 + 4)
            words[number] = word[0]
            with f.when(word[1] > -1):
                words[number] = word[0] + args[word[1]][_PAYLOAD]
        f.call(pool.RUN, job[0], words, job[1], job[2])
        cursor[0] = job.address(job[3] * 2 + 4)
    with f.when(table[0]):
        f.call("PyEval_RestoreThread", thread_state[0])
    f.give(f.call("PyBool_FromLong", 1))


def _define_matches(module: Any) -> None:
    f = Routine(module, "foldry_matches", 3)
    table, args, count = f.args[0][_PAYLOAD], f.args[1], f.args[2]

    def refuse_if(condition: assembler.Word) -> None:
        with f.when(condition):
            f.give(f.call("PyBool_FromLong", 0))

    cursor = f.stack(1)
    cursor[0] = table.address(1)
    refuse_if(count.differs(table[0]))
    with f.count(count) as number:
        arg, expected = args[number], cursor[0]
        identity, kind, dtype, ndim = (expected[n] for n in range(4))
        refuse_if(arg[_TYPE].differs(kind) | (identity.differs(0) & identity.differs(arg)))
        with f.when(dtype):
            refuse_if(arg[_DTYPE].differs(dtype) | arg[_NDIM].low_half().differs(ndim))
            with f.count(ndim) as axis:
                size, stride = expected[axis * 2 + 4], expected[axis * 2 + 5]
                refuse_if(arg[_SHAPE][axis].differs(size) | arg[_STRIDES][axis].differs(stride))
        cursor[0] = expected.address(ndim * 2 + 4)
    f.give(f.call("PyBool_FromLong", 1))


def _assemble() -> bytes:
    module = assembler.new_module(loader.host_triple())
    for define in (pool.define, _define_run, _define_matches):
        define(module)
    return loader.assemble(str(module))


@functools.cache
def _addresses() -> dict[str, int]:
    code, _ = cache.fetch(cache.digest("runtime", loader.host_triple(), _PAYLOAD), _assemble)
    names = ["foldry_run", "foldry_matches", pool.STATE]
    return dict(zip(names, loader.load(code, names), strict=True))


def _forget_workers() -> None:
    """A forked child has none, and the pool may have been in use by a thread that it lacks too."""
    if _addresses.cache_info().currsize:
        state = pool_state()
        state[pool.LIMIT + 1 :] = [0] * (pool.STATE_WORDS - pool.LIMIT - 1)


os.register_at_fork(after_in_child=_forget_workers)

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _method(routine: str) -> int:
    """A PyMethodDef. It is never freed, because functions read theirs even as they are destroyed."""
    method = (ctypes.c_uint64 * 8)(0, _addresses()[routine], _METH_FASTCALL, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))
    method[0] = name = ctypes.addressof(method) + 32
    ctypes.memmove(name, routine.encode(), len(routine))
    return ctypes.addressof(method)


def _builtin(routine: str, table: list[int], keep: object) -> Callable[..., Any]:
    """The table is the function's `self`. Its module slot keeps alive what the table points to."""
    function: Callable[..., Any] = _new_builtin(_method(routine), np.array(table, np.int64), keep)
    return function
