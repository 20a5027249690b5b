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
from foldry.runtime.cuda.device import Launcher
from foldry.runtime.cuda.launch import Driver
from foldry.runtime.plan import make_plan
from foldry.targets.cuda import build
from foldry.targets.cuda.scalars import PRELUDE
from foldry.targets.cuda.target import CudaTarget

HEADER = Path(__file__).with_name("emulator.h")
FAULTS = [None, "misaligned access", "access out of bounds", "divergent barrier", "bad launch"]
CALLERS_CONTEXT, DEVICE_CONTEXT = 11, 12


class EmulatorFault(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class SourceTarget(CudaTarget):
    """Its code is the CUDA source itself."""

    def build(self, name, kernel, specialisation, schedule):
        planned = self.passes(kernel, specialisation, schedule)
        source, described = build.generate(name, planned, specialisation.widths)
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
        launcher = Launcher(self.module.program, self.plan, self.inputs, machine, machine)
        results = launcher(*self.inputs)
        assert machine.contexts == [CALLERS_CONTEXT]
        return results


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


def _put(place, value):
    place[0] = value
    return 0


class _Machine:
    """Both the driver and the array library."""

    def __init__(self, library, backwards):
        self.library, self.backwards, self.ranges = library, backwards, []
        self.contexts, self.functions = [CALLERS_CONTEXT], []
        word, pointer = ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)
        launch = ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 9, ctypes.POINTER(word), word)
        self.callbacks = [
            ctypes.CFUNCTYPE(ctypes.c_int, pointer)(lambda to: _put(to, self.contexts[-1])),
            ctypes.CFUNCTYPE(ctypes.c_int, word)(lambda new: self.contexts.append(new) or 0),
            ctypes.CFUNCTYPE(ctypes.c_int, pointer)(lambda to: _put(to, self.contexts.pop())),
            launch(self.launch),
        ]
        addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in self.callbacks)
        self.for_native_code = Driver(*addresses, DEVICE_CONTEXT)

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
        return 7

    def upload(self, address, source, nbytes, stream):
        ctypes.memmove(address, source, nbytes)

    def function(self, code, symbol):
        arity = re.search(rf"{symbol}\((.*)\);", code.decode())[1].count("int64_t")
        self.functions.append((getattr(self.library, f"enter_{symbol}"), arity))
        return len(self.functions) - 1

    def launch(self, number, blocks, y, z, threads, ty, tz, shared, stream, pointers, extra):
        shaped = (y, z, ty, tz, shared, stream, extra) == (1, 1, 1, 1, 0, self.stream(), 0)
        sized = blocks > 0 and threads in (32, 64, 128, 256, 512, 1024)
        if not (shaped and sized and self.contexts[-1] == DEVICE_CONTEXT):
            return FAULTS.index("bad launch")
        function, arity = self.functions[number]
        words = (ctypes.c_int64 * arity)(
            *(ctypes.c_int64.from_address(p).value for p in pointers[:arity])
        )
        ranges = (ctypes.c_uint64 * (len(self.ranges) + 2))(*self.ranges)
        return self.library.launch(
            function, words, ctypes.c_long(blocks), threads, self.backwards, ranges
        )

    def launch_error(self, status):
        return EmulatorFault(FAULTS[status])
