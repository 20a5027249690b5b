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
from foldry.targets.cuda.scalars import PRELUDE
from foldry.targets.tir import cuda_code
from foldry.targets.tir.cuda_code import CudaCode
from foldry.targets.tir.emitter import word_names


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
    source = PRELUDE + cuda_code.generate(functions)
    return source, Binary(b"", tuple(passes), planned.workspace, planned.derived)


def _function(loops: Tree, names: tuple[str, ...], widths: Sequence[int]) -> Any:
    code = CudaCode()
    words = {name: code.variable(name, INT64) for name in names}
    block, thread = code.variable("block", INT32), code.variable("thread", INT32)
    ThreadEmitter(loops, code, words, widths, block, thread).walk(loops.body)
    redoes = any(node.op is Op.REFOLD for node in ir.walk(loops.nest.values))
    is_alone = not loops.buffer or redoes
    return code.kernel(list(words.values()), block, thread, loops.threads, is_alone)
