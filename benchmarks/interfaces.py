"""One job through every interface, from tiny to large, beside NumPy. Needs `cc` with OpenMP.

Each size is ten times the last, apart from the first. Every interface has a process to itself.
"""

import argparse
import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from race import in_fresh_processes, median_seconds
from tabulate import tabulate
from workloads import softmax

import foldry

SHAPES = [(3, 170), (30, 1700), (300, 1700), (3000, 1700), (30_000, 1700)]
ANY_SIZE = foldry.Spec(("rows", "columns"))
JOBS: dict[str, Callable[[Any], Any]] = {
    "sum": lambda x: x.sum(-1),
    "softmax": lambda x: softmax(np, x),
}
ONNX_BODIES = {
    "sum": "axes = Constant<value_ints = [1]>() y = ReduceSum<keepdims = 0>(x, axes)",
    "softmax": "y = Softmax(x)",
}
ENGINE = """
#include <omp.h>
#include <stdlib.h>
#include "job.h"
void run(const float *x, float *y, int64_t rows, int64_t columns) {
    void *workspace = malloc(job_workspace_size(rows, columns));
    for (int phase = 0; phase < job_phases(rows, columns); phase++)
        #pragma omp parallel if (rows * columns > 30000)
        job(x, y, rows, columns, workspace, phase, omp_get_thread_num(), omp_get_num_threads());
    free(workspace);
}
"""

Bind = Callable[[Any], Callable[[], Any]]  # from an array to the call that is timed


def _calling(fn: Callable[..., Any], convert: Callable[[Any], Any] = np.asarray) -> Bind:
    return lambda x: functools.partial(fn, convert(x))


def _eager(job: str) -> Callable[[Any], Any]:
    return functools.partial(getattr(foldry, job), axis=-1)


def _module(job: str) -> foldry.Module:
    return foldry.compile(foldry.trace(JOBS[job], ANY_SIZE))


def loaded(job: str, folder: Path) -> Bind:
    _module(job).save(folder / "job.foldry")
    return _calling(foldry.load(folder / "job.foldry"))


def tensors(job: str, folder: Path) -> Bind:
    import torch

    return _calling(_eager(job), torch.from_numpy)


def compiled_by_torch(job: str, folder: Path) -> Bind:
    import torch

    torch.compiler.config.recompile_limit = len(SHAPES)
    fn = torch.compile(lambda x: getattr(x, job)(-1), backend="foldry", dynamic=False)
    return _calling(fn, torch.from_numpy)


def from_onnx(job: str, folder: Path) -> Bind:
    import onnx

    header = '<ir_version: 10, opset_import: ["" : 23]> job (float[m, n] x) => (y)'
    model = onnx.parser.parse_model(f"{header} {{ {ONNX_BODIES[job]} }}")
    return _calling(foldry.compile(foldry.from_onnx(model)))


def chunked(job: str, folder: Path) -> Bind:
    import dask.array as da

    def persisted(x: Any) -> Any:
        return da.from_array(x, (7500, -1), name=False).persist()

    return _calling(lambda x: _eager(job)(x).compute(), persisted)


def exported(job: str, folder: Path) -> Bind:
    foldry.export_c({"job": foldry.trace(JOBS[job], ANY_SIZE)}, folder / "job.o")
    (folder / "engine.c").write_text(ENGINE)
    command = ["cc", "-O2", "-fopenmp", "-shared", "-fPIC", "engine.c", "job.o", "-o", "job.so"]
    subprocess.run(command, cwd=folder, check=True)
    run = ctypes.CDLL(str(folder / "job.so")).run
    run.argtypes = [ctypes.c_int64] * 4

    def bind(x: Any) -> Callable[[], Any]:
        y = np.zeros_like(JOBS[job](x))
        words = (x.ctypes.data, y.ctypes.data, *x.shape)
        return lambda: (run(*words), y)[1]

    return bind


INTERFACES: dict[str, Callable[[str, Path], Bind]] = {
    "NumPy": lambda job, _: _calling(JOBS[job]),
    "eager": lambda job, _: _calling(_eager(job)),
    "jit": lambda job, _: _calling(foldry.jit(JOBS[job])),
    "Module": lambda job, _: _calling(_module(job)),
    "loaded": loaded,
    "torch tensors": tensors,
    "torch.compile": compiled_by_torch,
    "ONNX": from_onnx,
    "Dask": chunked,
    "C export": exported,
}


def _kilobytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure(job: str, interface: str) -> list[str]:
    """Microseconds at each size, and then the memory that one more call took at the largest."""
    cells = []
    with tempfile.TemporaryDirectory() as folder:
        bind = INTERFACES[interface](job, Path(folder))
    for shape in SHAPES:
        x = np.random.default_rng(0).random(shape, np.float32)
        call = bind(x)
        np.testing.assert_allclose(held := call(), JOBS[job](x), rtol=1e-5)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _kilobytes("VmHWM")
        call()  # while a result is held, so that its memory cannot be used again
        grown = _kilobytes("VmHWM") - before
        del held
        cells.append(f"{median_seconds(call, lambda: None, 2e-4) * 1e6:,.1f}")
    return [*cells, f"{grown * 1024 / 1e6:.0f}"]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    names = options.parse_args().only
    for job in JOBS:
        rows = in_fresh_processes(measure, [(job, name) for name in names])
        header = [job, *(f"{rows:,} x {columns:,}" for rows, columns in SHAPES), "MB"]
        table = [[name, *row] for name, row in zip(names, rows, strict=True)]
        print(tabulate(table, header, "github", disable_numparse=True), end="\n\n")


if __name__ == "__main__":
    main()
