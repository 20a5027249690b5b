"""Large stacks for kernels and for the compiler, since the caller's own may be tiny.

A kernel keeps resident rows and a strip's states in its frame, which may approach a megabyte. So
each thread that runs kernels maps a second stack for them, and unmaps it when it ends. Only the
pages that a kernel touches take memory.
"""

import concurrent.futures
import ctypes
import mmap
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from foldry.runtime.native.assembler import Routine, reserve

T = TypeVar("T")

CALL = "foldry_call_on_stack"
KERNEL_BYTES = 2**22
COMPILER_BYTES = 2**23  # what Linux gives a main thread, and so what LLVM expects

_STATE = "foldry_stacks"
_ONCE, _KEY, _HAS_KEY = range(3)  # a pthread_once_t, a pthread_key_t, and whether that is valid
_GUARD_BYTES = 2**16  # a whole number of pages on every machine
_PROT_NONE, _MAP_FAILED = 0, -1
_MAP_STACK = 0x20000  # which the mmap module lacks before Python 3.13

_libc = ctypes.CDLL(None)
_Attributes = ctypes.c_uint64 * 16  # room for a pthread_attr_t
_Start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def define(module: Any) -> None:
    reserve(module, _STATE, 3)
    for routine in (_unmap, _make_key, _map, _call):
        routine(module)


def _unmap(module: Any) -> None:
    f = Routine(module, "foldry_unmap_stack", 1)
    f.give(f.call("munmap", f.args[0], KERNEL_BYTES))


def _make_key(module: Any) -> None:
    f = Routine(module, "foldry_make_stack_key", 0)
    state = f.address_of(_STATE)
    error = f.call("pthread_key_create", state.address(_KEY), f.address_of("foldry_unmap_stack"))
    state[_HAS_KEY] = error.low_half().equals(0)
    f.give()


def _map(module: Any) -> None:
    """Gives this thread's new stack, or 0 if the system has none to give."""
    f = Routine(module, "foldry_map_stack", 0)
    state = f.address_of(_STATE)
    f.call("pthread_once", state.address(_ONCE), f.address_of("foldry_make_stack_key"))
    with f.when(state[_HAS_KEY].equals(0)):
        f.give(0)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_STACK
    stack = f.call("mmap", 0, KERNEL_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    with f.when(stack.equals(_MAP_FAILED)):
        f.give(0)
    f.call("mprotect", stack, _GUARD_BYTES, _PROT_NONE)
    f.call("pthread_setspecific", state[_KEY], stack)
    f.give(stack)


def _call(module: Any) -> None:
    """Runs a range of a kernel's tasks. Kernels never call one another, so one stack is enough."""
    f = Routine(module, CALL, 4)
    (kernel, *args), state, stack = f.args, f.address_of(_STATE), f.stack(1)
    stack[0] = 0
    with f.when(state[_HAS_KEY]):
        stack[0] = f.call("pthread_getspecific", state[_KEY])
    with f.when(stack[0].equals(0)):
        stack[0] = f.call("foldry_map_stack")
    with f.when(stack[0].equals(0)):
        f.give(f.call(kernel, *args))
    with f.on_stack(stack[0] + KERNEL_BYTES):
        f.call(kernel, *args)
    f.give()


def with_large_stack(work: Callable[[], T]) -> T:
    """Calls it here if this thread's stack is enough for LLVM, and else on a thread of its own."""
    if _stack_bytes() >= COMPILER_BYTES // 2:
        return work()
    outcome = concurrent.futures.Future[T]()

    def run(_: object) -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Python's own threads take their size from a setting of the whole process, which is the user's.
    attributes, thread, start = _Attributes(), ctypes.c_ulong(), _Start(run)
    _libc.pthread_attr_init(attributes)
    _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(COMPILER_BYTES))
    try:
        if error := _libc.pthread_create(ctypes.byref(thread), attributes, start, None):
            raise OSError(error, "cannot start a thread with enough stack to compile")
    finally:
        _libc.pthread_attr_destroy(attributes)
    _libc.pthread_join(thread, None)
    return outcome.result()


def _stack_bytes() -> int:
    """The size of this thread's stack, or 0 if the system does not say."""
    attributes, size = _Attributes(), ctypes.c_size_t()
    if _libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes) == 0:
        _libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        _libc.pthread_attr_destroy(attributes)
    return size.value
