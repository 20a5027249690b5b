"""What a CPU compiles in about scheduled loops, and the passes that it makes of a kernel."""

from foldry.abi.geometry import Geometry
from foldry.abi.program import Role
from foldry.abi.variant import COMPACT_REACH, LoopSpecialisation, Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.nest import specialise
from foldry.compiler.passes.accumulation import narrow_positions
from foldry.compiler.passes.normalising import use_ranges
from foldry.schedules import passes as shared
from foldry.schedules.loops import Limits, Loops
from foldry.schedules.profile import profile
from foldry.schedules.schedule import Schedule

DENSE_STRIDE = 4  # Elements this close together are read as one block, gaps and all.
_MERGING_LANES = 4


def specialisation(geometry: Geometry, loops: Loops) -> Specialisation:
    """Compile in only what changes the instructions, so that other sizes can share the code."""
    flat = [level.axis for level in loops.flat]
    lanes = [level.axis for level in loops.lanes if level.trips > 1]
    divided = {level.axis for level in loops.levels if level.trips > 1}
    compiled = []
    for axis, (role, extent, strides) in enumerate(geometry.loops):
        known = {0} if role != Role.KEPT or axis in divided else set()
        if axis in flat:  # With the step over a whole flat loop, the two make one run.
            known = {0, 1, -1, *(geometry.loops[n].extent for n in flat if n != axis)}
        elif axis in lanes:
            known = {-1, *range(DENSE_STRIDE + 1)} if axis == lanes[-1] else {0, 1}
        fixed = tuple([stride if stride in known else None for stride in strides])
        compiled.append(LoopSpecialisation(int(role), extent if axis in flat else None, fixed))
    split = loops.chunks.axis if loops.chunks else None
    return Specialisation(
        tuple(compiled), len(geometry.gathered), geometry.reach < COMPACT_REACH, split
    )


def passes(kernel: Kernel, assumed: Specialisation, loops: Loops, limits: Limits) -> shared.Passes:
    # Beside 64-bit values, a narrow index would need each comparison's mask packed.
    nest = use_ranges(narrow_positions(specialise(kernel, assumed), beside_bytes=4))
    merging = Schedule().parallel("i")
    for lane in loops.of(Role.KEPT, loops.lanes):
        if lane.axis == nest.of(Role.KEPT)[-1]:
            merging = merging.vectorize("i", min(lane.trips, _MERGING_LANES))
    return shared.passes(nest, loops, profile(kernel), limits, merging)
