"""Fused kernels for array code with reductions."""

import importlib
import platform

if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
    raise ImportError(
        "foldry runs only on Linux, on x86-64 or AArch64, "
        f"and this is {platform.system()} on {platform.machine()}."
    )

from foldry.compiler.ir.graph import Graph as Graph
from foldry.core.errors import ScheduleError as ScheduleError
from foldry.core.errors import UnsupportedError as UnsupportedError
from foldry.core.spec import Spec as Spec
from foldry.frontend.api.eager import function as _eager
from foldry.frontend.api.jit import jit as jit
from foldry.frontend.api.reducer import Reducer as Reducer
from foldry.frontend.api.reducer import check_laws as check_laws
from foldry.frontend.api.trace import trace as trace
from foldry.pipeline import compile as compile
from foldry.runtime.cache import cache_info as cache_info
from foldry.runtime.cpu.threads import get_num_threads as get_num_threads
from foldry.runtime.cpu.threads import set_num_threads as set_num_threads
from foldry.runtime.module import Module as Module
from foldry.runtime.saved.saving import load as load
from foldry.schedules.cpu.preset import CpuSchedule as CpuSchedule
from foldry.schedules.cuda.preset import CudaSchedule as CudaSchedule
from foldry.schedules.schedule import Schedule as Schedule

_ON_DEMAND = {
    "tune": "foldry.frontend.api.tune",
    "export_c": "foldry.export.c",
    "from_onnx": "foldry.frontend.onnx",
}

sum = _eager("sum")
prod = _eager("prod")
mean = _eager("mean")
max = _eager("max")
min = _eager("min")
amax = _eager("amax")
amin = _eager("amin")
ptp = _eager("ptp")
minmax = _eager("minmax")
argmax = _eager("argmax")
argmin = _eager("argmin")
all = _eager("all")
any = _eager("any")
count_nonzero = _eager("count_nonzero")
var = _eager("var")
std = _eager("std")
average = _eager("average")
nansum = _eager("nansum")
nanprod = _eager("nanprod")
nanmean = _eager("nanmean")
nanmax = _eager("nanmax")
nanmin = _eager("nanmin")
nanargmax = _eager("nanargmax")
nanargmin = _eager("nanargmin")
nanvar = _eager("nanvar")
nanstd = _eager("nanstd")
sum_of_squares = _eager("sum_of_squares")
norm = _eager("norm")
vector_norm = _eager("vector_norm")
dot = _eager("dot")
vecdot = _eager("vecdot")
logsumexp = _eager("logsumexp")
softmax = _eager("softmax")
log_softmax = _eager("log_softmax")
layer_norm = _eager("layer_norm")
rms_norm = _eager("rms_norm")


def __getattr__(name: str) -> object:
    """What needs further libraries is imported on first use."""
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'foldry' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)
