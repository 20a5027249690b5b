"""`export_c`: graphs as one object file and its header."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from foldry import pipeline
from foldry.abi.variant import Binary
from foldry.compiler.ir.graph import Graph
from foldry.export import forms, header
from foldry.export.forms import Case
from foldry.export.glue import Compiled, Glue
from foldry.pipeline import FusedKernel
from foldry.runtime import arrays, files
from foldry.runtime.native import assembler
from foldry.runtime.native.stacks import with_large_stack
from foldry.targets.cpu.target import CpuTarget
from foldry.targets.names import resolve

# Exported code allocates nothing, so it cannot move to a larger stack as the runtime does. A call
# takes at most 64 KiB of the engine's, of which this leaves 8 for spills and for the glue.
_STACK_BYTES, _STATE_BYTES = 56 * 2**10, 2**15


def export_c(
    graphs: Graph | Mapping[str, Graph], path: str | os.PathLike[str], target: str = "cpu"
) -> None:
    """Write an object file that needs only libc and libm, and beside it a header ending in `.h`.

    A mapping gives each graph its name in C. A lone graph of `softmax` is `foldry_softmax`.
    A header that foldry did not write is never replaced: that raises FileExistsError.
    """
    resolved, path = resolve(target), Path(path)
    if not isinstance(resolved, CpuTarget):
        raise ValueError(f"the C export is for CPUs, not for {target}: use Module.save")
    limits = replace(resolved.limits, stack_bytes=_STACK_BYTES, state_bytes=_STATE_BYTES)
    resolved = CpuTarget(replace(resolved.cpu, limits=limits))
    if path.suffix != ".o":
        raise ValueError(f"the object file's name must end in .o, and {path} does not")
    if isinstance(graphs, Graph):
        graphs = {f"foldry_{header.identifier(graphs.interface.name)}": graphs}
    public = _public_names(graphs)
    files.check_replaceable(header.beside(path), header.is_generated)

    # The arrays are read on the caller's thread, whose settings in torch decide if they may be.
    captured = {
        name: [arrays.to_host(array).tobytes() for array in graph.captured]
        for name, graph in graphs.items()
    }
    code, text = with_large_stack(lambda: _compiled(graphs, captured, resolved, public))
    with files.replacing(path) as object_file:  # if the header fails, neither file changes
        object_file.write(code)
        object_file.flush()
        files.write(header.beside(path), text.encode())


def _compiled(
    graphs: Mapping[str, Graph],
    captured: Mapping[str, list[bytes]],
    target: CpuTarget,
    public: set[str],
) -> tuple[bytes, str]:
    """The object file and its header."""
    linker, programs = _Linker(target), {}
    for name, graph in graphs.items():
        module = pipeline.lazy_module(graph, target)
        program, steps = module.program, []
        for step, kernel in zip(program.steps, module.kernels, strict=True):
            assert isinstance(kernel, FusedKernel)
            cases = forms.cases(program, step, kernel).items()
            steps.append([Compiled(case, at, linker.add(kernel, case)) for case, at in cases])
        Glue(linker.glue, name, program, steps, captured[name]).define()
        programs[name] = program, len(captured[name])
    return linker.link(public), header.header(programs, target.cpu.name)


def _public_names(graphs: Mapping[str, Graph]) -> set[str]:
    if not isinstance(graphs, Mapping) or not graphs:
        raise TypeError("export_c takes a graph from foldry.trace, or a dict of them by name")
    names: set[str] = set()
    for name in graphs:
        if not header.is_function_name(name):
            raise ValueError(f"{name!r} cannot be the name of a C function")
        if header.is_library_function(name):
            raise ValueError(f"{name} would replace the C library's function: try foldry_{name}")
        own = {name + suffix for suffix in header.SUFFIXES}
        if own & names:
            raise ValueError(f"two of the exported functions would be called {min(own & names)}")
        names |= own
    return names


class _Linker:
    """Joins the passes as LLVM IR, since no linker need be installed."""

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.glue = assembler.new_module(target.cpu.triple)
        self.glue.add_named_metadata("llvm.ident", [files.SIGNATURE])  # goes to `.comment`
        self.binaries: dict[tuple[Any, ...], Binary] = {}
        self.texts: list[str] = []

    def add(self, kernel: FusedKernel, case: Case) -> Binary:
        key = (kernel.kernel, case.specialisation, case.schedule)
        if key not in self.binaries:
            with pipeline.compiling(self.target):
                text, self.binaries[key] = self.target.llvm_ir(f"pass.{len(self.texts)}", *key)
            self.texts.append(text)
        return self.binaries[key]

    def link(self, public: set[str]) -> bytes:
        cpu = self.target.cpu
        with pipeline.compiling(self.target):
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
            machine = llvm.Target.from_triple(cpu.triple).create_target_machine(
                cpu.model, opt=2, reloc="pic", codemodel="small"
            )
            self.glue.data_layout = str(machine.target_data)
            module = llvm.parse_assembly(str(self.glue))
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
            builder.getModulePassManager().run(module, builder)  # TVM has optimised the rest
            for text in self.texts:
                module.link_in(llvm.parse_assembly(text))
            # Private names let any number of exports go into one program.
            for value in (*module.functions, *module.global_variables):
                is_ours = not (value.is_declaration or value.name.startswith("llvm."))
                if is_ours and value.name not in public:
                    value.storage_class, value.linkage = "default", "internal"
            module.verify()
            return bytes(machine.emit_object(module))
