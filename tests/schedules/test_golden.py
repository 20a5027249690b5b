"""The loops that the CPU's and the GPU's rules choose, and that the emitted code follows them."""

import dataclasses
import re

import golden
import matrix
import numpy as np
import pytest

import foldry
from foldry import CpuSchedule, CudaSchedule, Spec, pipeline
from foldry.runtime.saved import samples
from foldry.schedules.cpu.machines import CPUS, Caches
from foldry.targets.cpu.target import CpuTarget
from foldry.targets.cuda.target import CudaTarget

# These have typical caches, whatever the host's are.
AVX512, AVX2 = map(CpuTarget, CPUS[:2])


def total(axis=None):
    return lambda x: x.sum(axis)


def softmax(axis):
    return lambda x: matrix.softmax(x, axis)


def distances(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


CASES = {
    "a tiny sum": (total(1), (3, 5)),
    "short rows": (total(1), (20_000, 64)),
    "rows": (total(1), (2048, 768)),
    "long rows": (total(1), (300, 20_000)),
    "rows of three": (total(1), (100_000, 3)),
    "one long row": (total(), (4_000_000,)),
    "columns": (total(0), (4000, 4000)),
    "three columns": (total(0), (1_000_000, 3)),
    "planes": (lambda x: x.mean((0, 2)), (64, 256, 49)),
    "small matrices": (total(1), (1000, 32, 40)),
    "variance of columns": (lambda x: x.var(0), (4000, 4000)),
    "softmax": (softmax(1), (2048, 768)),
    "softmax past the cache": (softmax(1), (20_000, 1024)),
    "softmax of one long row": (softmax(0), (4_000_000,)),
    "softmax of columns": (softmax(0), (512, 4096)),
    "layer norm": (matrix.layer_norm, (2048, 768), (768,), (768,)),
    "argmax": (lambda x: x.argmax(1), (500, 5000)),
    "any": (lambda x: (x > 0).any(), (4_000_000,)),
    "a map of a function": (lambda x: np.exp(x), (1_000_000,)),
    "short rows of bools": (lambda x: x.all(1), Spec((65_536, 100), "bool")),
    "scattered bytes": (lambda x: x[:, 1:4].max(1), Spec((300_000, 7), "uint8")),
    "strided streams": (lambda x: x[:, ::2].sum(0), (3, 600_000)),
    "columns in few chunks": (total(0), (1000, 1500)),
    "stages that gather": (lambda x: foldry.logsumexp(x[:, ::2], 1), (200_000, 8)),
    "distances": (distances, (2000, 8), (2000, 8)),
    "nearest in many dimensions": (lambda a, b: distances(a, b).argmin(1), (500, 300), (300, 300)),
}


def planned(name, target, schedule=None):
    """Its kernel, scheduled but not compiled."""
    fn, *shapes = CASES[name]
    specs = (x if isinstance(x, Spec) else Spec(x) for x in shapes)
    module = pipeline.lazy_module(foldry.trace(fn, *specs), target, schedule)
    layouts = samples.dense_inputs(module.program, {})
    (kernel,), ((geometry,),) = module.kernels, samples.geometries(module.program, [layouts])
    kernel.geometry, kernel.schedule = geometry, kernel.choose(geometry)[1]
    return kernel


def source(kernel):
    return kernel.target.source("k", kernel.kernel, *kernel.choose(kernel.geometry))


@pytest.mark.parametrize(
    ("name", "target"), [("avx2", AVX2), ("avx512", AVX512), ("cuda", CudaTarget("sm_90"))]
)
def test_the_rule_gives_the_stored_loops(name, target):
    kernels = {case: planned(case, target) for case in CASES}
    golden.check(name, {case: f"{x.steps}\n{x.loops}" for case, x in kernels.items()})
    assert max(len(kernel.loops.splitlines()) for kernel in kernels.values()) <= 30


@pytest.mark.parametrize(
    ("target", "preset", "never_chosen"),
    [(AVX2, CpuSchedule, {"scratch"}), (CudaTarget("sm_90"), CudaSchedule, {"nested_unroll"})],
    ids=["cpu", "cuda"],
)
def test_the_cases_show_every_choice_of_the_rule(target, preset, never_chosen):
    schedules = [planned(case, target).schedule for case in CASES]
    values = {x.name: {getattr(s, x.name) for s in schedules} for x in dataclasses.fields(preset)}
    assert {name for name, seen in values.items() if len(seen) == 1} == never_chosen
    assert len(values["rows"]) == 3


@pytest.mark.parametrize(
    ("case", "field", "off", "instruction"),
    [
        ("softmax past the cache", "bypass", False, "vmovnt"),
        ("softmax", "prefetch", False, "prefetch"),
        ("rows", "unroll", 1, "vaddps"),
        ("short rows", "abreast", 1, "vaddps"),
        ("softmax", "rows", "recomputed", r"vmov[au]ps\s+%ymm\d+, .*\("),
        ("columns", "strip", 1, r"vmov[au]p[sd]\s+%ymm\d+, .*\(%r[sb]p"),
    ],
)
def test_the_code_follows_the_loops(case, field, off, instruction):
    kernel = planned(case, AVX2)
    without = planned(case, AVX2, dataclasses.replace(kernel.schedule, **{field: off}))
    counts = [len(re.findall(instruction, source(each))) for each in (kernel, without)]
    assert counts[0] > counts[1]


def test_the_rule_follows_the_caches_and_the_registers():
    def chosen(case, **machine):
        return planned(case, CpuTarget(dataclasses.replace(AVX2.cpu, **machine))).schedule

    assert not chosen("softmax").bypass and chosen("softmax", caches=Caches(last=2**21)).bypass
    assert chosen("columns", caches=Caches(second=2**14)).strip < chosen("columns").strip
    assert chosen("softmax", caches=Caches(first=2**13)).abreast < chosen("softmax").abreast
    assert chosen("short rows", registers=8).abreast < chosen("short rows").abreast
