"""The passes that an Ascend schedule makes of a kernel: one, or those of a split."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from foldry.abi.program import Role
from foldry.abi.variant import WORKSPACE, Derived, Specialisation
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.nest import Loop, Nest, Operand, specialise
from foldry.compiler.passes import one_pass
from foldry.compiler.passes.accumulation import narrow_positions
from foldry.compiler.passes.splitting import CHUNKS, chunking, split
from foldry.core import sizes
from foldry.core.dtypes import FLOAT32, FLOAT64, INT32
from foldry.core.sizes import Size
from foldry.runtime.ascend.products import BLOCK_BYTES, Product
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules.ascend.residency import Staying, cached, depth, loop_to_block
from foldry.schedules.ascend.steps import tiled_over
from foldry.schedules.ascend.tiles import (
    LEAST_CHUNK,
    STATES_A_BLOCK,
    FromSizes,
    Pass,
    Tiled,
    chunk_multiple,
)
from foldry.schedules.loops import Loops, naive

# Rounding a chunk up can halve their number, so a core asks for two blocks of states.
_LEAST_STATES_A_CORE = 2 * STATES_A_BLOCK
_STRIPS_A_CORE = 3  # A map that has this many can keep every core busy in two waves.
_MOST_STATES_A_CORE = 1024  # more would only enlarge the workspace
_ELEMENTS_A_STATE = 16  # of the largest operand, at least, when chunks shrink to fit a cache


class Passes(NamedTuple):
    passes: list[Pass]  # to launch in turn
    workspace: Size = 0
    derived: Derived = ()


def tiled_nest(kernel: Kernel, assumed: Specialisation, loops: Loops) -> Nest:
    nest, step = narrow_positions(specialise(kernel, assumed)), Tiled.read(loops).step
    if step is not None and not nest.of(Role.REDUCED):
        axes = list(nest.loops)
        axes[step] = axes[step]._replace(role=Role.REDUCED)
        stores = tuple(store._replace(per_element=True) for store in nest.stores)
        nest = dataclasses.replace(nest, loops=tuple(axes), stores=stores)
    return nest.with_values(one_pass.merge_stages(nest.values)) if loops.one_pass else nest


def passes(
    kernel: Kernel, assumed: Specialisation, loops: Loops, from_sizes: FromSizes, product: Product
) -> Passes:
    def scheduled(nest: Nest) -> Pass:
        merges = loops.chunks and not nest.window
        return Pass(nest, _merging(nest, loops) if merges else _blocked(nest, loops), from_sizes)

    nest, tiled = tiled_nest(kernel, assumed, loops), Tiled.read(loops)
    if not loops.chunks:
        return Passes([scheduled(nest)])
    axis = loops.chunks.axis
    nests, _ = split(nest, axis)
    kept, reduced = (sizes.product(nest.loops[n].extent for n in nest.of(role)) for role in Role)
    spread = {n: nest.loops[n].extent for n in loops.spread}
    around = sizes.product(spread.values())
    pitch = sizes.maximum(kept, STATES_A_BLOCK)  # so that a few states do not tie cores together
    added = nests[-1].operands[len(nest.operands) :]
    states, workspace = _own_states(added, kept, pitch, around * sizes.symbol(CHUNKS))
    nests = [_spread(_with_states(each, len(nest.operands), states), spread) for each in nests]

    extent, multiple = nest.loops[axis].extent, chunk_multiple(axis, tiled.column)
    few_kept = sizes.ceil_divide(_LEAST_STATES_A_CORE, pitch) * product.cores
    many_kept = sizes.ceil_divide(_MOST_STATES_A_CORE * product.cores, pitch)
    wanted = sizes.ceil_divide(sizes.minimum(few_kept, many_kept), around)
    to_fit = _chunks_to_fit(nests[0], tiled, cached(scheduled(nests[0]), product))
    derived = chunking(
        extent, sizes.maximum(wanted, to_fit), reduced // around // LEAST_CHUNK, multiple
    )
    if nests[-1].window:
        # The map leaves no states, so its chunks can be shorter.
        strips = sizes.maximum(sizes.ceil_divide(_STRIPS_A_CORE * product.cores, around), to_fit)
        nests[-1], more = _in_strips(nests[-1], strips, multiple)
        derived += more
    return Passes(list(map(scheduled, nests)), workspace, derived)


def _blocked(nest: Nest, loops: Loops) -> Loops:
    """The passes of a split read different operands, so each finds its own loop to move."""
    if not loops.blocked:
        return loops
    inner = loop_to_block(nest, Tiled.read(loops))
    kept = sorted(loops.of(Role.KEPT), key=lambda level: level.axis == inner)
    return dataclasses.replace(loops, blocked=False).with_levels(
        [*kept, *loops.rolled[len(kept) :]]
    )


def _merging(nest: Nest, loops: Loops) -> Loops:
    """Tiles of columns walk down the chunks. The kept loops keep their order around the lanes."""
    merging, lane = naive(tuple(loop.role for loop in nest.loops)), Tiled.read(loops).lane
    kept = [level for level in loops.of(Role.KEPT) if level.axis in nest.of(Role.KEPT)]
    kept.sort(key=lambda level: level.axis == lane)
    merging = dataclasses.replace(merging, tile=loops.tile, cached=loops.cached)
    merging = merging.with_levels([*kept, *merging.rolled[len(kept) :]])
    return tiled_over(merging, down=len(nest.loops) - 1, along=lane)


def _in_strips(nest: Nest, wanted: Size, multiple: int) -> tuple[Nest, Derived]:
    """A map with chunks of its own: that many or more, as long as each fills a block."""
    assert nest.window is not None
    strip, strips = sizes.symbol("strip"), sizes.symbol("strips")
    extent = nest.loops[nest.window.loop].extent
    narrowest = min(store.value.dtype.itemsize for store in nest.stores)
    shortest = min(multiple, BLOCK_BYTES // narrowest)
    derived = (
        ("strip", sizes.maximum(extent // (wanted * multiple) * multiple, shortest)),
        ("strips", sizes.ceil_divide(extent, strip)),
    )
    loops = (*nest.loops[:-1], Loop(Role.KEPT, strips))
    return dataclasses.replace(nest, loops=loops, window=nest.window._replace(size=strip)), derived


def _spread(nest: Nest, spread: dict[int, Size]) -> Nest:
    """Each step of these loops gets chunks of its own, with states that follow the last one's."""
    loops, strides = list(nest.loops), [list(operand.strides) for operand in nest.operands]
    states = nest.loops[-1].extent
    for loop, extent in reversed(spread.items()):
        for each in strides:
            each[loop] += each[-1] * states  # only the workspace moves along the chunks
        states *= extent
        if nest.window:
            loops[loop] = Loop(Role.KEPT, extent)
        else:
            loops[-1] = Loop(Role.REDUCED, states)
    pairs = zip(nest.operands, strides, strict=True)
    operands = tuple(operand._replace(strides=tuple(own)) for operand, own in pairs)
    return dataclasses.replace(nest, loops=tuple(loops), operands=operands)


