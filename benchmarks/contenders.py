"""Each library's ways to run a workload. A contender's time is that of its fastest way."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from workloads import Workload

Calls = list[Callable[[], Any]]


def foldry_calls(workload: Workload, arrays: Sequence[Any]) -> Calls:
    """A single reduction through its eager function, and anything longer through `jit`."""
    import foldry

    if workload.reduction:
        name, axis = workload.reduction
        return [functools.partial(getattr(foldry, name), *arrays, axis=axis)]
    return [functools.partial(foldry.jit(functools.partial(workload.fn, np)), *arrays)]


def numpy_calls(workload: Workload, arrays: Sequence[Any]) -> Calls:
    """CuPy's arrays answer to NumPy's functions too."""
    return [functools.partial(workload.fn, np, *arrays)]


def torch_calls(workload: Workload, arrays: Sequence[Any], compiled: bool = False) -> Calls:
    import torch
    from torch.nn import functional

    def numpy_style(op: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
        return lambda x, axis=None, keepdims=False: op(x, axis, keepdim=keepdims, **fixed)

    xp = types.ModuleType("torch_as_numpy")
    for name in ("abs", "exp", "log", "sqrt", "tanh", "where"):
        setattr(xp, name, getattr(torch, name))
    for name in ("sum", "mean", "prod", "all", "any", "argmax", "argmin", "nanmean", "nansum"):
        setattr(xp, name, numpy_style(getattr(torch, name)))
    xp.max, xp.min = numpy_style(torch.amax), numpy_style(torch.amin)
    xp.var, xp.std = (numpy_style(op, correction=0) for op in (torch.var, torch.std))
    operators = {
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "logsumexp": lambda x: x.logsumexp(-1),
        "layer_norm": lambda x, scale, shift: functional.layer_norm(x, scale.shape, scale, shift),
        "rms_norm": lambda x, scale: functional.rms_norm(x, scale.shape, scale, 1e-6),
    }
    ways = [lambda *tensors: workload.fn(xp, *tensors)]
    ways += [operators[workload.operator]] if workload.operator else []
    if compiled:
        torch.compiler.reset()
        ways = [torch.compile(way, dynamic=False) for way in ways]
    return [functools.partial(way, *map(torch.from_dlpack, arrays)) for way in ways]


def xla_calls(workload: Workload, arrays: Sequence[Any]) -> Calls:
    """JAX has no views. On the host it is passed them as they are; on a GPU, dense copies."""
    import jax

    jax.config.update("jax_enable_x64", True)
    on_host = isinstance(arrays[0], np.ndarray)
    if on_host:
        copies = [jax.device_put(x) if x.flags.c_contiguous else x for x in arrays]
    else:
        copies = [jax.dlpack.from_dlpack(x.copy()) for x in arrays]
    call = functools.partial(jax.jit(functools.partial(workload.fn, jax.numpy)), *copies)
    return [(lambda: jax.block_until_ready(call())) if on_host else call]


def onnxruntime_calls(workload: Workload, arrays: Sequence[Any]) -> Calls:
    """Only for a workload that is one ONNX operator."""
    import onnx
    import onnxruntime

    name, axis = workload.reduction or (workload.operator, -1)
    axes = ", ".join(map(str, range(arrays[0].ndim) if axis is None else np.atleast_1d(axis)))
    reductions = {op.lower(): op for op in ("Sum", "Mean", "Max", "Min", "Prod", "LogSumExp")}
    feeds = {f"x{number}": x for number, x in enumerate(arrays)}
    others = {
        "softmax": "Softmax",
        "log_softmax": "LogSoftmax",
        "layer_norm": "LayerNormalization",
        "rms_norm": "RMSNormalization",
    }
    if name in reductions and arrays[0].dtype.kind == "f":
        body = f"axes = Constant<value_ints = [{axes}]>()\n"
        body += f"y = Reduce{reductions[name]}<keepdims = 0>(x0, axes)"
    elif name in ("argmax", "argmin"):
        body = f"y = Arg{name[3:].title()}<axis = {axis or 0}, keepdims = 0>(x0)"
    elif name in others:
        body = f"y = {others[name]}({', '.join(feeds)})"
    else:
        return []
    element = {"float32": "float", "float64": "double"}.get(arrays[0].dtype.name, arrays[0].dtype)
    inputs = ", ".join(f"{element}{list(x.shape)} {name}" for name, x in feeds.items())
    header = '<ir_version: 10, opset_import: ["" : 23]>'
    model = onnx.parser.parse_model(f"{header} job ({inputs}) => (y) {{ {body} }}")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [functools.partial(session.run, None, feeds)]


def nan_library_calls(workload: Workload, arrays: Sequence[Any]) -> Calls:
    if not workload.reduction or not workload.name.startswith("nan"):
        return []
    import bottleneck
    import numbagg

    name, axis = workload.reduction
    return [
        functools.partial(getattr(lib, name), *arrays, axis=axis) for lib in (bottleneck, numbagg)
    ]


_EVERYWHERE = {
    "torch": torch_calls,
    "inductor": functools.partial(torch_calls, compiled=True),
    "xla": xla_calls,
}
ON_CPU = {"foldry": foldry_calls, "numpy": numpy_calls, **_EVERYWHERE}
ON_CPU |= {"ort": onnxruntime_calls, "nanlibs": nan_library_calls}
ON_GPU = {"foldry": foldry_calls, "cupy": numpy_calls, **_EVERYWHERE}
