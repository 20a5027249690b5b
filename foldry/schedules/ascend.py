"""Ascend's schedule record, and the passes that it makes of a kernel."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from foldry import sizes
from foldry.compiler import ir, streaming
from foldry.compiler.accumulation import narrow_positions
from foldry.compiler.ir import Node
from foldry.compiler.kernel import Kernel, stages
from foldry.compiler.nest import Loop, Nest, Operand, specialise
from foldry.compiler.splitting import CHUNKS, chunking, split
from foldry.dtypes import FLOAT32, FLOAT64, INT32
from foldry.runtime.ascend.products import BLOCK_BYTES, PRODUCTS, Product
from foldry.runtime.ascend.program import Arrangement
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.runtime.geometry import SHORT, Geometry
from foldry.runtime.program import Role
from foldry.runtime.variant import COMPACT_REACH, WORKSPACE, Derived, Facts, LoopFacts
from foldry.schedules.cpu import CpuSchedule
from foldry.sizes import Size

TILES = (8192, 4096, 2048, 1024, 512, 256)
LEVELS = (8, 12, 32)  # a tree with n of them keeps n partial states, and merges under 2 ** n
STATES_A_BLOCK = BLOCK_BYTES // 4
_STATES_FOR_ANY_PRODUCT = STATES_A_BLOCK * max(product.cores for product in PRODUCTS)
LEAST_CHUNK = 64  # reduced elements: the states in the workspace then add a few per cent of traffic


@dataclass(frozen=True)
class AscendSchedule:
    """How one kernel runs on the vector cores. Whatever does not fit is scaled back."""

    vector: Literal["kept", "reduced"] = "reduced"  # the loop that runs along a tile's rows
    tile: int = TILES[0]  # the most elements in a tile; each launch chooses its shape
    split: bool = False  # share a reduced loop among the cores, through a workspace
    rows: Literal["recomputed", "resident", "merged"] = "recomputed"  # between dependent stages
    scalar: tuple[int, ...] = ()  # operands whose rows overlap or run backwards, which DMA cannot
    long_rows: bool = False  # resident rows get more of the buffer, and their weights none
    nested: bool = True  # the operands of nested reductions stay in the buffer, as far as they fit
    nested_levels: int = LEVELS[-1]  # of the tree that sums a nested reduction

    def __post_init__(self) -> None:
        if self.vector not in ("kept", "reduced"):
            raise ValueError(f"vector is 'kept' or 'reduced', not {self.vector!r}")
        if self.tile not in TILES:
            raise ValueError(f"tile must be one of {TILES}, not {self.tile!r}")
        if self.rows not in ("recomputed", "resident", "merged"):
            raise ValueError(f"rows are 'recomputed', 'resident' or 'merged', not {self.rows!r}")


@dataclass(frozen=True)
class OnCpu:
    """The schedule of a kernel that the vector cores cannot run."""

    reason: str
    schedule: CpuSchedule

    def __str__(self) -> str:
        return f"runs on the CPU target, since {self.reason}; {self.schedule}"


class Tiled(NamedTuple):
    """The loops that a tile spans. A map has no reduced one, unless a kept one stands in."""

    lane: int
    step: int | None
    arrangement: Arrangement

    @property
    def row(self) -> int | None:
        return self.lane if self.arrangement == "rows" else self.step

    @property
    def column(self) -> int:
        return self.step if self.arrangement == "rows" and self.step is not None else self.lane


def tiled_loops(form: Geometry | Facts, schedule: AscendSchedule) -> Tiled:
    kept, reduced = ([n for n, x in enumerate(form.loops) if x[0] == role] for role in Role)
    if reduced:
        return Tiled(kept[-1], reduced[-1], "rows" if schedule.vector == "reduced" else "columns")
    if schedule.vector == "reduced" and len(kept) > 1:
        return Tiled(kept[-2], kept[-1], "rows")
    return Tiled(kept[-1], None, "flat")


def facts(geometry: Geometry, schedule: AscendSchedule) -> Facts:
    """Compile in only which operands stand still, and which are contiguous along a tile."""
    tiled = tiled_loops(geometry, schedule)
    empty = any(loop.extent == 0 for loop in geometry.loops)
    loops = []
    for number, (role, extent, strides) in enumerate(geometry.loops):
        known = {0, 1} if number in (tiled.lane, tiled.step) else {0}
        if empty or extent == 1:
            known = set()
        short = role > Role.REDUCED and extent <= SHORT
        fixed = tuple(stride if stride in known else None for stride in strides)
        loops.append(LoopFacts(int(role), extent if short else None, fixed))
    cut = _split_loop(geometry, tiled) if schedule.split else None
    return Facts(tuple(loops), len(geometry.gathered), geometry.reach < COMPACT_REACH, cut)


def _split_loop(geometry: Geometry, tiled: Tiled) -> int:
    """The one with the most chunks, unless one that lies outside the kept loops has enough.

    Chunks of that one follow each other through memory, so a map can be cut almost anywhere.
    """
    reduced, lane = geometry.of(Role.REDUCED), geometry.loops[tiled.lane]
    outermost = geometry.loops[reduced[0]]
    pairs = zip(outermost.strides, lane.strides, strict=True)
    outside = all(abs(down) > abs(along) for down, along in pairs if down and along)
    states = outermost.extent * geometry.count(Role.KEPT)
    if outside and tiled.column == reduced[-1] != reduced[0] and states >= _STATES_FOR_ANY_PRODUCT:
        return reduced[0]
    return max(reduced, key=lambda n: geometry.loops[n].extent / _chunk_multiple(n, tiled))


def _chunk_multiple(loop: int, tiled: Tiled) -> int:
    return LEAST_STEPS if loop == tiled.column else 1


def lane_multiple(nest: Nest) -> int:
    """Lanes in such multiples keep each row of a tile of columns on a block."""
    return BLOCK_BYTES // min(4, *(x.dtype.itemsize for x in nest.used_operands.values()))


def residents(nest: Nest, schedule: AscendSchedule, product: Product) -> tuple[list[Node], int]:
    """The loads of several stages or of every row, and the room for each in elements."""
    if schedule.rows != "resident":
        return [], 0
    values = nest.values
    reduced, kept = set(nest.of(Role.REDUCED)), set(nest.of(Role.KEPT))
    sweeps = [[arg for fold in folds for arg in fold.args] for folds in stages(values)]
    sweeps.append([v for v, store in zip(values, nest.stores, strict=True) if store.per_element])

    def stage_result(node: Node) -> bool:
        return node.op == "reduce" and bool(node.attr[1] == Role.REDUCED)

    loads = [n for roots in sweeps for n in ir.walk(roots, stage_result) if n.op == "load"]
    staying = [
        load
        for load in dict.fromkeys(loads)
        if not load.args
        and (moves := nest.free(load)) & reduced
        and moves <= reduced | kept
        and (loads.count(load) > 1 or not (moves & kept or schedule.long_rows))
    ]
    return staying, room_for(staying, product.buffer_bytes * (3 if schedule.long_rows else 2) // 4)


def room_for(loads: list[Node], nbytes: int) -> int:
    """The elements of each, if they share these bytes."""
    itemsizes = sum(load.dtype.itemsize for load in loads)
    return itemsizes and nbytes // itemsizes // LEAST_STEPS * LEAST_STEPS


class Passes(NamedTuple):
    nests: list[tuple[Nest, Tiled]]  # to launch in turn
    workspace: Size = 0
    derived: Derived = ()


def tiled_nest(kernel: Kernel, assumed: Facts, schedule: AscendSchedule) -> tuple[Nest, Tiled]:
    nest, tiled = narrow_positions(specialise(kernel, assumed)), tiled_loops(assumed, schedule)
    if tiled.step is not None and not nest.of(Role.REDUCED):
        loops = list(nest.loops)
        loops[tiled.step] = loops[tiled.step]._replace(role=Role.REDUCED)
        stores = tuple(store._replace(per_element=True) for store in nest.stores)
        nest = dataclasses.replace(nest, loops=tuple(loops), stores=stores)
    if schedule.rows == "merged":
        nest = nest.with_values(streaming.stream(nest.values))
    return nest, tiled


def passes(kernel: Kernel, assumed: Facts, schedule: AscendSchedule, product: Product) -> Passes:
    nest, tiled = tiled_nest(kernel, assumed, schedule)
    if assumed.split is None:
        return Passes([(nest, tiled)])
    nests, _ = split(nest, assumed.split)
    kept, reduced = (sizes.product(nest.loops[n].extent for n in nest.of(role)) for role in Role)
    pitch = sizes.maximum(kept, STATES_A_BLOCK)  # so that a few states do not tie cores together
    states, workspace = _own_states(nests[-1].operands[len(nest.operands) :], kept, pitch)
    nests = [_with_states(each, len(nest.operands), states) for each in nests]

    # Rounding the chunk up can halve their number, so ask for two blocks of states a core.
    extent, multiple = nest.loops[assumed.split].extent, _chunk_multiple(assumed.split, tiled)
    wanted = sizes.ceil_divide(2 * STATES_A_BLOCK, pitch) * product.cores
    derived = chunking(extent, wanted, most=reduced // LEAST_CHUNK, multiple=multiple)
    if window := nests[-1].window:
        # The map leaves no states, so its chunks can be short enough for every core in two waves.
        strip, strips = sizes.symbol("strip"), sizes.symbol("strips")
        narrowest = min(store.value.dtype.itemsize for store in nests[-1].stores)
        wanted_strip = extent // (3 * product.cores * multiple) * multiple
        derived += (
            ("strip", sizes.maximum(wanted_strip, min(multiple, BLOCK_BYTES // narrowest))),
            ("strips", sizes.ceil_divide(extent, strip)),
        )
        loops = (*nests[-1].loops[:-1], Loop(Role.KEPT, strips))
        nests[-1] = dataclasses.replace(nests[-1], loops=loops, window=window._replace(size=strip))
    merging = Tiled(tiled.lane, len(nest.loops), "columns")
    return Passes([(n, tiled if n.window else merging) for n in nests], workspace, derived)


def _own_states(states: Sequence[Operand], kept: Size, pitch: Size) -> tuple[list[Operand], Size]:
    """The workspace's arrays, each starting on a block, and the bytes of them all."""
    placed = []
    nbytes: Size = 0
    for state in states:
        dtype = FLOAT32 if state.dtype == FLOAT64 else state.dtype
        dtype = INT32 if dtype.itemsize < 4 else dtype  # more to a block would make cuts coarse
        per_chunk = state.strides[-1] != 0
        strides = (*state.strides[:-1], pitch if per_chunk else 0)
        placed.append(Operand(dtype, sizes.symbol(WORKSPACE) + nbytes, strides))
        count = pitch * sizes.symbol(CHUNKS) if per_chunk else kept
        nbytes += sizes.ceil_divide(count * dtype.itemsize, BLOCK_BYTES) * BLOCK_BYTES
    return placed, nbytes


def _with_states(nest: Nest, first: int, states: list[Operand]) -> Nest:
    operands = (*nest.operands[:first], *states)

    def retyped(node: Node) -> Node:
        if node.op in ("load", "part") and node.dtype == FLOAT64:
            return Node(node.op, node.args, FLOAT32, (), node.attr)
        if node.op == "load" and node.attr.operand >= first:
            return ir.cast(
                Node("load", (), operands[node.attr.operand].dtype, (), node.attr), node.dtype
            )
        return node

    values = (
        value if place.operand < first else ir.cast(value, operands[place.operand].dtype)
        for (place, *_), value in zip(nest.stores, ir.rewrite(nest.values, retyped), strict=True)
    )
    return dataclasses.replace(nest, operands=operands).with_values(values)
