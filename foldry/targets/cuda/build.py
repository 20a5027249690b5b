"""A kernel's passes as CUDA C, and that compiled to a cubin. Needs no GPU, driver or toolkit."""

import dataclasses
from typing import Any

from foldry.abi.variant import Binary, Pass, Specialisation
from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.nest import Nest
from foldry.core import sizes
from foldry.core.dtypes import INT32, INT64
from foldry.schedules.cuda import preset as schedules
from foldry.schedules.cuda.preset import CudaSchedule
from foldry.targets.cuda import nvrtc
from foldry.targets.cuda.loops import ThreadEmitter
from foldry.targets.cuda.scalars import PRELUDE, CudaCode
from foldry.targets.tir import code as tir
from foldry.targets.tir.code import integer, tirx, tvm
from foldry.targets.tir.emitter import word_names
from foldry.targets.tir.tvm_import import switched_on

_DEVICE_KERNEL = 2  # TVM's calling convention for __global__ functions


def binary(
    name: str, kernel: Kernel, specialisation: Specialisation, schedule: CudaSchedule, arch: str
) -> Binary:
    text, described = generate(name, kernel, specialisation, schedule)
    return dataclasses.replace(described, code=nvrtc.compile(text, arch).cubin)


def generate(
    name: str, kernel: Kernel, specialisation: Specialisation, schedule: CudaSchedule
) -> tuple[str, Binary]:
    """The source file, and a binary that lacks only its code."""
    nests, workspace, derived = schedules.passes(kernel, specialisation, schedule)
    functions, passes = {}, []
    for number, (nest, own) in enumerate(nests):
        words = word_names(nest)
        blocks = schedules.blocks_per_chunk(nest, schedules.assign_nest(nest, own), own)
        chunks: sizes.Size = nest.loops[nest.window.chunks].extent if nest.window else 1
        passes.append(Pass(f"{name}_{number}", words, blocks * chunks, own.threads))
        functions[passes[-1].symbol] = _function(nest, words, own)
    # Where it finds a GPU, TVM otherwise compiles the text itself, and with fast math.
    with switched_on("TVM_COMPILE_FORCE_FALLBACK"):
        module = tir.generate(functions, {"kind": "cuda", "arch": "sm_80"})  # any gives this text
    text: str = module.inspect_source("cuda")
    source = PRELUDE + text[text.index('extern "C" __global__') :]
    return source, Binary(b"", tuple(passes), workspace, derived)


def _function(nest: Nest, names: tuple[str, ...], schedule: CudaSchedule) -> Any:
    code = CudaCode()
    words = {name: code.variable(name, INT64) for name in names}
    block, thread = code.variable("block", INT32), code.variable("thread", INT32)
    ThreadEmitter(nest, code, words, schedule, thread).run(block)
    body = code.body()
    axes = {"threadIdx.x": (thread, schedule.threads), "blockIdx.x": (block, 2**31 - 1)}
    for tag, (counter, extent) in axes.items():
        axis = tirx.IterVar((0, extent), counter.tir, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", integer(extent, INT32).tir, body)
    function = tirx.PrimFunc([word.tir for word in words.values()], body, tvm.ir.PrimType("void"))
    redoes = any(node.op is Op.REFOLD for node in ir.walk(nest.values))
    if (
        schedule.rows != "resident" or redoes
    ):  # so that ptxas does not spill to fit in another block
        function = function.with_attr("tirx.launch_bounds_min_blocks_per_sm", 1)
    return function.with_attr(
        {"calling_conv": _DEVICE_KERNEL, "tirx.kernel_launch_params": list(axes)}
    )
