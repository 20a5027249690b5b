"""Runs the passes that the steps ask for, which turn a nest into those that are launched."""

from typing import NamedTuple

from foldry.abi.program import Role
from foldry.abi.variant import Derived
from foldry.compiler.ir.nest import Nest
from foldry.compiler.ir.tree import Kind, Tree, find, trips
from foldry.compiler.passes import fallbacks, one_pass, residency, splitting, unrolling
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.schedules import placing
from foldry.schedules.loops import Limits, Loops, naive
from foldry.schedules.profile import Profile
from foldry.schedules.schedule import Schedule
from foldry.schedules.verifying import verify

_STREAM_SKEW = 9  # Streams that lie a power of two apart would share the cache's sets.


class Pass(NamedTuple):
    nest: Nest
    loops: Loops

    def tree(self) -> Tree:
        nest = self.nest
        for axis in sorted((level.axis for level in self.loops.flat), reverse=True):
            nest = unrolling.unroll(nest, axis)
        return verify(placing.build(nest, self.loops))

    def readable_tree(self) -> Tree:
        """The same, with one copy of the code in each loop that is unrolled in full."""
        return placing.build(self.nest, self.loops)

    @property
    def tasks(self) -> Size:
        """On a GPU, these are blocks."""
        window = self.nest.window
        chunks = self.nest.loops[window.chunks].extent if window else 1
        return tasks_per_chunk(self.nest, self.loops) * chunks


class Passes(NamedTuple):
    passes: list[Pass]
    workspace: Size = 0
    derived: Derived = ()


def passes(nest: Nest, loops: Loops, about: Profile, limits: Limits, merging: Schedule) -> Passes:
    """`merging` is the schedule of the passes that merge the states of chunks."""
    if loops.one_pass:
        nest = nest.with_values(one_pass.merge_stages(nest.values))
    nest = fallbacks.set_apart(nest)
    if loops.buffer and loops.buffer.nbytes:
        lane = loops.lanes[-1].axis if loops.lanes else None
        room = residency.Room(loops.buffer.nbytes, about.kept_rows, about.kept_itemsize)
        nest = residency.keep_rows(nest, room, loops.widths(), lane)
    if not loops.chunks:
        return Passes([Pass(nest, loops)])

    axis, tasks, grain = loops.chunks
    nests, workspace = splitting.split(nest, axis, placing.stops_early(nest, loops))
    length = sizes.product(nest.loops[n].extent for n in nest.of(Role.REDUCED))
    levels = loops.on(axis)
    derived = splitting.chunking(
        nest.loops[axis].extent,
        wanted=sizes.ceil_divide(tasks, tasks_per_chunk(nest, loops)),
        most=length // grain,
        multiple=levels[0].step * (_STREAM_SKEW if find(levels, Kind.STREAM) else 1),
    )
    merged = naive(tuple(loop.role for loop in next(x for x in nests if not x.window).loops))
    for step in merging.steps:
        merged = step.apply(merged, about, limits)
    merged = merged.finished(limits)
    return Passes([Pass(x, loops if x.window else merged) for x in nests], workspace, derived)


def tasks_per_chunk(nest: Nest, loops: Loops) -> Size:
    levels = (x for x in loops.rolled if x.kind is Kind.TASK and not loops.is_chunks(x))
    rows = sizes.product(sizes.ceil_divide(nest.loops[x.axis].extent, x.step) for x in levels)
    return sizes.ceil_divide(rows, loops.threads // trips(loops.jammed, Kind.THREAD) or 1)