def _chunks_to_fit(nest: Nest, tiled: Tiled, cache: Staying) -> Size:
    """So many that a chunk of each cached load fits, unless their states would rival the input."""
    assert nest.window is not None
    loop, chunks = nest.window.loop, nest.window.chunks
    needed: Size = 0
    for load in cache.loads:
        if loop in nest.free(load):
            lanes = LEAST_STEPS if tiled.lane in nest.free(load) else 1
            steps = cache.room // lanes // depth(nest, load, {loop: 1})
            multiple = chunk_multiple(loop, tiled.column)
            whole = sizes.maximum(steps // multiple, 1) * multiple
            needed = sizes.maximum(needed, sizes.ceil_divide(nest.loops[loop].extent, whole))
    if needed == 0:
        return 0
    spans = (nest.free(node) for node in ir.walk(nest.values) if node.op is Op.LOAD)
    footprints = (sizes.product(nest.loops[n].extent for n in loops) for loops in spans)
    largest = functools.reduce(sizes.maximum, footprints)
    states = sizes.product(nest.loops[n].extent for n in nest.of(Role.KEPT) if n != chunks)
    return sizes.minimum(needed, largest // (states * _ELEMENTS_A_STATE))


def _own_states(
    states: Sequence[Operand], kept: Size, pitch: Size, chunks: Size
) -> tuple[list[Operand], Size]:
    """The workspace's arrays, each starting on a block, and the bytes of them all."""
    placed = []
    nbytes: Size = 0
    for state in states:
        dtype = FLOAT32 if state.dtype == FLOAT64 else state.dtype
        dtype = INT32 if dtype.itemsize < 4 else dtype  # more to a block would make cuts coarse
        per_chunk = state.strides[-1] != 0
        strides = (*state.strides[:-1], pitch if per_chunk else 0)
        placed.append(Operand(dtype, sizes.symbol(WORKSPACE) + nbytes, strides))
        count = pitch * chunks if per_chunk else kept
        nbytes += sizes.ceil_divide(count * dtype.itemsize, BLOCK_BYTES) * BLOCK_BYTES
    return placed, nbytes


def _with_states(nest: Nest, first: int, states: list[Operand]) -> Nest:
    operands = (*nest.operands[:first], *states)

    def retyped(node: Node) -> Node:
        if node.op in (Op.LOAD, Op.PART) and node.dtype == FLOAT64:
            return Node(node.op, node.args, FLOAT32, (), node.attr)
        if node.op is Op.LOAD and node.place.operand >= first:
            return ir.cast(
                Node(Op.LOAD, (), operands[node.place.operand].dtype, (), node.place), node.dtype
            )
        return node

    values = (
        value if place.operand < first else ir.cast(value, operands[place.operand].dtype)
        for (place, *_), value in zip(nest.stores, ir.rewrite(nest.values, retyped), strict=True)
    )
    return dataclasses.replace(nest, operands=operands).with_values(values)
