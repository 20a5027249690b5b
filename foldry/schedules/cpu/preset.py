"""The CPU's schedule record, and the passes that it makes of a kernel."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple

from foldry.abi.geometry import Geometry
from foldry.abi.program import Role
from foldry.abi.variant import COMPACT_REACH, Derived, LoopSpecialisation, Specialisation
from foldry.compiler.ir.kernel import Kernel, Place
from foldry.compiler.ir.nest import GONE, Nest, specialise
from foldry.compiler.passes import fallbacks, one_pass, residency, searching
from foldry.compiler.passes.accumulation import narrow_positions
from foldry.compiler.passes.normalising import use_ranges
from foldry.compiler.passes.splitting import chunking, split
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.schedules.flattening import (
    Loops,
    check_loop_names,
    flattened,
    flattened_loops,
    loop_to_split,
    loops_named,
)

DENSE_STRIDE = 4  # elements this close together are read as one block, gaps and all
LINE_BYTES = 64  # of the cache
SCRATCH_BYTES = 2**18  # fits in the L2 cache of every current core


@dataclass(frozen=True)
class CpuSchedule:
    """How one kernel runs on a CPU. Whatever does not fit the actual arrays is scaled back."""

    vector: Loops = "reduced"  # lanes run along the innermost such loop that is not flat
    lanes: int = 8
    unroll: int = 4  # vectors (or rows, with lanes along a kept loop) folded as one tile
    strip: int = 1  # vectors of kept columns that a task carries through the rows together
    flatten: tuple[Loops, ...] = ()  # innermost loops, of 32 steps at most, to write out in full
    split: int = 0  # cut the longest reduced loop, so as to make about this many tasks
    grain: int = 1  # the least number of elements in such a chunk, for one kept index
    rows: Literal["recomputed", "resident", "merged"] = "recomputed"  # between dependent stages
    prefetch: bool = False  # ask for the next rows: in a strip, or during a row's later stages
    search: bool = False  # argmax finds its tile first; a fold of bools stops once it is settled
    abreast: int = 1  # rows folded side by side, with lanes along them; nested ones too
    streams: int = 1  # parts of one row that a tile reads side by side, to keep the memory busier
    bypass: bool = False  # write a mapped row past the cache
    scratch: int = SCRATCH_BYTES  # the stack that resident rows share
    block: int = 1  # steps of an outer kept loop that use each vector of lanes before the next

    def __post_init__(self) -> None:
        few = (1, 2, 4, 8)
        limits = {"lanes": (*few, 16, 32, 64), "unroll": few, "abreast": few, "streams": few}
        for name, allowed in limits.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        check_loop_names(self.vector, *self.flatten)
        if self.rows not in ("recomputed", "resident", "merged"):
            raise ValueError(f"rows are 'recomputed', 'resident' or 'merged', not {self.rows!r}")
        if not 2**12 <= self.scratch <= SCRATCH_BYTES:
            raise ValueError(f"scratch must be from 4096 to {SCRATCH_BYTES}, not {self.scratch}")
        if min(self.strip, self.grain, self.block, self.split + 1) < 1:
            raise ValueError("strip, grain and block must be at least 1, and split at least 0")


def vector_loop(geometry: Geometry, schedule: CpuSchedule) -> int:
    flat = flattened_loops(geometry, schedule.flatten)
    return [n for n in loops_named(schedule.vector, geometry) if n not in flat][-1]


def group_loop(form: Nest | Geometry | Specialisation, lane: int) -> int:
    """The one along which rows are taken abreast: the last of the role around the lanes' own."""
    role, roles = form.loops[lane].role, [form.loops[n].role for n in range(len(form.loops))]
    around = role + 1 if role > Role.REDUCED and role + 1 in roles else role - 1
    return max(n for n, each in enumerate(roles) if each == around)


def block_loop(form: Nest | Geometry, lane: int) -> int:
    """The one that is taken in blocks: the kept loop around that of the lanes."""
    return max(n for n in form.of(Role.KEPT) if n < lane)


def resident_columns(strip: int, lanes: int) -> int:
    """How many rows a task keeps side by side: the columns of its strip, or else its one row."""
    return strip * lanes if strip > 1 else 1


