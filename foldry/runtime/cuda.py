"""Runs a plan on a GPU: on the caller's stream, in the caller's memory, and without waiting."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldry import trees
from foldry.dtypes import UINT8
from foldry.runtime import arrays, cuda_driver, debug
from foldry.runtime.arrays import DEVICE_ALIGNMENT, DeviceArray
from foldry.runtime.cuda_arrays import Library, library_of
from foldry.runtime.plan import Launch, Layout, Plan
from foldry.runtime.program import Program

MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Gpu:
    """Any GPU of one architecture, as a module's device."""

    name: str

    def launcher(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[..., Any]:
        return self._launcher(program, plan, examples)

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        launcher, repeats = self._launcher(program, plan, examples), 8

        def work() -> None:
            for _ in range(repeats):
                launcher(*examples)

        return lambda: launcher.driver.seconds(work, launcher.library.stream()) / repeats

    def _launcher(self, program: Program, plan: Plan, examples: Sequence[Any]) -> "Launcher":
        first = _common_place(program, examples)
        driver = cuda_driver.device(first.device)
        # A cubin runs on later minor versions of its architecture, and on nothing else.
        wanted = self.name.removeprefix("cuda:")
        if wanted[:-1] != driver.arch[:-1] or wanted > driver.arch:
            raise RuntimeError(
                f"this module is for {self.name}, but the {driver.name} is {driver.arch}"
            )
        return Launcher(program, plan, len(examples), driver, library_of(first))


def device_named(name: str) -> Gpu:
    return Gpu(name)


def _common_place(program: Program, examples: Sequence[Any]) -> DeviceArray:
    """One of the arrays, which must all be on one GPU. Captured ones may be on the host."""
    interface, counter = program.interface, itertools.count()
    trees.unflatten(interface.arguments, counter)
    captured = range(next(counter), len(interface.inputs))
    names = itertools.chain((each.name for each in interface.inputs), itertools.repeat("out"))
    places: dict[str, tuple[str, Any]] = {}
    for number, (name, x) in enumerate(zip(names, examples, strict=False)):
        if type(x) is DeviceArray:
            places.setdefault(
                f"GPU {x.device} ({type(x.owner).__module__.partition('.')[0]})", (name, x)
            )
        elif not arrays.is_number(x) and number not in captured:
            places.setdefault("the CPU", (name, x))
    if len(places) > 1:
        listed = " and ".join(f"{name} is on {place}" for place, (name, _) in places.items())
        raise ValueError(f"all arrays must be on one device and of one library, but {listed}")
    if not places or "the CPU" in places:
        cuda_driver.device(0)  # raises if there is no GPU at all
        raise ValueError(
            "a CUDA module takes CuPy arrays or torch CUDA tensors, not arrays on the CPU"
        )
    ((_, first),) = places.values()
    assert type(first) is DeviceArray
    return first


class _Pass:
    """A function with its arguments laid out; a call patches in the addresses and the numbers."""

    def __init__(self, driver: cuda_driver.Device, launch: Launch, number: int) -> None:
        described = launch.binary.passes[number]
        self.function = driver.function(launch.binary.code, described.symbol)
        self.blocks, self.threads = launch.tasks[number], launch.weights[number]
        if self.blocks > MOST_BLOCKS:
            raise ValueError(
                f"a kernel can have {MOST_BLOCKS:,} blocks, and this needs {self.blocks:,}"
            )
        words = [launch.words[name] for name in described.words]
        self.values = (ctypes.c_int64 * len(words))(*(word.value for word in words))
        start = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * len(words))(*range(start, start + 8 * len(words), 8))
        self.patches = [(n, *word) for n, word in enumerate(words) if word.argument >= 0]


class Launcher:
    def __init__(
        self, program: Program, plan: Plan, given: int, driver: cuda_driver.Device, library: Library
    ) -> None:
        self.program, self.driver, self.library = program, driver, library
        given_outputs = given - len(program.interface.inputs)
        self.allocators = [library.allocator(layout) for layout in plan.allocations[given_outputs:]]
        self.launches = [
            (launch, [_Pass(driver, launch, n) for n in range(len(launch.tasks))])
            for launch in plan.launches
        ]
        self.timed = debug.enabled()
        self.lock = threading.Lock()  # the driver reads the patched arguments without the GIL

    def __call__(self, *given: Any) -> Any:
        stream, program = self.library.stream(), self.program
        uploads: list[Any] = []
        allocated = [allocate() for allocate in self.allocators]
        words = [
            x.address if type(x) is DeviceArray else self._word(x, stream, uploads) for x in given
        ]
        words += map(self.library.address, allocated)
        with self.lock:
            for launch, passes in self.launches:
                if self.timed:
                    seconds = self.driver.seconds(
                        functools.partial(self._run, passes, words, stream), stream
                    )
                    debug.report(program, launch, seconds)
                else:
                    self._run(passes, words, stream)
        count = len(program.outputs)
        for flag, failure in zip(allocated[count:], program.flags, strict=False):
            if flag:  # waits for the GPU, as only graphs that index with integer arrays need to
                raise failure.exception()
        return allocated[0] if count == 1 and allocated else allocated[:count]

    def _run(self, passes: list[_Pass], words: list[int], stream: int) -> None:
        for each in passes:
            for number, offset, argument in each.patches:
                each.values[number] = offset + words[argument]
            self.driver.launch(each.function, each.blocks, each.threads, stream, each.pointers)

    def _word(self, x: Any, stream: int, uploads: list[Any]) -> int:
        """The bits of a number, or the address of a copy of a captured host array."""
        if arrays.is_number(x):
            return int.from_bytes(np.asarray(x).tobytes(), "little", signed=True)
        low, high = np.lib.array_utils.byte_bounds(x)
        padding = (low - x.ctypes.data) % DEVICE_ALIGNMENT  # the plan takes element 0 to be aligned
        uploads.append(self.library.allocator(Layout((padding + high - low,), (1,), UINT8))())
        start = self.library.address(uploads[-1]) + padding
        if x.size:
            self.driver.upload(start, low, high - low, stream)
        return int(start + x.ctypes.data - low)
