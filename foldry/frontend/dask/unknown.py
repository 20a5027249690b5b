"""Axes whose chunk sizes Dask does not know, as after indexing with a mask.

Such an axis is traced as a named size. Its chunks are followed by their numbers, and its length is
one more lazy value, so nothing is read before `compute`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.core import sizes
from foldry.core.dtypes import INT64
from foldry.core.sizes import Shape, Size
from foldry.core.spec import Spec
from foldry.frontend.dask import chunking, tasks
from foldry.frontend.dask.chunking import Cuts


class Unsized(Spec):
    """Stands for a Dask array in a trace. Like Dask, it pairs axes that have as many chunks."""

    array: Any

    def __init__(self, array: Any) -> None:
        ranks = itertools.count()
        shape = (
            f"unknown{next(ranks)}_in_{blocks}_chunks" if math.isnan(size) else size
            for size, blocks in zip(array.shape, array.numblocks, strict=True)
        )
        super().__init__(shape, array.dtype)
        object.__setattr__(self, "array", array)


class UnknownAxes:
    """The unknown axes among a call's inputs, by their names."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._axes: defaultdict[Size, list[tuple[Any, int]]] = defaultdict(list)
        for x in inputs:
            for axis, size in enumerate(x.shape if isinstance(x, Unsized) else ()):
                if not isinstance(size, int):
                    self._axes[size].append((x.array, axis))

    def cuts(self, shape: Shape) -> Cuts:
        """The cuts that every node of this shape has, since an unknown axis is never rechunked."""
        return tuple(frozenset(range(0 if type(n) is int else self._blocks(n))) for n in shape)

    def _blocks(self, size: Size) -> int:
        if size not in self._axes:
            raise chunking.needs_sizes()
        array, axis = self._axes[size][0]
        return int(array.numblocks[axis])

    def ruler(self, size: Size) -> Any:
        """A Dask array of one axis with that size's chunks, which takes no memory."""
        arguments = []
        for array, axis in self._axes[size]:
            edge = array.blocks[tuple(slice(None) if n == axis else 0 for n in range(array.ndim))]
            arguments += [edge, (*range(1, axis + 1), 0, *range(axis + 1, array.ndim))]
        axes = [axis for _, axis in self._axes[size]]
        meta = np.empty(0, INT64)
        return da.blockwise(tasks.ruler, (0,), *arguments, axes=axes, align_arrays=False, meta=meta)

    def origins(self, size: Size) -> Any:
        """As `ruler`, but each chunk is filled with the index at which it begins."""
        ruler, lengths = self.ruler(size), self._lengths(size)
        starts = lengths.cumsum(0) - lengths
        return da.blockwise(
            np.add, (0,), ruler, (0,), starts, (0,), align_arrays=False, meta=np.empty(0, INT64)
        )

    def value(self, size: Size) -> Any:
        """A formula over unknown sizes, as a Dask array without axes."""
        totals = {name: self._lengths(sizes.symbol(name)).sum() for name in sizes.names(size)}
        return sizes.evaluate(size, totals, da.maximum)

    def _lengths(self, size: Size) -> Any:
        return self.ruler(size).map_blocks(tasks.length, chunks=(1,), meta=np.empty(0, INT64))


def with_late_checks(roots: Sequence[Node]) -> tuple[Node, ...]:
    """Moves what the graph requires of sizes to its results: a chunk need not meet it alone."""
    requirements: dict[Any, None] = {}

    def without(node: Node) -> Node:
        if node.op is not Op.REQUIRE:
            return node
        requirements[node.margin, node.failure] = None
        return node.args[0]

    roots = ir.rewrite(roots, without)
    for margin, failure in requirements:
        roots = tuple(graph.check(x, graph.size_value(margin) < 0, failure) for x in roots)
    return roots
