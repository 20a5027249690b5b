"""Runs a plan on a GPU: on the caller's stream, in the caller's memory, and without waiting."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldry.abi.program import Program
from foldry.core import trees
from foldry.core.dtypes import INT64, UINT8
from foldry.runtime import arrays, debug
from foldry.runtime.arrays import DEVICE_ALIGNMENT, DeviceArray
from foldry.runtime.cuda import driver as cuda_driver
from foldry.runtime.cuda import launch as cuda_launch
from foldry.runtime.cuda.libraries import Library, library_of
from foldry.runtime.native import calls
from foldry.runtime.native.calls import Word
from foldry.runtime.plan import Launch, Layout, Plan

MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Gpu:
    """Any GPU of one architecture, as a module's device."""

    name: str

    def launcher(self, program: Program, plan: Plan, examples: Sequence[Any]) -> "Launcher":
        first = _common_place(program, examples)
        driver = cuda_driver.device(first.device)
        # A cubin runs on later minor versions of its architecture, and on nothing else.
        wanted = self.name.removeprefix("cuda:")
        if wanted[:-1] != driver.arch[:-1] or wanted > driver.arch:
            raise RuntimeError(
                f"this module is for {self.name}, but the {driver.name} is {driver.arch}"
            )
        return Launcher(program, plan, examples, driver, library_of(first))

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        launcher, repeats = self.launcher(program, plan, examples), 8

        def work() -> None:
            for _ in range(repeats):
                launcher(*examples)

        return lambda: launcher.driver.seconds(work, launcher.library.stream()) / repeats


def device_named(name: str) -> Gpu:
    return Gpu(name)


def _common_place(program: Program, examples: Sequence[Any]) -> DeviceArray:
    """One of the arrays, which must all be on one GPU. Captured ones may be on the host."""
    interface, counter = program.interface, itertools.count()
    trees.unflatten(interface.arguments, counter)  # counts the inputs that the caller gives
    captured = range(next(counter), len(interface.inputs))
    names = itertools.chain((each.name for each in interface.inputs), itertools.repeat("out"))
    places: dict[str, tuple[str, Any]] = {}
    for number, (name, x) in enumerate(zip(names, examples, strict=False)):
        if type(x) is DeviceArray:
            library = "torch" if arrays.is_tensor(x.owner) else "cupy"
            places.setdefault(f"GPU {x.device} ({library})", (name, x))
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


def _queuer(
    driver: cuda_driver.Device, launches: Sequence[Launch], count: int
) -> Callable[..., Any]:
    """A function from a call's `count` words and then its stream to the driver's status."""
    jobs: list[calls.Job] = []
    for launch in launches:
        for each, blocks, threads in zip(
            launch.binary.passes, launch.tasks, launch.weights, strict=True
        ):
            if blocks > MOST_BLOCKS:
                raise ValueError(
                    f"a kernel can have {MOST_BLOCKS:,} blocks, and this needs {blocks:,}"
                )
            header = cuda_launch.Header(
                function=Word(driver.function(launch.binary.code, each.symbol)),
                blocks=Word(blocks),
                threads=Word(threads),
                stream=Word(0, argument=count),
                status=Word(0, argument=count + 1),
                arity=Word(len(each.words)),
            )
            own = (launch.words[name] for name in each.words)
            words = [*map(Word, driver.for_native_code), *header, *own]
            queue = calls.address_of(cuda_launch.QUEUE)
            jobs.append(calls.Job(queue, tasks=1, threads=1, slice=1, words=words))
    new_status = np.zeros((), INT64).copy
    # Without the GIL, since the driver waits when its queue is full.
    return calls.runner(jobs, True, [new_status], calls.only_result())


class Launcher:
    """Allocates and queues one plan. With FOLDRY_DEBUG it waits for each kernel, to time it."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        examples: Sequence[Any],
        driver: cuda_driver.Device,
        library: Library,
    ) -> None:
        self.program, self.driver, self.library = program, driver, library
        given_outputs = len(examples) - len(program.interface.inputs)
        self.allocators = [library.allocator(layout) for layout in plan.allocations[given_outputs:]]
        self.from_host = [n for n, x in enumerate(examples) if type(x) is np.ndarray]
        words = len(examples) + len(self.allocators)
        self.queue = _queuer(driver, plan.launches, words)
        timed = plan.launches if debug.enabled() else []
        self.timed = [(launch, _queuer(driver, [launch], words)) for launch in timed]

    def __call__(self, *given: Any) -> Any:
        library, program = self.library, self.program
        stream = library.stream()
        allocated = [allocate() for allocate in self.allocators]
        words = [x.address if type(x) is DeviceArray else x for x in given]
        uploads: list[Any] = []  # alive until the kernels are queued
        for number in self.from_host:
            words[number] = self._upload(given[number], stream, uploads)
        words += [*map(library.address, allocated), stream]
        for launch, queue in self.timed:
            work = functools.partial(self._run, queue, words)
            debug.report(program, launch, self.driver.seconds(work, stream))
        if not self.timed:
            self._run(self.queue, words)
        count = len(program.outputs)
        for number, failure in enumerate(program.flags, count):
            if allocated[number]:  # waits for the GPU, as only indexing by integer arrays must
                raise failure.exception()
        return allocated[0] if count == 1 and allocated else allocated[:count]

    def _run(self, queue: Callable[..., Any], words: list[Any]) -> None:
        if status := queue(*words):
            raise self.driver.launch_error(int(status))

    def _upload(self, x: Any, stream: int, uploads: list[Any]) -> int:
        """The address of a copy of a captured host array."""
        low, high = np.lib.array_utils.byte_bounds(x)
        padding = (low - x.ctypes.data) % DEVICE_ALIGNMENT  # the plan takes element 0 to be aligned
        uploads.append(self.library.allocator(Layout((padding + high - low,), (1,), UINT8))())
        start = self.library.address(uploads[-1]) + padding
        if x.size:
            self.driver.upload(start, low, high - low, stream)
        return int(start + x.ctypes.data - low)
