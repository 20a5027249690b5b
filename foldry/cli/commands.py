"""What each subcommand does. The docstrings are their help."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from foldry import picture, pipeline
from foldry.cli import inputs, sources
from foldry.compiler.graph import Graph
from foldry.export.c import export_c
from foldry.runtime import arrays, cache, files, saving
from foldry.runtime.module import Module
from foldry.schedules import records
from foldry.targets.cpu import timing
from foldry.targets.names import resolve
from foldry.tuning import checking, tuner


def compile_(options: Namespace) -> None:
    """Save a module that runs without the compiler, or export an object file for C."""
    graph = _traced(options, _given(options)).graph
    _write(options, graph, pipeline.lazy_module(graph, resolve(options.target or "cpu")))


def run(options: Namespace) -> None:
    """Run a module on .npy files."""
    given = _given(options)
    module, _ = _module(options, given)
    paths, count = options.output or [], len(module.program.outputs)
    _protect_source(options, paths)
    together = len(paths) == 1 and paths[0].suffix == ".npz"
    if paths and not together and (len(paths) != count or len(set(paths)) != count):
        raise ValueError(f"there are {count} results: give a different -o for each, or one .npz")
    flat = inputs.placed(inputs.values(module.passed_inputs, given), module.target)
    results = checking.flat_results(_call(module, flat))
    if together:
        with files.replacing(paths[0]) as file:
            np.savez(file, *results)
    elif paths:
        for path, result in zip(paths, results, strict=True):
            with files.replacing(path) as file:
                np.save(file, result)
    else:
        print(*results, sep="\n")


def tune(options: Namespace) -> None:
    """Search for faster schedules, and record them for later calls on this machine."""
    given = _given(options)
    graph = _traced(options, given).graph
    expected = graph.interface.passed(len(graph.captured))
    flat = inputs.values(expected, given, dict(options.size))
    args, kwargs = inputs.as_traced(graph.interface, inputs.placed(flat, options.target))
    module = tuner.tune(graph, *args, target=options.target, seconds=options.seconds, **kwargs)
    print(module.tuning.table())
    if options.output:
        _write(options, graph, module)
    if options.plot:
        _save_figure(module.tuning.plot(), options.plot)


def explain(options: Namespace) -> None:
    """Show what fuses, what does not and why, and each kernel's schedule."""
    module, _ = _module(options, _given(options))
    pipeline.plan_typical_call(module)
    print(module.explain())
    if options.code:
        print(*(kernel.source for kernel in module.kernels), sep="\n")
    if options.picture:
        _save_figure(picture.draw(module), options.picture)


def bench(options: Namespace) -> None:
    """Time a module beside NumPy."""
    given = _given(options)
    module, in_numpy = _module(options, given)
    flat = inputs.values(module.passed_inputs, given, dict(options.size))
    placed = inputs.placed(flat, module.target)
    results = checking.flat_results(_call(module, placed))
    examples = [arrays.adopt(x) for x in (*placed, *module.captured)]
    timer = resolve(module.target).timer(module.program, module.plan(examples), examples)
    seconds = {f"foldry, {module.target}": _median(timer, options.seconds)}
    if in_numpy is not None:
        args, kwargs = inputs.as_traced(module.program.interface, flat)
        with np.errstate(all="ignore"):
            timer = timing.timer(lambda: in_numpy(*args, **kwargs))
            seconds["NumPy"] = _median(timer, options.seconds)
    nbytes = sum(np.asarray(x).nbytes for x in (*flat, *module.captured, *results))
    ours = next(iter(seconds.values()))
    rows = [(name, t * 1e6, nbytes / t / 1e9, t / ours) for name, t in seconds.items()]
    print(tabulate(rows, ("", "us", "GB/s", "relative time"), floatfmt=".2f"))
    if in_numpy is None:
        print("A saved module has no NumPy form: give its model or function to compare the two.")


def cache_(options: Namespace) -> None:
    """Show or empty the cache of compiled kernels and tuning records."""
    if options.action == "clear":
        cache.evict(0)
        for path in records.paths() if options.tuning else ():
            path.unlink(missing_ok=True)
    info = cache.cache_info()
    print(f"folder: {cache.home()}")
    print(f"kernels: {info.entries} ({info.bytes / 1e6:.1f} MB)")
    print(f"tuning records: {len(records.paths())}")


def _given(options: Namespace) -> list[Any]:
    return list(map(inputs.read, options.inputs))


def _protect_source(options: Namespace, outputs: Sequence[Path]) -> None:
    for path in outputs:
        if path.exists() and path.samefile(sources.path_of(options.source)):
            raise ValueError(f"the output would overwrite the source, {path}")


def _traced(options: Namespace, given: list[Any]) -> sources.Traced:
    return sources.traced(options.source, given, dict(options.constant))


def _module(options: Namespace, given: list[Any]) -> tuple[Module, Callable[..., Any] | None]:
    if not sources.is_saved(options.source):
        graph, in_numpy = _traced(options, given)
        return pipeline.lazy_module(graph, resolve(options.target or "cpu")), in_numpy
    if options.target or options.constant:
        raise ValueError(f"{options.source} is compiled already: drop --target and --constant")
    return saving.load(options.source), None


def _call(module: Module, flat: list[Any]) -> Any:
    args, kwargs = inputs.as_traced(module.program.interface, flat)
    return module(*args, **kwargs)


def _write(options: Namespace, graph: Graph, module: Module) -> None:
    _protect_source(options, [options.output])
    if options.output.suffix == ".o":
        export_c({options.name: graph} if options.name else graph, options.output, module.target)
    elif options.name or options.output.suffix in (".h", ".c", ".so", ".a"):
        raise ValueError("to export for C, give an output that ends in .o")
    else:
        module.save(options.output)


def _save_figure(figure: Any, path: Path) -> None:
    with files.replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png")


def _median(timer: Callable[[], float], seconds: float) -> float:
    timer()  # warms the caches
    deadline, times = time.monotonic() + seconds, [timer()]
    while time.monotonic() < deadline and len(times) < 10_000:
        times.append(timer())
    return statistics.median(times)
