"""The calls that foldry makes to the CUDA driver, each with its return code checked."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from foldry.runtime.cuda.launch import Driver

_API_VERSION = 13000


@functools.cache
def bindings(part: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{part}")
    except ImportError as error:
        raise ImportError("the CUDA target needs foldry's `cuda` extra") from error


def call(function: str, *args: Any) -> Any:
    status, *results = getattr(bindings("driver"), function)(*args)
    if status:
        raise _error(function, status)
    return results[0] if results else None


def _error(function: str, status: int) -> Exception:
    names = {int(known): known.name for known in bindings("driver").CUresult}
    name = names.get(status, f"error {status}")  # the driver may be newer than the bindings
    kind = MemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
    return kind(f"{function} failed with {name}")


@functools.cache
def count() -> int:
    """The GPUs that can be used: none if there is no driver."""
    try:
        call("cuInit", 0)
    except RuntimeError:  # which is also what the bindings raise when they find no libcuda
        return 0
    return int(call("cuDeviceGetCount"))


class Device:
    """One GPU, in the primary context that torch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        self._handle = call("cuDeviceGet", ordinal)
        self._modules: dict[bytes, Any] = {}
        self.name: str = call("cuDeviceGetName", 256, self._handle).split(b"\0")[0].decode()
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.arch = f"sm_{major}{minor}"

    @property
    def bandwidth(self) -> float:
        """In bytes a second: two transfers a clock, which is given in kHz."""
        bus_bytes = self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        return 2e3 * self._attribute("MEMORY_CLOCK_RATE") * bus_bytes

    def _attribute(self, name: str) -> int:
        attribute = getattr(bindings("driver").CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))

    @functools.cached_property
    def _context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self._handle)

    def _within(self, function: str, *args: Any) -> Any:
        """Leaves the calling thread's current device as it was."""
        if call("cuCtxGetCurrent") == self._context:
            return call(function, *args)
        call("cuCtxPushCurrent", self._context)
        try:
            return call(function, *args)
        finally:
            call("cuCtxPopCurrent")

    def function(self, cubin: bytes, symbol: str) -> int:
        if cubin not in self._modules:
            self._modules[cubin] = self._within("cuModuleLoadData", cubin)
        return int(self._within("cuModuleGetFunction", self._modules[cubin], symbol.encode()))

    @functools.cached_property
    def for_native_code(self) -> Driver:
        """With flags of 0, stream 0 is the legacy default stream, as it is to torch and CuPy."""
        names = (name.encode() for name in Driver._fields[:-1])
        functions = (call("cuGetProcAddress", name, _API_VERSION, 0) for name in names)
        return Driver._make([*functions, int(self._context)])

    def launch_error(self, status: int) -> Exception:
        return _error("cuLaunchKernel", status)

    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        self._within("cuMemcpyHtoDAsync", address, source, nbytes, stream)

    def seconds(self, work: Callable[[], object], stream: int) -> float:
        start, stop = (self._within("cuEventCreate", 0) for _ in range(2))
        try:
            self._within("cuEventRecord", start, stream)
            work()
            self._within("cuEventRecord", stop, stream)
            call("cuEventSynchronize", stop)
            return float(call("cuEventElapsedTime", start, stop)) / 1e3
        finally:
            for event in (start, stop):
                call("cuEventDestroy", event)


@functools.cache
def device(ordinal: int) -> Device:
    if ordinal >= count():
        raise RuntimeError("no NVIDIA GPU is available: found no driver, or no device")
    return Device(ordinal)
