"""A program's loops as formulas of its named sizes, for dense arrays in C order.

Python plans each call from the actual strides. C has no planner, so the loop forms that can arise
are worked out here, each with the conditions under which it is right.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from foldry.abi import indexing, selection, variant
from foldry.abi.geometry import Geometry, Loop, loop_form
from foldry.abi.program import Access, Program, Role, Step
from foldry.abi.variant import Specialisation
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.core.spec import Spec
from foldry.pipeline import FusedKernel
from foldry.runtime.saved import samples
from foldry.schedules.fitting import Steps

_WORTH_A_VARIANT = 2**15  # elements; smaller calls borrow the code of larger ones


class Case(NamedTuple):
    """One way to run a kernel."""

    form: Geometry  # with a formula wherever a Geometry has a number
    specialisation: Specialisation
    schedule: Steps
    margins: tuple[Size, ...]  # it is right where none of these is negative


def cases(program: Program, step: Step, kernel: FusedKernel) -> dict[Case, list[Geometry]]:
    """Each case with the loops that it was scheduled for. The last one is right for all sizes."""
    raw = _dense_loops(step, program.buffers)
    formulas = (*variant.loop_words(raw).values(), *raw.offsets)
    names = sorted({name for formula in formulas for name in sizes.names(formula)})
    if not names:
        return {_case(kernel, _form_for(step, raw, {}), {}): []}
    points = {tuple((n, named[n]) for n in names) for named in samples.named_sizes(program)}
    found: dict[Case, list[Geometry]] = {}
    for named in map(dict, sorted(points)):
        concrete = _evaluated(raw, named)
        idle = any(concrete.count(role) == 1 for role in concrete.roles if role != Role.KEPT)
        if math.prod(map(concrete.count, concrete.roles)) >= _WORTH_A_VARIANT and not idle:
            form = _form_for(step, raw, named)
            found.setdefault(_case(kernel, form, named), []).append(_evaluated(form, named))

    form = _form_for(step, raw, dict.fromkeys(names, 2))
    specialisation = selection.general_specialisation(form)
    return found | {
        Case(form, specialisation, kernel.target.general(kernel.kernel, specialisation), ()): []
    }


def _case(kernel: FusedKernel, form: Geometry, named: Mapping[str, int]) -> Case:
    geometry = _evaluated(form, named)
    specialisation, schedule = kernel.choose(geometry)
    if not named:
        return Case(form, specialisation, schedule, ())
    specialisation = specialisation._replace(compact=False)  # one variant then serves every size
    ones = [sizes.symbol(name) for name, value in named.items() if value == 1]
    needs = kernel.target.needs(kernel.kernel, specialisation, schedule)
    margins = [
        *(side for size in ones for side in (size - 1, 1 - size)),
        *selection.margins(specialisation, needs, form),
    ]
    open_ones = (margin for margin in margins if not isinstance(margin, int))
    return Case(form, specialisation, schedule, tuple(dict.fromkeys(open_ones)))


def _dense_loops(step: Step, specs: list[Spec]) -> Geometry:
    """Make a loop for each axis."""

    def units(access: Access) -> list[Size]:
        if access.buffer is None:
            return [1]
        spec = specs[access.buffer]
        parts = spec.dtype.itemsize // access.dtype.itemsize  # a complex number has two
        return [parts * stride for stride in samples.in_c_order(spec.shape)]

    walks = [indexing.walk(step, each, units(each), lambda size: size) for each in step.accesses]
    return indexing.axis_loops(step, [axis.extent for axis in step.axes], walks)


def _form_for(step: Step, raw: Geometry, named: Mapping[str, int]) -> Geometry:
    """The loop form suits these sizes, and is right whenever those that are 1 here are 1."""
    form = _evaluated(raw, {n: 1 if size == 1 else sizes.symbol(n) for n, size in named.items()})
    return loop_form(form, indexing.item_sizes(step), sample=_evaluated(raw, named))


def _evaluated(form: Geometry, named: Mapping[str, Size]) -> Geometry:
    def values(formulas: tuple[Size, ...]) -> tuple[Any, ...]:
        return tuple(sizes.evaluate(formula, named, sizes.maximum) for formula in formulas)

    loops = (Loop(role, values((n,))[0], values(strides)) for role, n, strides in form.loops)
    return Geometry(tuple(loops), values(form.offsets), tuple(map(values, form.gathered)))