def specialisation(geometry: Geometry, schedule: CpuSchedule) -> Specialisation:
    """Compile in only what changes the instructions, so that other sizes can share the code."""
    lane, flat = vector_loop(geometry, schedule), flattened_loops(geometry, schedule.flatten)
    loops = []
    for number, (role, extent, strides) in enumerate(geometry.loops):
        known = {0} if role != Role.KEPT else set()
        if number in flat:  # with the step over a whole flat loop, the two make one run
            known = {0, 1, -1, *(geometry.loops[n].extent for n in flat if n != number)}
        elif number == lane and schedule.lanes > 1:
            known = {-1, *range(DENSE_STRIDE + 1)}
        elif schedule.abreast > 1 and number == group_loop(geometry, lane):
            known = {0, 1}
        elif schedule.block > 1 and number == block_loop(geometry, lane):
            known = {0}
        fixed = tuple(stride if stride in known else None for stride in strides)
        loops.append(LoopSpecialisation(int(role), extent if number in flat else None, fixed))
    return Specialisation(
        tuple(loops),
        len(geometry.gathered),
        geometry.reach < COMPACT_REACH,
        loop_to_split(geometry, schedule.flatten, schedule.split) if schedule.split else None,
    )


def lane_loop(nest: Nest, schedule: CpuSchedule) -> int:
    chunks = nest.window and nest.window.chunks
    return [n for n in loops_named(schedule.vector, nest) if not (nest.window and n == chunks)][-1]


def task_loops(nest: Nest, schedule: CpuSchedule) -> list[tuple[int, Size]]:
    """The kept loops, each with the number of tasks along it. That of the lanes comes last."""
    lane, width = lane_loop(nest, schedule), schedule.lanes * schedule.strip
    if schedule.abreast > 1:
        lane, width = group_loop(nest, lane), schedule.abreast
    loops = [(n, nest.loops[n].extent) for n in nest.of(Role.KEPT) if n != lane]
    if schedule.block > 1:
        rows, extent = loops.pop()
        loops.append((rows, sizes.ceil_divide(extent, schedule.block)))
    if nest.loops[lane].role == Role.KEPT:
        loops.append((lane, sizes.ceil_divide(nest.loops[lane].extent, width)))
    return loops


class Passes(NamedTuple):
    nests: list[tuple[Nest, CpuSchedule]]  # to run in turn
    workspace: Size = 0
    derived: Derived = ()


def passes(kernel: Kernel, assumed: Specialisation, schedule: CpuSchedule) -> Passes:
    # Beside 64-bit values, a narrow index would need each comparison's mask packed.
    nest = use_ranges(narrow_positions(specialise(kernel, assumed), beside_bytes=4))
    if schedule.rows == "merged":
        nest = nest.with_values(one_pass.merge_stages(nest.values))
    nest = fallbacks.set_apart(nest)

    if assumed.split is None:
        if schedule.rows == "resident":  # first, or each flat copy would claim a row
            columns = resident_columns(schedule.strip, schedule.lanes)
            nest = residency.keep_rows(nest, schedule.scratch, lane_loop(nest, schedule), columns)
        return Passes([(flattened(nest, assumed), schedule)])

    stops_early = schedule.search and searching.may_stop_early(nest.stores)
    nests, workspace = split(nest, assumed.split, stops_early)
    across = schedule.vector == "kept" and "kept" not in schedule.flatten
    merge = CpuSchedule("kept", min(schedule.lanes, 4) if across else 1, unroll=1)
    scheduled = [(flattened(n, assumed), schedule) if n.window else (n, merge) for n in nests]
    return Passes(scheduled, workspace, _chunking(nest, assumed, schedule))


def bypassed_store(nest: Nest, schedule: CpuSchedule) -> Place | None:
    """Only a lone dense row can be walked from the start of a cache line."""
    mapped = [store.place for store in nest.stores if store.per_element]
    if not schedule.bypass or len(mapped) != 1:
        return None
    row = nest.operands[mapped[0].operand]
    is_dense = row.strides[lane_loop(nest, schedule)] == 1
    return mapped[0] if is_dense and schedule.lanes * row.dtype.itemsize >= 16 else None


def _chunking(nest: Nest, assumed: Specialisation, schedule: CpuSchedule) -> Derived:
    assert assumed.split is not None
    loops = tuple(
        loop if fact.extent is None else loop._replace(role=GONE)
        for loop, fact in zip(nest.loops, assumed.loops, strict=True)
    )
    rolled = dataclasses.replace(nest, loops=loops)
    tasks = sizes.product(count for _, count in task_loops(rolled, schedule))
    length = sizes.product(nest.loops[n].extent for n in nest.of(Role.REDUCED))
    # No chunk but the last may be shorter than a vector, since a ragged one steps back.
    tile = schedule.unroll * (schedule.lanes if schedule.vector == "reduced" else schedule.abreast)
    tile *= 9 if schedule.streams > 1 else 1  # streams a power of two apart would share cache sets
    return chunking(
        nest.loops[assumed.split].extent,
        wanted=sizes.ceil_divide(schedule.split, tasks),
        most=length // schedule.grain,
        multiple=tile if assumed.split == rolled.of(Role.REDUCED)[-1] else 1,
    )
