"""Huawei's own tools, as judges of the MLIR. .ci/install-ascend-tools installs them."""

import ctypes
import functools
import importlib.util
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from foldry.runtime.ascend import simulator
from foldry.runtime.ascend.counts import Counts
from foldry.targets.ascend import mlir

_PACKAGE = importlib.util.find_spec("ascendnpuir")
HOME = Path(_PACKAGE.origin).parent if _PACKAGE else None
NEWER = shutil.which("bishengir-opt-triton", path=sysconfig.get_path("scripts"))
TRANSLATOR = shutil.which("mlir-translate-19")

required = pytest.mark.skipif(
    not (HOME and NEWER and TRANSLATOR), reason="run .ci/install-ascend-tools first"
)


class Rejected(AssertionError):
    pass


def _run(command, text):
    done = subprocess.run(command, input=text, text=True, capture_output=True, timeout=120)
    if done.returncode:
        raise Rejected(
            "\n".join(re.findall(r"(?i).*error.*", done.stderr)[:3]) or done.stderr[:2000]
        )
    return done.stdout


def for_device(source, product):
    """The source after the whole device pipeline, with buffers planned and pipes synchronised."""
    spec = f"--hacc-append-device-spec=target={product.vendor_name}"
    tool = NEWER if product.series == "950" else HOME / "bin/bishengir-opt"  # which lacks its sizes
    return _run([tool, spec, "--optimize-hivm-pipeline"], source)


@functools.cache
def library():
    """The functions that the vector cores of A2 and A3 can call."""
    return (HOME / "lib/meta_op.aiv.c220.bc").read_bytes()


def unlinked(lowered):
    """Calls that the library lacks, and vector operations that the pipeline left as they were."""
    calls = set(re.findall(r"func\.func private @(\w+)", lowered))
    missing = {name for name in calls if f"_mlir_ciface_{name}".encode() not in library()}
    return missing | set(re.findall(r"hivm\.hir\.v\w+", lowered))


def _rewritable(source):
    """Replace what the CPU rewrite has no rule for: the core's number and three plain moves."""
    block = re.search(r"(%\w+) = hivm.hir.get_block_idx -> i64", source)
    source = re.sub(r"\) attributes \{hacc.entry.*\} \{", f", {block[1]}: i64) {{", source)
    source = source.replace(block[0], "")
    source = re.sub(
        r"hivm.hir.bitcast (%\w+ : .*) -> ", r"builtin.unrealized_conversion_cast \1 to ", source
    )
    return re.sub(
        r"hivm.hir.(?:copy|vdeinterleave) ins\((%\w+) : (.*)\) outs\((%\w+) : (.*)\)"
        r"(?: channel_num = (\d+) index_mode = <CHANNEL_(\d)>)?",
        _element_loop,
        source,
    )


def _element_loop(match):
    source, source_type, target, target_type, period, channel = match.groups()
    picked = f"i * {period} + {channel}" if period else "i"
    name = f"%move{match.start()}"
    return f"""
        {name}_0 = arith.constant 0 : index
        {name}_1 = arith.constant 1 : index
        {name}_n = memref.dim {target}, {name}_0 : {target_type}
        scf.for %to = {name}_0 to {name}_n step {name}_1 {{
          %from = affine.apply affine_map<(i) -> ({picked})>(%to)
          %moved = memref.load {source}[%from] : {source_type}
          memref.store %moved, {target}[%to] : {target_type}
        }}"""


_REWRITE = [
    "--execution-engine-convert-hivm-to-upstream",
    "--execution-engine-convert-hfusion-to-upstream",
    "--one-shot-bufferize",
    "--canonicalize",
]
_TO_LLVM = [
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand=include-bf16",
    "--convert-math-to-llvm",
    "--finalize-memref-to-llvm",
    "--convert-func-to-llvm",
    "--convert-arith-to-llvm",
    "--convert-cf-to-llvm",
    "--convert-index-to-llvm",
    "--reconcile-unrealized-casts",
]


@functools.cache
def _engine(source):
    upstream = _run([NEWER, *_REWRITE], _rewritable(source))
    # As loops, since a strided memref.copy would call MLIR's runtime library.
    copy = r"memref.copy (\S+), (\S+) : (.*) to (.*)"
    upstream = re.sub(copy, r"linalg.copy ins(\1 : \3) outs(\2 : \4)", upstream)
    lowered = _run([NEWER, *_TO_LLVM], upstream)
    lowered = re.sub(r" \{[^{}]*round_mode[^{}]*\}", "", lowered)
    module = llvm.parse_assembly(_run([TRANSLATOR, "--mlir-to-llvmir"], lowered))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, opt=0)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def launch_on_cpu(program, product, cores, arguments, pointers):
    """Stands in for `simulator.launch`: runs the printed MLIR with Huawei's meanings."""
    address = _engine(mlir.function(program)).get_function_address(program.symbol)
    values = []
    for name, _ in program.pointers:
        _, allocation, start = pointers[name]
        at = allocation.bytes.ctypes.data + start
        values += map(ctypes.c_int64, (at, at, 0, 0, 1))  # a memref's descriptor
    values += [ctypes.c_int64(arguments[name]) for name in program.indices]
    values += [np.ctypeslib.as_ctypes_type(t)(arguments[name]) for t, name in program.numbers]
    function = ctypes.CFUNCTYPE(None, *map(type, values), ctypes.c_int64)(address)
    for core in range(cores):
        function(*values, core)
    return Counts(product, program, dict(arguments))


def use_cpu_rewrite(monkeypatch):
    monkeypatch.setattr(simulator, "launch", launch_on_cpu)
