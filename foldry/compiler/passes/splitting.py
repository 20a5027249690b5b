"""Shares a long reduction among tasks, as passes that each have nothing to merge across tasks.

Every stage becomes a pass that folds each chunk into the workspace, and a pass that merges those
states in chunk order. The chunks depend on the sizes alone, so threads cannot change a result.
"""

import dataclasses
from typing import NamedTuple

from foldry.abi.program import Role
from foldry.abi.variant import WORKSPACE, Derived
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.kernel import Place, Store, stages
from foldry.compiler.ir.nest import GONE, Loop, Nest, Operand, Window
from foldry.compiler.passes import fallbacks
from foldry.compiler.passes.accumulation import total_types
from foldry.core import dtypes, sizes
from foldry.core.dtypes import INT64, DType
from foldry.core.sizes import Size

CHUNK, CHUNKS = "chunk", "chunks"


class Split(NamedTuple):
    passes: list[Nest]  # those with a window walk the data; the others only merge
    workspace: Size


def split(nest: Nest, loop: int, stops_early: bool = False) -> Split:
    """Cut the reduced `loop` into CHUNKS chunks of CHUNK steps, both given at launch."""
    return _Splitter(nest, loop).run(stops_early)


class _Splitter:
    def __init__(self, nest: Nest, loop: int) -> None:
        self.nest = nest
        self.window = Window(loop, len(nest.loops), sizes.symbol(CHUNK))
        self.chunks = sizes.symbol(CHUNKS)
        self.operands = [x._replace(strides=(*x.strides, 0)) for x in nest.operands]
        self.workspace: Size = 0

    def run(self, stops_early: bool) -> Split:
        passes = []
        if stops_early:
            settled = self._allocate(INT64, per_chunk=False)
            self.window = self.window._replace(settled=settled)
            none_yet = ir.const(dtypes.bounds(INT64)[1], INT64)
            passes.append(self._merging([Store(settled, none_yet, per_element=False)]))
        known: dict[Node, Node] = {}
        all_stages = stages(self.nest.values)
        for number, folds in enumerate(all_stages, 1):
            partial, merged = [], {}
            for fold in folds:
                stores, merged_fold = self._through_workspace(fold, known)
                partial += stores
                for part in graph.parts(fold):
                    merged[part] = Node(Op.PART, (merged_fold,), part.dtype, (), part.field)
            results = []
            if folds is all_stages[-1]:
                results = self._own_stores(known | merged, per_element=False)
            if folds is not all_stages[-1] or any(store.per_element for store in self.nest.stores):
                redone = fallbacks.after_stage(self.nest.values, number)
                merged.update(zip(redone, ir.substitute(redone, known | merged), strict=True))
                for part, value in merged.items():
                    place = self._allocate(part.dtype, per_chunk=False)
                    results.append(Store(place, value, per_element=False))
                    known[part] = Node(Op.LOAD, (), part.dtype, (), place)
            passes += [self._walking(partial), self._merging(results)]
        if mapped := self._own_stores(known, per_element=True):
            passes.append(self._walking(mapped))
        return Split(passes, self.workspace)

    def _through_workspace(self, fold: Node, known: dict[Node, Node]) -> tuple[list[Store], Node]:
        """The stores of a chunk's state, and the fold that merges what they wrote."""
        chunk_fold = fold.with_args(ir.substitute(fold.args, known))
        stores, loads = [], []
        for number, dtype in enumerate(total_types(fold)):
            place = self._allocate(dtype, per_chunk=True)
            stores.append(Store(place, Node(Op.PART, (chunk_fold,), dtype, (), number), False))
            loads.append(Node(Op.LOAD, (), dtype, (), place))
        return stores, fold.with_args(loads)

    def _own_stores(self, known: dict[Node, Node], per_element: bool) -> list[Store]:
        return [
            store._replace(value=ir.substitute([store.value], known)[0])
            for store in self.nest.stores
            if store.per_element == per_element
        ]

    def _allocate(self, dtype: DType, per_chunk: bool) -> Place:
        strides: list[Size] = [0] * (len(self.nest.loops) + 1)
        count: Size = 1
        for loop in reversed(self.nest.of(Role.KEPT)):
            strides[loop] = count
            count *= self.nest.loops[loop].extent
        if per_chunk:
            strides[-1] = count
            count *= self.chunks
        address = sizes.symbol(WORKSPACE) + self.workspace
        self.operands.append(Operand(dtype, address, tuple(strides)))
        self.workspace += count * 8  # room for any type, which keeps the next one aligned
        return Place(len(self.operands) - 1)

    def _walking(self, stores: list[Store]) -> Nest:
        loops = (*self.nest.loops, Loop(Role.KEPT, self.chunks))
        return Nest(loops, tuple(self.operands), tuple(stores), self.nest.compact, self.window)

    def _merging(self, stores: list[Store]) -> Nest:
        loops = [Loop(GONE, 1) if loop.role == Role.REDUCED else loop for loop in self.nest.loops]
        loops.append(Loop(Role.REDUCED, self.chunks))
        unsplit = (*self.nest.loops, Loop(GONE, 1))
        walking = self._walking(stores)
        return dataclasses.replace(walking, loops=tuple(loops), window=None, unsplit=unsplit)


def chunking(extent: Size, wanted: Size, most: Size, multiple: int) -> Derived:
    """How a launch finds CHUNK and CHUNKS: `wanted` chunks, but `most` at most and 1 at least."""
    symbol = sizes.symbol
    return (
        ("wanted", wanted),
        ("most", most),
        ("fewer", sizes.minimum(symbol("wanted"), symbol("most"))),
        ("steps", sizes.ceil_divide(extent, sizes.maximum(symbol("fewer"), 1))),
        (CHUNK, sizes.ceil_divide(symbol("steps"), multiple) * multiple),
        (CHUNKS, sizes.ceil_divide(extent, symbol(CHUNK))),
    )
