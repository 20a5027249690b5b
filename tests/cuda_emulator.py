"""Runs CUDA modules on the CPU: the product plans and launches, and this plays the driver."""

import ctypes
import dataclasses
import math
import re
import subprocess
from pathlib import Path

import numpy as np

from foldry import pipeline
from foldry.runtime import arrays
from foldry.runtime.cuda import Launcher
from foldry.runtime.plan import make_plan
from foldry.targets.cuda import build
from foldry.targets.cuda.scalars import PRELUDE
from foldry.targets.cuda.target import CudaTarget

HEADER = Path(__file__).parent / "cuda" / "emulator.h"
FAULTS = [None, "misaligned access", "access out of bounds", "divergent barrier"]


class EmulatorFault(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class SourceTarget(CudaTarget):
    """Its code is the CUDA source itself."""

    def build(self, name, kernel, facts, schedule):
        source, described = build.generate(name, kernel, facts, schedule)
        return dataclasses.replace(described, code=source.encode())


class Job:
    """A graph, planned for these inputs."""

    def __init__(self, graph, inputs, schedule=None):
        self.module = pipeline.lazy_module(graph, SourceTarget("sm_90"), schedule)
        self.inputs = [_as_device_array(x) for x in inputs] + list(graph.captured)
        layouts = [arrays.layout_of(x) for x in self.inputs]
        self.plan = make_plan(self.module.program, self.module.kernels, layouts)
        self.sources = [launch.binary.code.decode() for launch in self.plan.launches]

    def run(self, library, backwards=False):
        machine = _Machine(library, backwards)
        for x in self.inputs:
            if type(x) is arrays.DeviceArray:
                machine.register(x.owner)
        launcher = Launcher(self.module.program, self.plan, len(self.inputs), machine, machine)
        return launcher(*self.inputs)


def _as_device_array(x):
    x = arrays.adopt(x)
    if arrays.is_number(x):
        return x
    if not x.flags.aligned:  # no GPU library makes such an array
        x = x.copy()
    alignment = math.gcd(x.ctypes.data, arrays.DEVICE_ALIGNMENT)
    return arrays.DeviceArray(
        x.ctypes.data, arrays.layout_of(x)._replace(alignment=alignment), 0, x
    )


def compile_for_host(sources, folder):
    """All the kernels as one library, since starting the compiler costs more than any of them."""
    text = "".join(source.removeprefix(PRELUDE) for source in dict.fromkeys(sources))
    text = re.sub(
        r"__shared__ alignas\(\d+\) (.*? (\w+)\[\d+\];)", r"static \1 POISON_ONCE_A_BLOCK(\2)", text
    )
    text = re.sub(r"alignas\(\d+\) (.*? (\w+)\[\d+\];)", r"\1 POISON(\2);", text)
    for name, parameters in re.findall(r"(foldry_\w+)\((.*)\);", text):
        words = ", ".join(f"words[{n}]" for n in range(parameters.count("int64_t")))
        text += f'extern "C" void enter_{name}(const int64_t *words) {{ {name}({words}); }}\n'
    source, library = folder / "kernels.cpp", folder / "kernels.so"
    source.write_text(f'#include "{HEADER}"\n{text}')
    flags = ["-O0", "-w", "-ffp-contract=off", "-fno-gnu-unique", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True, timeout=600)
    return ctypes.CDLL(str(library))


class _Machine:
    """Both the driver and the array library."""

    def __init__(self, library, backwards):
        self.library, self.backwards, self.ranges = library, backwards, []

    def register(self, x):
        if x.size:
            self.ranges += np.lib.array_utils.byte_bounds(x)

    def allocator(self, layout):
        def allocate():
            poison = np.full(math.prod(layout.shape) * layout.dtype.itemsize + 16, 0x7F, np.uint8)
            x = np.ndarray(
                layout.shape, layout.dtype, poison, -poison.ctypes.data % 16, layout.strides
            )
            self.register(x)
            return x

        return allocate

    def address(self, x):
        return x.ctypes.data

    def stream(self):
        return 0

    def upload(self, address, source, nbytes, stream):
        ctypes.memmove(address, source, nbytes)

    def function(self, code, symbol):
        return getattr(self.library, f"enter_{symbol}")

    def launch(self, function, blocks, threads, stream, pointers):
        assert blocks > 0 and threads in (32, 64, 128, 256, 512, 1024)
        words = (ctypes.c_int64 * len(pointers))(
            *(ctypes.c_int64.from_address(p).value for p in pointers)
        )
        ranges = (ctypes.c_uint64 * (len(self.ranges) + 2))(*self.ranges)
        fault = self.library.launch(
            function, words, ctypes.c_long(blocks), threads, self.backwards, ranges
        )
        if fault:
            raise EmulatorFault(FAULTS[fault])
