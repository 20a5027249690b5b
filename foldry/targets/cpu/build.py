"""Compiles a kernel's passes to one object file.

Each pass is `int pass(const int64_t *words, int64_t begin, int64_t end)`, and runs those tasks.
"""

import ctypes
import dataclasses
import errno
import os
import resource
from typing import Any

from foldry.abi.variant import Binary, Pass
from foldry.compiler import ir
from foldry.compiler.ir.nest import GONE, Nest
from foldry.compiler.ir.tree import Map, Tree, statements, trips
from foldry.compiler.passes.residency import SCRATCH
from foldry.core import sizes
from foldry.core.dtypes import INT64, UINT8
from foldry.runtime.cpu.device import Host
from foldry.runtime.native import loader
from foldry.runtime.native.stacks import with_large_stack
from foldry.schedules.cpu.machines import Cpu
from foldry.schedules.passes import Passes
from foldry.schedules.profile import instructions
from foldry.targets.cpu.loops import LoopEmitter
from foldry.targets.tir import llvm_code
from foldry.targets.tir.emitter import word_names
from foldry.targets.tir.llvm_code import LlvmCode

_MOST_OBJECT_BYTES = 2**26  # far more than any kernel's
_MFD_CLOEXEC = 1


def binary(name: str, planned: Passes, cpu: Cpu) -> Binary:
    module, described = generate(name, planned, cpu)
    return dataclasses.replace(described, code=_object_code(module, cpu))


def _object_code(module: Any, cpu: Cpu) -> bytes:
    """TVM writes objects only to files, and LLVM ends the process if a write fails.

    So the file is in memory, where no disk can be full. Where even that could fail, the same
    instructions go through the assembler, which is slower and knows only the host's architecture.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    is_limited = 0 <= limit < _MOST_OBJECT_BYTES
    # From libc, because the os module of conda's Pythons lacks it.
    if not is_limited and (number := ctypes.CDLL(None).memfd_create(b"foldry", _MFD_CLOEXEC)) >= 0:
        with open(number, "rb") as file:
            if os.access(path := f"/proc/self/fd/{number}", os.W_OK):
                module.write_to_file(path, "o")
                return file.read()
    if Host(cpu.name, cpu.triple, frozenset()).lacking():
        needs = f"compiling for {cpu.name} here needs /proc, and no low limit on the size of files"
        raise OSError(errno.ENOTSUP, needs)
    return loader.assemble_instructions(_instructions(module))


def assembly(name: str, planned: Passes, cpu: Cpu) -> str:
    return with_large_stack(lambda: _instructions(generate(name, planned, cpu)[0]))


def _instructions(module: Any) -> str:
    """The assembly, without the debugging sections that TVM always adds."""
    assembly: str = module.inspect_source("asm")
    lines = assembly.partition("\t.section\t.debug")[0].splitlines()
    noise = (".loc", ".file", ".cfi", ".Ltmp", "#DEBUG")
    return "\n".join(line for line in lines if not line.lstrip().startswith(noise))


def generate(name: str, planned: Passes, cpu: Cpu) -> tuple[Any, Binary]:
    functions, passes = {}, []
    definitions: dict[str, str] = {}
    for number, each in enumerate(planned.passes):
        loops, symbol = each.tree(), f"{name}_{number}"
        words = word_names(loops.nest)
        functions[symbol] = _function(loops, words, cpu, definitions)
        lanes = trips(each.loops.lanes[-1:])
        passes.append(Pass(symbol, words, each.tasks, _weight(loops.nest, lanes)))
    module = llvm_code.generate(functions, "\n".join(definitions.values()), cpu.triple, cpu.model)
    return module, Binary(b"", tuple(passes), planned.workspace, planned.derived)


def _function(loops: Tree, names: tuple[str, ...], cpu: Cpu, definitions: dict[str, str]) -> Any:
    code = LlvmCode()
    table, begin, end = (code.variable(name, INT64) for name in ("words", "begin", "end"))
    array = code.at(table, INT64)
    words = {name: array[number] for number, name in enumerate(names)}
    if loops.buffer:
        scratch = code.allocate(UINT8, lanes=64, count=loops.buffer.nbytes // 64)
        words[SCRATCH] = scratch.address_of(0)
    emitter = LoopEmitter(loops, code, words, cpu, (begin, end))
    emitter.walk(loops.body)
    if any(isinstance(x, Map) and x.non_temporal for x in statements(loops.body)):
        emitter.instructions.fence()
    definitions.update(emitter.instructions.definitions)
    return code.function([table, begin, end])


def _weight(nest: Nest, lanes: int) -> sizes.Size:
    chunks = nest.window.chunks if nest.window else None
    steps = sizes.product(
        loop.extent for n, loop in enumerate(nest.loops) if loop.role != GONE and n != chunks
    )
    return steps * (instructions(ir.walk(nest.values)) + 1) // lanes
