"""Imports TVM without its side effects on the process.

Left alone, it imports torch wherever that is installed, and asks it for CUDA. That takes a second,
spoils fork, and fails if torch is broken. It also takes over SIGSEGV, which a JVM in the process
needs, and installs a hook for uncaught errors that ends every child process.
"""

import contextlib
import ctypes
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def switched_on(variable: str) -> Iterator[None]:
    """Sets one of TVM's environment variables for a while, unless the user has."""
    with contextlib.ExitStack() as stack:
        if variable not in os.environ:
            os.environ[variable] = "1"
            stack.callback(os.environ.pop, variable)
        yield


def import_tvm() -> Any:
    is_first = "tvm" not in sys.modules
    # The add-on that this disables asks for CUDA, and is needed only by a torch too old for foldry.
    with _handlers_kept(), _torch_hidden(), switched_on("TVM_FFI_DISABLE_TORCH_C_DLPACK"):
        import tvm
    if is_first and sys.modules["tvm_ffi"].core.torch is None:
        _accept_torch_later(sys.modules["tvm_ffi"])
    return tvm


@contextlib.contextmanager
def _handlers_kept() -> Iterator[None]:
    # The signal module cannot put back a handler that C installed, such as faulthandler's.
    sigaction, on_fault = ctypes.CDLL(None).sigaction, (ctypes.c_uint64 * 32)()
    sigaction(signal.SIGSEGV, None, on_fault)
    excepthook = sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = excepthook
        sigaction(signal.SIGSEGV, on_fault, None)


@contextlib.contextmanager
def _torch_hidden() -> Iterator[None]:
    """A torch that is already imported stays in sight."""
    finders, refusal = sys.meta_path, _TorchRefusal()
    sys.meta_path = [refusal, *finders]  # a copy, since other threads may be walking the list
    try:
        yield
    finally:
        finders[:] = [each for each in sys.meta_path if each is not refusal]
        sys.meta_path = finders


class _TorchRefusal:
    """An import finder that hides torch from the thread that made it, and from no other."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and threading.get_ident() == self.thread:
            raise ModuleNotFoundError("foldry keeps TVM from importing torch", name=name)


def _accept_torch_later(ffi: Any) -> None:
    """TVM has concluded that there is no torch, but the user may yet hand it torch's objects.

    One table is out of Python's reach: a `torch.dtype` must go through `tvm_ffi.convert` before it
    is an argument of a TVM function.
    """

    def convert_dtype(dtype: Any) -> Any:
        return ffi.dtype(str(dtype).removeprefix("torch."))

    def use_torch_stream(context: Any = None) -> Any:
        if not hasattr(ffi.stream, "TorchStreamContext"):
            importlib.reload(ffi.stream)
        return ffi.stream.use_torch_stream(context)

    ffi.core.torch = ffi._convert.torch = _TorchOnceImported()
    ffi.core._convert_torch_dtype_to_ffi_dtype = convert_dtype
    ffi.use_torch_stream = ffi.stream.use_torch_stream = use_torch_stream


class _TorchOnceImported:
    """Until then TVM only tests for instances of its classes, and nothing is one of `()`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules.get("torch"), name, ())
