"""A pass as a tile program sees it: which loops its tiles span, and the order of all its loops."""

from typing import NamedTuple

from foldry.abi.program import Role
from foldry.abi.tile_program import Arrangement
from foldry.compiler.ir.nest import Nest
from foldry.compiler.ir.tree import Kind, find
from foldry.runtime.ascend.products import BLOCK_BYTES
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules.loops import Loops

TILES = (8192, 4096, 2048, 1024, 512, 256)
LEVELS = (8, 12, 32)  # A tree with n of them keeps n partial states, and merges under 2 ** n.
_STATE_BYTES = 4  # Narrower types are computed in 32 bits.
STATES_A_BLOCK = BLOCK_BYTES // _STATE_BYTES
LEAST_CHUNK = 64  # With this many elements, the workspace's states add a few per cent of traffic.


class Tiled(NamedTuple):
    """A tile is lanes of a kept axis by steps of a reduced one. A map may have no steps."""

    lane: int
    step: int | None
    arrangement: Arrangement
    order: tuple[int, ...]  # It has all the axes, from the outermost in.
    roles: tuple[int, ...]

    @staticmethod
    def read(loops: Loops) -> "Tiled":
        along, down = loops.lanes[0].axis, find(loops.jammed, Kind.ROW)
        order = tuple([level.axis for level in loops.rolled])
        if down is None:
            return Tiled(along, None, "flat", order, loops.roles)
        if loops.roles[along] == Role.KEPT:
            return Tiled(along, down.axis, "columns", order, loops.roles)
        return Tiled(down.axis, along, "rows", order, loops.roles)

    def of(self, role: int) -> list[int]:
        """The axes of that role as a core walks them, from the outermost in."""
        return [axis for axis in self.order if self.roles[axis] == role]

    @property
    def is_blocked(self) -> bool:
        """Whether a kept loop runs inside the loop over tiles of lanes."""
        return self.of(Role.KEPT)[-1] != self.lane

    @property
    def row(self) -> int | None:
        return self.lane if self.arrangement == "rows" else self.step

    @property
    def column(self) -> int:
        return self.step if self.arrangement == "rows" and self.step is not None else self.lane


class FromSizes(NamedTuple):
    """What the extents and strides decide, and no step does. `AscendSchedule` describes each."""

    scalar: tuple[int, ...] = ()
    long_rows: bool = False
    nested_levels: int = LEVELS[-1]


class Pass(NamedTuple):
    nest: Nest
    loops: Loops
    derived: FromSizes

    @property
    def tiled(self) -> Tiled:
        return Tiled.read(self.loops)


def chunk_multiple(loop: int, along_rows: int | None) -> int:
    return LEAST_STEPS if loop == along_rows else 1


def lane_multiple(nest: Nest) -> int:
    """Lanes in such multiples keep each row of a tile of columns on a block."""
    itemsizes = (operand.dtype.itemsize for operand in nest.used_operands.values())
    return BLOCK_BYTES // min(_STATE_BYTES, *itemsizes)
