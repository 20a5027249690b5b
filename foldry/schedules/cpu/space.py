"""The CPU schedules that the tuner may step to."""

from collections.abc import Iterator
from dataclasses import replace

from foldry.abi.geometry import Geometry
from foldry.compiler.ir.kernel import Kernel
from foldry.schedules.cpu import fit as cpu_fit
from foldry.schedules.cpu import rule as cpu_rule
from foldry.schedules.cpu.layout import BLOCK
from foldry.schedules.cpu.machines import Cpu
from foldry.schedules.cpu.preset import CpuSchedule
from foldry.schedules.flattening import Loops, flattened_loops
from foldry.schedules.profile import profile

_VECTORS: tuple[Loops, ...] = ("reduced", "kept", "nested")
_FLATTENINGS: tuple[tuple[Loops, ...], ...] = (
    (),
    ("reduced",),
    ("kept",),
    ("nested",),
    ("nested", "reduced"),
    ("reduced", "reduced"),
    ("reduced", "kept"),
)
# Twice what the default rule allows. Beyond it, one compile could outlast the tuner's budget.
_MOST_INSTRUCTIONS = 2 * cpu_fit.MOST_FLATTENED


def neighbours(
    kernel: Kernel, geometry: Geometry, schedule: CpuSchedule, cpu: Cpu
) -> Iterator[CpuSchedule]:
    about = profile(kernel)
    full = cpu.vector_bytes // about.lane_bytes
    for step in _steps(schedule, full, several_stages=about.merged_stages < about.stages):
        step = cpu_fit.fit(step, kernel, geometry)
        size = about.instructions * step.unroll * step.abreast * max(step.lanes // full, 1)
        for loop in flattened_loops(geometry, step.flatten):
            size *= geometry.loops[loop].extent
        if size <= _MOST_INSTRUCTIONS:
            yield step


def _steps(now: CpuSchedule, full: int, several_stages: bool) -> Iterator[CpuSchedule]:
    """Changes of structure first: they gain or lose the most."""
    yield replace(now, rows="recomputed" if now.rows == "resident" else "resident")
    if several_stages:
        yield replace(now, rows="recomputed" if now.rows == "merged" else "merged")
    grain = cpu_rule.COLUMN_GRAIN if now.vector == "kept" else cpu_rule.ROW_GRAIN
    yield replace(now, split=0, grain=1) if now.split else replace(now, split=64, grain=grain)
    yield replace(now, prefetch=not now.prefetch)
    yield replace(now, bypass=not now.bypass)
    yield replace(now, search=not now.search)
    for vector in _VECTORS:
        if vector != now.vector:
            yield replace(now, vector=vector, lanes=full)
    for unroll in sorted({1, 2, 4, 8} - {now.unroll}, key=lambda n: abs(n - now.unroll)):
        yield replace(now, unroll=unroll)
    for abreast in sorted({1, 2, 4, 8} - {now.abreast}, key=lambda n: abs(n - 4)):
        yield replace(now, abreast=abreast, unroll=min(now.unroll, 8 // abreast))
    yield replace(now, block=1 if now.block > 1 else BLOCK)
    yield replace(now, block=now.block * 4)
    yield replace(now, streams=1 if now.streams > 1 else 4)
    for lanes in (full, now.lanes * 2, now.lanes // 2):
        if 1 <= lanes <= min(4 * full, 64):
            yield replace(now, lanes=lanes)
    for strip in (now.strip * 4, now.strip // 4, 1, 64):
        yield replace(now, strip=max(strip, 1))
    for flatten in _FLATTENINGS:
        if flatten != now.flatten:
            for vector in ("kept", "reduced"):
                yield replace(now, vector=vector, lanes=full, unroll=1, flatten=flatten)
    if now.split:
        yield replace(now, split=max(now.split // 4, 2))
        yield replace(now, split=now.split * 4, grain=max(now.grain // 4, 1))
