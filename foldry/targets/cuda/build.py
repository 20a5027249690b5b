"""A kernel's passes as CUDA C, and that compiled to a cubin. Needs no GPU, driver or toolkit."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from foldry.abi.variant import Binary, Pass
from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.compiler.ir.tree import Tree
from foldry.core.dtypes import INT32, INT64
from foldry.schedules.passes import Passes
from foldry.targets.cuda import nvrtc
from foldry.targets.cuda.loops import ThreadEmitter
from foldry.targets.cuda.scalars import PRELUDE, CudaCode
from foldry.targets.tir import code as tir
from foldry.targets.tir.code import integer, tirx, tvm
from foldry.targets.tir.emitter import word_names
from foldry.targets.tir.tvm_import import switched_on

_DEVICE_KERNEL = 2  # TVM's calling convention for __global__ functions


def binary(name: str, planned: Passes, widths: Sequence[int], arch: str) -> Binary:
    text, described = generate(name, planned, widths)
    return dataclasses.replace(described, code=nvrtc.compile(text, arch).cubin)


def generate(name: str, planned: Passes, widths: Sequence[int]) -> tuple[str, Binary]:
    """The source file, and a binary that lacks only its code."""
    functions, passes = {}, []
    for number, each in enumerate(planned.passes):
        loops = each.tree()
        words = word_names(loops.nest)
        passes.append(Pass(f"{name}_{number}", words, each.tasks, loops.threads))
        merges = loops.nest.unsplit  # The widths hold only for the loops that walk the data.
        functions[passes[-1].symbol] = _function(loops, words, () if merges else widths)
    # Where it finds a GPU, TVM otherwise compiles the text itself, and with fast math.
    with switched_on("TVM_COMPILE_FORCE_FALLBACK"):
        module = tir.generate(functions, {"kind": "cuda", "arch": "sm_80"})  # any gives this text
    text: str = module.inspect_source("cuda")
    source = PRELUDE + text[text.index('extern "C" __global__') :]
    return source, Binary(b"", tuple(passes), planned.workspace, planned.derived)


def _function(loops: Tree, names: tuple[str, ...], widths: Sequence[int]) -> Any:
    code = CudaCode()
    words = {name: code.variable(name, INT64) for name in names}
    block, thread = code.variable("block", INT32), code.variable("thread", INT32)
    ThreadEmitter(loops, code, words, widths, block, thread).walk(loops.body)
    body = code.body()
    axes = {"threadIdx.x": (thread, loops.threads), "blockIdx.x": (block, 2**31 - 1)}
    for tag, (counter, extent) in axes.items():
        axis = tirx.IterVar((0, extent), counter.tir, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", integer(extent, INT32).tir, body)
    function = tirx.PrimFunc([word.tir for word in words.values()], body, tvm.ir.PrimType("void"))
    redoes = any(node.op is Op.REFOLD for node in ir.walk(loops.nest.values))
    if not loops.buffer or redoes:  # Otherwise ptxas would spill, to fit in another block.
        function = function.with_attr("tirx.launch_bounds_min_blocks_per_sm", 1)
    return function.with_attr(
        {"calling_conv": _DEVICE_KERNEL, "tirx.kernel_launch_params": list(axes)}
    )
