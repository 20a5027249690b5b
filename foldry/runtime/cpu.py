"""Runs a plan on the host."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldry.runtime import debug, loader, memory, native, threads
from foldry.runtime.arrays import DeviceArray
from foldry.runtime.plan import Launch, Plan
from foldry.runtime.program import Program

# A thread pays for its hand-over from about 3 microseconds of work, which is this many instructions.
WEIGHT_PER_THREAD = 20_000


@dataclass(frozen=True)
class Host:
    """The CPU as a module's device."""

    name: str
    triple: str
    features: frozenset[str]

    def launcher(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[..., Any]:
        if any(type(x) is DeviceArray for x in examples):
            raise ValueError(f"this module is for {self.name}, but was given an array on a GPU")
        if lacking := self.lacking():
            raise RuntimeError(f"this CPU cannot run code for {self.name}: it lacks {lacking}")
        return _launcher(program, plan, len(examples) > len(program.interface.inputs))

    def lacking(self) -> str:
        """What the code needs and this machine does not have, if anything."""
        architecture = self.triple.partition("-")[0]
        if not loader.host_triple().startswith(architecture):
            return architecture
        return ", ".join(sorted(self.features - loader.host_features()))


def _launcher(program: Program, plan: Plan, given_outputs: bool) -> Callable[..., Any]:
    run = _timed(program, plan.launches) if debug.enabled() else _runner(plan.launches)
    count = len(program.outputs)
    allocators = [memory.allocator(*layout[:3]) for layout in plan.allocations]
    if given_outputs:
        allocators = allocators[count:]
    if any(x.by_value and x.spec.dtype == np.int64 for x in program.interface.inputs):
        run = _with_machine_integers(run)

    if count == 1 and not program.flags and not given_outputs:
        return _single_result(run, *allocators, scalar=not plan.allocations[0].shape)

    def call(*inputs: Any) -> list[Any]:
        arrays = [*inputs, *(allocate() for allocate in allocators)]
        run(*arrays)
        results = arrays[len(program.interface.inputs) :]
        for flag, failure in zip(results[count:], program.flags, strict=False):
            if flag:
                raise failure.exception()
        return [x if x.ndim else x[()] for x in results[:count]]

    return (lambda *inputs: call(*inputs)[0]) if count == 1 else call


def _single_result(
    run: Callable[..., Any],
    allocate: Callable[[], Any],
    allocate_workspace: Callable[[], Any] | None = None,
    *,
    scalar: bool,
) -> Callable[..., Any]:
    """The common case, where a list and a loop would double the cost of a small call."""

    def call(*inputs: Any) -> Any:
        result = allocate()
        run(*inputs, result, allocate_workspace and allocate_workspace())
        return result[()] if scalar else result

    return call


def _with_machine_integers(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: run(*(np.int64(x) if type(x) is int else x for x in args))


def _runner(launches: Sequence[Launch]) -> Callable[..., Any]:
    jobs = []
    for launch in launches:
        passes = launch.binary.passes
        functions = loader.load(launch.binary.code, [each.symbol for each in passes])
        for each, function, tasks, weight in zip(
            passes, functions, launch.tasks, launch.weights, strict=True
        ):
            words = [launch.words[name] for name in each.words]
            jobs.append(native.Job(function, tasks, min(tasks, weight // WEIGHT_PER_THREAD), words))
    long = sum(sum(launch.weights) for launch in launches) >= 2 * WEIGHT_PER_THREAD
    if long:
        threads.get_num_threads()  # settles the default
    return native.runner(jobs, release_gil=long)


def _timed(program: Program, launches: Sequence[Launch]) -> Callable[..., None]:
    runners = [_runner([launch]) for launch in launches]

    def run(*args: Any) -> None:
        for launch, runner in zip(launches, runners, strict=True):
            start = time.perf_counter()
            runner(*args)
            debug.report(program, launch, time.perf_counter() - start)

    return run
