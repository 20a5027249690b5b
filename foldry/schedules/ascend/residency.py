"""Which loads of a pass stay in the Unified Buffer, and how much of it they get."""

from dataclasses import dataclass

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import stages
from foldry.compiler.ir.nest import Nest
from foldry.core import sizes
from foldry.core.sizes import Size
from foldry.runtime.ascend.products import Product
from foldry.runtime.ascend.tiling import LEAST_STEPS
from foldry.schedules.ascend.tiles import Pass, Tiled

# These are shares of the buffer. Tiles and their temporaries get the rest.
_ROWS_SHARE, _LONG_ROWS_SHARE = 1 / 2, 3 / 4
_CACHE_SHARE, _CACHE_SHARE_BESIDE_ROWS = 1 / 2, 1 / 8


@dataclass(frozen=True)
class Staying:
    loads: list[Node]
    nbytes: int  # for them all

    @property
    def room(self) -> int:
        """For each, in elements."""
        itemsizes = sum(load.dtype.itemsize for load in self.loads)
        return itemsizes and self.nbytes // itemsizes // LEAST_STEPS * LEAST_STEPS


def resident(tiled_pass: Pass, product: Product) -> Staying:
    """The loads of several stages or of every row. `fitting.py` sees that they fit."""
    nest, long_rows = tiled_pass.nest, tiled_pass.derived.long_rows
    if not tiled_pass.loops.buffer:
        return Staying([], 0)
    values = nest.values
    reduced, kept = set(nest.of(Role.REDUCED)), set(nest.of(Role.KEPT))
    sweeps = [[arg for fold in folds for arg in fold.args] for folds in stages(values)]
    sweeps.append([v for v, store in zip(values, nest.stores, strict=True) if store.per_element])

    def stage_result(node: Node) -> bool:
        return node.op is Op.REDUCE and bool(node.role == Role.REDUCED)

    loads = [n for roots in sweeps for n in ir.walk(roots, stage_result) if n.op is Op.LOAD]
    staying = [
        load
        for load in dict.fromkeys(loads)
        if not load.args
        and (moves := nest.free(load)) & reduced
        and moves <= reduced | kept
        and (loads.count(load) > 1 or not (moves & kept or long_rows))
    ]
    share = _LONG_ROWS_SHARE if long_rows else _ROWS_SHARE
    return Staying(staying, int(product.buffer_bytes * share))


def cached(tiled_pass: Pass, product: Product) -> Staying:
    """The other loads that a core meets again. As much of them stays as there is room for."""
    nest, tiled = tiled_pass.nest, tiled_pass.tiled
    rows = resident(tiled_pass, product).loads
    kept, reduced = (set(nest.of(role)) for role in Role)
    folds = [n for n in ir.walk(nest.values) if n.op is Op.REDUCE and n.role > Role.REDUCED]
    in_each_tile = set(ir.walk(fold for fold in folds if nest.free(fold) & reduced))
    fastest = tiled.of(Role.KEPT)[-1]

    def is_met_again(load: Node) -> bool:
        moves = moving(nest, load)
        nested = bool(moves - kept - reduced)
        if ("nested" if nested else "broadcasts") not in tiled_pass.loops.cached:
            return False
        if moves & reduced or (nested and load in in_each_tile):
            return fastest not in moves or bool(reduced - moves)
        # Next to a reduction's tiles, one value a lane is not worth its room.
        return fastest not in moves and (nested or not reduced)

    loads = [
        load
        for load in ir.walk(nest.values)
        if load.op is Op.LOAD
        and not load.args
        and load not in rows
        and nest.free(load) & {tiled.lane, tiled.step}
        and is_met_again(load)
    ]
    share = _CACHE_SHARE_BESIDE_ROWS if rows else _CACHE_SHARE
    return Staying(loads, int(product.buffer_bytes * share))


def loop_to_block(nest: Nest, tiled: Tiled) -> int | None:
    """The innermost kept loop of which each step finds the same tile of some load."""
    kept = tiled.of(Role.KEPT)
    loads = (moving(nest, node) for node in ir.walk(nest.values) if node.op is Op.LOAD)
    whole = [x for x in loads if tiled.lane in x and (tiled.step is None or x.difference(kept))]
    return next((loop for loop in kept[::-1] if any(loop not in x for x in whole)), None)


def moving(nest: Nest, load: Node) -> frozenset[int]:
    """The loops along which it changes. Whatever follows a split loop follows its chunks too."""
    loops, window = nest.free(load), nest.window
    return loops | {window.chunks} if window and window.loop in loops else loops


def depth(nest: Nest, load: Node, extents: dict[int, Size]) -> Size:
    """Its elements for one lane, if some of the loops have these extents."""
    loops = nest.free(load).difference(nest.of(Role.KEPT))
    return sizes.product(extents.get(n, nest.loops[n].extent) for n in loops)
