"""Completes a tile program for its launcher: arguments, buffers and the shape of the work."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from foldry.abi import tile_program as tiles
from foldry.abi.program import Role
from foldry.abi.tile_program import Given, HostStep, Pointer, Sweep, TileProgram, Work, Written
from foldry.compiler.ir.kernel import Store
from foldry.compiler.ir.nest import Nest
from foldry.core import sizes
from foldry.core.sizes import Size, Symbolic
from foldry.runtime.ascend.tiling import WIDTH
from foldry.schedules.ascend.tiles import Tiled, lane_multiple
from foldry.targets.ascend import buffers
from foldry.targets.ascend.transfers import LANES
from foldry.targets.ascend.writing import Writer


def kept_extents(nest: Nest, tiled: Tiled) -> dict[int, Size]:
    """In one launch, by loop, as they are flattened into positions."""
    extents = {n: nest.loops[n].extent for n in tiled.of(Role.KEPT)}
    return extents | {tiled.lane: sizes.ceil_divide(sizes.symbol(WIDTH), _lanes_a_position(tiled))}


def _lanes_a_position(tiled: Tiled) -> Size:
    return LANES if tiled.is_blocked else 1


def work(
    nest: Nest,
    tiled: Tiled,
    capacity: int,
    resident: int,
    most_lanes: Size | None,
    pointers: Mapping[int, Pointer],
) -> Work:
    kept = kept_extents(nest, tiled)
    reduced = [
        nest.window.size if nest.window and nest.window.loop == n else nest.loops[n].extent
        for n in tiled.of(Role.REDUCED)
    ]
    roles = {loop.role for loop in nest.loops if loop.role > Role.REDUCED}
    return Work(
        tiled.arrangement,
        capacity,
        tuple(kept.values()),
        tuple(reduced),
        sum(sizes.product(nest.loops[n].extent for n in nest.of(role)) for role in roles),
        lane_multiple(nest),
        resident,
        tuple(_written(nest, tiled, store, pointers[store.place.operand]) for store in nest.stores),
        nest.loops[tiled.lane].extent,
        most_lanes,
        tiled.is_blocked,
    )


def _written(nest: Nest, tiled: Tiled, store: Store, pointer: Pointer) -> Written:
    strides = nest.operands[store.place.operand].strides
    sweeps = {}
    weight: Size = 1
    for loop, extent in reversed(kept_extents(nest, tiled).items()):
        sweeps[loop] = Sweep(extent, strides[loop], weight)
        weight *= extent
    lane = sweeps[tiled.lane]
    sweeps[tiled.lane] = lane._replace(extent=sizes.symbol(WIDTH), divisor=_lanes_a_position(tiled))
    if store.per_element:
        sweeps |= {n: Sweep(nest.loops[n].extent, strides[n], 0) for n in nest.of(Role.REDUCED)}
        if window := nest.window:
            weight = sweeps.pop(window.chunks).weight
            sweeps[window.loop] = sweeps[window.loop]._replace(weight=weight, divisor=window.size)
    return Written(pointer.name, pointer.dtype.itemsize, tuple(sweeps.values()))


def program(
    name: str,
    nest: Nest,
    code: Writer,
    pointers: Mapping[int, Pointer],
    host: Sequence[HostStep],
    described: Work,
) -> TileProgram:
    parts = list(_parts(code.body))
    used = set().union(*map(sizes.names, {part for part in parts if isinstance(part, Symbolic)}))
    defined = {tiles.CORE}
    for statement in tiles.walk(code.body):
        defined.update(field for field in statement[:2] if isinstance(field, str))
    operands = sorted(pointers)
    return TileProgram(
        name,
        tuple(pointers[operand] for operand in operands),
        tuple(nest.operands[operand].address for operand in operands),
        tuple(sorted(used - defined | {"levels"})),
        tuple(dict.fromkeys(part for part in parts if isinstance(part, Given))),
        tuple(host),
        *buffers.place(code.buffers, code.body),
        described,
        tuple(code.body),
    )


def _parts(record: Any) -> Iterator[Any]:
    yield record
    if isinstance(record, tuple | list):
        for field in record:
            yield from _parts(field)
