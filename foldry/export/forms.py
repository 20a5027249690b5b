"""A program's loops as formulas of its named sizes, for dense arrays in C order.

Python plans each call from the actual strides. C has no planner, so the loop forms that can arise
are worked out here, each with the conditions under which it is right.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from foldry.abi import variant
from foldry.abi.geometry import Geometry, Loop
from foldry.abi.program import Program, Role, Step
from foldry.abi.variant import LoopSpecialisation, Specialisation
from foldry.compiler.ir.kernel import stages
from foldry.compiler.ir.nest import Nest
from foldry.compiler.passes.accumulation import total_types
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.core.spec import Spec
from foldry.pipeline import FusedKernel
from foldry.runtime.saved import samples
from foldry.schedules.cpu.preset import CpuSchedule, passes

# A call takes at most 64 KiB of the engine's stack. This leaves 8 for spills and for the glue.
_ARRAY_BYTES = 56 * 2**10
_STRIP_BYTES = 2**15  # of those, for the states of a strip
_WORTH_A_VARIANT = 2**15  # elements; smaller calls borrow the code of larger ones


class Case(NamedTuple):
    """One way to run a kernel."""

    form: Geometry  # with a formula wherever a Geometry has a number
    specialisation: Specialisation
    schedule: CpuSchedule
    margins: tuple[Size, ...]  # it is right where none of these is negative


def cases(program: Program, step: Step, kernel: FusedKernel) -> dict[Case, list[dict[str, int]]]:
    """Each case with the sizes that it was scheduled for. The last one is right for all sizes."""
    raw = _raw_form(step, program.buffers)
    formulas = (*variant.loop_words(raw).values(), *raw.offsets)
    names = sorted({name for formula in formulas for name in sizes.names(formula)})
    if not names:
        return {_case(kernel, _simplified(raw, {}), {}): []}
    points = {tuple((n, named[n]) for n in names) for named in samples.named_sizes(program)}
    found: dict[Case, list[dict[str, int]]] = {}
    for named in map(dict, sorted(points)):
        concrete = _evaluated(raw, named)
        idle = any(concrete.count(role) == 1 for role in concrete.roles if role != Role.KEPT)
        if math.prod(map(concrete.count, concrete.roles)) >= _WORTH_A_VARIANT and not idle:
            found.setdefault(_case(kernel, _simplified(raw, named), named), []).append(named)

    form = _simplified(raw, dict.fromkeys(names, 2))
    loops = (
        LoopSpecialisation(int(role), None, tuple(0 if stride == 0 else None for stride in strides))
        for role, _, strides in form.loops
    )
    specialisation = Specialisation(tuple(loops), step.gathered, compact=False, split=None)
    return found | {
        Case(form, specialisation, kernel.target.general(kernel.kernel, specialisation), ()): []
    }


def _case(kernel: FusedKernel, form: Geometry, named: Mapping[str, int]) -> Case:
    geometry = _evaluated(form, named)
    schedule = _for_a_small_stack(kernel.choose(geometry)[1], kernel, geometry)
    specialisation = kernel.target.specialisation(kernel.kernel, geometry, schedule)
    if not named:
        return Case(form, specialisation, schedule, ())
    specialisation = specialisation._replace(compact=False)  # one variant then serves every size
    equal: list[Size] = [sizes.symbol(name) - 1 for name, value in named.items() if value == 1]
    for fixed, loop in zip(specialisation.loops, form.loops, strict=True):
        pairs = zip((fixed.extent, *fixed.strides), (loop.extent, *loop.strides), strict=True)
        equal += [formula - number for number, formula in pairs if number is not None]
    words = variant.loop_words(form)
    needs = kernel.target.needs(kernel.kernel, specialisation, schedule)
    margins = [
        *(side for difference in equal for side in (difference, -difference)),
        *(loop.extent - 1 for loop in form.loops),
        *(sizes.evaluate(need, words, sizes.maximum) for need in needs),
    ]
    open_ones = (margin for margin in margins if not isinstance(margin, int))
    return Case(form, specialisation, schedule, tuple(dict.fromkeys(open_ones)))


def _for_a_small_stack(schedule: CpuSchedule, kernel: FusedKernel, loops: Geometry) -> CpuSchedule:
    """Exported code allocates nothing, so it cannot move to a larger stack as the runtime does."""
    strip, scratch = schedule.strip, _ARRAY_BYTES
    if strip > 1:
        specialisation = kernel.target.specialisation(kernel.kernel, loops, schedule)
        nests = passes(kernel.kernel, specialisation, schedule).nests
        state = max(_state_bytes(nest) for nest, _ in nests) * schedule.lanes or 1
        strip = min(strip, max(_STRIP_BYTES // state, 1))
        scratch -= min(strip * state, _STRIP_BYTES)
    smaller = replace(schedule, strip=strip, scratch=min(schedule.scratch, scratch))
    fitted: CpuSchedule = kernel.target.schedule(kernel.kernel, loops, smaller)
    return fitted


def _state_bytes(nest: Nest) -> int:
    """For one lane: each fold has a wide state, and may have a narrow one that is no larger."""
    folds = (fold for stage in stages(nest.values) for fold in stage)
    return 2 * sum(dtype.itemsize for fold in folds for dtype in total_types(fold))


def _raw_form(step: Step, specs: list[Spec]) -> Geometry:
    """A loop for each axis."""
    offsets: list[Any] = []
    rows = []
    for access in step.accesses:
        units: list[Size] = [1]
        if access.buffer is not None:
            shape, dtype = specs[access.buffer].shape, specs[access.buffer].dtype
            parts = dtype.itemsize // access.dtype.itemsize
            units = [parts * sizes.product(shape[axis + 1 :]) for axis in range(len(shape))]
        offset: Size = access.part
        strides: list[Any] = [0] * (len(step.axes) + step.gathered)
        for index, unit in zip(access.indices, units, strict=True):
            offset += index.offset * unit
            for counter, size in index.steps:
                strides[counter] += size * unit
        offsets.append(offset)
        rows.append(strides)
    columns = list(zip(*rows, strict=True))
    extents: list[Any] = [axis.extent for axis in step.axes]
    loops = tuple(map(Loop, (int(axis.role) for axis in step.axes), extents, columns))
    return Geometry(loops, tuple(offsets), tuple(columns[len(loops) :][::-1]))


def _simplified(raw: Geometry, named: Mapping[str, int]) -> Geometry:
    """Dropped, sorted and merged as for these sizes. Right whenever those that are 1 here are 1."""
    form = _evaluated(raw, {n: 1 if size == 1 else sizes.symbol(n) for n, size in named.items()})
    concrete = _evaluated(raw, named)
    by_weight = sorted(range(len(raw.offsets)), key=concrete.footprint, reverse=True)

    def outer_first(number: int) -> tuple[int, ...]:
        role, _, strides = concrete.loops[number]
        return role, *(-abs(strides[operand]) for operand in by_weight)

    def merged(role: int) -> Iterator[Loop]:
        run = Loop(role, 1, (0,) * len(raw.offsets))
        for loop in (form.loops[n] for n in sorted(form.of(role), key=outer_first)):
            if loop.extent == 1:
                continue
            if run.extent == 1 or run.strides == tuple(s * loop.extent for s in loop.strides):
                run = loop._replace(extent=run.extent * loop.extent)
            else:
                yield run
                run = loop
        yield run

    roles = sorted({int(Role.KEPT), *form.roles})
    return replace(form, loops=tuple(loop for role in roles for loop in merged(role)))


def _evaluated(form: Geometry, named: Mapping[str, Size]) -> Geometry:
    def values(formulas: tuple[Size, ...]) -> tuple[Any, ...]:
        return tuple(sizes.evaluate(formula, named, sizes.maximum) for formula in formulas)

    loops = (Loop(role, values((n,))[0], values(strides)) for role, n, strides in form.loops)
    return Geometry(tuple(loops), values(form.offsets), tuple(map(values, form.gathered)))
