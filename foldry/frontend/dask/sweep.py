"""One pass over chunks: cuts a graph of whole arrays down to the graph of a single chunk."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.graph import Output, Source
from foldry.core import sizes
from foldry.core.dtypes import INT64, DType
from foldry.core.sizes import Shape, Size
from foldry.core.spec import Spec
from foldry.frontend.dask import chunking, tasks
from foldry.frontend.dask.chunking import Cuts
from foldry.frontend.dask.unknown import UnknownAxes

# For each axis of a node, the axis of the sweep whose chunks it follows; None if it stays whole.
_Along: TypeAlias = tuple[int | None, ...]


class Sweep:
    """Has one task for each chunk of an array of that shape and those cuts.

    `array_of` gives the array for an input node, or for a node that has to be made beforehand.
    """

    def __init__(
        self, shape: Shape, cuts: Cuts, array_of: Callable[[Node], Any], unknown: UnknownAxes
    ) -> None:
        self.chunks = chunking.chunks_of(cuts, shape)
        self.along: _Along = tuple(axis if starts else None for axis, starts in enumerate(cuts))
        self._shape, self._array_of, self._unknown = shape, array_of, unknown
        self._inputs: dict[tuple[str, _Along], tuple[Any, Spec]] = {}

    def chunk_of(self, roots: Sequence[Node]) -> list[Node]:
        """The nodes for one chunk of each of the roots, which have the sweep's shape."""
        order = ir.walk(roots)
        wanted: defaultdict[Node, dict[_Along, None]] = defaultdict(dict)
        wanted.update((root, {self.along: None}) for root in roots)
        for node in reversed(order):
            for along in wanted[node]:
                for operand, its_along in _operands(node, along):
                    wanted[operand][its_along] = None
        local: dict[tuple[Node, _Along], Node] = {}
        for node in order:
            for along in wanted[node]:
                operands = tuple(local[operand] for operand in _operands(node, along))
                local[node, along] = self._local(node, along, operands)
        return [local[root, self.along] for root in roots]

    def run(self, outputs: Sequence[Output], target: str) -> Any:
        """A Dask array whose every block is a tuple: one chunk of each output."""
        for axis, size in enumerate(self._shape):
            if not isinstance(size, int) and not any(axis in along for _, along in self._inputs):
                self._read(self._unknown.ruler(size), (axis,))  # to give the kernel its length
        kernel = tasks.ChunkKernel.of([spec for _, spec in self._inputs.values()], outputs, target)
        rank = len(self.along)
        unused = itertools.count(rank)
        arguments = []
        for (_, along), (array, _) in self._inputs.items():
            arguments += [array, tuple(next(unused) if axis is None else axis for axis in along)]
        shape = outputs[0].spec.shape
        return da.blockwise(
            kernel,
            tuple(range(rank)),
            *arguments,
            new_axes={axis: shape[axis] for axis in range(rank) if self.along[axis] is None},
            align_arrays=False,
            token="foldry",
            meta=np.empty((0,) * rank, object),
        )

    def _local(self, node: Node, along: _Along, operands: tuple[Node, ...]) -> Node:
        shape = _chunk_shape(node.shape, along)
        if _is_read(node, along):
            return self._read(self._array_of(node), along)
        if node.op is Op.VIEW and any(sizes.names(source.start) for source in node.sources):
            raise chunking.needs_sizes()
        if node.op is Op.SIZE:
            return self._size(node.size)
        if node.op is Op.POSITION:
            return self._position(node, along)
        if node.op is Op.GATHER:  # an index that follows the source's chunks counts within them
            source, *indices = operands
            _, source_along = _operands(node, along)[0]
            for number, axis in enumerate(source_along):
                if axis is not None:
                    indices[number] = graph.position(shape, [along.index(axis)])
            operands = (source, *indices)
        return Node(node.op, operands, node.dtype, shape, node.attr)

    def _read(self, array: Any, along: _Along) -> Node:
        chunks = tuple(-1 if axis is None else self.chunks[axis] for axis in along)
        if not isinstance(array, da.Array):
            array = da.from_array(array, chunks)
        elif array.ndim and not any(array.shape):  # Dask does not rechunk such an array
            array = da.empty(array.shape, dtype=array.dtype, chunks=chunks)
        else:
            array = array.rechunk(chunks)
        spec = Spec(_chunk_shape(array.shape, along), array.dtype)
        self._inputs.setdefault((array.name, along), (array, spec))
        return graph.array_input(list(self._inputs).index((array.name, along)), spec)[0]

    def _position(self, node: Node, along: _Along) -> Node:
        """Positions count from the start of the whole array, not of the chunk."""
        shape = _chunk_shape(node.shape, along)
        if all(along[axis] is None for axis in node.axes):
            return graph.position(shape, node.axes)
        terms = []
        for place, axis in enumerate(node.axes, 1):
            index = graph.position(shape, [axis])
            if (followed := along[axis]) is not None:
                index += graph.view(self._origins(followed), shape, [Source(axis)])
            inner = sizes.product(node.shape[n] for n in node.axes[place:])
            terms.append(self._size(inner) * index)
        return sum(terms[1:], terms[0])

    def _origins(self, axis: int) -> Node:
        """For each index along the axis, the index at which its chunk begins."""
        if not isinstance(size := self._shape[axis], int):
            return self._read(self._unknown.origins(size), (axis,))
        origins = da.map_blocks(
            tasks.origin_chunk, chunks=(self.chunks[axis],), meta=np.empty(0, INT64)
        )
        return self._read(origins, (axis,))

    def _size(self, size: Size) -> Node:
        if isinstance(size, int):
            return graph.size_value(size)
        return self._read(self._unknown.value(size), ())


def field(tuples: Any, number: int, dtype: DType) -> Any:
    """A plain Dask array, from one whose blocks are tuples of chunks."""
    return tuples.map_blocks(operator.getitem, number, meta=np.empty((0,) * tuples.ndim, dtype))


def _chunk_shape(shape: Shape, along: _Along) -> Shape:
    return tuple(
        size if axis is None else sizes.symbol(f"n{axis}")
        for size, axis in zip(shape, along, strict=True)
    )


def _is_read(node: Node, along: _Along) -> bool:
    rearranged = any(along[axis] is not None for axis in chunking.rearranged_axes(node))
    return rearranged or node.op is Op.INPUT


def _operands(node: Node, along: _Along) -> list[tuple[Node, _Along]]:
    if _is_read(node, along):
        return []
    return [
        (operand, tuple(None if axis is None else along[axis] for axis in axes))
        for operand, axes in zip(node.args, chunking.links(node), strict=True)
    ]
