"""What a tile program needs of the extents and strides, and the nearest schedule that has it.

`_margins` states each need once. `fit` evaluates them for a call, and `needs` hands them to a saved
module, which evaluates them for its own calls.
"""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from foldry.abi import variant
from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Role
from foldry.abi.variant import COMPACT_REACH, LoopSpecialisation, Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.runtime.ascend.products import Product
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules import fitting as shared
from foldry.schedules.ascend import residency
from foldry.schedules.ascend.passes import tiled_nest
from foldry.schedules.ascend.preset import AscendSchedule
from foldry.schedules.ascend.steps import LIMITS
from foldry.schedules.ascend.tiles import LEVELS, FromSizes, Pass, Tiled, lane_multiple
from foldry.schedules.fitting import Change, Fitted, Steps
from foldry.schedules.loops import Loops, Need
from foldry.schedules.schedule import Schedule
from foldry.schedules.steps import Cache


@dataclass(frozen=True, repr=False)
class FittedSteps(Schedule):
    """Steps for which the sizes decided something unusual. Its repr is part of the code's key."""

    derived: FromSizes = FromSizes()  # noqa: RUF009

    def __repr__(self) -> str:
        pairs = zip(FromSizes._fields, self.derived, FromSizes(), strict=True)
        unusual = [f"{name}={value}" for name, value, usual in pairs if value != usual]
        return ", with ".join([super().__repr__(), *unusual])


OnTiles: TypeAlias = AscendSchedule | Schedule


class _Margins(NamedTuple):
    """None of those that a schedule relies on may be negative."""

    rows: dict[bool, Need]  # Resident rows fit their room, without `long_rows` and with it.
    nested: dict[int, list[Size]]  # A tree of this many levels can merge each nested reduction.
    dma: dict[int, Size]  # This operand's rows neither overlap nor run backwards.


def fit(wanted: Any, kernel: Kernel, geometry: Geometry, product: Product) -> Fitted[Any]:
    """The nearest schedule that is right for these loops. The target then shrinks its tile."""
    words, changes = variant.loop_words(geometry), list[Change]()

    def hold(*margins: Size) -> bool:
        return all(sizes.evaluate(margin, words) >= 0 for margin in margins)

    while True:
        wanted, more = shared.fit(wanted, kernel, geometry, LIMITS)
        changes += more
        loops = loops_for(wanted, kernel, geometry)
        assumed = specialisation(geometry, loops)
        rows, nested, dma = _margins(kernel, assumed, loops, product)
        fitting = [long_rows for long_rows, need in rows.items() if hold(need.margin)]
        if fitting or not rows:
            break
        wanted, change = without_cache(wanted, "rows", assumed, rows[False].reason)
        changes.append(change._replace(is_illegal=rows[False].margin == -1))
    derived = FromSizes(
        scalar=tuple(operand for operand, margin in dma.items() if not hold(margin)),
        long_rows=fitting == [True],
        nested_levels=next((n for n, each in nested.items() if each and hold(*each)), LEVELS[-1]),
    )
    return Fitted(_with_derived(wanted, derived), tuple(changes))


def needs(
    kernel: Kernel, assumed: Specialisation, schedule: OnTiles, product: Product
) -> Iterator[Size]:
    loops, derived = compiled_loops(schedule, kernel, assumed), from_sizes(schedule)
    rows, nested, dma = _margins(kernel, assumed, loops, product)
    yield from shared.needs(loops, assumed)
    if rows:
        yield rows[derived.long_rows].margin
    yield from nested[derived.nested_levels]
    yield from (margin for operand, margin in dma.items() if operand not in derived.scalar)


def from_sizes(schedule: OnTiles) -> FromSizes:
    """Of a schedule that `fit` has given."""
    if isinstance(schedule, AscendSchedule):
        return FromSizes(schedule.scalar, schedule.long_rows, schedule.nested_levels)
    return schedule.derived if isinstance(schedule, FittedSteps) else FromSizes()


