"""Scales any CPU schedule back to one that is valid for a kernel's actual loops."""

from foldry.abi.geometry import Geometry
from foldry.abi.program import Role
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.passes.residency import row_room
from foldry.schedules.cpu.preset import CpuSchedule, group_loop, resident_columns
from foldry.schedules.flattening import (
    Loops,
    fit_flatten,
    flattened_loops,
    loops_named,
    power_of_two,
    steps,
)
from foldry.schedules.profile import Profile, profile

# Code that is written out beyond this many instructions compiles slowly and spills.
MOST_FLATTENED = 1200
MOST_STRIP_BYTES = 2**19


def fit(wanted: CpuSchedule, kernel: Kernel, geometry: Geometry) -> CpuSchedule:
    """The nearest schedule that is valid for these loops."""
    about = profile(kernel)
    flatten = fit_flatten(wanted.flatten, geometry, lambda n: is_small_enough(n, about, geometry))
    flattened = set(flattened_loops(geometry, flatten))
    choices: tuple[Loops, ...] = (wanted.vector, "kept", "reduced")
    vector = next(name for name in choices if set(loops_named(name, geometry)) - flattened)
    if any(loop.extent == 0 for loop in geometry.loops):
        return CpuSchedule(vector, 1, 1)

    lane = [n for n in loops_named(vector, geometry) if n not in flattened][-1]
    lanes = min(wanted.lanes, power_of_two(geometry.loops[lane].extent))
    reduced = set(geometry.of(Role.REDUCED)) - flattened
    along_rows = vector == "reduced" and len(geometry.roles) == 2
    split = wanted.split if reduced and about.stages else 0
    search = wanted.search and can_search(vector, about, geometry)

    abreast = 1
    if not flatten and (vector == "nested" or (along_rows and not (split or search))):
        rows = geometry.loops[group_loop(geometry, lane)].extent
        abreast = power_of_two(min(wanted.abreast, lanes, rows, MOST_FLATTENED / (about.size or 1)))
    copies = steps(geometry, flattened) * abreast
    unroll = min(wanted.unroll, power_of_two(MOST_FLATTENED // (copies * about.instructions or 1)))
    if abreast > 1:  # the merge of the lanes then counts among a float32 block's roundings
        unroll = min(unroll, 4)
    most_strip = MOST_STRIP_BYTES // (2 * about.state_bytes * lanes * copies or 1)

    strip = max(min(wanted.strip, most_strip), 1) if vector == "kept" and reduced else 1
    can_keep = (
        about.kept_rows
        and (vector == "reduced" or strip > 1 or (abreast > 1 and len(geometry.roles) == 3))
        and not split
        and len(geometry.of(Role.REDUCED)) == 1
        and "kept" not in flatten
        and geometry.count(Role.REDUCED) * resident_columns(strip, lanes)
        <= longest_resident_row(kernel, wanted.scratch, abreast)
    )
    # With a reduced loop left, a vector of lanes has nothing that could be read ahead of a block.
    can_block = vector == "kept" and not reduced and lane > 0 and "kept" not in flatten
    return CpuSchedule(
        vector=vector,
        lanes=lanes,
        unroll=unroll,
        strip=strip,
        flatten=flatten,
        split=split,
        grain=wanted.grain,
        rows="recomputed" if wanted.rows == "resident" and not can_keep else wanted.rows,
        prefetch=wanted.prefetch,
        search=search,
        abreast=abreast,
        streams=min(wanted.streams, unroll) if along_rows and not search else 1,
        bypass=wanted.bypass
        and about.maps
        and vector == "reduced"
        and abreast == 1
        and not flatten,
        scratch=wanted.scratch,
        block=wanted.block if can_block else 1,
    )


def can_search(vector: Loops, about: Profile, geometry: Geometry) -> bool:
    """Only along a single loop do the indices rise as the elements come."""
    return about.searches and vector == "reduced" and len(geometry.of(Role.REDUCED)) == 1


def is_small_enough(flattened: list[int], about: Profile, geometry: Geometry) -> bool:
    """A kept loop also copies the code that runs once a row."""
    rows = steps(geometry, set(flattened) & set(geometry.of(Role.KEPT)))
    elements = steps(geometry, flattened)
    return (
        elements * about.instructions <= MOST_FLATTENED and rows * about.size <= 2 * MOST_FLATTENED
    )


def longest_resident_row(kernel: Kernel, scratch: int, abreast: int) -> int:
    about = profile(kernel)
    return row_room(scratch, about.kept_rows * abreast) // about.kept_itemsize
