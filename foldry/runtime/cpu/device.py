"""Runs a plan on the host."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.abi.program import Program
from foldry.runtime import debug, memory
from foldry.runtime.arrays import DeviceArray
from foldry.runtime.cpu import pool, threads
from foldry.runtime.native import calls, loader
from foldry.runtime.plan import Launch, Plan

# A thread pays for its hand-over from about 3 microseconds of work, or this many instructions.
WEIGHT_PER_THREAD = 20_000
# Some tenths of a second: a longer job is cut into slices, between which Ctrl-C takes effect.
WEIGHT_PER_SLICE = 2**30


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
    allocations = plan.allocations[len(program.outputs) if given_outputs else 0 :]
    allocators = [memory.allocator(*layout[:3]) for layout in allocations]
    finish = finisher(program, given_outputs)
    if not debug.enabled():
        return runner(plan.launches, allocators, finish)
    runners = [runner([launch], (), list) for launch in plan.launches]

    def timed(*args: Any) -> Any:
        made = [allocate() for allocate in allocators]
        for launch, run in zip(plan.launches, runners, strict=True):
            start = time.perf_counter()
            run(*args, *made)
            debug.report(program, launch, time.perf_counter() - start)
        return finish(made)

    return timed


def finisher(program: Program, given_outputs: bool) -> Callable[[list[Any]], Any]:
    """From a call's allocations to what it returns."""
    count = 0 if given_outputs else len(program.outputs)
    if count == 1 and not program.flags:
        return calls.only_result()

    def finish(made: list[Any]) -> Any:
        for flag, failure in zip(made[count:], program.flags, strict=False):
            if flag:
                raise failure.exception()
        results = [x if x.ndim else x[()] for x in made[:count]]
        return results[0] if count == 1 else results

    return finish


def runner(
    launches: Sequence[Launch],
    allocators: Sequence[Callable[[], Any]],
    finish: Callable[[list[Any]], Any],
) -> Callable[..., Any]:
    """A function that allocates, runs the launches in turn, and returns `finish` of the former."""
    jobs = []
    for launch in launches:
        passes = launch.binary.passes
        functions = loader.load(launch.binary.code, [each.symbol for each in passes])
        for each, function, tasks, weight in zip(
            passes, functions, launch.tasks, launch.weights, strict=True
        ):
            busy = min(tasks, weight // WEIGHT_PER_THREAD, pool.MOST_THREADS)
            in_a_slice = max(tasks // (weight // WEIGHT_PER_SLICE + 1), 1)
            words = [launch.words[name] for name in each.words]
            jobs.append(calls.Job(function, tasks, busy, in_a_slice, words))
    long = sum(sum(launch.weights) for launch in launches) >= 2 * WEIGHT_PER_THREAD
    if long:
        threads.get_num_threads()  # settles the default
    return calls.runner(jobs, long, allocators, finish)