def _with_derived(schedule: OnTiles, derived: FromSizes) -> OnTiles:
    if isinstance(schedule, AscendSchedule):
        return dataclasses.replace(schedule, **derived._asdict())
    is_usual = derived == FromSizes()
    return Schedule(schedule.steps) if is_usual else FittedSteps(schedule.steps, derived)


def without_cache(
    schedule: Steps, of: str, assumed: Specialisation, reason: str
) -> tuple[Any, Change]:
    expanded = schedule.expand([loop.role for loop in assumed.loops], assumed.split)
    part = next(part for part, step in expanded if isinstance(step, Cache) and step.of == of)
    weaker, before, after = schedule.weaker(part)
    return weaker, Change(before, after, reason, is_illegal=False)


def loops_for(schedule: Steps, kernel: Kernel, geometry: Geometry) -> Loops:
    return shared.loops_for(schedule, kernel, geometry, LIMITS)


def compiled_loops(schedule: Steps, kernel: Kernel, assumed: Specialisation) -> Loops:
    return shared.compiled_loops(schedule, kernel, assumed, LIMITS)


def specialisation(geometry: Geometry, loops: Loops) -> Specialisation:
    """Compile in only which operands stand still, and which are contiguous along a tile."""
    tiled = [level.axis for level in loops.jammed]
    empty = any(loop.extent == 0 for loop in geometry.loops)
    compiled = []
    for axis, (role, extent, strides) in enumerate(geometry.loops):
        known = () if empty or extent == 1 else (0, 1) if axis in tiled else (0,)
        short = role > Role.REDUCED and extent <= SHORT
        fixed = tuple([stride if stride in known else None for stride in strides])
        compiled.append(LoopSpecialisation(int(role), extent if short else None, fixed))
    split = loops.chunks.axis if loops.chunks else None
    return Specialisation(
        tuple(compiled), len(geometry.gathered), geometry.reach < COMPACT_REACH, split
    )


@functools.lru_cache(maxsize=1024)
def _margins(kernel: Kernel, assumed: Specialisation, loops: Loops, product: Product) -> _Margins:
    nest, tiled = tiled_nest(kernel, assumed, loops), Tiled.read(loops)
    rows = {
        long_rows: _room(Pass(nest, loops, FromSizes(long_rows=long_rows)), product)
        for long_rows in ((False, True) if loops.buffer else ())
    }
    roles = sorted({loop.role for loop in nest.loops if loop.role > Role.REDUCED})
    trips = [sizes.product(nest.loops[n].extent for n in nest.of(role)) for role in roles]
    dma = {}
    if tiled.row is not None:
        height, width = nest.loops[tiled.row].extent, nest.loops[tiled.column].extent
        for number, operand in enumerate(nest.operands):
            down, along = operand.strides[tiled.row], operand.strides[tiled.column]
            if along == 1 and down != 0:
                dma[number] = (down - width) * (height - 1)
    return _Margins(rows, {n: [2**n - 1 - each for each in trips] for n in LEVELS}, dma)


def _room(tiled_pass: Pass, product: Product) -> Need:
    """The elements to spare, once the fewest lanes that a tile can have are resident."""
    if tiled_pass.loops.chunks:
        return Need(-1, "a row that is cut into chunks is on no one core")
    rows, nest, tiled = residency.resident(tiled_pass, product), tiled_pass.nest, tiled_pass.tiled
    if not rows.loads:
        return Need(-1, "no stage or row reads the operands of an earlier one again")
    *outer, length = (nest.loops[n].extent for n in tiled.of(Role.REDUCED))
    padded = sizes.product(outer) * sizes.ceil_divide(length, LEAST_STEPS) * LEAST_STEPS
    lanes = lane_multiple(nest) if tiled.arrangement == "columns" else 1
    return Need(rows.room - padded * lanes, "the rows do not fit the Unified Buffer")
