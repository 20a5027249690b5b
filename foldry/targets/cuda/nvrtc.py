"""NVIDIA's run-time compiler. TVM's own wrapper round it turns on fast math and drops the log."""

from typing import Any, NamedTuple

from foldry.runtime.cuda.driver import bindings


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with each function's registers and spills


def compile(source: str, arch: str) -> Compiled:
    nvrtc = bindings("nvrtc")

    def checked(status: Any, *results: Any) -> Any:
        if status:
            raise RuntimeError(f"NVRTC failed with {status.name} for {arch}")
        return results[0] if results else None

    def fetch(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(checked(*get_size(program)))
        checked(*get(program, buffer))
        return bytes(buffer)

    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"foldry.cu", 0, [], []))
    try:
        options = [
            f"-arch={arch}".encode(),
            b"--ptxas-options=-v",
            b"--disable-warnings",
            b"--no-cache",
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC cannot compile for {arch}: {log.strip()}")
        return Compiled(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        checked(*nvrtc.nvrtcDestroyProgram(program))
