"""What a GPU compiles in about scheduled loops, and the passes that it makes of a kernel."""

import math
from collections.abc import Container, Iterator, Sequence

from foldry.abi import variant
from foldry.abi.geometry import SHORT, Geometry
from foldry.abi.program import Role
from foldry.abi.variant import COMPACT_REACH, LoopSpecialisation, Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.nest import specialise
from foldry.compiler.ir.tree import Kind, trips
from foldry.compiler.passes import fallbacks
from foldry.compiler.passes.accumulation import narrow_positions
from foldry.core import sizes
from foldry.core.sizes import Size, symbol
from foldry.schedules import passes as shared
from foldry.schedules.loops import Limits, Loops, multiple
from foldry.schedules.profile import profile
from foldry.schedules.schedule import Schedule
from foldry.schedules.steps import WARP

LIMITS = Limits("a GPU", lanes=16, tile=16, instructions=2400, threads=1024)
ACCESS_BYTES = 16


def specialisation(kernel: Kernel, geometry: Geometry, loops: Loops) -> Specialisation:
    """Compile in only the strides that change the accesses, so that other sizes share the code."""
    flat, lanes = ([level.axis for level in levels] for levels in (loops.flat, loops.lanes))
    compiled = []
    for axis, (role, extent, strides) in enumerate(geometry.loops):
        is_jammed = any(level.axis == axis for level in loops.jammed)
        known: Container[int] = (0,) if role != Role.KEPT or is_jammed else ()
        if flat and axis in lanes:  # It steps over the flat loops.
            known = range(SHORT + 1)
        elif axis in flat or axis in lanes:
            known = (0, 1)
        fixed = tuple(stride if stride in known else None for stride in strides)
        compiled.append(LoopSpecialisation(int(role), extent if axis in flat else None, fixed))
    words, widths = variant.loop_words(geometry), []
    for operand, (dtype, alignment) in enumerate(
        zip(kernel.operands, geometry.alignments, strict=True)
    ):
        steps = (sizes.evaluate(x, words) for x in _steps_to_align(compiled, operand, loops))
        width = math.gcd(max(math.gcd(alignment, ACCESS_BYTES) // dtype.itemsize, 1), *steps)
        widths.append(width if any(loop.strides[operand] == 1 for loop in compiled) else 1)
    split, compact = loops.chunks.axis if loops.chunks else None, geometry.reach < COMPACT_REACH
    return Specialisation(tuple(compiled), len(geometry.gathered), compact, split, tuple(widths))


def alignment_needs(kernel: Kernel, assumed: Specialisation, loops: Loops) -> Iterator[Size]:
    """What the widths of the accesses rely on."""
    for operand, width in enumerate(assumed.widths):
        if width > 1:
            yield (
                symbol(variant.alignment_name(operand)) - width * kernel.operands[operand].itemsize
            )
            yield from (multiple(x, width) for x in _steps_to_align(assumed.loops, operand, loops))


def _steps_to_align(
    compiled: Sequence[LoopSpecialisation], operand: int, loops: Loops
) -> Iterator[Size]:
    """What an access width must divide for every vector of the operand to be aligned."""
    lanes = {level.axis: level.trips for level in loops.lanes}
    for axis, loop in enumerate(compiled):
        if (stride := loop.strides[operand]) is None:
            yield symbol(variant.stride_name(axis, operand))
        elif axis in lanes:
            yield stride * lanes[axis]
            if loop.role == Role.KEPT:  # Its last vector steps back to end with the loop.
                yield stride * symbol(variant.extent_name(axis))


def passes(kernel: Kernel, assumed: Specialisation, loops: Loops) -> shared.Passes:
    nest = narrow_positions(specialise(kernel, assumed))
    if loops.chunks:  # One thread would take seconds to redo so long a row.
        nest = nest.with_values(fallbacks.always_careful(nest.values))
    # Chunks are merged across the columns if a whole warp lay that way, and else along the chunks.
    teams = loops.threads // trips(loops.jammed, Kind.THREAD)
    is_wide = loops.of(Role.KEPT, loops.lanes) and teams >= WARP
    merging = Schedule().vectorize("i" if is_wide else "r", 1)
    merging = merging.parallel("r", threads=WARP if is_wide else 256).unroll("r", 4)
    return shared.passes(nest, loops, profile(kernel), LIMITS, merging)
