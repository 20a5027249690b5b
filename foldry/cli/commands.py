"""What each subcommand does. The docstrings are their help."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from foldry import picture, pipeline
from foldry.cli import figures, inputs, outputs, results, sources
from foldry.cli.outputs import Output
from foldry.compiler.ir.graph import Graph
from foldry.export import header
from foldry.export.c import export_c
from foldry.runtime import arrays, cache, files
from foldry.runtime.module import Module
from foldry.runtime.saved import saving
from foldry.schedules import records
from foldry.targets.cpu import timing
from foldry.targets.names import resolve
from foldry.tuning import checking, tuner

_C_SUFFIXES = {".h", ".hpp", ".c", ".cc", ".cpp", ".so", ".a", ".obj", ".dll"}
# A saved module may have any name but one that promises another format.
_OTHER_SUFFIXES = {".npy", ".npz", ".onnx", ".py", ".csv", ".txt", ".json", ".png", ".svg"}


def compile_(options: Namespace) -> None:
    """Save a module that runs without the compiler, or export an object file for C."""
    _check(options, _compiled_outputs(options))
    graph = _traced(options, _given(options)).graph
    _write(options, graph, pipeline.lazy_module(graph, resolve(options.target or "cpu")))


def run(options: Namespace) -> None:
    """Run a module on .npy files."""
    paths = options.output or []
    _check(options, results.outputs(paths))
    given = _given(options)
    module, _ = _module(options, given)
    results.check_count(paths, len(module.program.outputs))
    flat = inputs.placed(inputs.values(module.passed_inputs, given), module.target)
    results.write(paths, checking.flat_results(_call(module, flat)))


def tune(options: Namespace) -> None:
    """Search for faster schedules, and record them for later calls on this machine."""
    _check(options, [*_compiled_outputs(options), *figures.outputs(options.plot)])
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
        figures.write(module.tuning.plot(), options.plot)


def explain(options: Namespace) -> None:
    """Show what fuses, what does not and why, and each kernel's schedule."""
    _check(options, figures.outputs(options.picture))
    module, _ = _module(options, _given(options))
    pipeline.plan_typical_call(module)
    print(module.explain())
    if options.code:
        print(*(kernel.source for kernel in module.kernels), sep="\n")
    if options.picture:
        figures.write(picture.draw(module), options.picture)


def bench(options: Namespace) -> None:
    """Time a module beside NumPy."""
    given = _given(options)
    module, in_numpy = _module(options, given)
    flat = inputs.values(module.passed_inputs, given, dict(options.size))
    placed = inputs.placed(flat, module.target)
    returned = checking.flat_results(_call(module, placed))
    examples = [arrays.adopt(x) for x in (*placed, *module.captured)]
    timer = resolve(module.target).timer(module.program, module.plan(examples), examples)
    seconds = {f"foldry, {module.target}": _median(timer, options.seconds)}
    if in_numpy is not None:
        args, kwargs = inputs.as_traced(module.program.interface, flat)
        with np.errstate(all="ignore"):
            timer = timing.timer(lambda: in_numpy(*args, **kwargs))
            seconds["NumPy"] = _median(timer, options.seconds)
    nbytes = sum(np.asarray(x).nbytes for x in (*flat, *module.captured, *returned))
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
    return [inputs.read(text, number) for number, text in enumerate(options.inputs)]


def _check(options: Namespace, written: Iterable[Output]) -> None:
    outputs.check(written, [sources.path_of(options.source), *map(Path, options.inputs)])


def _compiled_outputs(options: Namespace) -> list[Output]:
    path = options.output
    suffix = path.suffix if path else ""
    if suffix == ".o":
        return [Output(path, files.is_signed), Output(header.beside(path), header.is_generated)]
    if options.name or suffix in _C_SUFFIXES:
        raise ValueError("to export for C, give an output that ends in .o")
    if suffix.lower() in _OTHER_SUFFIXES and not path.exists():  # else `_check` says what is there
        raise ValueError(f"a saved module is not a {suffix} file: try {path.stem}.foldry")
    return [Output(path, saving.is_saved_module)] if path else []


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
    if options.output.suffix == ".o":
        export_c({options.name: graph} if options.name else graph, options.output, module.target)
    else:
        module.save(options.output)


def _median(timer: Callable[[], float], seconds: float) -> float:
    timer()  # warms the caches
    deadline, times = time.monotonic() + seconds, [timer()]
    while time.monotonic() < deadline and len(times) < 10_000:
        times.append(timer())
    return statistics.median(times)
